"""The statistics of a verdict: whether a gain is more than the noise of the seeds.

Two trials are trained under the same new seeds, and their differences go into Student's paired
t-test. Each such test is a *look*. Noise gets another chance at every look, so `confidence_of_next`
makes the later ones stricter. `benchmarks/verdict.py` measures all of this by simulation.
"""

import math
from collections.abc import Sequence
from itertools import combinations, pairwise
from statistics import fmean, median, stdev
from typing import Literal, NamedTuple

Verdict = Literal["better", "worse", "unclear"]

MIN_SEEDS = 2  # one difference tells nothing of the noise

FIRST_CONFIDENCE = 0.95
LATER_CONFIDENCE = 0.99
STRICTEST_CONFIDENCE = 0.999
# Once the chances of a false `better` would add up to more than this, looks get the strictest
# confidence. That leaves them the rest of 1 in 20.
RISK_ALLOWANCE = 0.047
# A look that only adds seeds shares the others with the one before. It adds a separate look's risk
# times this, times its share of new seeds. The factor is fitted to the simulation.
ADDED_SEEDS_RISK = 2.4

# Relative. Values this close differ only by the rounding that threads bring to any sum.
ROUNDING_TOLERANCE = 1e-7

# A collapse is a drop from a trial's best value to its worst that is all three of these:
COLLAPSE_IN_STDS = 10  # far more than the usual noise,
COLLAPSE_OF_VALUE = 0.05  # large enough to matter,
COLLAPSE_OF_LEAD = 0.5  # and large beside the distance to the other trials.
# The usual noise is read from the closer pairs of values, which a collapse leaves alone. Of normal
# values, this share of the pairs is closer than this many standard deviations.
CLOSE_PAIRS_SHARE = 0.3
CLOSE_PAIRS_STDS = 0.545
# With fewer pairs than those of three seeds, the noise may well be larger than it looks.
ENOUGH_PAIRS = 9
# Equal values show a coarse metric, and not a lack of noise. They count as this far apart.
TIE_OF_VALUE = 0.01


class PairedTest(NamedTuple):
    """The result of one look. A gain is positive where the finalist is the better."""

    gain: float
    interval: tuple[float, float]
    confidence: float

    @property
    def verdict(self) -> Verdict:
        low, high = self.interval
        if low > 0:
            return "better"
        return "worse" if high < 0 else "unclear"


class LookSize(NamedTuple):
    """Which seeds a look has. Looks of one `series` compare the same trials, from the same seed."""

    series: object
    n_seeds: int


def paired_test(
    finalist_losses: Sequence[float], rival_losses: Sequence[float], confidence: float
) -> PairedTest:
    """The mean gain of the finalist over its rival, seed by seed, and its confidence interval."""
    from scipy.special import stdtrit  # slow to import, and most commands have no verdict to give

    pairs = zip(finalist_losses, rival_losses, strict=True)
    gains = [0.0 if are_all_equal(pair) else pair[1] - pair[0] for pair in pairs]
    degrees_of_freedom = len(gains) - 1
    critical_value = float(stdtrit(degrees_of_freedom, (1 + confidence) / 2))
    # Rounded values may differ by the same step under each seed, however noisy they are. Each has
    # an error that is uniform over a step, so that of a difference has a variance of step² / 6.
    std_of_rounding = _step_of([*finalist_losses, *rival_losses]) / math.sqrt(6)
    margin = critical_value * max(stdev(gains), std_of_rounding) / math.sqrt(len(gains))
    gain = fmean(gains)
    return PairedTest(gain, (gain - margin, gain + margin), confidence)


def _step_of(values: Sequence[float]) -> float:
    """The step of a coarse metric, such as 0.01 for one that is printed with two decimals, or 0."""
    ordered = sorted(values)
    gaps = [high - low for low, high in pairwise(ordered) if not are_all_equal([low, high])]
    if len(gaps) < len(values) - 1:  # two values are equal, as those of a fine metric never are
        return min(gaps, default=0.0)
    return 0.0


def confidence_of_next(earlier: Sequence[LookSize], look: LookSize) -> float:
    """The confidence of a look, given the study's earlier ones."""
    if not earlier:
        return FIRST_CONFIDENCE
    first, *later = [*earlier, look]
    risk = _risk_of_false_better(FIRST_CONFIDENCE)
    most_seeds = {first.series: first.n_seeds}
    for series, n_seeds in later:
        added_risk = _risk_of_false_better(LATER_CONFIDENCE)
        if series in most_seeds:
            share_of_new_seeds = abs(n_seeds - most_seeds[series]) / n_seeds
            added_risk *= min(1.0, ADDED_SEEDS_RISK * share_of_new_seeds)
        risk += added_risk
        most_seeds[series] = max(n_seeds, most_seeds.get(series, 0))
    return LATER_CONFIDENCE if risk <= RISK_ALLOWANCE else STRICTEST_CONFIDENCE


def _risk_of_false_better(confidence: float) -> float:
    return (1 - confidence) / 2  # the other half is a false `worse`


def are_all_equal(values: Sequence[float]) -> bool:
    """Whether the values differ by no more than rounding."""
    return math.isclose(min(values), max(values), rel_tol=ROUNDING_TOLERANCE)


def has_collapsed(losses: Sequence[float], of_others: Sequence[Sequence[float]]) -> bool:
    """Whether a trial's worst loss is too far from its best to be the usual noise.

    `of_others` has the losses of each trial that it is compared with. They help to tell how large
    the usual noise is.
    """
    if len(losses) < 2:
        return False
    best = min(losses)
    drop = max(losses) - best
    to_others = min((abs(median(other) - best) for other in of_others if other), default=0.0)
    return (
        drop > COLLAPSE_IN_STDS * _usual_std([losses, *of_others])
        and drop > COLLAPSE_OF_VALUE * abs(best)
        and drop > COLLAPSE_OF_LEAD * to_others
    )


def _usual_std(groups: Sequence[Sequence[float]]) -> float:
    """The standard deviation within the groups, by an estimate that ignores outliers.

    It is Rousseeuw and Croux's Qn, with the pairs of all groups pooled. Where there is little to go
    by, it errs on the large side.
    """
    distances = sorted(
        abs(one - other) or TIE_OF_VALUE * abs(one)
        for group in groups
        for one, other in combinations(group, 2)
    )
    std = distances[int(CLOSE_PAIRS_SHARE * len(distances))] / CLOSE_PAIRS_STDS
    return std * max(1.0, ENOUGH_PAIRS / len(distances))
