"""Stops a trial between two of its repeats, if it is behind the leader's same repeats."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

from optuna.trial import FrozenTrial

from trialwatch._core.ranking import Ranking
from trialwatch._core.repeats import planned_repeats, repeat_values

LEAST_CHANCE = 0.1


def why_behind(trial: FrozenTrial, trials: Sequence[FrozenTrial], ranking: Ranking) -> str | None:
    """Why a trial should train no more repeats, or None if it should go on."""
    from scipy.special import stdtr

    count = planned_repeats(trial)
    leader = next((t for t in ranking.best_first(trials) if len(repeat_values(t)) == count), None)
    if leader is None or len(ranking.maximize) > 1:
        return None
    sign = -1 if ranking.maximize[0] else 1
    pairs = zip(repeat_values(trial), repeat_values(leader), strict=False)
    differences = [sign * (own - leaders) for own, leaders in pairs]
    done = len(differences)
    if done < 2 or fmean(differences) <= 0:
        return None
    std = math.sqrt(variance(differences) * (count - done) / (count * done))
    if std and stdtr(done - 1, -fmean(differences) / std) > LEAST_CHANCE:
        return None
    return f"after {done} of {count} repeats, it is behind trial {leader.number}"
