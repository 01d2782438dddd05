"""Calls a run's observers, in order."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import optuna

from trialwatch._core.errors import OBSERVER_NOTE
from trialwatch._run.metrics.rows import Row
from trialwatch._run.observer import BuiltIn, Observer, ReportReader, checked_frequency
from trialwatch._run.outcome import prune
from trialwatch._run.reporting import ByEpoch, Report
from trialwatch._run.state import RunState, join_values, join_what_a_hook_metered

ObserverLike = Observer | Callable[[], Observer]


class ObserverList:
    """Every observer gets each hook even if another raises; the first error is raised after."""

    def __init__(
        self,
        task: Any,
        state: RunState,
        reporting: ByEpoch,
        given: Iterable[ObserverLike],
        defaults: Sequence[type[Observer]],
    ) -> None:
        self._task, self._state = task, state
        every = [_instance(entry) for entry in given]
        every += [kind() for kind in defaults if not any(isinstance(o, kind) for o in every)]
        every = [o.join_run(state, reporting) if isinstance(o, BuiltIn) else o for o in every]
        self.observers = sorted(every, key=lambda observer: -observer.priority)
        for observer in self.observers:
            if isinstance(observer, BuiltIn):
                observer.begin_run(task)
        self.per_batch = [(o, n) for o in self.observers if (n := _wanted(o, "batch"))]
        self._per_epoch = [(o, _wanted(o, "epoch"), _overrides(o, "value")) for o in self.observers]

    def call(self, hook: str, *arguments: Any) -> None:
        self._call_all([o for o in self.observers if _overrides(o, hook)], hook, *arguments)

    def new_trial(self) -> None:
        task = self._task
        number = task.trial.number if task.trial else 0
        due = [o for o in self.observers if (n := _wanted(o, "trial")) and number % n == 0]
        self._call_all(due, "on_new_trial", task.step, task.params, task.uid)

    def new_batch(self, step: int, input: Any, context: Any) -> None:
        due = [observer for observer, every in self.per_batch if step % every == 0]
        self._call_all(due, "on_new_batch", step, input, context)

    def report(self, report: Report) -> None:
        readers = [observer for observer in self.observers if isinstance(observer, ReportReader)]
        self._call_all(readers, "read_report", report)

    def new_epoch(self, epoch: int, row: Row) -> None:
        errors: list[Exception] = []
        for observer, every, has_value in self._per_epoch:
            hook = "on_new_epoch"
            try:
                if every and (epoch + 1) % every == 0:
                    observer.on_new_epoch(self._task, epoch, row)
                    join_what_a_hook_metered(self._state, row)
                if has_value:
                    hook = "value"
                    join_values(self._state, row, observer.value() or {})
            except optuna.TrialPruned as pruned:
                self._state.ask(prune("pruned", str(pruned)))
            except Exception as error:
                errors.append(_blamed(error, observer, hook))
        if errors:
            raise errors[0]

    def rewind(self, states: dict[str, Any]) -> None:
        """Go back, within one attempt, to what `state_dict` gave."""
        for name in states:
            self._named()[name].load_state_dict(states[name])
        self._call_all([o for o in self.observers if isinstance(o, BuiltIn)], "rewound")

    def state_dict(self) -> dict[str, Any]:
        return {
            name: observer.state_dict()
            for name, observer in self._named().items()
            if _overrides(observer, "state_dict")
        }

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for name, observer in self._named().items():
            if name in states:
                observer.load_state_dict(states[name])

    def without_state_dict(self) -> dict[str, Observer]:
        """The user's observers that do not say by themselves what a checkpoint needs of them."""
        return {
            name: observer
            for name, observer in self._named().items()
            if not _overrides(observer, "state_dict")
            and not type(observer).__module__.startswith("trialwatch.")
        }

    def _call_all(self, observers: Sequence[Observer], hook: str, *arguments: Any) -> None:
        errors: list[Exception] = []
        for observer in observers:
            try:
                getattr(observer, hook)(self._task, *arguments)
            except Exception as error:
                errors.append(_blamed(error, observer, hook))
        if errors:  # a real error must not hide behind a pruning
            raise min(errors, key=lambda error: isinstance(error, optuna.TrialPruned))

    def _named(self) -> dict[str, Observer]:
        seen: Counter[str] = Counter()
        named = {}
        for observer in self.observers:
            name = type(observer).__name__
            seen[name] += 1
            named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = observer
        return named


def _instance(entry: ObserverLike) -> Observer:
    observer = entry() if callable(entry) and not isinstance(entry, Observer) else entry
    if not isinstance(observer, Observer):
        raise TypeError(f"{entry!r} is not an observer: subclass trialwatch.Observer.")
    return observer


def _overrides(observer: Observer, method: str) -> bool:
    return getattr(getattr(observer, method), "__func__", None) is not getattr(Observer, method)


def _wanted(observer: Observer, what: str) -> int:
    return checked_frequency(observer, what) if _overrides(observer, f"on_new_{what}") else 0


def _blamed(error: Exception, observer: Observer, hook: str) -> Exception:
    error.add_note(f"{OBSERVER_NOTE}{type(observer).__name__}.{hook}")
    return error
