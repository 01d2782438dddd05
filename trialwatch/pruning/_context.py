"""What a launch knows about a search that a plain Optuna study does not."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from trialwatch._core.ranking import Ranking


@dataclass(frozen=True)
class EarlierStudy:
    """A study that `warm_start` names. It is only read."""

    ranking: Ranking
    trials: Sequence[FrozenTrial]


@dataclass(frozen=True)
class SearchContext:
    """What the scheduler tells the sampler before each trial. The defaults suit plain Optuna."""

    # The space that the study file declares. A function may draw more parameters by itself.
    distributions: Mapping[str, BaseDistribution] = field(default_factory=dict)
    # The number of the first trial that had today's space and code.
    first_trial_since_change: int = 0
    # The number of the first trial that counts as a start. Launches that only failed do not.
    first_trial_of_search: int = 0
    earlier_studies: Sequence[EarlierStudy] = ()
    # How many of their best points are tried first.
    n_warm_points: int = 0
    # How many whole trainings still fit in the budget, counting this trial's.
    trainings_left: float = math.inf
    # Whether the search will run out of trials before it runs out of epochs or time.
    trials_are_scarce: bool = False
    # How much a point's expected cost counts against it, from 0 to 1.
    cost_weight: float = 0.0
    # What a trial has taken from the budget, if there is one.
    cost_of: Callable[[FrozenTrial], float] | None = None
    # How many points were drawn for this trial already, and rejected as repeats.
    redraws: int = 0

    def position_in_design(self, trial_number: int) -> int:
        """A trial's place in the initial design, which starts at 0 after any warm points."""
        return trial_number - self.first_trial_of_search - self.n_warm_points
