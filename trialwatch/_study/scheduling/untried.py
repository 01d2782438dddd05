"""Keeps a search from training the same discrete point twice."""

import random
from collections.abc import Iterator
from typing import Any

import optuna
from optuna.samplers import RandomSampler
from optuna.trial import FrozenTrial, TrialState

from trialwatch._config.parameters import Range
from trialwatch._config.space import Point
from trialwatch._core import keys
from trialwatch._core.seeds import derive_seed
from trialwatch._storage.mirror import Mirror
from trialwatch._storage.worker_storage_held_trial import HeldTrial
from trialwatch._study.scheduling.scheduler import Plan, Strategy

RANDOM_TRIES = 100


class Points:
    def __init__(self, study: optuna.Study, mirror: Mirror, strategy: Strategy, plan: Plan) -> None:
        space, is_grid = strategy.space, strategy.is_grid
        self._study, self._mirror, self._space, self._is_grid = study, mirror, space, is_grid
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
        trials = self._mirror.trials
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
        mirror = self._mirror
        for trial in mirror.finished[self._counted :]:
            may_retry = trial.state == TrialState.FAIL and trial.number in self._failed_before
            if not may_retry and (point := self._point(trial)) is not None:
                self._tried.add(point)
        self._counted = len(mirror.finished)
        others = [trial for trial in mirror.unfinished.values() if trial is not besides]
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
