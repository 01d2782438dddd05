"""Keeps the weights of the other epochs whose value a function may return.

A function may return its best accuracy while the study's metric is the loss. What it returns is
known only at its end, so its bytecode is asked what that is made of: a running best in a variable,
or a logged key.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from types import FrameType
from typing import Any, NamedTuple

from trialwatch._core.libraries import is_users_class
from trialwatch._core.ranking_directions import usual_direction
from trialwatch._run.introspection import read_locals
from trialwatch._run.introspection_bytecode import returned_words
from trialwatch._run.metrics.rows_values import is_tensor
from trialwatch._run.stateful.snapshot import copied

States = dict[str, Any]
MOST_KEYS = 3  # each may cost a copy of the model


class Candidate(NamedTuple):
    value: float
    epoch: int
    is_a_variable: bool  # else it is a logged key
    weights: States


class OtherBests:
    def __init__(self) -> None:
        self.candidates: dict[str, Candidate] = {}
        self.reads_the_curve = False  # whether what is returned is made from earlier epochs
        self._frames: list[FrameType] = []
        self._lengths: dict[int, int] = {}  # of the lists that go into it, when first seen
        self._words: frozenset[str] = frozenset()  # that go into what is returned
        self._latest: dict[str, float | None] = {}  # each variable that may be a running best

    def begin_loop(self, frames: list[FrameType]) -> None:
        """Call this before the first epoch, or after resuming."""
        self._frames = frames
        self._words = self._words.union(*(returned_words(frame.f_code) for frame in frames))
        self.reads_the_curve |= not self._words.isdisjoint(["best", "history"])
        self._latest = dict(self._variables())

    def consider(
        self,
        epoch: int,
        logged: Mapping[str, float],
        lead_value: float | None,
        maximize: Mapping[str, bool],
        weights: Callable[[], States],
    ) -> None:
        """Keep this epoch's weights for each variable that has changed, and each key at its best.

        `logged` lacks the metric that `best.pt` follows anyway, whose best is `lead_value`.
        """
        improved = {}
        for name, value in self._variables():
            is_running = name in self._latest and value != self._latest[name]
            if is_running and value is not None and math.isfinite(value):
                self._latest[name], self.reads_the_curve = value, True
                self.candidates.pop(name, None)
                if lead_value is None or not stands_for(value, lead_value):
                    improved[name] = (value, True)
        for key, is_up in self._keys(logged, maximize).items():
            value, best = logged[key], self.candidates.get(key)
            is_better = best is None or (value > best.value if is_up else value < best.value)
            if math.isfinite(value) and is_better:
                improved[key] = (value, False)
        copy = copied(weights()) if improved else {}
        for name, (value, is_a_variable) in improved.items():
            self.candidates[name] = Candidate(value, epoch, is_a_variable, copy)

    def end_loop(self) -> None:
        self._frames = []

    def state_dict(self) -> dict[str, Any]:
        return {name: tuple(candidate) for name, candidate in self.candidates.items()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.candidates = {name: Candidate(*parts) for name, parts in saved.items()}

    def _variables(self) -> Iterator[tuple[str, float | None]]:
        """What goes into the returned value, such as `best`, `self.best` or `min(errors)`."""
        for frame in self._frames:
            words, variables = returned_words(frame.f_code), read_locals(frame)
            for name in words & variables.keys():
                path, value = f"{frame.f_code.co_name}.{name}", variables[name]
                yield path, self._as_a_number(value)
                if type(value) is not dict:
                    value = getattr(value, "__dict__", {}) if is_users_class(type(value)) else {}
                for key in words & value.keys():
                    yield f"{path}.{key}", self._as_a_number(value[key])

    def _as_a_number(self, value: Any) -> float | None:
        if type(value) is not list:
            return _number(value)
        self.reads_the_curve |= len(value) > self._lengths.setdefault(id(value), len(value))
        numbers = [number for item in value if (number := _number(item)) is not None]
        extremes = [choose for choose in (min, max) if choose.__name__ in self._words]
        return extremes[0](numbers) if numbers and len(extremes) == 1 else None

    def _keys(self, logged: Mapping[str, float], maximize: Mapping[str, bool]) -> dict[str, bool]:
        """The logged keys that may be returned, each with whether higher is better."""
        if self._words.isdisjoint(["best", "history", "min", "max"]):
            return {}
        keys = [key for key in logged if not key.startswith("train")]
        named = [key for key in keys if {key, key.rpartition("/")[2]} & self._words]
        directions = {key: maximize.get(key, usual_direction(key)) for key in named[:MOST_KEYS]}
        by_the_code = "min" not in self._words  # for a name that tells nothing
        return {key: by_the_code if up is None else up for key, up in directions.items()}


def stands_for(returned: float, logged: float) -> bool:
    """Whether a returned value is a logged one: as it is, turned round, or in per cent."""
    forms = (logged, -logged, 1 - logged, 100 * logged, 100 - logged, logged / 100)
    return any(math.isclose(returned, form, rel_tol=1e-6) for form in forms)


def _number(value: Any) -> float | None:
    kind = type(value)  # not isinstance, which would touch a value that was lost on resuming
    if kind is not bool and issubclass(kind, Real):
        return float(value)
    is_a_scalar = kind.__module__.startswith("torch") and is_tensor(value) and value.numel() == 1
    return float(value.item()) if is_a_scalar else None
