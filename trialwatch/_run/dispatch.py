"""Calls the hooks of a run's observers, in the order of their priorities.

Every observer gets each hook even if an earlier one raises, so that a failing observer does not
cost the trial its history. The first error is then raised, with a note that names its observer.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import optuna

from trialwatch._core.errors import OBSERVER_NOTE
from trialwatch._run.metrics.rows import Row
from trialwatch._run.observer import BuiltIn, Observer, ReportReader, checked_frequency
from trialwatch._run.outcome import prune
from trialwatch._run.reporting import Report, Reporter, add_observer_values, add_what_a_hook_metered
from trialwatch._run.state import RunState

# An observer, or what makes a fresh one for each run, such as its class.
ObserverLike = Observer | Callable[[], Observer]
Subclass = TypeVar("Subclass", bound=Observer)


class _EpochHooks(NamedTuple):
    """Which of an observer's methods are called when an epoch closes."""

    observer: Observer
    frequency: int  # of `on_new_epoch`; 0 for never
    has_value: bool


class ObserverList:
    """The observers of one run. The loop calls a method here, and that calls the hook of each."""

    def __init__(
        self,
        run: Any,
        state: RunState,
        reporter: Reporter,
        given: Iterable[ObserverLike],
        defaults: Sequence[type[Observer]],
    ) -> None:
        """Each class in `defaults` is added, unless one of the `given` is an instance of it."""
        self._run = run
        self._state = state
        attached = [
            observer.attach(state, reporter) if isinstance(observer, BuiltIn) else observer
            for observer in _instances(given, defaults)
        ]
        self.observers = sorted(attached, key=lambda observer: -observer.priority)
        for built_in in self._instances_of(BuiltIn):
            built_in.begin_run(run)

        # Worked out once, so that a hook which is not overridden costs nothing.
        self._batch_frequencies: list[tuple[Observer, int]] = []
        self._epoch_hooks: list[_EpochHooks] = []
        for observer in self.observers:
            batch_frequency = _frequency(observer, "batch")
            if batch_frequency:
                self._batch_frequencies.append((observer, batch_frequency))
            self._epoch_hooks.append(
                _EpochHooks(observer, _frequency(observer, "epoch"), _overrides(observer, "value"))
            )
        self.watch_batches = bool(self._batch_frequencies)

    def call(self, hook: str, *arguments: Any) -> None:
        """Call a hook that has no frequency, such as "on_end_train"."""
        overriding = [observer for observer in self.observers if _overrides(observer, hook)]
        self._call_each(overriding, hook, *arguments)

    def new_trial(self) -> None:
        run = self._run
        number = run.trial.number if run.trial else 0
        due = []
        for observer in self.observers:
            frequency = _frequency(observer, "trial")
            if frequency and number % frequency == 0:
                due.append(observer)
        self._call_each(due, "on_new_trial", run.step, run.params, run.uid)

    def new_batch(self, step: int, input: Any, context: Any) -> None:
        due = [observer for observer, frequency in self._batch_frequencies if step % frequency == 0]
        self._call_each(due, "on_new_batch", step, input, context)

    def new_report(self, report: Report) -> None:
        """Hand out a report that was made between two rows."""
        self._call_each(self._instances_of(ReportReader), "read_report", report)

    def new_epoch(self, epoch: int, row: Row) -> None:
        """Hand the row to each observer, and add what that one logs or gives as its `value()`.

        A `TrialPruned` becomes a request to the loop, so that the epoch is still stored whole.
        """
        errors: list[Exception] = []
        for observer, frequency, has_value in self._epoch_hooks:
            hook = "on_new_epoch"
            try:
                if frequency and (epoch + 1) % frequency == 0:
                    observer.on_new_epoch(self._run, epoch, row)
                    add_what_a_hook_metered(self._state, row)
                if has_value:
                    hook = "value"
                    add_observer_values(self._state, row, observer.value() or {})
            except optuna.TrialPruned as pruned:
                self._state.request(prune("pruned", str(pruned)))
            except Exception as error:
                _note_the_source(error, observer, hook)
                errors.append(error)
        if errors:
            raise errors[0]

    def state_dict(self) -> dict[str, Any]:
        """The states of the observers that have a `state_dict`, by the names of their classes."""
        return {
            name: observer.state_dict()
            for name, observer in self._by_name().items()
            if _overrides(observer, "state_dict")
        }

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for name, observer in self._by_name().items():
            if name in states:
                observer.load_state_dict(states[name])

    def rewind(self, states: dict[str, Any]) -> None:
        """Go back, within one attempt, to what `state_dict` gave."""
        self.load_state_dict(states)
        self._call_each(self._instances_of(BuiltIn), "on_rewind")

    def without_state_dict(self) -> dict[str, Observer]:
        """The user's observers that do not say by themselves what a checkpoint needs of them."""
        return {
            name: observer
            for name, observer in self._by_name().items()
            if not _overrides(observer, "state_dict")
            and not type(observer).__module__.startswith("trialwatch.")
        }

    def _call_each(self, observers: Sequence[Observer], hook: str, *arguments: Any) -> None:
        errors: list[Exception] = []
        for observer in observers:
            try:
                getattr(observer, hook)(self._run, *arguments)
            except Exception as error:
                _note_the_source(error, observer, hook)
                errors.append(error)
        if errors:
            # A real error must not hide behind a pruning.
            failures = [error for error in errors if not isinstance(error, optuna.TrialPruned)]
            raise failures[0] if failures else errors[0]

    def _instances_of(self, base: type[Subclass]) -> list[Subclass]:
        return [observer for observer in self.observers if isinstance(observer, base)]

    def _by_name(self) -> dict[str, Observer]:
        """The observers by the names of their classes. A second of one class is `Name#2`."""
        counts: Counter[str] = Counter()
        by_name = {}
        for observer in self.observers:
            name = type(observer).__name__
            counts[name] += 1
            if counts[name] > 1:
                name = f"{name}#{counts[name]}"
            by_name[name] = observer
        return by_name


def _instances(given: Iterable[ObserverLike], defaults: Sequence[type[Observer]]) -> list[Observer]:
    observers = [_instance(entry) for entry in given]
    missing = [
        default
        for default in defaults
        if not any(isinstance(observer, default) for observer in observers)
    ]
    return observers + [default() for default in missing]


def _instance(entry: ObserverLike) -> Observer:
    observer = entry() if callable(entry) and not isinstance(entry, Observer) else entry
    if not isinstance(observer, Observer):
        raise TypeError(f"{entry!r} is not an observer: subclass trialwatch.Observer.")
    return observer


def _overrides(observer: Observer, method: str) -> bool:
    """Whether the observer's class, or the instance itself, has replaced one of `Observer`'s."""
    function = getattr(getattr(observer, method), "__func__", None)
    return function is not getattr(Observer, method)


def _frequency(observer: Observer, unit: str) -> int:
    """How often the observer wants its hook for a "trial", "epoch" or "batch"; 0 for never."""
    return checked_frequency(observer, unit) if _overrides(observer, f"on_new_{unit}") else 0


def _note_the_source(error: Exception, observer: Observer, hook: str) -> None:
    error.add_note(f"{OBSERVER_NOTE}{type(observer).__name__}.{hook}")
