"""The three kinds of parameter: a range, choices, and a constant."""

import copy
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass
from decimal import Decimal
from functools import cached_property
from itertools import compress
from types import SimpleNamespace
from typing import Any

import numpy as np
from optuna import Trial
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from trialwatch._core import optuna_private
from trialwatch._core.masking import masked, remember_secrets
from trialwatch._core.optuna_private import Adjust
from trialwatch._core.secrets import MASK
from trialwatch._core.serialization import as_text


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool
    step: float | None  # whole numbers always have one
    whole: bool
    typed: bool = field(default=True, compare=False)  # whether `whole` was said, or inferred

    @property
    def is_whole_by_spelling(self) -> bool:
        """Whether it is of whole numbers only because its bounds were written with no point."""
        return self.whole and not self.typed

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

    def draw(self, trial: Trial, name: str, steer: Adjust) -> float:
        def adjust(*proposal: Any) -> float:
            return self.on_a_step(steer(*proposal))

        return self.stored(optuna_private.suggest(trial, name, self.distribution(), adjust))

    def on_a_step(self, value: float) -> float:
        """As it was written: 0.3, where a sampler adds up to 0.30000000000000004."""
        if not self.step or not self.size:
            return value
        return self.at(min(max(round((value - self.low) / self.step), 0), self.size - 1))

    def distribution(self) -> BaseDistribution:
        step = None if self.log else self.step  # Optuna's log scales have no steps
        if self.whole:
            return IntDistribution(int(self.low), int(self.high), self.log, int(step or 1))
        return FloatDistribution(self.low, self.high, self.log, step)

    def written(self) -> dict[str, Any]:
        form = {"type": "int" if self.whole else "float", "low": self.low, "high": self.high}
        step = None if self.whole and self.step == 1 else self.step
        return form | ({"log": True} if self.log else {}) | ({"step": step} if step else {})


class Choices:
    def __init__(self, values: Sequence[Any], name: str = "") -> None:
        """`name` is the parameter's. It may show that the choices are secrets."""
        self.values, self.size, self._name = list(values), len(values), name
        texts = [as_text(value, name) for value in values]
        self._written = list(values)
        for index, text in enumerate(texts if len(set(texts)) < self.size else ()):
            if text in texts[:index]:  # objects that look alike, such as two lambdas
                self._written[index] = f"{text.strip(chr(34))} #{index}"
                texts[index] = as_text(self._written[index])
        self._identities = {id(value): index for index, value in enumerate(self.values)}
        self._indexes = {text: index for index, text in enumerate(texts)}
        is_label = [_is_scalar(value) and masked(value, name) == value for value in values]
        seen = Counter(compress(values, is_label))
        # Optuna finds a choice by ==, so those that are equal in Python are stored as text.
        self.labels = [
            value if as_it_is and seen[value] == 1 else text
            for value, text, as_it_is in zip(values, texts, is_label, strict=True)
        ]
        if len(set(self.labels)) < self.size:  # such as "1" beside 1 and 1.0
            self.labels = list(texts)
        self.by_label = dict(zip(self.labels, self.values, strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return Choices, (self.values, self._name)  # the identities are those of this process

    def at(self, index: int) -> Any:
        return self.values[index]

    def index(self, value: Any) -> int | None:
        index = self._identities.get(id(value))
        if index is None:
            text = as_text(value, self._name)
            is_ambiguous = MASK in text and value in self.values  # secrets all look alike
            index = self.values.index(value) if is_ambiguous else self._indexes.get(text)
        if index is None and not isinstance(value, bool):  # 1 for 1.0, or keys in another order
            equal = [i for i, v in enumerate(self.values) if is_equal(v, value)]
            index = equal[0] if len(equal) == 1 else None
        return index

    def stored(self, value: Any) -> Any:
        index = self.index(value)
        assert index is not None
        return self.labels[index]

    def draw(self, trial: Trial, name: str, steer: Adjust) -> Any:
        return self.by_label[optuna_private.suggest(trial, name, self.distribution(), steer)]

    def distribution(self) -> BaseDistribution:
        return CategoricalDistribution(self.labels)

    def written(self) -> dict[str, Any]:
        return {"choices": self._written}


@dataclass(frozen=True)
class Constant:
    value: Any
    size = 1

    def at(self, index: int) -> Any:
        return self.value

    def index(self, value: Any) -> int | None:
        return 0 if as_text(value) == as_text(self.value) else None

    def draw(self, trial: Trial, name: str, steer: Adjust) -> Any:
        return self.value

    def written(self) -> dict[str, Any]:
        return {"value": self.value}


Parameter = Range | Choices | Constant


def suggested(
    trial: Trial, name: str, kind: BaseDistribution, steer: Adjust = lambda *proposal: proposal[-1]
) -> Any:
    """The function's own `suggest_*`. Choices that hold a secret are stored by masked labels."""
    if isinstance(kind, CategoricalDistribution):
        remember_secrets(kind.choices, name)
        if masked(kind.choices, name) != kind.choices:
            return Choices(kind.choices, name).draw(trial, name, steer)
    return optuna_private.suggest(trial, name, kind, steer)


def values_of(parameter: Parameter) -> Iterator[Any]:
    return (parameter.at(index) for index in range(parameter.size or 0))


def is_equal(choice: Any, value: Any) -> bool:
    """An array answers == item by item, and True would be 1."""
    return type(choice) is not bool and (choice == value) is True


def _is_scalar(value: Any) -> bool:
    return value is None or (type(value) in (bool, int, float, str) and value == value)


def ordinary(value: Any) -> Any:
    """With NumPy's numbers, and the like, as the Python numbers that they read as."""
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, np.generic):
        return float(str(value)) if isinstance(value, np.floating) else value.item()
    if type(value) is dict:
        return {ordinary(key): ordinary(inner) for key, inner in value.items()}
    return type(value)(map(ordinary, value)) if type(value) in (list, tuple) else value


def own_copy(value: Any) -> Any:
    """A trial that changes its list must not change the next trial's, or what is stored."""
    containers = (list, dict, tuple, set, np.ndarray, Namespace, SimpleNamespace)
    if isinstance(value, containers) or is_dataclass(value):
        with suppress(TypeError, RuntimeError):  # it holds an open file, or the like
            return copy.deepcopy(value)
    return value
