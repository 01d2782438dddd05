"""Rounds a proposal to the few digits that a person would have typed, such as 0.00037."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from optuna.distributions import BaseDistribution, FloatDistribution

from trialwatch._core.unit_cube import size_of

USUAL_DIGITS = 3
MOST_DIGITS = 15  # that a float holds


def rounded(value: Any, distribution: BaseDistribution, digits: int = USUAL_DIGITS) -> Any:
    """A value of a continuous range, rounded within that range. Any other is returned as it is.

    On a log scale the digits are the value's own. On a linear one they are those of the range's
    width, so 0.0000382 in a range from 0 to 0.3 is 0.
    """
    if not isinstance(distribution, FloatDistribution) or size_of(distribution) is not None:
        return value
    low, high = distribution.low, distribution.high
    size = min(value, value * math.log(high / low)) if distribution.log else high - low
    if not 0 < size < math.inf:
        return value
    decimals = digits - math.ceil(math.log10(size))
    plain = round(value, decimals) + 0.0  # adding 0.0 turns -0.0 into 0.0
    return min(max(plain, low), high)


def rounded_point(
    params: Mapping[str, Any],
    distributions: Mapping[str, BaseDistribution],
    tried: Sequence[Mapping[str, Any]],
    least_digits: int = USUAL_DIGITS,
) -> dict[str, Any]:
    """The parameters with `least_digits`, or as many more as it takes to be none of `tried`."""
    searched = [{name: other[name] for name in params if name in other} for other in tried]
    for digits in range(least_digits, MOST_DIGITS):
        point = {
            name: rounded(value, distributions[name], digits) for name, value in params.items()
        }
        if not any(other.items() <= point.items() for other in searched):
            return point
    return dict(params)
