"""Stops a trial between two of its repeats, if it is behind the leader's same repeats.

Repeat k has the same seed and fold in every trial, so its loss is modelled as

    loss[trial, k] = mean[trial] + difficulty[k] + noise

The difficulty cancels in a paired difference, which leaves twice the noise's variance. After k of n
repeats, the trial's final mean is forecast by a t distribution, with

    centre     the mean of its k losses, less the mean difficulty of those repeats
    variance   noise variance * (1 + 1/m) * (n - k) / (n * k)

where the difficulties come from the m best complete trials. The trial stops if it is behind the
leader so far, and is unlikely to end ahead. In clinical trials this is called stochastic
curtailment.

One or two differences say little of the noise. So it is pooled with that of the trials nearest to
the leader. Poor points are often noisier than good ones, and are left out of the pool; a trial that
is noisy itself shows that in its own differences, which count too.
"""

import math
from collections.abc import Sequence
from statistics import fmean, pvariance, stdev, variance
from typing import NamedTuple

from optuna.trial import FrozenTrial

from trialwatch._core.ranking import Ranking, as_loss, is_excluded
from trialwatch._core.repeats import planned_repeats, repeat_values
from trialwatch._core.text import format_value

# These were chosen with `python -m benchmarks.repeats --first-seed 0`.
LEAST_CHANCE = 0.08  # of ending ahead. A higher one saves more epochs, and loses more near-ties.
N_NEAREST = 4  # trials, from which the noise and the repeats' difficulties are learnt
MOST_POOLED_DEGREES = 4  # of freedom. So a trial's own differences soon count as much as the pool.
LEAST_POOLED_DEGREES = 2  # with fewer, the pool is too likely to be small by chance
# A first repeat that is forecast within this many of the leader's standard deviations is not cut
# short. They are many, since they must also cover the error of a forecast from a noisy curve.
STDS_OF_AN_UNLUCKY_REPEAT = 5.0
GREATEST_LOSS = 1e150  # a variance squares the losses, and a float ends near 1e308

Losses = list[float]  # of a trial's repeats, in order


class _Variance(NamedTuple):
    """An estimate of the variance of a paired difference."""

    value: float
    degrees: int  # of freedom


def losses_of_repeats(trial: FrozenTrial, ranking: Ranking) -> Losses:
    """The first objective's loss in each repeat that a trial has ended."""
    return [as_loss(value, ranking.maximize[0]) for value in repeat_values(trial)]


def bar_for_a_first_repeat(leaders_losses: Losses) -> float:
    """The loss that a first repeat must be sure to miss, for a pruner to cut its curve short.

    Any closer trial finishes that repeat, which costs little, and is left to `why_behind`.
    """
    unlucky = fmean(leaders_losses) + STDS_OF_AN_UNLUCKY_REPEAT * stdev(leaders_losses)
    return max(unlucky, leaders_losses[0])


def why_behind(trial: FrozenTrial, trials: Sequence[FrozenTrial], ranking: Ranking) -> str | None:
    """Why a trial should train no more repeats, or None if it should go on.

    It always goes on until another is complete, and with several objectives, where there is no one
    leader to be behind.
    """
    count = planned_repeats(trial)
    complete = [each for each in ranking.best_first(trials) if len(repeat_values(each)) == count]
    if not complete or len(ranking.maximize) > 1:
        return None

    def losses_of(each: FrozenTrial) -> Losses:
        return [_squarable(loss) for loss in losses_of_repeats(each, ranking)]

    leader = complete[0]
    losses = losses_of(trial)
    best = [losses_of(each) for each in complete[:N_NEAREST]]
    if fmean(paired_differences(losses, best[0])) <= 0:
        return None
    others = [
        losses_of(each)
        for each in trials
        if each.number not in (trial.number, leader.number) and not is_excluded(each)
    ]
    chance = chance_to_lead(losses, best, others)
    if chance >= LEAST_CHANCE:
        return None

    done = len(losses)
    own_mean = fmean(repeat_values(trial))
    leaders_mean = fmean(repeat_values(leader)[:done])
    return (
        f"after {done} of {count} repeats, it has {format_value(own_mean)} where trial "
        f"{leader.number} had {format_value(leaders_mean)} on the same, and its chance to end "
        f"ahead is {'under 1%' if chance < 0.01 else f'about {chance:.0%}'}"
    )


def chance_to_lead(losses: Losses, best: Sequence[Losses], others: Sequence[Losses]) -> float:
    """The chance that a trial with these `losses` so far ends with a lower mean than the leader.

    `best` are the best complete trials, the leader first. `others` are all but the leader and this
    trial, with as many repeats as they have.
    """
    from scipy.special import stdtr  # slow to import, and most studies have no repeats

    leader = best[0]
    done = len(losses)
    count = len(leader)
    difficulty = fmean(fmean(each[:done]) - fmean(each) for each in best)
    gap = fmean(losses) - difficulty - fmean(leader)

    pooled = _pooled_variance(leader, others)
    degrees = pooled.degrees + done - 1
    own_squares = done * pvariance(paired_differences(losses, leader))
    noise_variance = (pooled.degrees * pooled.value + own_squares) / degrees / 2
    std = math.sqrt(noise_variance * (1 + 1 / len(best)) * (count - done) / (count * done))
    if not std:
        return float(gap <= 0)
    return float(stdtr(degrees, -gap / std))


def _pooled_variance(leader: Losses, others: Sequence[Losses]) -> _Variance:
    """The variance of the differences from the leader, within the trials that are nearest to it."""
    with_a_spread = [paired_differences(each, leader) for each in others if len(each) > 1]
    nearest = sorted(with_a_spread, key=fmean)[:N_NEAREST]
    degrees = sum(len(each) - 1 for each in nearest)
    squares = sum(len(each) * pvariance(each) for each in nearest)
    if degrees >= LEAST_POOLED_DEGREES and squares:
        return _Variance(squares / degrees, min(degrees, MOST_POOLED_DEGREES))
    # The leader's own spread includes that of the difficulties, so it errs towards going on.
    return _Variance(2 * variance(leader), min(len(leader) - 1, LEAST_POOLED_DEGREES))


def _squarable(loss: float) -> float:
    """Clip a huge loss, such as an exploded perplexity, so that its square cannot overflow."""
    return min(max(loss, -GREATEST_LOSS), GREATEST_LOSS)


def paired_differences(losses: Losses, leader: Losses) -> Losses:
    """By how much each repeat is behind the leader's same one."""
    return [own - leaders for own, leaders in zip(losses, leader, strict=False)]
