"""Each parameter's share of an objective's variation over the whole space, if that can be told.

A parameter's importance is Sobol's total effect: the mean squared change in a trial's final value
when that parameter alone is drawn again. A search crowds into one spot and prunes most trials, so
many functions fit what it has seen. Some are drawn from a model, and the shares of each are
computed. They are given only if nearly all of those functions agree on them.
"""

import math
from collections.abc import Sequence
from statistics import median

import numpy as np
from optuna.trial import TrialState

from trialwatch._commands.report.failure_regions import draw_regions
from trialwatch._commands.report.searched_space import INACTIVE, Array, SearchedSpace
from trialwatch._commands.report.trial_losses import (
    TrialLosses,
    curves_of,
    mark_explosions,
    reports_foretell_values,
)
from trialwatch._commands.report.value_model import Features, ValueModel
from trialwatch._core import keys
from trialwatch._core.ranking import is_excluded
from trialwatch._core.text import thinned
from trialwatch._storage.cache import freeze
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results

LEAST_TRIALS = 10
LEAST_SCORED_TRIALS = 5  # of those, the ones that neither diverged nor failed
MOST_TRIALS = 120  # a fit's time is cubic in them
MOST_COMPLETE_FIRST = 20  # complete trials are few, and only they show how curves end

# A small study leaves the most open, and its fits are the quickest.
FEWEST_FITS, MOST_FITS = 3, 12
TRIALS_IN_ALL_FITS = 360
N_FUNCTIONS = 96
N_PROBES = 512  # the points at which each function is asked

# Shares are given if this part of the functions has every share within this distance of them.
LEAST_AGREEMENT = 0.9
AGREEING_WITHIN = 0.2
LEAST_SIGNAL_TO_NOISE = 2  # in variance. A function with less agrees with none.
MOST_ASSUMED = 0.2  # the part of the effects that may rest on choices that were rarely tried

# The prior that failures have nothing to do with the parameters.
ACCIDENT_PRIOR_OF_A_CRASH = 0.5
ACCIDENT_PRIOR_OF_A_DIVERGENCE = 0.005
# A failure counts as worse than the worst value by the values' range, which noise alone gives too.
NOISE_STDS_IN_A_RANGE = 4


def importances(results: Results, trials: Sequence[StoredTrial]) -> list[dict[str, float] | None]:
    """For each objective, the shares by parameter, or None where the trials cannot tell.

    `trials` are the study's complete and pruned trials, or an even sample of them.
    """
    cannot_tell: list[dict[str, float] | None] = [None] * len(results.maximize)
    trials = sorted([*trials, *_failed_trials(results, trials)], key=lambda trial: trial.number)
    launches = results.stored.launches
    written = launches[-1]["space"] if launches else {}
    space = SearchedSpace([freeze(trial) for trial in trials], written)
    if not space.names or not space.is_understood:
        return cannot_tell

    held = np.flatnonzero(space.holds)
    if len(held) < LEAST_TRIALS:
        return cannot_tell
    trials = [trials[index] for index in held]
    points = space.points[held]
    chosen = _most_telling(trials, points, space)
    trials = [trials[index] for index in chosen]
    results.read_reports(trials)

    rule = results.settings.get("value", "best")
    shares = []
    for objective in range(len(results.maximize)):
        losses = [TrialLosses(trial, objective, results.maximize, rule) for trial in trials]
        try:
            shares.append(_agreed(_plausible_shares(space, points[chosen], losses), space.names))
        except np.linalg.LinAlgError:  # the losses span more than floats can fit
            shares.append(None)
    return shares


def _failed_trials(results: Results, done: Sequence[StoredTrial]) -> Sequence[StoredTrial]:
    """The trials that failed under today's code, sampled as thinly as the `done` ones."""
    latest_code = max((each.system_attrs.get(keys.CODE, 0) for each in done), default=0)
    failed = [
        trial
        for trial in results.in_state(TrialState.FAIL)
        if trial.system_attrs.get(keys.CODE, 0) >= latest_code and not is_excluded(trial)
    ]
    sampled_share = len(done) / max(1, results.n_done)
    return thinned(failed, max(1, min(len(done), math.ceil(len(failed) * sampled_share))))


def _most_telling(trials: Sequence[StoredTrial], points: Array, space: SearchedSpace) -> list[int]:
    """The indexes of at most MOST_TRIALS trials: some complete ones, then the furthest apart."""
    complete = [index for index, each in enumerate(trials) if each.state == TrialState.COMPLETE]
    first = list(thinned(complete, MOST_COMPLETE_FIRST))
    pairs = zip(space.dimensions, points.T, strict=True)
    coordinates = np.column_stack([dimension.coordinates[levels] for dimension, levels in pairs])
    coordinates[points == INACTIVE] = 0.5

    chosen: list[int] = []
    distances = np.full(len(trials), np.inf)  # to the nearest chosen point
    for count in range(min(len(trials), MOST_TRIALS)):
        index = first[count] if count < len(first) else int(distances.argmax())
        chosen.append(index)
        distances = np.minimum(distances, np.square(coordinates - coordinates[index]).sum(axis=1))
        distances[index] = -1
    return chosen


def _plausible_shares(space: SearchedSpace, points: Array, trials: list[TrialLosses]) -> Array:
    """A row of shares for each function that is drawn, of NaN if the trials do not bear it out."""
    nothing = np.full((1, len(space.names)), math.nan)
    mark_explosions(trials)
    complete = [trial for trial in trials if trial.is_complete and not trial.has_failed]
    uses_pruned = reports_foretell_values(complete)
    scored = [
        index
        for index, trial in enumerate(trials)
        if not trial.has_failed and (trial.is_complete or (uses_pruned and trial.steps))
    ]
    if not complete or len(scored) < LEAST_SCORED_TRIALS:
        return nothing
    failed = [index for index, trial in enumerate(trials) if trial.has_failed]
    tried = list(zip(space.dimensions, np.unique(points[scored + failed], axis=0).T, strict=True))
    if not all(dimension.is_covered_by(levels) for dimension, levels in tried):
        return nothing

    random = np.random.default_rng(0)
    probes = _probes(space, random)
    values, noise = _draw_values(space, points[scored], [trials[i] for i in scored], probes, random)
    smooth_effects = _total_effects(values)
    if failed:
        rates = _draw_failure_rates(space, points, trials, probes, random)
        worst = values.max(axis=(1, 2))
        span = np.maximum(np.ptp(values, axis=(1, 2)), NOISE_STDS_IN_A_RANGE * np.sqrt(noise))
        failure = worst + np.where(span > 0, span, 1)
        values += rates * (failure[:, None, None] - values)

    effects = _total_effects(values)
    totals = effects.sum(axis=1)
    has_signal = values[:, 0].var(axis=1) > LEAST_SIGNAL_TO_NOISE * noise
    # Under a rarely tried choice, the other parameters' effects are assumed to be as elsewhere.
    of_the_others = smooth_effects.sum(axis=1, keepdims=True) - smooth_effects
    assumed = of_the_others * [dimension.rarely_tried(levels) for dimension, levels in tried]
    is_founded = has_signal & (assumed.max(axis=1) <= MOST_ASSUMED * totals)
    return np.asarray(effects / np.where(is_founded, totals, math.nan)[:, None])


def _total_effects(values: Array) -> Array:
    """Twice each function's total effects, by Jansen's formula, from its values at the probes."""
    return np.asarray(np.square(values[:, 1:] - values[:, :1]).mean(axis=2))


def _probes(space: SearchedSpace, random: np.random.Generator) -> Array:
    """Evenly spread points, and then for each parameter a copy in which it alone is drawn again."""
    points, others = space.draw(N_PROBES, random), space.draw(N_PROBES, random)
    columns = np.arange(len(space.names))
    copies = [np.where(columns == column, others, points) for column in columns]
    return np.array([space.as_trained(each) for each in [points, *copies]])


def _draw_values(
    space: SearchedSpace,
    points: Array,
    trials: list[TrialLosses],
    probes: Array,
    random: np.random.Generator,
) -> tuple[Array, Array]:
    """Each drawn function's final loss at the probes, and the variance of its noise."""
    curves = curves_of(trials)
    if curves is None:
        return np.zeros((N_FUNCTIONS, *probes.shape[:2])), np.zeros(N_FUNCTIONS)
    features = Features(space.dimensions)
    is_read = np.isfinite(curves.losses).any(axis=1)
    model = ValueModel(features, points[is_read], curves._replace(losses=curves.losses[is_read]))
    n_fits = min(max(TRIALS_IN_ALL_FITS // len(trials), FEWEST_FITS), MOST_FITS)
    fits = model.fit(n_fits, random)
    functions = []
    for theta in fits:
        functions += model.draw(theta, math.ceil(N_FUNCTIONS / len(fits)), random)
    functions = functions[:N_FUNCTIONS]

    base = features.of(probes[0])
    changed = []
    for copy in probes[1:]:
        step = features.of(copy) - base
        columns = np.flatnonzero(step.any(axis=0))
        changed.append((columns, step[:, columns]))
    values = np.array([function.at(base, changed) for function in functions])
    return values, np.array([function.noise_variance for function in functions])


def _draw_failure_rates(
    space: SearchedSpace,
    points: Array,
    trials: list[TrialLosses],
    probes: Array,
    random: np.random.Generator,
) -> Array:
    """For each drawn function, how often a training at each probe diverges or fails."""
    has_failed = np.array([trial.has_failed for trial in trials])
    # A trial that was pruned before the step at which others failed might have failed too.
    usual_step = median(trial.last_step for trial in trials if trial.has_failed)
    has_survived = np.array([each.is_complete or each.last_step > usual_step for each in trials])
    is_known = has_failed | has_survived

    any_diverged = any(trial.has_diverged for trial in trials)
    prior = ACCIDENT_PRIOR_OF_A_DIVERGENCE if any_diverged else ACCIDENT_PRIOR_OF_A_CRASH
    regions = draw_regions(
        space.dimensions, points[is_known], has_failed[is_known], prior, N_FUNCTIONS, random
    )
    is_inside = np.stack([regions.contain(copy, space.dimensions) for copy in probes], axis=1)
    return np.asarray(is_inside * regions.rate[:, None, None])


def _agreed(shares: Array, names: Sequence[str]) -> dict[str, float] | None:
    """The mean of the rows of shares, if enough of them lie near it."""
    has_signal = ~np.isnan(shares).any(axis=1)
    if not has_signal.any():
        return None
    mean = shares[has_signal].mean(axis=0)
    agrees = np.abs(shares - mean).max(axis=1) <= AGREEING_WITHIN
    if agrees.mean() < LEAST_AGREEMENT:
        return None
    return dict(zip(names, mean.tolist(), strict=True))
