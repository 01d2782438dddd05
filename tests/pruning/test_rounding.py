import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from optuna.distributions import FloatDistribution, IntDistribution

from trialwatch.pruning._rounding import rounded, rounded_point

RATE = FloatDistribution(1e-5, 0.1, log=True)


@pytest.mark.parametrize(
    ("value", "distribution", "plain"),
    [
        (0.00037249, RATE, 0.000372),
        (0.0999987, RATE, 0.1),
        (3.82e-5, FloatDistribution(0, 0.3), 0.0),
        (0.12749, FloatDistribution(0, 0.3), 0.127),
        (0.12749, FloatDistribution(0, 1), 0.127),
        (0.9973149, FloatDistribution(0.99, 0.9999), 0.99731),
        (0.9973149, FloatDistribution(0.99, 0.9999, log=True), 0.99731),
        (0.12344, FloatDistribution(0.12341, 0.9), 0.12341),
        (0.1875, FloatDistribution(0, 1, step=0.0625), 0.1875),
        (12345, IntDistribution(1, 99999), 12345),
    ],
)
def test_a_value_has_few_digits_but_its_range_keeps_many_values(value, distribution, plain):
    assert rounded(value, distribution) == plain


def test_zero_has_no_sign():
    assert math.copysign(1, rounded(-1e-9, FloatDistribution(-1, 1))) == 1


@given(st.lists(st.floats(1e-300, 1e300), min_size=3, max_size=3), st.booleans())
def test_it_stays_in_its_range(numbers, log):
    low, value, high = sorted(numbers)
    assert low <= rounded(value, FloatDistribution(low, high, log=log)) <= high


def test_a_point_gets_more_digits_rather_than_repeat_another():
    tried = [{"lr": 0.000372, "a constant": 2}]
    assert rounded_point({"lr": 0.00037249}, {"lr": RATE}, tried) == {"lr": 0.0003725}
