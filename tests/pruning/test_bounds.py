"""The limits of one range, under forecasts that are made up."""

from types import SimpleNamespace

import numpy as np
import pytest
from optuna.distributions import FloatDistribution

from trialwatch._core.unit_cube import UnitCube
from trialwatch.pruning._bounds import bounds_for

FLAT = {0: 0, 1: 0}


def limits(forecast, tried=(0.5,), baseline=None, is_on_a_plateau=False):
    """`forecast` has the score at some coordinates. The first of `tried` is the leader."""
    points = np.array(tried)[:, None]
    model = SimpleNamespace(
        cube=UnitCube({"x": FloatDistribution(0, 1)}),
        process=SimpleNamespace(points=points),
        is_on_a_plateau=lambda: is_on_a_plateau,
    )

    def score_at(points):
        return np.interp(points[:, 0], list(forecast), list(forecast.values()))

    low, high = bounds_for(model, score_at, points[0], baseline)
    return pytest.approx((low[0], high[0]))


def test_a_side_is_open_until_a_trial_has_looked_at_it():
    assert limits(FLAT) == (0.1, 0.9)
    assert limits(FLAT, tried=(0.5, 0.15)) == (0.25, 0.9)
    assert limits(FLAT, tried=(0.5, 0.15, 0.85)) == (0.25, 0.75)


def test_a_forecast_that_improves_towards_an_end_opens_it():
    assert limits({0: 1, 1: 0}, tried=(0.5, 0.15, 0.85)) == (0.25, 1)


def test_a_return_to_the_mean_past_a_bad_trial_opens_no_end():
    assert limits({0: 0, 0.3: -2, 0.75: 1, 1: 0}, tried=(0.3, 0.75)) == (0.1, 0.9)


def test_the_leader_and_the_baseline_are_within_the_bounds():
    assert limits(FLAT, tried=(0.85, 0.02), baseline=np.array([0.02])) == (0.02, 0.9)


def test_no_limit_holds_on_a_plateau():
    assert limits(FLAT, is_on_a_plateau=True) == (0, 1)
