"""Lightning.

Trainer(max_epochs=20, callbacks=[WatchCallback(run)]).fit(module, train_loader, val_loader)
"""

import math
from time import perf_counter
from typing import Any

from trialwatch._core.errors import SearchError, optional_import
from trialwatch._run.checkpoint.unnamed_state import Scope
from trialwatch._run.distributed import ADVICE, refuse_relaunching
from trialwatch._run.metrics.steps import count_samples
from trialwatch._run.run import Run
from trialwatch.integrations._framework_loop import FrameworkLoop, as_evaluation

with optional_import("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.callbacks import ProgressBar

__all__ = ["WatchCallback"]

_ONE_SET = "Give the other to trainer.test, and log it there under another name."
_BASES = ("Callback", "CheckpointHooks", "ModelHooks")  # whose hooks do nothing


class WatchCallback(Callback):
    """Meters all that `self.log` records. Each epoch, and each validation within one, is a row."""

    def __init__(self, run: Run) -> None:
        self._loop = FrameworkLoop(run)
        self._seen: dict[str, Any] = {}
        self._stepped: set[str] = set()  # the keys that this epoch has metered batch by batch
        self._began = self._split = self._unsure = self._may_swap = self._holds = False
        if self._loop.state.record.resumable:
            refuse_relaunching()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        ranks = self._loop.state.ranks.size
        if self._loop.checkpoints and stage == "fit" and trainer.world_size != ranks:
            sizes = f"{trainer.world_size} processes, and the trial has {ranks}"
            raise SearchError(f"The Trainer is for {sizes}. {ADVICE}")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        optimizers = {f"optimizer{i or ''}": each for i, each in enumerate(trainer.optimizers)}
        stateful = {"model": pl_module, **optimizers, "trainer": _Progress(trainer)}
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        data = [trainer.datamodule, trainer.train_dataloader, trainer.val_dataloaders]  # type: ignore[attr-defined]
        scope = Scope({"<callbacks>": list(callbacks), "<data>": data}, saved_elsewhere=[trainer])
        self._loop.begin(_planned_rows(trainer), stateful, scope)
        self._may_swap = any(map(_prepares_validation, [pl_module, *callbacks]))
        self._began = False
        self._fresh(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # An epoch closes only now: the module's own on_train_epoch_end comes after a callback's.
        if self._began and self._loop.active:
            self._take_epoch_values(trainer)
            self._loop.close()
        if not self._loop.active:
            raise StopIteration  # ends fit at once; should_stop would let an empty epoch run
        self._began, self._split, self._unsure, self._stepped = True, False, False, set()

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._unsure and self._loop.active:
            self._close_in_mid_epoch(trainer)
        self._rates = self._loop.state.stateful.rates()  # by its end, the scheduler has moved on

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        values = self._fresh(trainer)
        if self._loop.active:
            self._stepped |= values.keys()
            self._loop.step(count_samples(batch) or 1, values)
            self._loop.state.open.rates = self._rates

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started, self._holds = perf_counter(), False

    def on_validation_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # Averaged weights are swapped in before the first batch, and out again before the end.
        if self._may_swap and self._loop.active and not self._holds:
            self._holds = True
            self._loop.state.stateful.scored.hold()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        values = self._fresh(trainer)
        if trainer.sanity_checking or (trainer.state.fn == "fit" and not self._loop.active):
            return
        seconds = perf_counter() - self._started
        meters = as_evaluation(values)
        if trainer.state.fn != "fit":
            data = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
            self._loop.check_data("after fit", data, meters, _ONE_SET)
        self._loop.evaluated(str(trainer.state.fn), meters, seconds, pl_module, not self._holds)
        out_of_steps = 0 <= trainer.max_steps <= trainer.global_step
        if self._loop.active and not (trainer.is_last_batch or out_of_steps):
            # Under min_epochs, only the next batch shows that a stop was not granted.
            self._unsure = trainer.should_stop
            if not self._unsure:
                self._close_in_mid_epoch(trainer)

    def _close_in_mid_epoch(self, trainer: Trainer) -> None:
        self._split, self._unsure = True, False
        trainer.should_stop |= not self._loop.close(resumable=False)

    on_test_start, on_test_end = on_validation_start, on_validation_end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._loop.active:
            self._take_epoch_values(trainer)
        self._loop.end()

    def _take_epoch_values(self, trainer: Trainer) -> None:
        """Lightning's own value for a whole epoch wins: it knows of reduce_fx and torchmetrics."""
        values = self._fresh(trainer)
        self._loop.meter({key: v for key, v in values.items() if key not in self._stepped})
        if both := {k: v for k, v in values.items() if k in self._stepped and not self._split}:
            self._loop.correct(both)

    def _fresh(self, trainer: Trainer) -> dict[str, Any]:
        """Lightning keeps old values beside new ones. A new one is a tensor with new memory."""
        before, self._seen = self._seen, dict(trainer.callback_metrics)
        fresh = {
            key: value
            for key, value in self._seen.items()
            if key not in before or value.data_ptr() != before[key].data_ptr()
        }
        forked = {f"{key}_{suffix}" for key in self._seen for suffix in ("step", "epoch")}
        return {key: value for key, value in fresh.items() if key not in forked}


class _Progress:
    """What a Lightning checkpoint holds beside the model and the optimizers."""

    def __init__(self, trainer: Trainer) -> None:
        self._loop = trainer.fit_loop
        schedulers = enumerate(trainer.lr_scheduler_configs)
        self._parts: dict[str, Any] = {
            "loop": trainer.fit_loop,
            "precision": trainer.precision_plugin,
            "hooks": _Hooks(trainer),
            **({"data": trainer.datamodule} if trainer.datamodule else {}),  # type: ignore[attr-defined]
            **{f"scheduler {index}": config.scheduler for index, config in schedulers},
            **{callback.state_key: callback for callback in trainer.callbacks},  # type: ignore[attr-defined]
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: state for name, part in self._parts.items() if (state := part.state_dict())}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        if self._loop.trainer.training is False:
            return  # run.load_best(), after fit
        for name in states.keys() & self._parts.keys():
            self._parts[name].load_state_dict(states[name])
        # It was saved as an epoch began, so that epoch begins again as any other does.
        for counts in (self._loop.epoch_progress.total, self._loop.epoch_progress.current):
            counts.ready = counts.completed
        self._loop.restarting = False
        for loop in (self._loop, self._loop.epoch_loop):
            loop.on_iteration_done()


class _Hooks:
    """What on_save_checkpoint adds, such as averaged weights."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._owners = [
            owner
            for owner in (*trainer.callbacks, self._module)  # type: ignore[attr-defined]
            if type(owner).on_save_checkpoint.__qualname__.split(".")[0] not in _BASES
        ]

    def state_dict(self) -> dict[str, Any]:
        if not self._owners:
            return {}
        checkpoint = {
            "epoch": self._trainer.current_epoch,
            "global_step": self._trainer.global_step,
            "state_dict": self._module.state_dict(),
            "optimizer_states": [optimizer.state_dict() for optimizer in self._trainer.optimizers],
        }
        self._call("on_save_checkpoint", checkpoint)
        return checkpoint

    def load_state_dict(self, checkpoint: dict[str, Any]) -> None:
        self._call("on_load_checkpoint", checkpoint)

    def _call(self, hook: str, checkpoint: dict[str, Any]) -> None:
        for owner in self._owners:
            context = () if owner is self._module else (self._trainer, self._module)
            getattr(owner, hook)(*context, checkpoint)


def _prepares_validation(owner: Any) -> bool:
    """Whether a module or a callback has a hook in which it could swap other weights in."""
    if isinstance(owner, (WatchCallback, ProgressBar)):
        return False
    hooks = (type(owner).on_validation_start, type(owner).on_validation_epoch_start)
    return any(hook.__qualname__.split(".")[0] not in _BASES for hook in hooks)


def _planned_rows(trainer: Trainer) -> int | None:
    batches, epochs = trainer.num_training_batches, trainer.max_epochs or -1
    limits = [epochs * batches, trainer.max_steps * trainer.accumulate_grad_batches]
    total = min((limit for limit in limits if limit > 0), default=math.inf)
    every = trainer.val_check_batch if trainer.enable_validation else batches
    if math.isinf(batches):
        return epochs if epochs > 0 and every == batches else None
    if (
        math.isinf(total)
        or not every
        or (every != batches and trainer.check_val_every_n_epoch != 1)
    ):
        return None
    whole, rest = divmod(total - trainer.current_epoch * batches, batches)
    return int(whole * math.ceil(batches / every) + math.ceil(rest / every))
