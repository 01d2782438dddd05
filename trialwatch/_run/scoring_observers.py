from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from trialwatch._run.metrics.rows import Row
from trialwatch._run.observer_base import ReportReader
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
            state.record.set(f"best/{key}", value)
            state.record.set(f"best_epoch/{key}", epoch)

    def _keep_at_best(self, row: Row) -> None:
        record, closing = self._run_state.record, self._run_state.closing
        kept = [key for key in closing.logged if math.isfinite(row.get(key, math.nan))]
        for key in self._at_best:
            if key not in kept:
                record.remove(f"at_best/{key}")
        for key in kept:
            record.set(f"at_best/{key}", row[key])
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
