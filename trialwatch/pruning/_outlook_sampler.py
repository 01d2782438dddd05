"""The sampler that goes with `OutlookPruner`: TPE, kept from closing in on one spot."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import FrozenTrial

from trialwatch._core.ranking import Ranking
from trialwatch._core.unit_cube import to_places
from trialwatch.pruning._hindsight import Hindsight, InformedSampler

NEAR = 0.7  # of the distance that a random point has from its nearest trial
PROBES = 8
PROPOSALS = 2
LARGE_STUDY = 1000  # trials, from which one proposal costs more than a short trial
REFINE_EVERY = 4  # these trials are plain TPE, so that the best spot is still refined
REFINE_FOR = 8  # and so are this many, after refining has given a new best

Space = dict[str, BaseDistribution]


class OutlookSampler(InformedSampler):
    """TPE that sees pruned trials by their best value, and avoids the spots already tried.

    `options` are those of `optuna.samplers.TPESampler`.
    """

    def __init__(self, *, seed: int | None = None, **options: Any) -> None:
        super().__init__(TPESampler(seed=seed, **options), Hindsight(pruned_by_best=True))
        self._random = RandomSampler(None if seed is None else (seed + 1) % 2**32)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: Space
    ) -> dict[str, Any]:
        proposal = super().sample_relative(study, trial, search_space)
        # Exploring is cheap only where bad trials are stopped early.
        if not proposal or trial.number % REFINE_EVERY == 0 or not self.hindsight.saw_pruning:
            return proposal
        space = {name: search_space[name] for name in proposal}
        tried = [
            other
            for other in self._seen(study, trial).get_trials(deepcopy=False)
            if all(other.distributions.get(name) == kind for name, kind in space.items())
        ]
        if not tried:
            return proposal
        probes = [
            {n: self._random.sample_independent(study, trial, n, kind) for n, kind in space.items()}
            for _ in range(PROBES)
        ]
        places = _Places([other.params for other in tried], space)
        around = [places.distances(probe) for probe in probes]
        near = NEAR * np.mean([distances.min() for distances in around])
        if (best := _recent_best(study, tried, trial)) and (
            places.distances(tried[best].params)[:best].min() < near
        ):
            return proposal
        for attempt in range(PROPOSALS if len(tried) < LARGE_STUDY else 1):
            if attempt:
                proposal = super().sample_relative(study, trial, search_space)
            if places.distances(proposal).min() >= near:
                return proposal
        for probe, distances in zip(probes, around, strict=True):
            if not any(self.hindsight.is_failure(tried[i]) for i in distances.argsort()[:2]):
                return probe
        return proposal

    def reseed_rng(self) -> None:
        super().reseed_rng()
        self._random.reseed_rng()


def _recent_best(study: Study, tried: list[FrozenTrial], trial: FrozenTrial) -> int | None:
    """Its place in `tried`, if the best trial is one of the last few."""
    ranking = Ranking.of(study.directions)
    ranked = [i for i, other in enumerate(tried) if ranking.ranks(other)]
    best = min(ranked, key=lambda i: ranking.losses(tried[i])[0], default=None)
    return best if best and trial.number - tried[best].number <= REFINE_FOR else None


class _Places:
    """Parameter sets as points of the unit cube. Two choices are 0 or 1 apart."""

    def __init__(self, tried: Sequence[Mapping[str, Any]], space: Space) -> None:
        self._space = space
        self._is_choice = [isinstance(kind, CategoricalDistribution) for kind in space.values()]
        self._points = self._in_cube(tried)

    def distances(self, params: Mapping[str, Any]) -> np.ndarray:
        gaps = self._points - self._in_cube([params])
        return np.asarray(np.sqrt(np.where(self._is_choice, gaps != 0, gaps**2).sum(axis=1)))

    def _in_cube(self, sets: Sequence[Mapping[str, Any]]) -> np.ndarray:
        return np.column_stack([to_places([s[n] for s in sets], k) for n, k in self._space.items()])
