"""Each parameter's share of an objective's variation over the whole space, if that can be told.

A search crowds into one spot, and its trials alone say little of the space. So a Gaussian process
is fitted to them, and it is asked about evenly spread points (Sobol's total effects).
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from statistics import median
from typing import Any

import numpy as np
from optuna.distributions import CategoricalDistribution
from optuna.trial import TrialState
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize

from trialwatch._core.text import thinned
from trialwatch._core.unit_cube import to_unit
from trialwatch._storage.cache import freeze
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results

FEWEST, MOST, PROBES = 10, 200, 1024  # trials, trials, points
LEAST_EXPLAINED = 0.6  # of the variation of trials that are left out, and of the space's


def importances(results: Results, trials: Sequence[StoredTrial]) -> list[dict[str, float] | None]:
    """For each objective; None where the trials cannot tell."""
    early = trials[: MOST // 4]  # they are the most widely spread
    trials = [*early, *thinned(trials[len(early) :], MOST - len(early))]
    results.read_reports(trials)
    found = []
    for objective, up in enumerate(results.maximize):
        losses = _final_losses(trials, objective, -1 if up else 1)
        known = [(t, loss) for t, loss in zip(trials, losses, strict=True) if math.isfinite(loss)]
        enough = len(known) >= FEWEST and len({loss for _, loss in known}) > 1
        found.append(_shares(*zip(*known, strict=True)) if enough else None)
    return found


def _final_losses(trials: list[StoredTrial], objective: int, sign: int) -> list[float]:
    """A pruned trial is credited with what complete ones went on to gain."""

    def best_by(trial: StoredTrial, step: float) -> float:
        so_far = [sign * v[objective] for at, v in curves[trial.id].items() if at <= step]
        return min(filter(math.isfinite, so_far), default=math.nan)

    def final(trial: StoredTrial) -> float:
        if trial.state == TrialState.COMPLETE:
            return sign * trial.values[objective]
        step = max(curves[trial.id], default=0)
        if step not in gains:
            each = [best_by(other, step) - final(other) for other in complete]
            gains[step] = median(list(filter(math.isfinite, each)) or [math.nan])
        return best_by(trial, step) - gains[step]

    curves, gains = {trial.id: trial.curve for trial in trials}, dict[int, float]()
    complete = thinned([trial for trial in trials if trial.state == TrialState.COMPLETE], 20)
    return list(map(final, trials))


def _shares(trials: Sequence[StoredTrial], losses: Sequence[float]) -> dict[str, float] | None:
    random, frozen = np.random.default_rng(0), list(map(freeze, trials))
    kinds = {n: k for t in frozen for n, k in t.distributions.items() if not k.single()}
    if not kinds:
        return None
    sizes = [
        len(k.choices) if isinstance(k, CategoricalDistribution) else 0 for k in kinds.values()
    ]

    def spread(count: int) -> np.ndarray:
        return np.array(
            [random.integers(n, size=count) if n else random.random(count) for n in sizes]
        )

    places = spread(len(frozen)).astype(float)  # one that was not drawn could have been anything
    for row, (name, kind) in zip(places, kinds.items(), strict=True):
        for at, trial in enumerate(frozen):
            with suppress(KeyError, ValueError):
                row[at] = to_unit([trial.params[name]], kind)[0]
    values = np.array(losses) / np.abs(losses).max()
    # If a few exploded, nothing smooth fits the values themselves.
    for y in (values, np.unique(values, return_inverse=True)[1].astype(float)):
        model = _Model(places, sizes, (y - y.mean()) / y.std())
        first, second = spread(PROBES), spread(PROBES)
        means, doubt = model.predict(first)
        if min(model.explained, means.var() / (means.var() + doubt)) >= LEAST_EXPLAINED:
            swapped = (
                np.where(only[:, None], second, first) for only in np.eye(len(sizes), dtype=bool)
            )
            effects = np.array([np.square(means - model.predict(x)[0]).mean() for x in swapped])
            return dict(zip(kinds, (effects / effects.sum()).tolist(), strict=True))
    return None


class _Model:
    """Its settings are the logs of: each parameter's weight, the signal, and the noise."""

    def __init__(self, places: np.ndarray, sizes: list[int], y: np.ndarray) -> None:
        self._places, self._sizes, self._y = places, sizes, y
        self._own_gaps = np.array(list(self._gaps(places)))
        start, bounds = (
            [0.0] * len(sizes) + [0.0, -2.0],
            [(-12, 5)] * len(sizes) + [(-2, 5), (-9, 1)],
        )
        best = minimize(self._misfit, start, jac=True, bounds=bounds, options={"maxfun": 50}).x
        self._misfit(best)
        self.explained = 1 - np.square(self._inverse @ y / np.diag(self._inverse)).mean()

    def _gaps(self, others: np.ndarray) -> Iterator[np.ndarray]:
        for ours, theirs, size in zip(self._places, others, self._sizes, strict=True):
            yield (ours[:, None] != theirs) * 1.0 if size else np.square(ours[:, None] - theirs)

    def _misfit(self, logs: np.ndarray) -> tuple[float, np.ndarray]:
        *self._weights, self._signal, noise = np.exp(logs)
        shared = self._signal * np.exp(-np.tensordot(self._weights, self._own_gaps, 1))
        factor = cho_factor(shared + noise * (identity := np.eye(len(self._y))))
        self._inverse = cho_solve(factor, identity)
        solved = self._inverse @ self._y
        pull = (self._inverse - np.outer(solved, solved)) / 2
        by_weight = -np.tensordot(self._own_gaps, pull * shared, 2) * self._weights
        slopes = np.r_[by_weight, (pull * shared).sum(), np.trace(pull) * noise]
        return self._y @ solved / 2 + np.log(np.diag(factor[0])).sum(), slopes

    def predict(self, places: np.ndarray) -> tuple[np.ndarray, Any]:
        """The means, and the average variance."""
        gaps = sum(w * gap for w, gap in zip(self._weights, self._gaps(places), strict=True))
        shared = self._signal * np.exp(-gaps)
        solved = self._inverse @ shared
        return self._y @ solved, (self._signal - (solved * shared).sum(axis=0)).mean()
