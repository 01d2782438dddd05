"""Watches a Lightning `Trainer`.

    trainer = Trainer(max_epochs=20, devices=run.world_size, callbacks=[WatchCallback(run)])
    trainer.fit(module, train_loader, val_loader)

Each of Lightning's epochs is a row, and so is each validation in the middle of one. The values come
from `trainer.callback_metrics`, which has all that `self.log` records.

An interrupted trial resumes from the run's own checkpoint, with no `ckpt_path`. So the run is given
all that a Lightning checkpoint would hold: the module, the optimizers, and a `_TrainerState`.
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

_FIX_FOR_TWO_DATA_SETS = "Give the other to trainer.test, and log it there under another name."
_CLASSES_WITH_EMPTY_HOOKS = ("Callback", "CheckpointHooks", "ModelHooks")  # Lightning's bases


class WatchCallback(Callback):
    """Meters all that `self.log` records. Each epoch, and each validation within one, is a row."""

    def __init__(self, run: Run) -> None:
        self._loop = FrameworkLoop(run)
        self._seen_metrics: dict[str, Any] = {}  # `callback_metrics`, when it was last read

        # Of the current fit.
        self._has_begun_an_epoch = False
        self._may_swap_weights = False  # whether a hook could put others in for a validation

        # Of Lightning's current epoch.
        self._keys_of_batches: set[str] = set()  # those that it has metered batch by batch
        self._has_several_rows = False  # a validation in its middle has closed one
        self._is_row_pending = False  # such a row waits to see whether the training goes on

        # Of the current batch or validation.
        self._learning_rates: list[Any] = []
        self._validation_started_at = 0.0
        self._holds_validated_weights = False

        if self._loop.state.record.resumable:  # so this is a worker of a launch
            refuse_relaunching()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        ranks = self._loop.state.ranks.size
        if self._loop.checkpoints and stage == "fit" and trainer.world_size != ranks:
            sizes = f"{trainer.world_size} processes, and the trial has {ranks}"
            raise SearchError(f"The Trainer is for {sizes}. {ADVICE}")

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        stateful: dict[str, Any] = {"model": pl_module}
        for index, optimizer in enumerate(trainer.optimizers):
            stateful[f"optimizer{index}" if index else "optimizer"] = optimizer
        stateful["trainer"] = _TrainerState(trainer)

        callbacks = _callbacks_of(trainer)
        data = [_datamodule_of(trainer), trainer.train_dataloader, trainer.val_dataloaders]
        scope = Scope({"<callbacks>": callbacks, "<data>": data}, saved_elsewhere=[trainer])
        self._loop.begin(_planned_rows(trainer), stateful, scope)

        self._may_swap_weights = any(map(_prepares_validation, [pl_module, *callbacks]))
        self._has_begun_an_epoch = False
        self._take_new_metrics(trainer)  # what was logged before the training is dropped

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # An epoch closes only now: the module's own on_train_epoch_end comes after a callback's.
        if self._has_begun_an_epoch and self._loop.is_active:
            self._meter_epoch_values(trainer)
            self._loop.close()
        if not self._loop.is_active:
            raise StopIteration  # ends fit at once; should_stop would let an empty epoch run
        self._has_begun_an_epoch = True
        self._keys_of_batches = set()
        self._has_several_rows = False
        self._is_row_pending = False

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._is_row_pending and self._loop.is_active:
            self._close_row_in_mid_epoch(trainer)
        # By the end of the batch, the scheduler has moved on.
        self._learning_rates = self._loop.state.stateful.rates()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        values = self._take_new_metrics(trainer)
        if self._loop.is_active:
            self._keys_of_batches |= values.keys()
            self._loop.step(count_samples(batch) or 1, values)
            self._loop.state.open_epoch.learning_rates = self._learning_rates

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._loop.is_active:
            self._meter_epoch_values(trainer)
        self._loop.end()

    def _meter_epoch_values(self, trainer: Trainer) -> None:
        """Meter what Lightning has computed for a whole epoch.

        That wins over the mean of the batches, as Lightning knows of `reduce_fx` and torchmetrics;
        but not where the open row has only a part of the epoch's batches.
        """
        values = self._take_new_metrics(trainer)
        of_batches = self._keys_of_batches
        self._loop.meter({key: value for key, value in values.items() if key not in of_batches})
        if not self._has_several_rows:
            self._loop.replace_means(
                {key: value for key, value in values.items() if key in of_batches}
            )

    # Validation and testing

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin_evaluation()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin_evaluation()

    def on_validation_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # Averaged weights are swapped in before the first batch, and out again before the end.
        if self._may_swap_weights and self._loop.is_active and not self._holds_validated_weights:
            self._holds_validated_weights = True
            self._loop.state.stateful.scored.hold()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_evaluation(trainer, pl_module)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_evaluation(trainer, pl_module)

    def _begin_evaluation(self) -> None:
        self._validation_started_at = perf_counter()
        self._holds_validated_weights = False

    def _end_evaluation(self, trainer: Trainer, module: LightningModule) -> None:
        """Meter a validation or a test, and close a row if the epoch has more batches to train."""
        values = self._take_new_metrics(trainer)
        is_fitting = trainer.state.fn == "fit"
        if trainer.sanity_checking or (is_fitting and not self._loop.is_active):
            return
        seconds = perf_counter() - self._validation_started_at
        meters = as_evaluation(values)
        if not is_fitting:
            data = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
            self._loop.check_data("after fit", data, meters, _FIX_FOR_TWO_DATA_SETS)
        self._loop.evaluated(
            str(trainer.state.fn),
            meters,
            seconds,
            model=module,
            hold_weights=not self._holds_validated_weights,
        )

        is_out_of_steps = 0 <= trainer.max_steps <= trainer.global_step
        if self._loop.is_active and not trainer.is_last_batch and not is_out_of_steps:
            if trainer.should_stop:
                # Under min_epochs, only the next batch shows that a stop was not granted.
                self._is_row_pending = True
            else:
                self._close_row_in_mid_epoch(trainer)

    def _close_row_in_mid_epoch(self, trainer: Trainer) -> None:
        self._has_several_rows = True
        self._is_row_pending = False
        goes_on = self._loop.close(resumable=False)
        if not goes_on:
            trainer.should_stop = True

    def _take_new_metrics(self, trainer: Trainer) -> dict[str, Any]:
        """What has been logged since the last call, without the `_step` and `_epoch` copies.

        Lightning keeps old values beside new ones. A new one is a tensor with new memory.
        """
        before = self._seen_metrics
        metrics = dict(trainer.callback_metrics)
        self._seen_metrics = metrics
        copies = {f"{key}_{suffix}" for key in metrics for suffix in ("step", "epoch")}
        new = {}
        for key, value in metrics.items():
            is_new = key not in before or value.data_ptr() != before[key].data_ptr()
            if is_new and key not in copies:
                new[key] = value
        return new


class _TrainerState:
    """What a Lightning checkpoint holds beside the module and the optimizers."""

    def __init__(self, trainer: Trainer) -> None:
        self._fit_loop = trainer.fit_loop
        self._parts: dict[str, Any] = {
            "loop": trainer.fit_loop,
            "precision": trainer.precision_plugin,
            "hooks": _CheckpointHooks(trainer),
        }
        datamodule = _datamodule_of(trainer)
        if datamodule:
            self._parts["data"] = datamodule
        for index, config in enumerate(trainer.lr_scheduler_configs):
            self._parts[f"scheduler {index}"] = config.scheduler
        for callback in _callbacks_of(trainer):
            self._parts[callback.state_key] = callback

    def state_dict(self) -> dict[str, Any]:
        states = {name: part.state_dict() for name, part in self._parts.items()}
        return {name: state for name, state in states.items() if state}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        fit_loop = self._fit_loop
        if fit_loop.trainer.training is False:
            return  # this is run.load_best(), after fit
        for name in states.keys() & self._parts.keys():
            self._parts[name].load_state_dict(states[name])
        # The state was saved as an epoch began, so that epoch begins again as any other does.
        for counts in (fit_loop.epoch_progress.total, fit_loop.epoch_progress.current):
            counts.ready = counts.completed
        fit_loop.restarting = False
        fit_loop.on_iteration_done()
        fit_loop.epoch_loop.on_iteration_done()


class _CheckpointHooks:
    """What the module and the callbacks add in `on_save_checkpoint`, such as averaged weights."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._owners = [
            owner
            for owner in (*_callbacks_of(trainer), self._module)
            if _overrides(owner, "on_save_checkpoint")
        ]

    def state_dict(self) -> dict[str, Any]:
        """The parts of a Lightning checkpoint that such hooks read, after they have changed it."""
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
            if owner is self._module:
                getattr(owner, hook)(checkpoint)
            else:
                getattr(owner, hook)(self._trainer, self._module, checkpoint)


def _callbacks_of(trainer: Any) -> list[Any]:
    return list(trainer.callbacks)  # which Trainer has, but does not declare


def _datamodule_of(trainer: Any) -> Any:
    return trainer.datamodule  # likewise


def _overrides(owner: Any, hook: str) -> bool:
    """Whether a module or a callback has a hook that does something."""
    defining_class = getattr(type(owner), hook).__qualname__.split(".")[0]
    return defining_class not in _CLASSES_WITH_EMPTY_HOOKS


def _prepares_validation(owner: Any) -> bool:
    """Whether a module or a callback has a hook in which it could swap other weights in."""
    if isinstance(owner, (WatchCallback, ProgressBar)):
        return False
    hooks = ("on_validation_start", "on_validation_epoch_start")
    return any(_overrides(owner, hook) for hook in hooks)


def _planned_rows(trainer: Trainer) -> int | None:
    """How many rows the rest of this fit will have, or None if that cannot be told."""
    batches_per_epoch = trainer.num_training_batches  # infinite, for a loader with no length
    batches_per_row = trainer.val_check_batch if trainer.enable_validation else batches_per_epoch
    is_a_row_an_epoch = batches_per_row == batches_per_epoch
    max_epochs = trainer.max_epochs or -1  # Lightning's number for no limit, in `max_steps` too
    if math.isinf(batches_per_epoch):
        return max_epochs if max_epochs > 0 and is_a_row_an_epoch else None

    limits = [max_epochs * batches_per_epoch, trainer.max_steps * trainer.accumulate_grad_batches]
    total_batches = min((limit for limit in limits if limit > 0), default=math.inf)
    are_epochs_alike = is_a_row_an_epoch or trainer.check_val_every_n_epoch == 1
    if math.isinf(total_batches) or not batches_per_row or not are_epochs_alike:
        return None

    batches_left = total_batches - trainer.current_epoch * batches_per_epoch
    whole_epochs, batches_of_last_epoch = divmod(batches_left, batches_per_epoch)
    rows_per_epoch = math.ceil(batches_per_epoch / batches_per_row)
    return int(whole_epochs * rows_per_epoch + math.ceil(batches_of_last_epoch / batches_per_row))
