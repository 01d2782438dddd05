"""The base class of everything that watches a run.

class StopWhenSlow(trialwatch.Observer):
    def on_new_epoch(self, task, epoch, context):
        if context["time/epoch"] > 60:
            task.stop()
"""

from __future__ import annotations

import copy
import inspect
import threading
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, Self

from trialwatch._run.metrics.rows import Row
from trialwatch._run.reporting import ByEpoch, Report
from trialwatch._run.state import RunState

if TYPE_CHECKING:
    from optuna.trial import TrialState

    from trialwatch._run.run import Run

SETTINGS = ("frequency_new_trial", "frequency_new_epoch", "frequency_new_batch", "priority")


class Observer:
    """Override the hooks that you need; the others cost nothing.

    A frequency of N calls its hook every Nth time, and 0 never. A higher priority goes first.
    """

    frequency_new_trial: int = 1
    frequency_new_epoch: int = 1
    frequency_new_batch: int = 1
    priority: float = 0

    def __init__(
        self,
        *,
        frequency_new_trial: int | None = None,
        frequency_new_epoch: int | None = None,
        frequency_new_batch: int | None = None,
        priority: float | None = None,
    ) -> None:
        self.every(trial=frequency_new_trial, epoch=frequency_new_epoch, batch=frequency_new_batch)
        if priority is not None:
            self.priority = priority

    def __init_subclass__(cls, **options: Any) -> None:
        # Only so does a @dataclass take the four settings, as documented, with its own defaults.
        super().__init_subclass__(**options)
        fields = dict(inspect.get_annotations(cls))
        if not any("KW_ONLY" in str(kind) for kind in fields.values()):
            fields["_"] = KW_ONLY
        cls.__annotations__ = fields | {name: int for name in SETTINGS if name not in fields}

    def every(
        self, *, epoch: int | None = None, batch: int | None = None, trial: int | None = None
    ) -> Self:
        """Set the frequencies that are given, and return this observer."""
        for name, frequency in {"epoch": epoch, "batch": batch, "trial": trial}.items():
            if frequency is not None:
                object.__setattr__(self, f"frequency_new_{name}", frequency)
                checked_frequency(self, name)
        return self

    def on_new_trial(self, task: Run, step: int, parameters: dict[str, Any], uid: str) -> None:
        """Called first, and once a trial."""

    def on_start_train(self, task: Run, step: int) -> None:
        """Called before the first epoch."""

    def on_new_batch(self, task: Run, step: int, input: Any, context: Mapping[str, float]) -> None:
        """Called after a "train" batch."""

    def on_new_epoch(self, task: Run, epoch: int, context: dict[str, Any]) -> None:
        """Called when an epoch closes, with its row so far."""

    def on_end_train(self, task: Run, step: int) -> None:
        """Called after the last epoch, however the trial ends."""

    def on_end_trial(self, task: Run, state: TrialState, value: Any) -> None:
        """Called last."""

    def value(self) -> Mapping[str, Any]:
        """Keys that join every row."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What goes into the checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""


Metric = Observer


def checked_frequency(observer: Observer, name: str) -> int:
    frequency = getattr(observer, f"frequency_new_{name}")
    if isinstance(frequency, bool) or not isinstance(frequency, int) or frequency < 0:
        raise ValueError(
            f"{type(observer).__name__}: frequency_new_{name} must be a whole number "
            f"(N for every Nth time, 0 for never), not {frequency!r}."
        )
    return frequency


# What the built-in observers are offered beside their hooks' arguments.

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
