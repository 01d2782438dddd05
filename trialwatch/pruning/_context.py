"""What a launch knows that a plain Optuna study does not."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from trialwatch._core.ranking import Ranking


@dataclass(frozen=True)
class EarlierStudy:
    """A study to learn from."""

    ranking: Ranking
    trials: Sequence[FrozenTrial]


@dataclass(frozen=True)
class SearchContext:
    kinds: Mapping[str, BaseDistribution] = field(default_factory=dict)  # the declared space
    since: int = 0  # the first trial of today's space and code
    earlier: Sequence[EarlierStudy] = ()
    trainings_left: float = math.inf  # counting this one
    trials_are_scarce: bool = False  # and not epochs or time
    thrift: float = 0.0  # how much a point's cost counts against it, from 0 to 1
    spent_on: Callable[[FrozenTrial], float] | None = None
    attempt: int = 0  # an earlier draw for this trial was a repeat
