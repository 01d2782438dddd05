"""Keeps the weights of the other epochs whose value a function may return.

A function may return its best accuracy while the study's metric is the loss. What it returns is
known only at its end, so its bytecode is asked what that is made of: a running best in a local
variable, or a logged key.
"""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from types import FrameType
from typing import Any, NamedTuple

from trialwatch._directions import usual_direction
from trialwatch._metrics.values import is_tensor
from trialwatch._run.introspection.bytecode import returned_words
from trialwatch._run.introspection.frames import read_locals
from trialwatch._run.stateful.snapshot import copied

States = dict[str, Any]
MOST_KEYS = 3  # each may cost a copy of the model
_OF_A_CURVE = ("best", "history", "max", "min", "mean", "sum")


class Candidate(NamedTuple):
    value: float
    epoch: int
    is_a_variable: bool  # else it is a logged key
    weights: States


class OtherBests:
    def __init__(self) -> None:
        self.candidates: dict[str, Candidate] = {}
        self._variables: dict[str, tuple[FrameType, str]] = {}
        self._latest: dict[str, float | None] = {}
        self._words: frozenset[str] = frozenset()

    @property
    def reads_the_curve(self) -> bool:
        """Whether the returned value is made from earlier epochs, and not from the last model."""
        return any(part in word for word in self._words for part in _OF_A_CURVE)

    def begin_loop(self, frames: list[FrameType]) -> None:
        """A running best is a number, or None, that is there before the loop and is returned."""
        self._variables = {}
        for frame in frames:
            words, variables = returned_words(frame.f_code), read_locals(frame)
            self._words |= words
            for name in words & variables.keys():
                if variables[name] is None or _number(variables[name]) is not None:
                    self._variables[f"{frame.f_code.co_name}.{name}"] = (frame, name)

    def note_the_variables(self) -> None:
        """As they stand before the first epoch, or after resuming."""
        self._latest = self._values_of_variables()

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
        before, self._latest = self._latest, self._values_of_variables()
        improved = {}
        for name, value in self._latest.items():
            if value is not None and math.isfinite(value) and value != before.get(name):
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
        self._variables = {}

    def state_dict(self) -> dict[str, Any]:
        return {name: tuple(candidate) for name, candidate in self.candidates.items()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.candidates = {name: Candidate(*parts) for name, parts in saved.items()}

    def _values_of_variables(self) -> dict[str, float | None]:
        variables = self._variables.items()
        return {path: _number(read_locals(frame).get(name)) for path, (frame, name) in variables}

    def _keys(self, logged: Mapping[str, float], maximize: Mapping[str, bool]) -> dict[str, bool]:
        """The logged keys that may be returned, each with whether higher is better."""
        if not self.reads_the_curve:
            return {}
        keys = [key for key in logged if not key.startswith("train")]
        named = [key for key in keys if {key, key.rpartition("/")[2]} & self._words]
        names_the_lead = any(key in self._words for key in maximize if key not in logged)
        has_a_variable = any(each.is_a_variable for each in self.candidates.values())
        chosen = named or ([] if names_the_lead or has_a_variable else keys)
        directions = {key: maximize.get(key, usual_direction(key)) for key in chosen}
        by_the_code = "min" not in self._words  # for a name that tells nothing
        return {
            key: by_the_code if is_up is None else is_up
            for key, is_up in list(directions.items())[:MOST_KEYS]
        }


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
