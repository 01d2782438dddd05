"""A search space: its parameters, and the conditions under which each is drawn.

    optimizer: [adam, sgd]
    momentum: {choices: [0.0, 0.9], when: {optimizer: sgd}}

Here `optimizer` is the parent of `momentum`, and `momentum` is active only in trials with sgd. A
space without a continuous range is discrete, and has a finite number of points. This one has the
three points (0, None), (1, 0) and (1, 1).
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from optuna import Trial

from trialwatch._config.parameters import (
    Choices,
    Constant,
    Parameter,
    Range,
    keep_proposal,
    values_of,
)
from trialwatch._core.optuna_private import Adjust

MOST_GRID_POINTS = 100_000  # finding an untried point may go through them all, for each trial

Point = tuple[int | None, ...]  # the index of each searched parameter's value, or None if inactive
Condition = dict[str, set[int]]  # for each parent, the indexes of the values that it must have


@dataclass
class Space:
    """Parameters by their flat names, such as `optim.lr`."""

    parameters: dict[str, Parameter] = field(default_factory=dict)  # parents before children
    conditions: dict[str, Condition] = field(default_factory=dict)  # of those that have a `when`
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)  # see `names.Groups`

    @property
    def searched(self) -> dict[str, Any]:
        """The parameters that are not constants."""
        return {
            name: parameter
            for name, parameter in self.parameters.items()
            if not isinstance(parameter, Constant)
        }

    def arguments(self) -> dict[str, bool]:
        """The keyword arguments that a function gets, and whether it gets each in every trial.

        A group is one argument.
        """
        is_always_given: dict[str, bool] = {}
        for name in self.parameters:
            argument = self.groups.get(name, [name])[0]
            is_always_given.setdefault(argument, False)
            if name not in self.conditions:
                is_always_given[argument] = True
        return is_always_given

    def with_floats(self, names: Iterable[str]) -> "Space":
        """A copy in which these ranges are of floats, even if their bounds look like integers.

        A range whose type was given stays as it is. So does a parent, which must be discrete.
        """
        parents = {parent for condition in self.conditions.values() for parent in condition}
        parameters = dict(self.parameters)
        for name in names:
            old = self.parameters.get(name)
            if isinstance(old, Range) and old.is_whole_by_spelling and name not in parents:
                parameters[name] = Range(
                    float(old.low), float(old.high), old.log, step=None, is_int=False
                )
        return replace(self, parameters=parameters)

    def is_active(self, name: str, params: Mapping[str, Any]) -> bool:
        """Whether a parameter's condition holds, given the values of the parameters before it."""
        if name not in self.conditions:
            return True
        return all(
            parent in params and self.parameters[parent].index(params[parent]) in allowed
            for parent, allowed in self.conditions[name].items()
        )

    def draw(self, trial: Trial, adjust: Adjust = keep_proposal) -> dict[str, Any]:
        """Draw a trial's value of each active parameter. `adjust` may change each proposal."""
        params: dict[str, Any] = {}
        for name, parameter in self.parameters.items():
            if self.is_active(name, params):
                params[name] = parameter.draw(trial, name, adjust)
        return params

    def as_written(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Optuna's `params`, with each label replaced by the choice that it stands for."""
        params = {}
        for name, value in stored.items():
            parameter = self.parameters.get(name)
            params[name] = parameter.value_of(value) if isinstance(parameter, Choices) else value
        return params

    def active_part(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Given a value for every searched parameter, keep those whose conditions hold."""
        active: dict[str, Any] = {}
        for name, parameter in self.parameters.items():
            if self.is_active(name, active):
                active[name] = parameter.value if isinstance(parameter, Constant) else params[name]
        return {name: value for name, value in active.items() if name in params}

    def point(self, params: Mapping[str, Any]) -> Point | None:
        """The point of these values, or None if an active one is missing or is not on the grid."""
        active: dict[str, Any] = {}
        indexes: list[int | None] = []
        for name, parameter in self.parameters.items():
            is_active = self.is_active(name, active)
            if isinstance(parameter, Constant):  # it is no part of a point, but may be a parent
                if is_active:
                    active[name] = parameter.value
            elif not is_active:
                indexes.append(None)
            else:
                index = parameter.index(params[name]) if name in params else None
                if index is None:
                    return None
                active[name] = params[name]
                indexes.append(index)
        return tuple(indexes)

    def at(self, point: Point) -> dict[str, Any]:
        """The values of the active searched parameters at a point."""
        params = {}
        for (name, parameter), index in zip(self.searched.items(), point, strict=True):
            if index is not None:
                params[name] = parameter.at(index)
        return params

    def size(self) -> int | None:
        """The number of points, or None if there are more than a grid may have."""
        n_unconditional = 1  # the points of the parameters that are always active
        for name, parameter in self.parameters.items():
            if parameter.size is None:
                return None
            if name not in self.conditions:
                n_unconditional *= parameter.size
        if n_unconditional > MOST_GRID_POINTS:
            return None
        if not self.conditions:
            return n_unconditional
        n_points = sum(1 for _ in islice(self.points(), MOST_GRID_POINTS + 1))
        return n_points if n_points <= MOST_GRID_POINTS else None

    def points(self) -> Iterator[Point]:
        """Every point of a discrete space, in the order of the file: the last varies fastest."""
        return self._completions((), {}, list(self.parameters.items()))

    def _completions(
        self, start: Point, active: dict[str, Any], remaining: list[tuple[str, Parameter]]
    ) -> Iterator[Point]:
        """Every point that begins with `start`, for which the values so far are `active`.

        It recurses only at a parameter with several values, so many constants cost no stack.
        """
        for position, (name, parameter) in enumerate(remaining):
            is_active = self.is_active(name, active)
            if is_active and parameter.size != 1:
                later = remaining[position + 1 :]
                for index, value in enumerate(values_of(parameter)):
                    yield from self._completions((*start, index), active | {name: value}, later)
                return
            if is_active:
                active = active | {name: parameter.at(0)}
            if not isinstance(parameter, Constant):
                start = (*start, 0 if is_active else None)
        yield start

    def written(self) -> dict[str, Any]:
        """The space as a study file would have it, with each parameter in its long form."""
        forms = {name: parameter.written() for name, parameter in self.parameters.items()}
        for name, condition in self.conditions.items():
            forms[name]["when"] = {
                parent: [self.parameters[parent].at(index) for index in sorted(allowed)]
                for parent, allowed in condition.items()
            }
        return forms
