"""Each parameter's share of an objective's variation over the whole space, if that can be told.

A search crowds into one spot, so its trials alone say little about the space. A Gaussian process is
fitted to them instead, and asked about points that are spread evenly. A parameter's importance is
Sobol's total effect: the mean squared change in the prediction when it alone is drawn again.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from statistics import median

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core.text import thinned
from trialwatch._core.unit_cube import to_unit
from trialwatch._storage.cache import freeze
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results
from trialwatch.pruning._gaussian_process import Array, GaussianProcess

LEAST_TRIALS = 10
MOST_TRIALS = 200  # a fit's time is cubic in them
N_EARLY_TRIALS = 50  # are always among those, since they are the most widely spread
N_REFERENCE_TRIALS = 20  # the complete ones from which a pruned trial's end is estimated
FIT_STEPS = 50
N_PROBES = 1024  # the points at which the model is asked
# The model must explain this share of the variation, both of trials that it has not seen and over
# the space. Otherwise "cannot tell" is the truer answer.
LEAST_EXPLAINED = 0.6


def importances(results: Results, trials: Sequence[StoredTrial]) -> list[dict[str, float] | None]:
    """For each objective, the shares by parameter, or None where the trials cannot tell."""
    later = thinned(trials[N_EARLY_TRIALS:], MOST_TRIALS - N_EARLY_TRIALS)
    trials = [*trials[:N_EARLY_TRIALS], *later]
    results.read_reports(trials)

    shares: list[dict[str, float] | None] = []
    for objective, is_maximized in enumerate(results.maximize):
        losses = np.array(_FinalLosses(trials, objective, is_maximized).of_all())
        is_known = np.isfinite(losses)
        if is_known.sum() < LEAST_TRIALS or len(set(losses[is_known])) == 1:
            shares.append(None)
            continue
        known = [freeze(trials[index]) for index in np.flatnonzero(is_known)]
        shares.append(_shares(known, losses[is_known]))
    return shares


class _FinalLosses:
    """Each trial's loss at its end. A pruned trial is credited with what complete ones gained."""

    def __init__(self, trials: Sequence[StoredTrial], objective: int, is_maximized: bool) -> None:
        self._trials = trials
        self._objective = objective
        self._sign = -1 if is_maximized else 1
        self._curves = {trial.id: trial.curve for trial in trials}
        complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
        self._references = thinned(complete, N_REFERENCE_TRIALS)
        self._gain_by_step: dict[int, float] = {}

    def of_all(self) -> list[float]:
        """The losses in the trials' order, with NaN for one that cannot be estimated."""
        return [self._final(trial) for trial in self._trials]

    def _final(self, trial: StoredTrial) -> float:
        if trial.state == TrialState.COMPLETE:
            return self._sign * trial.values[self._objective]
        last_step = max(self._curves[trial.id], default=0)
        return self._best_until(trial, last_step) - self._usual_gain_after(last_step)

    def _best_until(self, trial: StoredTrial, last_step: int) -> float:
        curve = self._curves[trial.id]
        losses = [self._sign * curve[step][self._objective] for step in curve if step <= last_step]
        return min(filter(math.isfinite, losses), default=math.nan)

    def _usual_gain_after(self, step: int) -> float:
        if step not in self._gain_by_step:
            gains = [self._best_until(each, step) - self._final(each) for each in self._references]
            finite = list(filter(math.isfinite, gains))
            self._gain_by_step[step] = median(finite) if finite else math.nan
        return self._gain_by_step[step]


def _shares(trials: Sequence[FrozenTrial], losses: Array) -> dict[str, float] | None:
    """The importances by the first model that fits: of the losses, or else of their ranks."""
    distributions = {
        name: distribution
        for trial in trials
        for name, distribution in trial.distributions.items()
        if not distribution.single()
    }
    if not distributions:
        return None
    space = _Space(distributions)
    points = space.encode(trials)

    scaled = losses / np.abs(losses).max()  # so that their squares cannot overflow
    # If a few trials exploded, nothing smooth fits the losses themselves.
    _, ranks = np.unique(scaled, return_inverse=True)
    for values in (scaled, ranks):
        standardized = (values - values.mean()) / values.std()
        process = GaussianProcess.regression(points, space.is_categorical, standardized, FIT_STEPS)
        effects = _total_effects(process, space)
        if effects is not None:
            return dict(zip(distributions, (effects / effects.sum()).tolist(), strict=True))
    return None


class _Space:
    """Draws and encodes points: a range as a coordinate from 0 to 1, and a choice as its index."""

    def __init__(self, distributions: Mapping[str, BaseDistribution]) -> None:
        self._distributions = distributions
        self._random = np.random.default_rng(0)
        self.is_categorical = np.array(
            [isinstance(each, CategoricalDistribution) for each in distributions.values()]
        )

    def draw(self, count: int) -> Array:
        columns = [
            self._random.integers(len(each.choices), size=count)
            if isinstance(each, CategoricalDistribution)
            else self._random.random(count)
            for each in self._distributions.values()
        ]
        return np.column_stack(columns).astype(float)

    def encode(self, trials: Sequence[FrozenTrial]) -> Array:
        """The trials' points. A parameter that a trial lacks could have been anything."""
        points = self.draw(len(trials))
        for row, trial in enumerate(trials):
            for column, (name, distribution) in enumerate(self._distributions.items()):
                with suppress(KeyError, ValueError):  # not drawn, or no longer a choice
                    points[row, column] = to_unit([trial.params[name]], distribution)[0]
        return points


def _total_effects(process: GaussianProcess, space: _Space) -> Array | None:
    """Each parameter's total effect, or None if the model explains too little to be believed."""
    probes, others = space.draw(N_PROBES), space.draw(N_PROBES)
    mean, std = process.predict(probes)
    explained_of_trials = 1 - np.square(process.leave_one_out_errors()).mean()
    explained_of_space = mean.var() / (mean.var() + np.square(std).mean())
    if min(explained_of_trials, explained_of_space) < LEAST_EXPLAINED:
        return None

    effects = []
    for column in range(probes.shape[1]):
        changed = probes.copy()
        changed[:, column] = others[:, column]
        effects.append(np.square(mean - process.predict(changed).mean).mean())
    return np.array(effects)
