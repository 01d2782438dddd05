"""The three kinds of parameter in a search space: `Range`, `Choices` and `Constant`.

They share these members, through which a `Space` treats them alike:

    size                       How many values the parameter has. None for a continuous range.
    at(index)                  The value at an index, from 0 to `size - 1`.
    index(value)               The index of a value, or None if the parameter never takes it.
    draw(trial, name, adjust)  The value for a trial, drawn through Optuna.
    written()                  The parameter in the long form of a study file.

A `Range` and `Choices` also give their Optuna `distribution()`, and a value as it is `stored`.
"""

import copy
import math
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
from trialwatch._core.names import with_public_names
from trialwatch._core.optuna_private import Adjust
from trialwatch._core.secrets import MASK
from trialwatch._core.serialization import as_text

# The fraction of a step by which a value may miss it through rounding. Optuna allows the same.
STEP_TOLERANCE = 1e-8


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, both included: all of them, or those on a `step`."""

    low: float
    high: float
    log: bool
    step: float | None  # a range of integers always has one
    is_int: bool  # whether the values are integers
    # Whether it is of integers only because its bounds were written with no decimal point.
    is_whole_by_spelling: bool = field(default=False, compare=False)

    @cached_property
    def size(self) -> int | None:
        if self.step is None:
            return 1 if self.low == self.high else None
        length = _decimal(self.high) - _decimal(self.low)
        if not self.is_int:  # `high` may miss the last step by rounding, as a multiple of pi does
            length += _decimal(self._tolerance)
        return int(length / _decimal(self.step)) + 1

    def at(self, index: int) -> float:
        step = self.step or 0
        if self.is_int:
            return int(self.low) + index * int(step)
        value = float(_decimal(self.low) + index * _decimal(step))
        is_the_end = index > 0 and abs(value - self.high) <= self._tolerance
        return self.high if is_the_end else value

    def index(self, value: Any) -> int | None:
        """The value's place among the steps, if it is on one."""
        if self.size is None or not self.spans(value):
            return None
        index = round((value - self.low) / (self.step or 1))
        return index if abs(self.at(index) - value) <= self._tolerance else None

    def spans(self, value: Any) -> bool:
        """Whether the value is a number within the bounds, on a step or not."""
        if type(value) not in (int, float):
            return False
        tolerance = self._tolerance
        return bool(self.low - tolerance <= value <= self.high + tolerance)

    def on_a_step(self, value: float) -> float:
        """The nearest step, as it is written: 0.3, where a sampler gives 0.30000000000000004."""
        if not self.step or not self.size:
            return value
        nearest = round((value - self.low) / self.step)
        return self.at(min(max(nearest, 0), self.size - 1))

    def stored(self, value: Any) -> float:
        return int(value) if self.is_int else float(value)

    def draw(self, trial: Trial, name: str, adjust: Adjust) -> float:
        def adjust_and_round(name: str, distribution: BaseDistribution, proposal: Any) -> float:
            return self.on_a_step(adjust(name, distribution, proposal))

        value = optuna_private.suggest(trial, name, self.distribution(), adjust_and_round)
        return self.stored(value)

    def distribution(self) -> BaseDistribution:
        # Where Optuna is not told the step, `draw` rounds. Its log scales have no steps, and it
        # drops a last step that misses `high` by rounding.
        step = self.step if self._ends_exactly_on_a_step and not self.log else None
        if self.is_int:
            return IntDistribution(int(self.low), int(self.high), self.log, int(step or 1))
        return FloatDistribution(self.low, self.high, self.log, step)

    def written(self) -> dict[str, Any]:
        form = {"type": "int" if self.is_int else "float", "low": self.low, "high": self.high}
        if self.log:
            form["log"] = True
        has_default_step = self.is_int and self.step == 1
        if self.step and not has_default_step:
            form["step"] = self.step
        return form

    @property
    def _ends_exactly_on_a_step(self) -> bool:
        if self.is_int or not self.step:
            return True
        return (_decimal(self.high) - _decimal(self.low)) % _decimal(self.step) == 0

    @property
    def _tolerance(self) -> float:
        return STEP_TOLERANCE * (self.step or 0)


def _decimal(number: float) -> Decimal:
    """The number as it was written, so that three steps of 0.1 come to exactly 0.3."""
    return Decimal(str(number))


class Choices:
    """A list of values to choose from. They may be any objects.

    Optuna stores only None, bools, numbers and strings, so each value has a label that Optuna gets
    in its place. That is the value itself where possible, and otherwise its text: see `_labels`.
    """

    def __init__(self, values: Sequence[Any], name: str = "") -> None:
        """`name` is the parameter's. It may show that the choices are secrets."""
        self.values = list(values)
        self.size = len(self.values)
        self._name = name
        self._written, texts = _told_apart(self.values, name)
        self._index_by_id = {id(value): index for index, value in enumerate(self.values)}
        self._index_by_text = {text: index for index, text in enumerate(texts)}
        self.labels = _labels(self.values, texts, name)
        self.by_label = dict(zip(self.labels, self.values, strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return Choices, (self.values, self._name)  # built anew, as ids differ in another process

    def at(self, index: int) -> Any:
        return self.values[index]

    def index(self, value: Any) -> int | None:
        """The index of the choice that is this very object, has its text, or else equals it."""
        index = self._index_by_id.get(id(value))
        if index is None:
            index = self._index_with_same_text(value)
        if index is None:
            index = self._index_of_only_equal(value)
        return index

    def _index_with_same_text(self, value: Any) -> int | None:
        text = as_text(value, self._name)
        if MASK in text and value in self.values:  # masked secrets all have the same text
            return self.values.index(value)
        return self._index_by_text.get(text)

    def _index_of_only_equal(self, value: Any) -> int | None:
        """Find 1.0 for 1, or a mapping with its keys in another order, if just one is equal."""
        if isinstance(value, bool):
            return None
        equal = [index for index, choice in enumerate(self.values) if is_equal(choice, value)]
        return equal[0] if len(equal) == 1 else None

    def stored(self, value: Any) -> Any:
        """The label of a value, which must be among the choices."""
        index = self.index(value)
        assert index is not None
        return self.labels[index]

    def value_of(self, label: Any) -> Any:
        """The choice that a stored label stands for. An unknown label is returned as it is."""
        if isinstance(label, str) and label not in self.by_label:
            # An earlier release labelled an object of ours by its private module.
            return self.by_label.get(with_public_names(label), label)
        return self.by_label.get(label, label)

    def draw(self, trial: Trial, name: str, adjust: Adjust) -> Any:
        label = optuna_private.suggest(trial, name, self.distribution(), adjust)
        return self.by_label[label]

    def distribution(self) -> BaseDistribution:
        return CategoricalDistribution(self.labels)

    def written(self) -> dict[str, Any]:
        return {"choices": self._written}


def _told_apart(values: list[Any], name: str) -> tuple[list[Any], list[str]]:
    """The choices as they are written down, and the text of each, with no two alike.

    Objects may look alike, as two lambdas do. The later one is then written as its text with its
    index, such as `<lambda> #1`.
    """
    written = list(values)
    texts: list[str] = []
    seen: set[str] = set()
    for index, value in enumerate(values):
        text = as_text(value, name)
        if text in seen:
            unquoted = text.strip('"')
            written[index] = f"{unquoted} #{index}"
            text = as_text(written[index])
        texts.append(text)
        seen.add(text)
    return written, texts


def _labels(values: list[Any], texts: list[str], name: str) -> list[Any]:
    """What Optuna stores for each choice: the value itself, or where that will not do, its text.

    A value will not do if it is no scalar, or holds a secret. Nor will one that equals another
    choice, as 1, 1.0 and True do, because Optuna finds a choice by ==.
    """
    is_storable = [_is_scalar(value) and masked(value, name) == value for value in values]
    n_equal = Counter(compress(values, is_storable))
    labels = [
        value if storable and n_equal[value] == 1 else text
        for value, text, storable in zip(values, texts, is_storable, strict=True)
    ]
    if len(set(labels)) < len(labels):  # a value is another's text, as "1" is beside 1 and 1.0
        return list(texts)
    return labels


def _is_scalar(value: Any) -> bool:
    """Whether Optuna can store the value, and find it again by ==."""
    if type(value) is float:
        return not math.isnan(value)
    return value is None or type(value) in (bool, int, str)


@dataclass(frozen=True)
class Constant:
    """A value that every trial gets. Optuna never sees it."""

    value: Any
    size = 1

    def at(self, index: int) -> Any:
        return self.value

    def index(self, value: Any) -> int | None:
        return 0 if as_text(value) == as_text(self.value) else None

    def draw(self, trial: Trial, name: str, adjust: Adjust) -> Any:
        return self.value

    def written(self) -> dict[str, Any]:
        return {"value": self.value}


Parameter = Range | Choices | Constant


def keep_proposal(name: str, distribution: BaseDistribution, proposal: Any) -> Any:
    """The `Adjust` that changes nothing."""
    return proposal


def suggested(
    trial: Trial, name: str, distribution: BaseDistribution, adjust: Adjust = keep_proposal
) -> Any:
    """Answer a `suggest_*` call of the user's function.

    Choices that hold a secret go through `Choices`, so that only masked labels are stored.
    """
    if isinstance(distribution, CategoricalDistribution):
        choices = distribution.choices
        remember_secrets(choices, name)
        if masked(choices, name) != choices:
            return Choices(choices, name).draw(trial, name, adjust)
    return optuna_private.suggest(trial, name, distribution, adjust)


def values_of(parameter: Parameter) -> Iterator[Any]:
    """Every value of a parameter, in order. A continuous range gives none."""
    return (parameter.at(index) for index in range(parameter.size or 0))


def is_equal(choice: Any, value: Any) -> bool:
    """Whether `choice == value`, but never for a bool choice or an array.

    True would equal 1, and an array answers == item by item.
    """
    return type(choice) is not bool and (choice == value) is True


def without_numpy_scalars(value: Any) -> Any:
    """A copy of nested data in which NumPy's scalars are Python's."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, np.floating):
        return float(str(value))  # so that a float32 of 0.1 stays 0.1
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict:
        return {
            without_numpy_scalars(key): without_numpy_scalars(inner) for key, inner in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(map(without_numpy_scalars, value))
    return value


def own_copy(value: Any) -> Any:
    """A deep copy of a container, for one trial. Any other object is shared.

    A trial that changes its list must not change the next trial's, or what is stored.
    """
    containers = (list, dict, tuple, set, np.ndarray, Namespace, SimpleNamespace)
    if isinstance(value, containers) or is_dataclass(value):
        with suppress(TypeError, RuntimeError):  # it holds an open file, or the like
            return copy.deepcopy(value)
    return value
