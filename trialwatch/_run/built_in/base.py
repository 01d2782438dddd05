"""What the built-in observers are offered beside their hooks' arguments."""

from typing import Any

from trialwatch._metrics.rows import Row
from trialwatch._run.observer import Observer
from trialwatch._run.reporting import ByEpoch, Report
from trialwatch._run.state import RunState


class BuiltIn(Observer):
    """It joins each run afresh, so it carries nothing between trials."""

    def join_run(self, task: Any, state: RunState, reporting: ByEpoch) -> None:
        self._run_state, self._reporting = state, reporting
        self._reset(task)

    def _reset(self, task: Any) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_run_state", "_reporting")}


class ReportReader(BuiltIn):
    """Gets each report at its own turn, whether the study reports by epoch or by step."""

    def on_new_epoch(self, task: Any, epoch: int, context: dict[str, Any]) -> None:
        if report := self._reporting.of_row(context if type(context) is Row else Row(context)):
            self.read_report(task, report)

    def read_report(self, task: Any, report: Report) -> None:
        raise NotImplementedError
