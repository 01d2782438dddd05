"""The base classes of everything that watches a run.

    class StopWhenSlow(trialwatch.Observer):
        def on_new_epoch(self, task, epoch, context):
            if context["time/epoch"] > 60:
                task.stop()

`Observer` is for users. `BuiltIn` and `ReportReader` are for trialwatch's own observers, which also
see the run's state. `dispatch.py` calls them all.
"""

from __future__ import annotations

import copy
import inspect
import threading
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, Self

from trialwatch._run.metrics.rows import Row
from trialwatch._run.reporting import Report, Reporter
from trialwatch._run.state import RunState

if TYPE_CHECKING:
    from optuna.trial import TrialState

    from trialwatch._run.run import Run

# The keyword arguments that every observer takes.
OBSERVER_SETTINGS = (
    "frequency_new_trial",
    "frequency_new_epoch",
    "frequency_new_batch",
    "priority",
)


class Observer:
    """Watches a run. Override the hooks that you need; the others cost nothing.

    Each hook gets the `Run` as `task`. An error in a hook fails the trial, and raising
    `optuna.TrialPruned` prunes it. Under several ranks, only rank 0 has observers.

    A frequency of N calls its hook every Nth time, and 0 never. An observer with a higher
    `priority` is called earlier. Set these four as class attributes or as keyword arguments.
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
        """Annotate the four settings in each subclass, as keyword-only fields.

        A `@dataclass` writes its own `__init__` from its annotations. Only so does it take the
        settings too, with the subclass's own defaults.
        """
        super().__init_subclass__(**options)
        annotations = dict(inspect.get_annotations(cls))
        has_the_marker = any("KW_ONLY" in str(annotation) for annotation in annotations.values())
        if not has_the_marker:
            annotations["_"] = KW_ONLY
        for name in OBSERVER_SETTINGS:
            annotations.setdefault(name, int)
        cls.__annotations__ = annotations

    def every(
        self, *, epoch: int | None = None, batch: int | None = None, trial: int | None = None
    ) -> Self:
        """Set the frequencies that are given, and return this observer.

        For example, `Progress().every(epoch=10)` writes a line for every tenth epoch.
        """
        for unit, frequency in {"epoch": epoch, "batch": batch, "trial": trial}.items():
            if frequency is not None:
                # A subclass may be a frozen dataclass.
                object.__setattr__(self, f"frequency_new_{unit}", frequency)
                checked_frequency(self, unit)
        return self

    def on_new_trial(self, task: Run, step: int, parameters: dict[str, Any], uid: str) -> None:
        """Called first, and once a trial: not again when the trial resumes."""

    def on_start_train(self, task: Run, step: int) -> None:
        """Called before the first epoch, but not on resuming from a checkpoint."""

    def on_new_batch(self, task: Run, step: int, input: Any, context: Mapping[str, float]) -> None:
        """Called after a "train" batch, with `step` counted from 1.

        `context` has the batch's values by key, and reading one waits for its device. `input` is
        the `size` given to `run.batch`, if that was a tensor or an array.
        """

    def on_new_epoch(self, task: Run, epoch: int, context: dict[str, Any]) -> None:
        """Called when an epoch closes. `context` is its row, as earlier observers have left it."""

    def on_end_train(self, task: Run, step: int) -> None:
        """Called after the last epoch, however the trial ends."""

    def on_end_trial(self, task: Run, state: TrialState, value: Any) -> None:
        """Called last. A trial that is only interrupted has not ended, and gets no such call."""

    def value(self) -> Mapping[str, Any]:
        """Return keys to add to every row, at this observer's turn. A study can optimise them."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint is to keep of this observer.

        Without an override, the observer's attributes are saved as a function's variables are.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave, when the trial resumes."""


Metric = Observer  # a second public name, for an observer whose purpose is its `value()`


def checked_frequency(observer: Observer, unit: str) -> int:
    """The observer's frequency for a "trial", "epoch" or "batch". Raises unless it is valid."""
    frequency = getattr(observer, f"frequency_new_{unit}")
    if isinstance(frequency, bool) or not isinstance(frequency, int) or frequency < 0:
        raise ValueError(
            f"{type(observer).__name__}: frequency_new_{unit} must be a whole number "
            f"(N for every Nth time, 0 for never), not {frequency!r}."
        )
    return frequency


_ATTACHING = threading.Lock()  # Optuna's `n_jobs` runs trials in threads, with the same observers


class BuiltIn(Observer):
    """One of trialwatch's own observers, which has the run's state beside its hooks' arguments.

    One instance may serve many trials. It is attached to each run in turn, and resets itself in
    `begin_run`, so that it carries nothing from one to the next.
    """

    _run_state: RunState
    _reporter: Reporter
    _thread: int

    def attach(self, state: RunState, reporter: Reporter) -> Self:
        """Return this observer, attached to a run; or a copy, while another thread is using it."""
        thread = threading.get_ident()
        with _ATTACHING:
            is_in_use = hasattr(self, "_run_state") and not self._run_state.has_ended
            attached = copy.copy(self) if is_in_use and self._thread != thread else self
            # A subclass may be a frozen dataclass.
            vars(attached).update(_run_state=state, _reporter=reporter, _thread=thread)
        return attached

    def begin_run(self, task: Any) -> None:
        """Called before any hook, in every attempt at a trial."""

    def on_rewind(self, task: Any) -> None:
        """Called when a framework has started its loop again, which undoes that loop's epochs."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle leaves the run behind."""
        of_the_run = ("_run_state", "_reporter")
        return {name: value for name, value in vars(self).items() if name not in of_the_run}


class ReportReader(BuiltIn):
    """An observer that gets each report, whether the study reports by epoch or by step.

    An epoch's report is made at the reader's own turn, and so has what earlier observers added.
    """

    def on_new_epoch(self, task: Any, epoch: int, context: dict[str, Any]) -> None:
        row = context if type(context) is Row else Row(context)
        report = self._reporter.report_of_row(row)
        if report is not None:
            self.read_report(task, report)

    def read_report(self, task: Any, report: Report) -> None:
        """Called with each report: as its epoch closes, or under `report_every` after its batch."""
        raise NotImplementedError
