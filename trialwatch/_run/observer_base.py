"""What the built-in observers are offered beside their hooks' arguments."""

import copy
import threading
from typing import Any, Self

from trialwatch._run.metrics.rows import Row
from trialwatch._run.observer import Observer
from trialwatch._run.reporting import ByEpoch, Report
from trialwatch._run.state import RunState

_JOINING = threading.Lock()


class BuiltIn(Observer):
    """It joins each run afresh, so it carries nothing between trials."""

    _run_state: RunState
    _reporting: ByEpoch
    _thread: int

    def join_run(self, state: RunState, reporting: ByEpoch) -> Self:
        """Return itself; or a copy, while a trial in another thread is using it."""
        with _JOINING:
            busy = hasattr(self, "_run_state") and not self._run_state.over
            joined = copy.copy(self) if busy and self._thread != threading.get_ident() else self
            vars(joined).update(_run_state=state, _reporting=reporting)
            vars(joined).update(_thread=threading.get_ident())
        return joined

    def rewound(self, task: Any) -> None:
        """The run has gone back to an earlier epoch."""

    def begin_run(self, task: Any) -> None:
        """A run begins."""

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_run_state", "_reporting")}


class ReportReader(BuiltIn):
    """Gets each report at its own turn, whether the study reports by epoch or by step."""

    def on_new_epoch(self, task: Any, epoch: int, context: dict[str, Any]) -> None:
        if report := self._reporting.of_row(context if type(context) is Row else Row(context)):
            self.read_report(task, report)

    def read_report(self, task: Any, report: Report) -> None:
        raise NotImplementedError
