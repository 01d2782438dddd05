"""Keeps a search from wasting trials on points whose result is known.

Optuna's samplers may propose the same discrete point again and again. `DeclaredPoints` prevents
that in the space of the study file, and `DrawTree` in what the function draws by itself. Both also
tell when no point is left. `back_off` moves away from points that keep running out of memory.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import RandomSampler
from optuna.trial import FrozenTrial, TrialState

from trialwatch._config.parameters import Range
from trialwatch._config.space import Point
from trialwatch._core import keys
from trialwatch._core.errors import is_out_of_memory
from trialwatch._core.seeds import derive_seed
from trialwatch._core.unit_cube import from_unit, index_of, size_of, to_unit, value_at
from trialwatch._storage.cache import TrialCache
from trialwatch._storage.worker_storage import HeldTrial
from trialwatch._study.scheduling.baseline import is_outside_the_space
from trialwatch._study.scheduling.scheduler import Plan, Strategy

# If so many random points are all taken, the space is small or nearly used up, and is listed.
RANDOM_TRIES = 100
# After this many trials in a row have run out of memory, it is not just one unlucky point.
OUT_OF_MEMORY_STREAK = 3


class _Unfinished(NamedTuple):
    """What the running and the waiting trials have taken of a space."""

    points: set[Point]
    n_undrawn: int  # trials that are claimed, and have yet to draw


class DeclaredPoints:
    """Keeps track of which points of the study file's space are taken."""

    def __init__(
        self, study: optuna.Study, cache: TrialCache, strategy: Strategy, plan: Plan
    ) -> None:
        self._study = study
        self._cache = cache
        self._plan = plan
        self._space = strategy.space
        self._is_grid = strategy.is_grid
        self._searched = self._space.searched
        self._distributions = {name: each.distribution() for name, each in self._searched.items()}
        # None if there is no end to the points, or if the function draws them all by itself.
        self._size = self._space.size() if self._searched or self._is_grid else None
        # A continuous parameter makes every point new, unless a condition can leave it out.
        self._can_repeat = bool(self._searched) and all(
            parameter.size is not None or name in self._space.conditions
            for name, parameter in self._searched.items()
        )
        self._grid = self._grid_points()
        self._next_grid_point: Point | None = None
        self._tried: set[Point] = set()
        self._n_read = 0

    def any_left(self) -> bool:
        if self._size is None:
            return True
        self._read_finished()
        unfinished = self._unfinished()
        n_taken = len(self._tried) + len(unfinished.points - self._tried) + unfinished.n_undrawn
        return n_taken < self._size

    def may_repeat(self, claimed: FrozenTrial) -> bool:
        """Whether the trial's point is still to be chosen, in a space in which points recur."""
        if not self._can_repeat or claimed.params:
            return False
        is_enqueued = bool(claimed.system_attrs.get(keys.FIXED_PARAMS))
        return not is_enqueued or self._point_of(claimed) is None  # or only in part

    def is_repeat(self, params: dict[str, Any], claimed: FrozenTrial) -> bool:
        """Whether any trial but `claimed` has these parameters."""
        self._read_finished()
        point = self._space.point(params)
        return point in self._tried or point in self._unfinished(besides=claimed).points

    def replace_repeat(self, held: HeldTrial, in_order: bool) -> None:
        """Give the trial an untried point, if it has a repeat or none. Call it under the lock.

        With `in_order`, a grid gives its next point. Otherwise the point is random.
        """
        claimed = held.trial
        if claimed.params and not self.is_repeat(self._space.as_written(claimed.params), claimed):
            return
        params = self._untried_params(claimed, in_order)
        if params is not None:
            stored = {name: self._searched[name].stored(value) for name, value in params.items()}
            held.replace_params(stored, self._distributions)

    def _untried_params(self, claimed: FrozenTrial, in_order: bool) -> dict[str, Any] | None:
        """A point that no other trial has, or None if none is found."""
        self._read_finished()
        in_progress = self._unfinished(besides=claimed).points

        def is_untried(point: Point | None) -> bool:
            return point not in self._tried and point not in in_progress

        fixed = self._space.as_written(claimed.system_attrs.get(keys.FIXED_PARAMS, {}))
        if self._is_grid and in_order and not fixed:
            # The same point is offered until a trial has it, since a transaction may run again.
            if self._next_grid_point is None or not is_untried(self._next_grid_point):
                self._next_grid_point = next(filter(is_untried, self._grid), None)
            return None if self._next_grid_point is None else self._space.at(self._next_grid_point)

        seed = derive_seed(self._plan.seed, "redraw", claimed.number)
        sampler = RandomSampler(seed)
        for _ in range(RANDOM_TRIES):
            params = self._random_params(sampler, claimed)
            params |= {name: value for name, value in fixed.items() if name in params}
            if is_untried(self._space.point(params)):
                return self._space.active_part(params)

        if fixed or not self._size:
            return None
        untried = list(filter(is_untried, self._space.points()))
        return self._space.at(random.Random(seed).choice(untried)) if untried else None

    def _random_params(self, sampler: RandomSampler, claimed: FrozenTrial) -> dict[str, Any]:
        drawn = {
            name: sampler.sample_independent(self._study, claimed, name, distribution)
            for name, distribution in self._distributions.items()
        }
        params = self._space.as_written(drawn)
        for name, parameter in self._searched.items():
            if isinstance(parameter, Range):
                params[name] = parameter.on_a_step(params[name])
        return params

    def _grid_points(self) -> Iterator[Point]:
        """All points in order. Earlier failures come last, or they would stop each launch."""
        failures = [t for t in self._cache.trials if t.number in self._plan.failed_before]
        failed = {self._point_of(trial) for trial in failures}
        yield from (point for point in self._space.points() if point not in failed)
        yield from (point for point in self._space.points() if point in failed)

    def _read_finished(self) -> None:
        """Add the points of the trials that have finished since the last call."""
        for trial in self._cache.finished[self._n_read :]:
            if trial.state == TrialState.FAIL and trial.number in self._plan.failed_before:
                continue  # it deserves another try
            point = self._point_of(trial)
            if point is not None:
                self._tried.add(point)
        self._n_read = len(self._cache.finished)

    def _unfinished(self, besides: FrozenTrial | None = None) -> _Unfinished:
        points = set()
        n_undrawn = 0
        for trial in self._cache.unfinished.values():
            if trial is besides:
                continue
            point = self._point_of(trial)
            if point is not None:
                points.add(point)
            elif not trial.params and keys.LEASE in trial.system_attrs:
                n_undrawn += 1
        return _Unfinished(points, n_undrawn)

    def _point_of(self, trial: FrozenTrial) -> Point | None:
        """The point of today's space that a trial uses up, if any."""
        if is_outside_the_space(trial):
            return None
        stored = trial.params or trial.system_attrs.get(keys.FIXED_PARAMS, {})
        if not self._is_grid and not stored.keys() <= self._searched.keys():
            return None  # the function draws more by itself, so this point is not used up
        return self._space.point(self._space.as_written(stored))


class _Draw(NamedTuple):
    """One discrete parameter of a trial, with the index of its value."""

    name: str
    value_index: int


_Path = tuple[_Draw, ...]  # a trial's draws, in their order


@dataclass
class _Fork:
    """The draw that comes after some path."""

    name: str
    size: float  # its number of values: infinite if it is continuous, or not always the same draw
    taken: set[int] = field(default_factory=set)


class DrawTree:
    """Keeps track of the discrete points of a function that calls `trial.suggest_*` itself.

    Nobody knows such a space beforehand, so it is learnt from the trials, as a tree. Each draw is a
    fork, and each finished trial is a path from the root to a leaf.
    """

    def __init__(self, cache: TrialCache, declared: set[str], plan: Plan) -> None:
        self._cache = cache
        self._declared = declared
        self._plan = plan
        self._forks: dict[_Path, _Fork] = {}
        self._leaves: set[_Path] = set()
        self._function_draws = False  # whether a trial has drawn more than is declared
        self._n_read = 0

    def any_left(self) -> bool:
        self._read_finished()
        return not self._function_draws or self._has_room((), self._running_paths())

    def may_repeat(self, trial: FrozenTrial, name: str, distribution: BaseDistribution) -> bool:
        """Whether this draw could lead to a tried point: it is discrete, as all before it were."""
        self._read_finished()
        if name in self._declared and not self._function_draws:
            return False  # `DeclaredPoints` sees to it
        return bool(size_of(distribution)) and len(_path_of(trial)) == len(trial.params)

    def untried_value(
        self, trial: FrozenTrial, name: str, distribution: BaseDistribution, proposal: Any
    ) -> Any:
        """The proposal if an untried point lies that way, and else a value for which one does."""
        self._read_finished()
        path = _path_of(trial)
        running = self._running_paths(besides=trial)

        def has_room(index: int) -> bool:
            return self._has_room((*path, _Draw(name, index)), running)

        if has_room(index_of(proposal, distribution)):
            return proposal
        size = size_of(distribution) or 1
        first = random.Random(f"{self._plan.seed} {trial.number} {name}").randrange(size)
        for offset in range(size):
            index = (first + offset) % size
            if has_room(index):
                return value_at(index, distribution)
        return proposal

    def _has_room(self, path: _Path, running: list[_Path]) -> bool:
        """Whether a leaf is left below the path, after one for each running trial that took it."""
        needed = 1 + len([other for other in running if other[: len(path)] == path])
        return self._count_untried(path, enough=needed) >= needed

    def _count_untried(self, path: _Path, enough: float) -> float:
        """The points that are sure to be left below the path, counted until there are enough."""
        fork = self._forks.get(path)
        if fork is None:
            return 0 if path in self._leaves else 1
        count = fork.size - len(fork.taken)
        for index in fork.taken:
            if count >= enough:
                break
            count += self._count_untried((*path, _Draw(fork.name, index)), enough - count)
        return count

    def _running_paths(self, besides: FrozenTrial | None = None) -> list[_Path]:
        running = self._cache.select([TrialState.RUNNING])
        return [_path_of(trial) for trial in running if trial is not besides]

    def _read_finished(self) -> None:
        """Add the trials that have finished since the last call."""
        for trial in self._cache.finished[self._n_read :]:
            may_be_of_other_code = trial.number < self._plan.first_trial_since_change
            if not may_be_of_other_code and trial.number not in self._plan.failed_before:
                self._add(trial)
        self._n_read = len(self._cache.finished)

    def _add(self, trial: FrozenTrial) -> None:
        varied = {name for name, each in trial.distributions.items() if not each.single()}
        if not varied <= self._declared:
            self._function_draws = True

        if is_outside_the_space(trial) and trial.params != trial.system_attrs[keys.BASELINE_POINT]:
            return  # it has not tried the point that it is stored at

        path = _path_of(trial)
        self._leaves.add(path)
        for depth, (name, distribution) in enumerate(trial.distributions.items()):
            size = size_of(distribution) or math.inf
            fork = self._forks.setdefault(path[:depth], _Fork(name, size))
            if depth == len(path):  # the first continuous parameter
                fork.size = math.inf
                break
            if fork.name == name and fork.size == size:
                fork.taken.add(path[depth].value_index)
            else:
                fork.size = math.inf


def _path_of(trial: FrozenTrial) -> _Path:
    """A trial's draws, up to its first continuous parameter."""
    path = []
    for name, distribution in trial.distributions.items():
        if not size_of(distribution):
            break
        path.append(_Draw(name, index_of(trial.params[name], distribution)))
    return tuple(path)


def out_of_memory_streak(finished: Sequence[FrozenTrial]) -> list[FrozenTrial]:
    """The latest trials that all ran out of memory, or none if they are too few to act on."""

    def ran_out(trial: FrozenTrial) -> bool:
        return trial.state == TrialState.FAIL and is_out_of_memory(trial.user_attrs.get("reason"))

    streak = list(takewhile(ran_out, reversed(finished)))
    return streak if len(streak) >= OUT_OF_MEMORY_STREAK else []


def back_off(
    streak: list[FrozenTrial], name: str, distribution: BaseDistribution, proposal: Any
) -> Any:
    """A value for one parameter that is less likely to run out of memory than the streak's were.

    Nothing says which parameter takes the memory, or at which end. So successive trials take turns:
    smaller than any that failed, the smallest of all, and the farthest from those that failed.
    """
    failed = [t.params[name] for t in streak if t.distributions.get(name) == distribution]
    if not failed:
        return proposal
    turn = ("smaller", "smallest", "farthest")[(len(streak) - OUT_OF_MEMORY_STREAK) % 3]

    if isinstance(distribution, CategoricalDistribution):
        numbers: list[Any] = [each for each in distribution.choices if type(each) in (int, float)]
        if numbers and turn != "farthest":
            return min(numbers)
        return min(distribution.choices, key=failed.count)

    coordinates = to_unit(failed, distribution)
    if turn == "smaller":
        return from_unit(coordinates.min() / 2, distribution)
    if turn == "smallest":
        return from_unit(0, distribution)
    candidates = np.linspace(0, 1, 21)
    to_nearest_failure = np.abs(candidates[:, None] - coordinates).min(axis=1)
    return from_unit(candidates[to_nearest_failure.argmax()], distribution)
