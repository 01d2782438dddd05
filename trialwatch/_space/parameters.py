"""The three kinds of parameter: a range, choices, and a constant."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

from optuna import Trial
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from trialwatch._stored_text import as_text


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool
    step: float | None  # whole numbers always have one
    whole: bool

    @cached_property
    def size(self) -> int | None:
        if self.step is None:
            return 1 if self.low == self.high else None
        return int((Decimal(str(self.high)) - Decimal(str(self.low))) / Decimal(str(self.step))) + 1

    def at(self, index: int) -> float:
        if self.whole:
            return int(self.low) + index * int(self.step or 0)
        return float(Decimal(str(self.low)) + index * Decimal(str(self.step or 0)))

    def index(self, value: Any) -> int | None:
        """The value's place among the steps, if it is on one."""
        if self.size is None or not self.spans(value):
            return None
        index = round((value - self.low) / (self.step or 1))
        return index if abs(self.at(index) - value) <= 1e-8 * (self.step or 0) else None

    def spans(self, value: Any) -> bool:
        slack = 1e-8 * (self.step or 0)
        return type(value) in (int, float) and self.low - slack <= value <= self.high + slack

    def stored(self, value: Any) -> float:
        return int(value) if self.whole else float(value)

    def draw(self, trial: Trial, name: str) -> float:
        if self.whole:
            low, high, step = int(self.low), int(self.high), int(self.step or 1)
            return trial.suggest_int(name, low, high, step=step, log=self.log)
        return float(trial.suggest_float(name, self.low, self.high, step=self.step, log=self.log))

    def distribution(self) -> BaseDistribution:
        if self.whole:
            return IntDistribution(int(self.low), int(self.high), self.log, int(self.step or 1))
        return FloatDistribution(self.low, self.high, self.log, self.step)

    def written(self) -> dict[str, Any]:
        form = {"type": "int" if self.whole else "float", "low": self.low, "high": self.high}
        step = None if self.whole and self.step == 1 else self.step
        return form | ({"log": True} if self.log else {}) | ({"step": step} if step else {})


class Choices:
    def __init__(self, values: Sequence[Any]) -> None:
        self.values, self.size = list(values), len(values)
        texts = [as_text(value) for value in values]
        self._indexes = {text: index for index, text in enumerate(texts)}
        seen = Counter(filter(_is_scalar, values))
        # Optuna finds a choice by ==, so those that are equal in Python are stored as text.
        self.labels = [
            value if _is_scalar(value) and seen[value] == 1 else text
            for value, text in zip(values, texts, strict=True)
        ]
        if len(set(self.labels)) < self.size:  # such as "1" beside 1 and 1.0
            self.labels = list(texts)
        self.by_label = dict(zip(self.labels, self.values, strict=True))

    def at(self, index: int) -> Any:
        return self.values[index]

    def index(self, value: Any) -> int | None:
        index = self._indexes.get(as_text(value))
        if index is None and not isinstance(value, bool):  # 1 for 1.0, or keys in another order
            equal = [i for i, v in enumerate(self.values) if v == value and type(v) is not bool]
            index = equal[0] if len(equal) == 1 else None
        return index

    def stored(self, value: Any) -> Any:
        index = self.index(value)
        assert index is not None
        return self.labels[index]

    def draw(self, trial: Trial, name: str) -> Any:
        return own_copy(self.by_label[trial.suggest_categorical(name, self.labels)])

    def distribution(self) -> BaseDistribution:
        return CategoricalDistribution(self.labels)

    def written(self) -> dict[str, Any]:
        return {"choices": self.values}


@dataclass(frozen=True)
class Constant:
    value: Any
    size = 1

    def at(self, index: int) -> Any:
        return self.value

    def index(self, value: Any) -> int | None:
        return 0 if as_text(value) == as_text(self.value) else None

    def draw(self, trial: Trial, name: str) -> Any:
        return own_copy(self.value)

    def written(self) -> dict[str, Any]:
        return {"value": self.value}


Parameter = Range | Choices | Constant


def values_of(parameter: Parameter) -> Iterator[Any]:
    return (parameter.at(index) for index in range(parameter.size or 0))


def _is_scalar(value: Any) -> bool:
    return value is None or (type(value) in (bool, int, float, str) and value == value)


def own_copy(value: Any) -> Any:
    """A trial that changes its list must not change the next trial's."""
    return copy.deepcopy(value) if isinstance(value, (list, dict)) else value
