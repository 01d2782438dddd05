from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trialwatch._metrics.meters import Meter
from trialwatch._run.built_in.best import Best
from trialwatch._run.observer import BuiltIn
from trialwatch._storage import keys, optuna_private
from trialwatch._text import short
from trialwatch.pruning import OutlookPruner

if TYPE_CHECKING:
    import optuna

    from trialwatch._run.run import Run


class Pruning(BuiltIn):
    """Reports the study's metric, and ends a trial that is pruned, diverged or out of patience."""

    priority = -20

    def _reset(self, task: Run) -> None:
        self.frequency_new_batch = task._goal.report_every or 0
        self._reports, self._window = task._reports, task._window
        self._left_over = Meter()
        self._last_step: int | None = None
        self._planned: int | None = None
        self._loops = 0  # patience starts afresh in each loop
        self._lowest, self._waited = math.inf, 0

    def on_new_batch(self, task: Run, step: int, input: Any, context: Mapping[str, float]) -> None:
        after_the_loop = task._loop is None and task._loop_starts
        if self._window.read().weight and not after_the_loop:
            self._report_window(task, step, task._epoch)

    def on_new_epoch(self, task: Run, epoch: int, context: dict[str, Any]) -> None:
        goal = task._goal
        values = [context.get(metric) for metric in goal.metrics]
        for position, metric in enumerate(goal.metrics):
            if position and values[position] is None:  # logged once, it is a constant
                logged = [row[metric] for row in task._history if metric in row]
                values[position] = logged[0] if len(logged) == 1 else None
        end = task._loop and task._loop.end
        if goal.report_every:
            self._check_finite(task, task.step, values)
            self._left_over = Meter().merge(self._window)  # values after the loop must not join it
            if end:
                self._plan(task, task.step + task._closing.steps * (end - epoch - 1))
        elif goal.plain:
            self._reports += [value for value in values if value is not None]
        elif values and None not in values:
            if end:
                self._plan(task, end - 1)
            self._report(task, epoch, values)  # type: ignore[arg-type]
        else:
            self._check_finite(task, epoch, values)

    def _report_remainder(self, task: Run) -> None:
        """With `report_every`, report an evaluation that came after the last report."""
        # A few leftover training batches are no fair report, unless there is no other.
        fair = not task._goal.metrics[0].startswith("train/") or not self._reports
        if fair and self._left_over.weight:
            marked = self._window.marked
            self._window.clear()
            self._window.merge(self._left_over)
            self._window.marked = marked
            task._may_prune = False
            step = task.step if self._last_step is None else max(task.step, self._last_step + 1)
            self._report_window(task, step, task._epoch - 1)

    def _report_window(self, task: Run, step: int, epoch: int) -> None:
        value, marked = self._window.mean, self._window.marked_epoch
        self._window.clear()
        self._left_over = Meter()
        task._observers.find(Best)._consider_report(
            task, value, epoch if marked is None else marked, marked is None
        )
        self._report(task, step, [value])

    def _plan(self, task: Run, last_step: int) -> None:
        if last_step != self._planned:
            self._planned = last_step
            task._record.set_hidden(keys.LAST_STEP, last_step)

    def _report(self, task: Run, step: int, values: list[float]) -> None:
        if (trial := task.trial) is None:
            return
        self._last_step = step
        if len(task._goal.maximize) == 1:
            self._reports.append(values[0])
            trial.report(values[0], step)
        else:  # Optuna's samplers break on a multi-objective trial with reports
            task._record.set_hidden(f"{keys.CURVE}{step}", values)
        if not self._check_finite(task, step, values):
            return
        self._count_patience(task, -values[0] if task._goal.maximize[0] else values[0])
        ending = not task._may_prune or task._stop_reason or step == self._planned
        if not ending and (why := _ask_pruner(trial, values)):
            task._pruned = ("pruned", f"at step {step}, {why}")

    def _check_finite(self, task: Run, step: int, values: list[Any]) -> bool:
        for metric, value in zip(task._goal.metrics, values, strict=True):
            if value is not None and not math.isfinite(value):
                task._pruned = ("diverged", f"at step {step}, {metric} is {value}")
                return False
        return True

    def _count_patience(self, task: Run, loss: float) -> None:
        if loss < self._lowest or self._loops != len(task._loop_starts):
            self._lowest, self._waited, self._loops = loss, 0, len(task._loop_starts)
        else:
            self._waited += 1
        if task._goal.patience and self._waited >= task._goal.patience:
            task._stop_reason = task._stop_reason or "patience"

    def state_dict(self) -> dict[str, Any]:
        return {
            "reports": self._reports[-1:],
            "window": (self._window.sums(), self._window.marked),
            "steps": (self._last_step, self._planned),
            "patience": (self._loops, self._lowest, self._waited),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reports[:] = state["reports"]
        self._window.clear()
        self._window.merge(Meter.of(*state["window"][0]))
        self._window.marked = state["window"][1]
        self._last_step, self._planned = state["steps"]
        self._loops, self._lowest, self._waited = state["patience"]


def outlook_of(trial: optuna.Trial) -> str | None:
    """Why `auto` prunes the trial, if it is the study's pruner and does."""
    if not isinstance(pruner := trial.study.pruner, OutlookPruner):
        return None
    return pruner.explain(trial.study, optuna_private.frozen(trial))


def _ask_pruner(trial: optuna.Trial, values: list[float]) -> str | None:
    """Why the trial is pruned, if it is."""
    pruner = trial.study.pruner
    if isinstance(pruner, OutlookPruner):
        return outlook_of(trial)
    if len(values) == 1 and trial.should_prune():
        return f"{type(pruner).__name__} judged {short(values[0])} not good enough"
    return None
