from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trialwatch._core import keys
from trialwatch._run.metrics.rows import Row
from trialwatch._run.observer import ReportReader
from trialwatch._run.outcome import GO_ON, Decision, prune, stop
from trialwatch._run.reporting import Report

if TYPE_CHECKING:
    from trialwatch._run.run import Run


class Best(ReportReader):
    """Keeps `best/…` and `best_epoch/…` for each key with a direction, and `at_best/…`."""

    priority = -10

    def begin_run(self, task: Run) -> None:
        self._epochs = self._run_state.best_epochs
        self._at_best: list[str] = []

    def on_new_epoch(self, task: Run, epoch: int, context: dict[str, Any]) -> None:
        state, row = self._run_state, context if isinstance(context, Row) else Row(context)
        reported = row.resolve(state.goal.metrics[0]) if state.goal.metrics else None
        state.lead, seen = state.lead or reported, {None, reported}
        super().on_new_epoch(task, epoch, row)
        for wanted, maximize in state.maximize.items():
            if (key := row.resolve(wanted)) not in seen and key:
                seen.add(key)
                state.lead = state.lead or (None if state.goal.metrics else key)
                self._consider(key, row[key], maximize, epoch)
        if state.lead is not None and self._epochs.get(state.lead) == epoch:
            self._keep_at_best(row)

    def read_report(self, task: Run, report: Report) -> None:
        state, value, epoch = self._run_state, report.values[0], report.epoch
        if value is not None:
            state.lead = state.lead or state.goal.metrics[0].removesuffix("/mean")
            self._consider(state.lead, value, state.goal.maximize[0], epoch, report.current)
            if epoch < state.epoch and self._epochs.get(state.lead) == epoch:  # already closed
                self._keep_at_best(state.history[epoch])

    def _consider(
        self, key: str, value: Any, maximize: bool, epoch: int, current: bool = True
    ) -> None:
        state = self._run_state
        if isinstance(value, str) or not math.isfinite(value):
            return
        if key == state.lead and current:
            state.stateful.offer(-value if maximize else value)
        best = state.best.get(key)
        if best is None or (value > best if maximize else value < best):
            state.best[key], self._epochs[key] = value, epoch
            state.record.set_user_attr(f"best/{key}", value)
            state.record.set_user_attr(f"best_epoch/{key}", epoch)

    def _keep_at_best(self, row: Row) -> None:
        record, closing = self._run_state.record, self._run_state.closing
        kept = [key for key in closing.logged if math.isfinite(row.get(key, math.nan))]
        for key in self._at_best:
            if key not in kept:
                record.remove_user_attr(f"at_best/{key}")
        for key in kept:
            record.set_user_attr(f"at_best/{key}", row[key])
        # What was logged before the loop holds at every epoch, so it is never removed.
        self._at_best = [key for key in kept if key not in closing.defaults.by_key]

    def state_dict(self) -> dict[str, Any]:
        return {
            "values": dict(self._run_state.best),
            "epochs": dict(self._epochs),
            "at_best": list(self._at_best),
            "lead": self._run_state.lead,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._run_state.best = dict(state["values"])
        self._epochs = self._run_state.best_epochs = dict(state["epochs"])
        self._at_best, self._run_state.lead = list(state["at_best"]), state["lead"]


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
        if state.goal.is_optuna_style or not state.goal.metrics:
            return
        if end := state.planned_end():
            self._plan(self._reporting.planned_step(end))
        super().on_new_epoch(task, epoch, context)
        # By step too, a NaN ends the trial now, and not at the next report.
        state.ask(self._divergence(state.step, list(map(context.get, state.goal.metrics))))

    def read_report(self, task: Run, report: Report) -> None:
        self._run_state.ask(self._decision(report))

    def _decision(self, report: Report) -> Decision:
        state, step, values = self._run_state, report.step, report.values
        decision = self._divergence(step, values)
        if None in values or (trial := state.record.trial) is None:
            return decision
        self._reporting.last_step = step
        if len(values) == 1:
            self._latest = values
            trial.report(values[0], step)
        else:  # Optuna's samplers break on a multi-objective trial with reports
            state.record.set_system_attr(f"{keys.CURVE}{step}", values)
        if not decision.prunes:
            decision = self._patience(-values[0] if state.goal.maximize[0] else values[0])
        if decision != GO_ON or state.judge is None or not self._may_be_pruned(report):
            return decision
        decision = state.judge(trial, values)
        if not decision.prunes:
            return decision
        if not self._may_be_pruned(report):  # a program has trained on while the pruner thought
            return GO_ON
        return replace(decision, detail=f"{state.at_step(step)}, {decision.detail}")

    def _may_be_pruned(self, report: Report) -> bool:
        """Whether the study's pruner may stop the trial at this report. Only this decides that.

        It may not where that would save no training, or where the trial is ending anyway.
        Divergence, constraints and `trialwatch stop` end a trial whatever this says.
        """
        state = self._run_state
        is_the_last_report = report.last or report.step == self._planned
        is_ending = state.asked != GO_ON
        return not (is_the_last_report or is_ending or state.has_finished_training())

    def _plan(self, last_step: int) -> None:
        if last_step != self._planned:
            self._planned = last_step
            self._run_state.record.set_system_attr(keys.LAST_STEP, last_step)

    def _divergence(self, step: int, values: list[Any]) -> Decision:
        for metric, value in zip(self._run_state.goal.metrics, values, strict=True):
            skipped = value is None or (value != value and self._run_state.goal.skips_nan)
            if not skipped and not math.isfinite(value):
                return prune("diverged", f"{self._run_state.at_step(step)}, {metric} is {value}")
        return GO_ON

    def _patience(self, loss: float) -> Decision:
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
