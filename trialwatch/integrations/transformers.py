"""Hugging Face Transformers.

watch = WatchCallback(run)
Trainer(model, args, callbacks=[watch], …).train(resume_from_checkpoint=watch.checkpoint)
"""

import hashlib
import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trialwatch._core.errors import SearchError, StartOver, optional_import
from trialwatch._run.checkpoint.checkpoints import Partner
from trialwatch._run.checkpoint.unnamed_state import Scope
from trialwatch._run.evaluations import Evaluated, refuse_a_second_data_set
from trialwatch._run.introspection import frames_of_the_trial, read_locals
from trialwatch._run.run import Run
from trialwatch.integrations._framework_loop import FrameworkLoop, as_evaluation, scalars

with optional_import("transformers accelerate"):
    from transformers import Trainer, TrainerCallback

__all__ = ["WatchCallback"]

_SPEEDS = ("_runtime", "_per_second", "_preparation_time")
_ONE_SET = 'Give the other its own prefix, such as metric_key_prefix="test".'


class WatchCallback(TrainerCallback):
    """Each evaluation closes an epoch, and `eval_loss` becomes `val/loss`."""

    def __init__(self, run: Run) -> None:
        self._loop = FrameworkLoop(run)
        self._due = self._training = False
        self._logged_at = 0
        self._evaluated: dict[str, Evaluated] = {}  # the latest under each prefix
        self._resumed_at: int | None = None
        self._ended_at: int | None = None  # the step of an epoch's end that was brought forward
        self._go_back: Callable[[], None] = lambda: None

    @property
    def checkpoint(self) -> str | None:
        """The Trainer's checkpoint that an interrupted trial goes on from, if there is one."""
        checkpoints = self._loop.checkpoints
        found = checkpoints.found if checkpoints else None
        if not (checkpoints and found and found.get("partner")):
            return None
        folder = os.path.join(checkpoints.directory, found["partner"])
        digest = _digest_of_checkpoint(folder)
        return folder if digest and found.get("partner_digest", digest) == digest else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        checkpoints = self._loop.checkpoints
        if checkpoints and checkpoints.found and self.checkpoint is None:
            raise StartOver("the Trainer's checkpoint is gone, or another trial has replaced it")
        if checkpoints and checkpoints.found and checkpoints.found["step"] != state.global_step:
            raise StartOver(
                "the Trainer did not resume. Pass resume_from_checkpoint=callback.checkpoint to "
                "its train()"
            )
        if self._training:  # again, with no end in between: auto_find_batch_size starts over
            self._go_back()
            self._loop.state.stateful.name(self._kept_at_best(args, parts["model"]), False)
        else:
            kept = self._kept_at_best(args, parts["model"])
            self._loop.begin(None, kept, _scope(parts), checkpointed=False)
            self._go_back = self._loop.mark()
        self._loop.plan(_planned_evaluations(args, state))
        # For `lr` alone: as in the Trainer's own logs, the first group's.
        first_group = SimpleNamespace(param_groups=parts["optimizer"].param_groups[:1])
        self._loop.state.stateful.optimizers = {"optimizer": first_group}
        self._due, self._training, self._logged_at = False, True, state.global_step
        self._evaluated = {}
        self._resumed_at, self._ended_at = state.global_step or None, None
        args.logging_nan_inf_filter = False  # it would show a diverged loss as 0

    def _kept_at_best(self, args: Any, model: Any) -> dict[str, Any]:
        """The Trainer deletes old checkpoints, the best one too, so `best.pt` has the model."""
        if not (args.deepspeed or args.fsdp):
            return {"model": _Adapters(model) if hasattr(model, "peft_config") else model}
        metrics = self._loop.state.goal.metrics
        if metrics and self._loop.state.directory and not args.load_best_model_at_end:
            name = metrics[0].removeprefix("val/")
            raise SearchError(
                "Under DeepSpeed or FSDP, only the Trainer can keep the best weights. Give "
                f'TrainingArguments load_best_model_at_end=True and metric_for_best_model="{name}".'
            )
        return {}

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._loop.active:
            self._loop.step(args.train_batch_size * args.gradient_accumulation_steps, {})

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # A checkpoint on an epoch's last step comes before that epoch's evaluation, which a
        # resumed Trainer would skip. So the epoch ends first.
        by_epoch = args.eval_strategy != "steps" and args.save_strategy == "steps"
        if by_epoch and control.should_save and float(state.epoch).is_integer():
            control.should_evaluate |= (
                args.eval_strategy == "epoch" and args.eval_delay <= state.epoch
            )
            self.on_epoch_end(args, state, control)
            self._ended_at = state.global_step
        control.should_log |= control.should_evaluate  # so that each row has its train/loss

    def on_epoch_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if state.global_step in (self._ended_at, self._resumed_at):
            control.should_evaluate = False
            return
        self._due |= args.eval_strategy == "no" and not control.should_training_stop
        control.should_log |= control.should_evaluate or args.eval_strategy == "no"

    def on_log(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        logs = parts["logs"]
        if "loss" in logs and self._loop.active:
            own = {k: v for k, v in logs.items() if k not in ("epoch", "step", "learning_rate")}
            self._loop.meter(scalars(own, "train/"), state.global_step - self._logged_at)
            self._logged_at = state.global_step

    def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._training and (not self._loop.active or state.global_step == self._resumed_at):
            return  # it is on its way out, or eval_on_start repeats what the checkpoint has
        metrics = parts["metrics"]
        if not self._training and not any(key.startswith("eval_") for key in metrics):
            return self.on_predict(args, state, control, metrics=metrics)
        clock = next((key for key in metrics if key.endswith("_runtime")), "")
        meters = as_evaluation(_renamed(metrics))
        evaluated = Evaluated(
            parts.get("eval_dataloader"), (state.global_step, self._loop.active), meters
        )
        if earlier := self._evaluated.get(clock):  # its epoch may be closed already
            refuse_a_second_data_set(self._loop.state, earlier, evaluated, _ONE_SET)
        self._evaluated[clock] = evaluated
        self._loop.evaluated(clock, meters, metrics.get(clock, 0.0), hold=not self._loop.active)
        self._due = True
        if clock == "eval_runtime":  # else it is one of several data sets, and more may follow
            self._close_if_due(args, state, control)

    def on_predict(self, args: Any, state: Any, control: Any, *more: Any, **parts: Any) -> None:
        """A second one replaces the first, as a second evaluation does."""
        self._loop.state.final.meters.overwrite(as_evaluation(_renamed(parts["metrics"])))

    def _close_if_due(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._due and self._loop.active:
            last = control.should_training_stop or not self._training
            control.should_training_stop = not self._loop.close(last=last)
        self._due = False

    on_epoch_begin = on_step_begin = _close_if_due

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._close_if_due(args, state, control)
        folder = Path(f"{args.output_dir}/checkpoint-{state.global_step}").absolute()
        digest, directory = _digest_of_checkpoint(folder), self._loop.state.directory
        if directory and folder.is_relative_to(directory):  # the study's folder may be moved
            folder = folder.relative_to(directory)
        self._loop.save(Partner(str(folder), digest))

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._training = False
        if args.eval_strategy != "no":  # else the last epoch waits for trainer.evaluate()
            self._loop.end()
        self._loop.state.open.stop_clock()


class _Adapters:
    """What a PEFT model trains. Its base is frozen, and far too large to copy at each best."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        trained = [(name, p) for name, p in self._model.named_parameters() if p.requires_grad]
        buffers = dict(self._model.named_buffers())
        statistics = [(name, b) for name, b in buffers.items() if ".running_" in name]
        return {name: tensor.detach() for name, tensor in trained + statistics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._model.load_state_dict(state, strict=False)


def _scope(parts: dict[str, Any]) -> Scope:
    """The Trainer restores the model and the optimizer, but not what its callbacks have counted."""
    restored = [parts["model"], parts["optimizer"], parts["lr_scheduler"]]
    restored.append(getattr(parts["optimizer"], "optimizer", None))
    # A callback is not given its Trainer, but that is what calls it.
    callers = (read_locals(frame).get("self") for frame in frames_of_the_trial())
    trainer = next((caller for caller in callers if isinstance(caller, Trainer)), None)
    if trainer is None:
        return Scope(saved_elsewhere=restored)
    callbacks = [c for c in trainer.callback_handler.callbacks if not isinstance(c, WatchCallback)]
    theirs = [each for each in callbacks if type(each).__module__.startswith("transformers.")]
    return Scope({"<callbacks>": callbacks}, restored, numbers_only=[trainer, *theirs])


def _digest_of_checkpoint(folder: str | Path) -> str:
    """Of the Trainer's log, which differs between trials. Empty if there is no checkpoint."""
    with suppress(OSError):
        return hashlib.sha256(Path(folder, "trainer_state.json").read_bytes()).hexdigest()
    return ""


def _renamed(metrics: dict[str, Any]) -> dict[str, Any]:
    renamed = {}
    for key, value in metrics.items():
        phase, _, name = key.partition("_")
        if name and not key.endswith(_SPEEDS) and key != "num_input_tokens_seen":
            renamed[f"{'val' if phase == 'eval' else phase}/{name}"] = value
    return scalars(renamed)


def _planned_evaluations(args: Any, state: Any) -> int | None:
    by_steps = args.eval_strategy == "steps"
    count = math.ceil(state.max_steps / state.eval_steps) if by_steps else state.num_train_epochs
    return None if args.eval_delay or count > 1e9 else int(count) + args.eval_on_start
