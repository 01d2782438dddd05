"""A parameter's values as places from 0 to 1, on its own scale."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution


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


def to_unit(values: Sequence[Any], kind: Any) -> np.ndarray:
    """A choice's place is its index."""
    if isinstance(kind, CategoricalDistribution):
        return np.array([kind.to_internal_repr(value) for value in values], dtype=float)
    column = np.array([kind.low, kind.high, *values], dtype=float)
    column = np.log(column) if kind.log else column
    return np.asarray((column[2:] - column[0]) / (column[1] - column[0] or 1))


def from_unit(place: float, kind: Any) -> Any:
    if isinstance(kind, CategoricalDistribution):
        return kind.choices[int(place)]
    if kind.log:
        value = math.exp(math.log(kind.low) + place * math.log(kind.high / kind.low))
    else:
        value = kind.low + place * (kind.high - kind.low)
    value = min(max(value, kind.low), kind.high)
    value = value_at(index_of(value, kind), kind) if kind.step else value
    return int(value) if isinstance(kind, IntDistribution) else float(value)


# A study's parameters as points of the unit cube.

MOST_STEPS = 256  # a range with more is as good as continuous
NO_CHOICE = -1.0


class Axis:
    """One parameter. Choices that are all numbers stand in their order."""

    def __init__(self, kind: Any) -> None:
        self._kind, self.is_choice, size = kind, False, size_of(kind)
        self._values: list[Any] = []
        self.places: np.ndarray | None = None  # those that it can take, if they are few
        if isinstance(kind, CategoricalDistribution):
            self.is_choice = not all(type(choice) in (int, float) for choice in kind.choices)
            self._values = list(kind.choices) if self.is_choice else sorted(kind.choices)
            self.places = (np.arange(len(self._values)) + 0.5) / len(self._values)
        elif size and size <= MOST_STEPS:
            self.places = to_unit([value_at(index, kind) for index in range(size)], kind)
        self.unused = NO_CHOICE if self.is_choice else 0.5

    def place(self, value: Any) -> float:
        """NaN, for a value that has none."""
        if self._values:
            known = value in self._values
            return (self._values.index(value) + 0.5) / len(self._values) if known else math.nan
        if not isinstance(value, (int, float)) or (self._kind.log and value <= 0):
            return math.nan
        return min(max(float(to_unit([value], self._kind)[0]), -1.0), 2.0)

    def value(self, place: float) -> Any:
        if self._values:
            return self._values[min(int(place * len(self._values)), len(self._values) - 1)]
        return from_unit(place, self._kind)

    def snapped(self, places: np.ndarray) -> np.ndarray:
        if self.places is None:
            return places
        return self.places[np.searchsorted((self.places[1:] + self.places[:-1]) / 2, places)]


class Coordinates:
    def __init__(self, kinds: Mapping[str, BaseDistribution]) -> None:
        self.kinds = dict(kinds)
        self.axes = {name: Axis(kind) for name, kind in kinds.items()}
        self.is_choice = np.array([axis.is_choice for axis in self.axes.values()])
        self._unused = np.array([axis.unused for axis in self.axes.values()])
        self._known: dict[object, np.ndarray] = {}

    def places(self, key: object, params: Mapping[str, Any]) -> np.ndarray:
        """With NaN for what was not drawn. `key` names the trial."""
        if (key := (key, len(params))) not in self._known:
            pairs = self.axes.items()
            found = [
                axis.place(params[name]) if name in params else math.nan for name, axis in pairs
            ]
            self._known[key] = np.array(found)
        return self._known[key]

    def filled(self, places: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(places), self._unused, places)

    def params(self, point: np.ndarray) -> dict[str, Any]:
        pairs = zip(self.axes.items(), point, strict=True)
        return {name: axis.value(place) for (name, axis), place in pairs}

    def conditions(self, tried: np.ndarray) -> list[tuple[int, int, np.ndarray]]:
        """Each parameter that seems to hang on another, and that one's places without it."""
        found, missing = [], np.isnan(tried)
        discrete = [i for i, axis in enumerate(self.axes.values()) if axis.places is not None]
        discrete.sort(key=lambda i: len(set(tried[~missing[:, i], i])))
        for child in np.flatnonzero(missing.any(axis=0) & ~missing.all(axis=0)):
            for parent in discrete:
                column = np.nan_to_num(tried[:, parent], nan=NO_CHOICE)
                without, having = column[missing[:, child]], column[~missing[:, child]]
                if parent != child and not np.isin(without, having).any():
                    found.append((int(child), parent, np.unique(without)))
                    break
        return found

    def as_trained(
        self, points: np.ndarray, conditions: Sequence[tuple[int, int, np.ndarray]]
    ) -> np.ndarray:
        """On their steps, and without the parameters that would not be drawn."""
        pairs = zip(self.axes.values(), points.T, strict=True)
        places = np.column_stack([axis.snapped(column) for axis, column in pairs])
        for child, parent, without in [
            *conditions,
            *conditions,
        ]:  # twice, for a condition's condition
            column = np.nan_to_num(places[:, parent], nan=NO_CHOICE)
            places[np.isin(column, without), child] = math.nan
        return self.filled(places)
