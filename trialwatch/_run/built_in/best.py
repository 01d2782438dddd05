from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from trialwatch._metrics.rows import Row
from trialwatch._run.observer import BuiltIn

if TYPE_CHECKING:
    from trialwatch._run.run import Run


class Best(BuiltIn):
    """Keeps `best/…` and `best_epoch/…` for each key with a direction, and `at_best/…`."""

    priority = -10

    def _reset(self, task: Run) -> None:
        self._values = task._best
        self._epochs: dict[str, int] = {}
        self._at_best: list[str] = []
        self._lead: str | None = None  # the key that says which epoch is the best

    def on_new_epoch(self, task: Run, epoch: int, context: dict[str, Any]) -> None:
        row = context if isinstance(context, Row) else Row(context)
        metrics, seen = task._goal.metrics, set()
        for wanted, maximize in task._maximize.items():
            if (key := row.resolve(wanted)) is None or key in seen:
                continue
            seen.add(key)
            if self._lead is None and (not metrics or wanted == metrics[0]):
                self._lead = key
            if not (task._goal.report_every and key == self._lead):  # then its reports count
                self._consider(task, key, row[key], maximize, epoch, True)
        if self._lead is not None and self._epochs.get(self._lead) == epoch:
            self._keep_at_best(task, row)

    def _consider_report(self, task: Run, value: float, epoch: int, current: bool) -> None:
        self._lead = self._lead or task._goal.metrics[0].removesuffix("/mean")
        self._consider(task, self._lead, value, task._goal.maximize[0], epoch, current)
        if epoch < task._epoch and self._epochs.get(self._lead) == epoch:  # already closed
            self._keep_at_best(task, task._history[epoch])

    def _consider(
        self, task: Run, key: str, value: Any, maximize: bool, epoch: int, current: bool
    ) -> None:
        if isinstance(value, str) or not math.isfinite(value):
            return
        if key == self._lead and current:  # the weights are still those that scored this
            task._stateful.offer(-value if maximize else value)
        best = self._values.get(key)
        if best is None or (value > best if maximize else value < best):
            self._values[key], self._epochs[key] = value, epoch
            task._record.set(f"best/{key}", value)
            task._record.set(f"best_epoch/{key}", epoch)

    def _keep_at_best(self, task: Run, row: Row) -> None:
        kept = [key for key in task._closing.logged if math.isfinite(row.get(key, math.nan))]
        for key in self._at_best:
            if key not in kept:
                task._record.remove(f"at_best/{key}")
        for key in kept:
            task._record.set(f"at_best/{key}", row[key])
        # What was logged before the loop holds at every epoch, so it is never removed.
        self._at_best = [key for key in kept if key not in task._closing.defaults.by_key]

    def state_dict(self) -> dict[str, Any]:
        return {
            "values": dict(self._values),
            "epochs": dict(self._epochs),
            "at_best": list(self._at_best),
            "lead": self._lead,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._values.update(state["values"])
        self._epochs, self._at_best = dict(state["epochs"]), list(state["at_best"])
        self._lead = state["lead"]
