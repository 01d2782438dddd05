from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trialwatch._core import keys
from trialwatch._run.observer_base import ReportReader
from trialwatch._run.outcome_verdict import GO_ON, Verdict, prune, stop
from trialwatch._run.reporting import Report

if TYPE_CHECKING:
    from trialwatch._run.run import Run


class Pruning(ReportReader):
    """Reports the study's metric, and ends a trial that is pruned, diverged or out of patience."""

    priority = -20

    def begin_run(self, task: Run) -> None:
        self._latest: list[float] = []
        self._planned: int | None = None
        self._loops = 0  # patience starts afresh in each loop
        self._lowest, self._waited = math.inf, 0

    def on_new_epoch(self, task: Run, epoch: int, context: dict[str, Any]) -> None:
        state = self._run_state
        if state.goal.plain or not state.goal.metrics:
            return
        if end := state.planned_end():
            self._plan(self._reporting.planned_step(end))
        super().on_new_epoch(task, epoch, context)
        # By step too, a NaN ends the trial now, and not at the next report.
        state.ask(self._divergence(state.step, list(map(context.get, state.goal.metrics))))

    def read_report(self, task: Run, report: Report) -> None:
        self._run_state.ask(self._verdict(report))

    def _verdict(self, report: Report) -> Verdict:
        state, step, values = self._run_state, report.step, report.values
        verdict = self._divergence(step, values)
        if None in values or (trial := state.record.trial) is None:
            return verdict
        self._reporting.last_step = step
        if len(values) == 1:
            self._latest = values
            trial.report(values[0], step)
        else:  # Optuna's samplers break on a multi-objective trial with reports
            state.record.set_hidden(f"{keys.CURVE}{step}", values)
        if not verdict.prunes:
            verdict = self._patience(-values[0] if state.goal.maximize[0] else values[0])
        if report.last or step == self._planned or (verdict | state.asked) != GO_ON:
            return verdict
        verdict = state.judge(trial, values) if state.judge else GO_ON
        why = f"{state.at_step(step)}, {verdict.detail}"
        return replace(verdict, detail=why) if verdict.prunes else verdict

    def _plan(self, last_step: int) -> None:
        if last_step != self._planned:
            self._planned = last_step
            self._run_state.record.set_hidden(keys.LAST_STEP, last_step)

    def _divergence(self, step: int, values: list[Any]) -> Verdict:
        for metric, value in zip(self._run_state.goal.metrics, values, strict=True):
            skipped = value is None or (value != value and self._run_state.goal.skips_nan)
            if not skipped and not math.isfinite(value):
                return prune("diverged", f"{self._run_state.at_step(step)}, {metric} is {value}")
        return GO_ON

    def _patience(self, loss: float) -> Verdict:
        loops, patience = len(self._run_state.span_starts), self._run_state.goal.patience
        if loss < self._lowest or self._loops != loops:
            self._lowest, self._waited, self._loops = loss, 0, loops
        else:
            self._waited += 1
        return stop("patience") if patience and self._waited >= patience else GO_ON

    def state_dict(self) -> dict[str, Any]:
        return {
            "reports": self._latest,
            "window": (self._reporting.window.sums(), self._reporting.marked),
            "steps": (self._reporting.last_step, self._planned),
            "patience": (self._loops, self._lowest, self._waited),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        reporting, self._latest = self._reporting, state["reports"]
        reporting.clear()
        reporting.window.absorb(*state["window"][0])
        reporting.marked = state["window"][1]
        reporting.last_step, self._planned = state["steps"]
        self._loops, self._lowest, self._waited = state["patience"]
