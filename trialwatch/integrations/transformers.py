"""Hugging Face Transformers.

watch = WatchCallback(run)
Trainer(model, args, callbacks=[watch], …).train(resume_from_checkpoint=watch.checkpoint)
"""

import math
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from trialwatch._errors import needs
from trialwatch._run.run import Run
from trialwatch.integrations._framework_loop import FrameworkLoop, scalars

with needs("transformers accelerate"):
    from transformers import TrainerCallback

__all__ = ["WatchCallback"]

_SPEEDS = ("_runtime", "_per_second", "_preparation_time")


class WatchCallback(TrainerCallback):
    """Each evaluation closes an epoch, and `eval_loss` becomes `val/loss`."""

    def __init__(self, run: Run) -> None:
        self._loop = FrameworkLoop(run)
        self._due = self._training = False
        self._logged_at = 0
        self._resumed_at: int | None = None
        self._ended_at: int | None = None  # the step of an epoch's end that was brought forward
        self._go_back: Callable[[], None] = lambda: None

    @property
    def checkpoint(self) -> str | None:
        """The Trainer's checkpoint that an interrupted trial goes on from, if there is one."""
        found = self._loop.checkpoints and self._loop.checkpoints.found
        folder = found.get("partner") if found else None
        return folder if folder and os.path.isdir(folder) else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        checkpoints = self._loop.checkpoints
        if checkpoints and checkpoints.found and checkpoints.found["step"] > state.global_step:
            checkpoints.start_over(
                "the Trainer did not resume. Pass resume_from_checkpoint=callback.checkpoint to "
                "its train()"
            )
        if self._training:  # again, with no end in between: auto_find_batch_size starts over
            self._go_back()
        else:
            self._loop.begin(None, {})
            self._go_back = self._loop.mark()
        self._loop.plan(_planned_evaluations(args, state))
        # For `lr` alone: as in the Trainer's own logs, the first group's.
        first_group = SimpleNamespace(param_groups=parts["optimizer"].param_groups[:1])
        self._loop.state.stateful.optimizers = {"optimizer": first_group}
        self._due, self._training, self._logged_at = False, True, state.global_step
        self._resumed_at, self._ended_at = state.global_step or None, None
        args.logging_nan_inf_filter = False  # it would show a diverged loss as 0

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
        self._loop.evaluated(clock, _renamed(metrics), metrics.get(clock, 0.0))
        self._due = True
        if clock == "eval_runtime":  # else it is one of several data sets, and more may follow
            self._close_if_due(args, state, control)

    def on_predict(self, args: Any, state: Any, control: Any, *more: Any, **parts: Any) -> None:
        self._loop.state.final.meters.add(None, _renamed(parts["metrics"]), 1)

    def _close_if_due(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._due and self._loop.active:
            last = control.should_training_stop or not self._training
            control.should_training_stop = not self._loop.close(last=last)
        self._due = False

    on_epoch_begin = on_step_begin = _close_if_due

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._close_if_due(args, state, control)
        self._loop.save(os.path.abspath(f"{args.output_dir}/checkpoint-{state.global_step}"))

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._training = False
        if args.eval_strategy != "no":  # else the last epoch waits for trainer.evaluate()
            self._loop.end()
        self._loop.state.open.stop_clock()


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
