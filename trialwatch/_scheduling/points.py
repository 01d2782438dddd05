"""Draws a claimed trial's parameters, and never trains the same discrete point twice."""

import random
from collections.abc import Collection, Iterator
from typing import Any

import optuna
from optuna.samplers import RandomSampler
from optuna.trial import FrozenTrial, TrialState

from trialwatch._run.checkpoint.randomness import derive_seed
from trialwatch._scheduling.samplers import Samplers
from trialwatch._space.parameters import Constant, own_copy
from trialwatch._space.space import Point, Space
from trialwatch._storage import keys, optuna_private
from trialwatch._storage.worker_storage import WorkerStorage

SAMPLER_TRIES = 3  # then a repeat is replaced by a point drawn at random
RANDOM_TRIES = 100


class Drawing:
    def __init__(
        self,
        study: optuna.Study,
        storage: WorkerStorage,
        space: Space,
        samplers: Samplers,
        seed: int,
        is_grid: bool,
        failed_before: Collection[int],
    ) -> None:
        self._study, self._storage, self._space = study, storage, space
        self._samplers, self._seed, self._is_grid = samplers, seed, is_grid
        self._failed_before = failed_before  # their points may be tried again in this launch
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

    def points_left(self) -> bool:
        if self._size is None:
            return True
        open_points, undrawn = self._taken()
        return len(self._tried) + len(open_points - self._tried) + undrawn < self._size

    def draw(self, claimed: FrozenTrial) -> tuple[optuna.Trial, dict[str, Any]]:
        hidden = claimed.system_attrs
        fixed = hidden.get(keys.FIXED_PARAMS, {})
        free = not claimed.params and not (fixed and self._point(claimed) is not None)
        trial = self._open(claimed, 0)
        if keys.RERUN in hidden:
            return trial, self._again(claimed, hidden[keys.RERUN]["params"])
        if free and self._can_repeat:
            for attempt in range(1, 0 if self._is_grid else SAMPLER_TRIES + 1):
                if not self._is_repeat(self._space.draw(trial), claimed):
                    break
                self._storage.set_drawn({}, {})
                trial = self._open(claimed, attempt)
            self._storage.settle(lambda: self._replace_repeat(claimed))
        return trial, self._with_constants_of(hidden.get(keys.PARAMS, {}), self._space.draw(trial))

    def _again(self, claimed: FrozenTrial, earlier: dict[str, Any]) -> dict[str, Any]:
        """A rerun's parameters. Nothing is drawn, even if the space has changed."""
        drawn, params = self._space.as_written(claimed.params), dict[str, Any]()
        for name, kind in self._space.parameters.items():
            if name in drawn:
                params[name] = own_copy(drawn[name])
            elif isinstance(kind, Constant) and self._space.is_active(name, params):
                params[name] = own_copy(kind.value)
            elif name in earlier:  # it was a constant then
                params[name] = earlier[name]
        return self._with_constants_of(earlier, params)

    def _with_constants_of(self, earlier: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
        """A trial keeps the constants that it began with."""
        for name, value in earlier.items():
            kept = isinstance(self._space.parameters.get(name), Constant)
            if kept and name in params and _is_plain(params[name]):
                params[name] = value
        return params

    def _grid_points(self) -> Iterator[Point]:
        """Those that failed before come last, or a run of them would stop every launch."""
        trials = self._storage.mirror.trials
        failed = {self._point(trial) for trial in trials if trial.number in self._failed_before}
        yield from (point for point in self._space.points() if point not in failed)
        yield from (point for point in self._space.points() if point in failed)

    def _open(self, claimed: FrozenTrial, attempt: int) -> optuna.Trial:
        self._study.sampler = self._samplers.for_trial(self._seed, claimed.number, attempt)
        return optuna_private.open_trial(self._study, optuna_private.trial_id(claimed))

    def _replace_repeat(self, claimed: FrozenTrial) -> None:
        if claimed.params and not self._is_repeat(self._space.as_written(claimed.params), claimed):
            return
        if (params := self._untried(claimed)) is not None:
            stored = {name: self._searched[name].stored(value) for name, value in params.items()}
            self._storage.set_drawn(stored, self._kinds)

    def _untried(self, claimed: FrozenTrial) -> dict[str, Any] | None:
        open_points, _ = self._taken(claimed)

        def is_new(point: Point | None) -> bool:
            return point not in self._tried and point not in open_points

        fixed = self._space.as_written(claimed.system_attrs.get(keys.FIXED_PARAMS, {}))
        if self._is_grid and not fixed:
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
            params |= {name: value for name, value in fixed.items() if name in params}
            if is_new(self._space.point(params)):
                return self._space.active_part(params)
        left = list(filter(is_new, self._space.points())) if self._size and not fixed else []
        return self._space.at(random.Random(seed).choice(left)) if left else None

    def _is_repeat(self, params: dict[str, Any], claimed: FrozenTrial) -> bool:
        point, (open_points, _) = self._space.point(params), self._taken(claimed)
        return point in self._tried or point in open_points

    def _taken(self, besides: FrozenTrial | None = None) -> tuple[set[Point], int]:
        """Update the tried points. Return the unfinished trials' points, and how many have none."""
        mirror = self._storage.mirror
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


def _is_plain(value: Any) -> bool:
    """Whether JSON brings it back as it was."""
    if type(value) is dict:
        return all(type(key) is str and _is_plain(inner) for key, inner in value.items())
    if type(value) is list:
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str)
