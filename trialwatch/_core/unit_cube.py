"""A parameter's values as places from 0 to 1, on its own scale."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from optuna.distributions import CategoricalDistribution, IntDistribution


def size_of(kind: Any) -> int | None:
    """How many values a distribution has, if they can be counted."""
    if isinstance(kind, CategoricalDistribution):
        return len(kind.choices)
    return index_of(kind.high, kind) + 1 if kind.step or kind.single() else None


def value_at(index: int, kind: Any) -> Any:
    if isinstance(kind, CategoricalDistribution):
        return kind.choices[index]
    return min(kind.high, kind.low + index * (kind.step or 0))


def index_of(value: Any, kind: Any) -> int:
    if isinstance(kind, CategoricalDistribution):
        return int(kind.to_internal_repr(value))
    return round(float((value - kind.low) / (kind.step or 1)))


def to_places(values: Sequence[Any], kind: Any) -> np.ndarray:
    """A choice's place is its index."""
    if isinstance(kind, CategoricalDistribution):
        return np.array([kind.to_internal_repr(value) for value in values], dtype=float)
    column = np.array([kind.low, kind.high, *values], dtype=float)
    column = np.log(column) if kind.log else column
    return np.asarray((column[2:] - column[0]) / (column[1] - column[0] or 1))


def from_place(place: float, kind: Any) -> Any:
    if isinstance(kind, CategoricalDistribution):
        return kind.choices[int(place)]
    if kind.log:
        value = math.exp(math.log(kind.low) + place * math.log(kind.high / kind.low))
    else:
        value = kind.low + place * (kind.high - kind.low)
    value = min(max(value, kind.low), kind.high)
    value = value_at(index_of(value, kind), kind) if kind.step else value
    return int(value) if isinstance(kind, IntDistribution) else float(value)
