"""Keeps a search from training the same discrete point twice."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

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
from trialwatch._study.scheduling.scheduler import Plan, Strategy

RANDOM_TRIES = 100


class Points:
    def __init__(
        self, study: optuna.Study, cache: TrialCache, strategy: Strategy, plan: Plan
    ) -> None:
        space, is_grid = strategy.space, strategy.is_grid
        self._study, self._cache, self._space, self._is_grid = study, cache, space, is_grid
        self._seed, self._failed_before = plan.seed, plan.failed_before
        self._searched = space.searched
        self._kinds = {name: kind.distribution() for name, kind in self._searched.items()}
        self._size = space.size() if self._searched or is_grid else None
        self._grid = self._grid_points()
        self._grid_at: Point | None = None
        self._tried: set[Point] = set()
        self._counted = 0
        self._can_repeat = bool(self._searched) and all(
            kind.size is not None or name in space.conditions
            for name, kind in self._searched.items()
        )

    def any_left(self) -> bool:
        if self._size is None:
            return True
        open_points, undrawn = self._taken()
        return len(self._tried) + len(open_points - self._tried) + undrawn < self._size

    def may_repeat(self, claimed: FrozenTrial) -> bool:
        """Whether its point is still to be chosen, in a space in which points recur."""
        fixed = claimed.system_attrs.get(keys.FIXED_PARAMS) and self._point(claimed) is not None
        return self._can_repeat and not claimed.params and not fixed

    def is_repeat(self, params: dict[str, Any], claimed: FrozenTrial) -> bool:
        point, (open_points, _) = self._space.point(params), self._taken(claimed)
        return point in self._tried or point in open_points

    def replace_repeat(self, held: HeldTrial, in_order: bool) -> None:
        claimed = held.trial
        if claimed.params and not self.is_repeat(self._space.as_written(claimed.params), claimed):
            return
        if (params := self._untried(claimed, in_order)) is not None:
            stored = {name: self._searched[name].stored(value) for name, value in params.items()}
            held.replace_params(stored, self._kinds)

    def _grid_points(self) -> Iterator[Point]:
        """Those that failed before come last, or a run of them would stop every launch."""
        trials = self._cache.trials
        failed = {self._point(trial) for trial in trials if trial.number in self._failed_before}
        yield from (point for point in self._space.points() if point not in failed)
        yield from (point for point in self._space.points() if point in failed)

    def _untried(self, claimed: FrozenTrial, in_order: bool) -> dict[str, Any] | None:
        open_points, _ = self._taken(claimed)

        def is_new(point: Point | None) -> bool:
            return point not in self._tried and point not in open_points

        fixed = self._space.as_written(claimed.system_attrs.get(keys.FIXED_PARAMS, {}))
        if self._is_grid and in_order and not fixed:
            if self._grid_at is None or not is_new(self._grid_at):
                self._grid_at = next(filter(is_new, self._grid), None)
            return None if self._grid_at is None else self._space.at(self._grid_at)
        seed = derive_seed(self._seed, "redraw", claimed.number)
        sampler = RandomSampler(seed)
        for _ in range(RANDOM_TRIES):
            params = self._space.as_written(
                {
                    name: sampler.sample_independent(self._study, claimed, name, kind)
                    for name, kind in self._kinds.items()
                }
            )
            for name, kind in self._searched.items():
                params[name] = (
                    kind.on_a_step(params[name]) if isinstance(kind, Range) else params[name]
                )
            params |= {name: value for name, value in fixed.items() if name in params}
            if is_new(self._space.point(params)):
                return self._space.active_part(params)
        left = list(filter(is_new, self._space.points())) if self._size and not fixed else []
        return self._space.at(random.Random(seed).choice(left)) if left else None

    def _taken(self, besides: FrozenTrial | None = None) -> tuple[set[Point], int]:
        """Update the tried points. Return the unfinished trials' points, and how many have none."""
        cache = self._cache
        for trial in cache.finished[self._counted :]:
            may_retry = trial.state == TrialState.FAIL and trial.number in self._failed_before
            if not may_retry and (point := self._point(trial)) is not None:
                self._tried.add(point)
        self._counted = len(cache.finished)
        others = [trial for trial in cache.unfinished.values() if trial is not besides]
        points = [self._point(trial) for trial in others]
        undrawn = sum(
            point is None and not trial.params and keys.LEASE in trial.system_attrs
            for point, trial in zip(points, others, strict=True)
        )
        return {point for point in points if point is not None}, undrawn

    def _point(self, trial: FrozenTrial) -> Point | None:
        stored = trial.params or trial.system_attrs.get(keys.FIXED_PARAMS, {})
        if not self._is_grid and not stored.keys() <= self._searched.keys():
            return None  # the function draws more by itself, so this point is not used up
        return self._space.point(self._space.as_written(stored))


# Keeps a function that draws its own discrete parameters from training a point twice.
#
# Nobody knows its space beforehand, so it is learnt as a tree: each draw is a fork.

Path = tuple[tuple[str, int], ...]  # each parameter that was drawn, with its value's index


@dataclass
class _Fork:
    name: str
    size: float
    taken: set[int] = field(default_factory=set)


class Paths:
    def __init__(self, cache: TrialCache, declared: set[str], plan: Plan) -> None:
        self._cache, self._declared, self._plan = cache, declared, plan
        self._forks: dict[Path, _Fork] = {}
        self._ends: set[Path] = set()
        self._counted, self._draws_its_own = 0, False

    def any_left(self) -> bool:
        self._learn()
        return not self._draws_its_own or self._has_room((), self._open_paths(None))

    def may_repeat(self, trial: FrozenTrial, name: str, kind: BaseDistribution) -> bool:
        self._learn()
        beyond = self._draws_its_own or name not in self._declared
        return beyond and bool(size_of(kind)) and len(_path(trial)) == len(trial.params)

    def untried(self, trial: FrozenTrial, name: str, kind: BaseDistribution, proposal: Any) -> Any:
        """The proposal if a new point lies that way, and else a value behind which one does."""
        self._learn()
        here, others, size = _path(trial), self._open_paths(trial), size_of(kind) or 1
        if self._has_room((*here, (name, index_of(proposal, kind))), others):
            return proposal
        first = random.Random(f"{self._plan.seed} {trial.number} {name}").randrange(size)
        for index in ((first + offset) % size for offset in range(size)):
            if self._has_room((*here, (name, index)), others):
                return value_at(index, kind)
        return proposal

    def _has_room(self, path: Path, others: list[Path]) -> bool:
        """Each running trial that has come this way will take one point."""
        wanted = 1 + sum(other[: len(path)] == path for other in others)
        return self._left(path, wanted) >= wanted

    def _left(self, path: Path, enough: float) -> float:
        """The points that are sure to be left behind it, counted until there are enough."""
        if (fork := self._forks.get(path)) is None:
            return path not in self._ends
        left = fork.size - len(fork.taken)
        for index in fork.taken:
            if left >= enough:
                break
            left += self._left((*path, (fork.name, index)), enough - left)
        return left

    def _open_paths(self, besides: FrozenTrial | None) -> list[Path]:
        running = self._cache.select([TrialState.RUNNING])
        return [_path(trial) for trial in running if trial is not besides]

    def _learn(self) -> None:
        for trial in self._cache.finished[self._counted :]:
            if (
                trial.number < self._plan.first_trial_since_change
                or trial.number in self._plan.failed_before
            ):
                continue  # other code may have drawn it, or it deserves another try
            varied = {name for name, kind in trial.distributions.items() if not kind.single()}
            self._draws_its_own |= not varied <= self._declared
            path = _path(trial)
            for depth, (name, kind) in enumerate(
                list(trial.distributions.items())[: len(path) + 1]
            ):
                size = size_of(kind) or math.inf
                fork = self._forks.setdefault(path[:depth], _Fork(name, size))
                if (fork.name, fork.size) != (name, size) or depth == len(path):
                    fork.size = math.inf
                else:
                    fork.taken.add(path[depth][1])
            self._ends.add(path)
        self._counted = len(self._cache.finished)


def _path(trial: FrozenTrial) -> Path:
    """Up to its first continuous parameter."""
    path = []
    for name, kind in trial.distributions.items():
        if not size_of(kind):
            break
        path.append((name, index_of(trial.params[name], kind)))
    return tuple(path)


# Steers a search away from points that keep running out of memory.

AFTER = 3  # in a row


def out_of_memory_streak(finished: Sequence[FrozenTrial]) -> list[FrozenTrial]:
    """The latest trials, if enough of them ran out of memory."""

    def ran_out(trial: FrozenTrial) -> bool:
        return trial.state == TrialState.FAIL and is_out_of_memory(trial.user_attrs.get("reason"))

    streak = list(takewhile(ran_out, reversed(finished)))
    return streak if len(streak) >= AFTER else []


def backed_off(streak: list[FrozenTrial], name: str, kind: BaseDistribution, proposal: Any) -> Any:
    """By turns: smaller than any that failed, the smallest, and the farthest from them."""
    tried = [trial.params[name] for trial in streak if trial.distributions.get(name) == kind]
    if not tried:
        return proposal
    turn = (len(streak) - AFTER) % 3
    if isinstance(kind, CategoricalDistribution):
        sizes: list[Any] = [choice for choice in kind.choices if type(choice) in (int, float)]
        return min(sizes) if sizes and turn < 2 else min(kind.choices, key=tried.count)
    places, options = to_unit(tried, kind), np.linspace(0, 1, 21)
    farthest = options[np.abs(options[:, None] - places).min(axis=1).argmax()]
    return from_unit((places.min() / 2, 0, farthest)[turn], kind)
