"""A search space: its parameters, and the conditions under which each is drawn."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from optuna import Trial

from trialwatch._config.parameters import Choices, Constant, Parameter, Range, values_of
from trialwatch._core.optuna_private import Adjust

MOST_GRID_POINTS = 100_000

Point = tuple[int | None, ...]  # each searched parameter's index, or None where it is not drawn


@dataclass
class Space:
    parameters: dict[str, Parameter] = field(default_factory=dict)  # parents before children
    conditions: dict[str, dict[str, set[int]]] = field(default_factory=dict)  # parents' indexes
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the paths of their members

    @property
    def searched(self) -> dict[str, Any]:
        return {n: p for n, p in self.parameters.items() if not isinstance(p, Constant)}

    def arguments(self) -> dict[str, bool]:
        """The names that a function gets, and whether it gets each always."""
        found: dict[str, bool] = {}
        for name in self.parameters:
            argument = self.groups.get(name, [name])[0]
            found[argument] = found.get(argument, False) or name not in self.conditions
        return found

    def with_floats(self, names: Iterable[str]) -> "Space":
        """These parameters are known to be floats, even where their bounds have no point."""
        parents = {parent for condition in self.conditions.values() for parent in condition}
        floats = {
            name: Range(float(kind.low), float(kind.high), kind.log, None, whole=False)
            for name in names
            if isinstance(kind := self.parameters.get(name), Range)
            and kind.is_whole_by_spelling
            and name not in parents
        }
        return replace(self, parameters=self.parameters | floats)

    def is_active(self, name: str, params: Mapping[str, Any]) -> bool:
        return name not in self.conditions or all(
            parent in params and self.parameters[parent].index(params[parent]) in allowed
            for parent, allowed in self.conditions[name].items()
        )

    def draw(self, trial: Trial, steer: Adjust = lambda name, kind, value: value) -> dict[str, Any]:
        params: dict[str, Any] = {}
        for name, parameter in self.parameters.items():
            if self.is_active(name, params):
                params[name] = parameter.draw(trial, name, steer)
        return params

    def as_written(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """From Optuna's labels back to the choices that they stand for."""
        return {
            name: kind.by_label.get(value, value)
            if isinstance(kind := self.parameters.get(name), Choices)
            else value
            for name, value in stored.items()
        }

    def active_part(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Of a value for every searched parameter, those whose conditions hold."""
        known: dict[str, Any] = {}
        for name, parameter in self.parameters.items():
            if self.is_active(name, known):
                known[name] = parameter.value if isinstance(parameter, Constant) else params[name]
        return {name: value for name, value in known.items() if name in params}

    def point(self, params: Mapping[str, Any]) -> Point | None:
        """Where the parameters lie, if they are all there and all discrete."""
        known: dict[str, Any] = {}
        indexes: list[int | None] = []
        for name, parameter in self.parameters.items():
            active, index = self.is_active(name, known), None
            if active and isinstance(parameter, Constant):
                known[name] = parameter.value
            elif active:
                if name not in params or (index := parameter.index(params[name])) is None:
                    return None
                known[name] = params[name]
            if not isinstance(parameter, Constant):
                indexes.append(index)
        return tuple(indexes)

    def at(self, point: Point) -> dict[str, Any]:
        pairs = zip(self.searched.items(), point, strict=True)
        return {name: kind.at(index) for (name, kind), index in pairs if index is not None}

    def size(self) -> int | None:
        """The number of points, or None if there are more than a grid may have."""
        free = 1
        for name, parameter in self.parameters.items():
            if parameter.size is None:
                return None
            free *= 1 if name in self.conditions else parameter.size
        if free > MOST_GRID_POINTS or not self.conditions:
            return free if free <= MOST_GRID_POINTS else None
        size = sum(1 for _ in islice(self.points(), MOST_GRID_POINTS + 1))
        return size if size <= MOST_GRID_POINTS else None

    def points(self) -> Iterator[Point]:
        """Every point of a discrete space, in the file's order."""
        return self._points(list(self.parameters.items()), {}, ())

    def _points(
        self, rest: list[tuple[str, Parameter]], known: dict[str, Any], point: Point
    ) -> Iterator[Point]:
        for position, (name, parameter) in enumerate(rest):
            active = self.is_active(name, known)
            if active and parameter.size != 1:
                for index, value in enumerate(values_of(parameter)):
                    yield from self._points(
                        rest[position + 1 :], known | {name: value}, (*point, index)
                    )
                return
            if active:
                known = known | {name: parameter.at(0)}
            if not isinstance(parameter, Constant):
                point = (*point, 0 if active else None)
        yield point

    def written(self) -> dict[str, Any]:
        """The long form of each parameter, as it was understood."""
        forms = {name: parameter.written() for name, parameter in self.parameters.items()}
        for name, condition in self.conditions.items():
            forms[name]["when"] = {
                parent: [self.parameters[parent].at(index) for index in sorted(allowed)]
                for parent, allowed in condition.items()
            }
        return forms
