"""Calls a run's observers, in order."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from trialwatch._errors import OBSERVER_NOTE, Notice
from trialwatch._metrics.rows import Row
from trialwatch._metrics.values import HigherIsBetter, leaves
from trialwatch._run.observer import SETTINGS, Observer, checked_frequency

ObserverLike = Observer | Callable[[], Observer]
Kind = TypeVar("Kind", bound=Observer)


class Dispatch:
    """Every observer gets each hook even if another raises; the first error is raised after."""

    def __init__(self, given: Iterable[ObserverLike], defaults: Sequence[type[Observer]]) -> None:
        observers = [_instance(entry) for entry in given]
        observers += [
            kind() for kind in defaults if not any(isinstance(o, kind) for o in observers)
        ]
        self.observers = sorted(observers, key=lambda observer: -observer.priority)
        self.per_batch: list[tuple[Observer, int]] = []
        self._per_epoch: list[tuple[Observer, int, bool]] = []

    def subscribe(self) -> None:
        """Look up once who wants batches and epochs."""
        self.per_batch = [
            (observer, every)
            for observer in self.observers
            if (every := _wanted(observer, "batch"))
        ]
        self._per_epoch = [
            (observer, _wanted(observer, "epoch"), _overrides(observer, "value"))
            for observer in self.observers
        ]

    def find(self, kind: type[Kind]) -> Kind:
        return next(observer for observer in self.observers if isinstance(observer, kind))

    def call(self, hook: str, *arguments: Any) -> None:
        _call_all([o for o in self.observers if _overrides(o, hook)], hook, arguments)

    def new_trial(self, number: int, *arguments: Any) -> None:
        due = [o for o in self.observers if (n := _wanted(o, "trial")) and number % n == 0]
        _call_all(due, "on_new_trial", arguments)

    def new_batch(self, task: Any, step: int, input: Any, context: Any) -> None:
        due = [observer for observer, every in self.per_batch if step % every == 0]
        _call_all(due, "on_new_batch", (task, step, input, context))

    def new_epoch(
        self, task: Any, epoch: int, row: Row, after_hook: Callable[[Any, Row], None]
    ) -> None:
        errors: list[Exception] = []
        for observer, every, has_value in self._per_epoch:
            hook = "on_new_epoch"
            try:
                if every and (epoch + 1) % every == 0:
                    observer.on_new_epoch(task, epoch, row)
                    after_hook(task, row)
                if has_value:
                    hook = "value"
                    _join(task, row, observer.value() or {})
            except Exception as error:
                errors.append(_blamed(error, observer, hook))
        if errors:
            raise errors[0]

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
            elif not _overrides(observer, "state_dict") and _has_state(observer):
                warnings.warn(
                    f"The observer {name} has attributes but no state_dict/load_state_dict, so "
                    "whatever it had gathered is lost on resuming.",
                    Notice,
                    stacklevel=2,
                )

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


def _has_state(observer: Observer) -> bool:
    ours = type(observer).__module__.startswith("trialwatch.")
    return not ours and any(name not in SETTINGS for name in vars(observer))


def _call_all(observers: list[Observer], hook: str, arguments: tuple[Any, ...]) -> None:
    errors: list[Exception] = []
    for observer in observers:
        try:
            getattr(observer, hook)(*arguments)
        except Exception as error:
            errors.append(_blamed(error, observer, hook))
    if errors:
        raise errors[0]


def _blamed(error: Exception, observer: Observer, hook: str) -> Exception:
    error.add_note(f"{OBSERVER_NOTE}{type(observer).__name__}.{hook}")
    return error


def _join(task: Any, row: Row, values: Any) -> None:
    for name, value in values.items():
        if name in ("epoch", "step"):
            continue
        if isinstance(value, str):
            row[name] = value
            continue
        for key, scalar in leaves(name, value):
            row[key] = float(scalar)
            task._closing.logged.append(key)
            if isinstance(scalar, HigherIsBetter):
                task._maximize.setdefault(key, True)
