"""The algebra, against the equations of the module's docstring written out pair by pair."""

import math

import numpy as np
import pytest
from scipy.optimize import approx_fprime

from trialwatch.pruning._acquisition import log_expected_improvement
from trialwatch.pruning._gaussian_process import (
    GaussianProcess,
    Observations,
    Prediction,
    prior,
    split,
)

RANDOM = np.random.default_rng(0)
POINTS = np.c_[RANDOM.random((6, 2)), RANDOM.integers(2, size=6)]
IS_CATEGORICAL = np.array([False, False, True])
SEEN = Observations(np.arange(12) % 6, RANDOM.choice([0.2, 0.5, 1], 12), RANDOM.normal(size=12))
THETA = prior(3)[0] + RANDOM.normal(0, 0.3, 10)


def process():
    return GaussianProcess(POINTS, IS_CATEGORICAL, SEEN, THETA, lambda x: x[:, :1])


def kernel(one, other):
    """Between two of (trial, point, progress), without the noise."""
    (i, x, t), (j, z, u) = one, other
    log_lengths, shape = split(THETA)
    lengths = np.exp(log_lengths)
    squares = np.where(IS_CATEGORICAL, (x != z) / 2, (x - z) ** 2)
    r = math.sqrt(5 * (squares / lengths**2).sum())
    k_x = math.exp(shape.log_joint_scale) ** 2 * (1 + r + r * r / 3) * math.exp(-r)
    a = math.exp(shape.log_additive_scale) ** 2 * math.exp(prior(3)[0][0]) / lengths / 3
    k_x += (a * np.exp(-squares / (2 * 0.27**2))).sum()

    def over_time(log_scale):
        r = math.sqrt(3) * abs(t - u) / math.exp(log_scale)
        return math.exp(shape.growth * (t + u - 2)) * (1 + r) * math.exp(-r)

    k_d = math.exp(shape.log_drift_scale) ** 2 * over_time(shape.log_drift_time_scale)
    k_m = 1 + 2 * (1 - t) * (1 - u) + 0.1 * math.exp(-8 * (t - u) ** 2)
    return k_m + k_x * over_time(shape.log_time_scale) + (i == j) * k_d + 0.5**2 * x[0] * z[0]


INPUTS = [(i, POINTS[i], t) for i, t in zip(SEEN.trial, SEEN.progress, strict=True)]
NOISE = math.exp(split(THETA)[1].log_noise) ** 2 + 1e-5
K = np.array([[kernel(a, b) for b in INPUTS] for a in INPUTS]) + NOISE * np.eye(12)
Y = SEEN.value - 0.5 * POINTS[SEEN.trial, 0]


@pytest.mark.parametrize("trial", [None, 4])
def test_a_prediction_is_the_posterior(trial):
    point = np.array([0.3, 0.9, 1.0]) if trial is None else POINTS[trial]
    asked = (trial, point, 1)
    k_star = np.array([kernel(seen, asked) for seen in INPUTS])
    mean, std = process().predict(point[None]) if trial is None else process().predict_trial(trial)
    assert mean[0] == pytest.approx(k_star @ np.linalg.solve(K, Y) + 0.5 * point[0])
    assert std[0] ** 2 == pytest.approx(kernel(asked, asked) - k_star @ np.linalg.solve(K, k_star))


def test_the_likelihood_and_its_gradient():
    value, gradient = process().negative_log_likelihood(THETA)
    assert value == pytest.approx(Y @ np.linalg.solve(K, Y) / 2 + np.linalg.slogdet(K)[1] / 2)
    by_differences = approx_fprime(THETA, lambda t: process().negative_log_likelihood(t)[0], 1e-7)
    assert gradient == pytest.approx(by_differences, rel=1e-3, abs=1e-3)


def test_the_expected_improvement():
    draws = np.random.default_rng(0).normal(1, 2, 400_000)
    found = log_expected_improvement(Prediction(np.array([1, 1e3, -1e3]), np.array([2, 1, 1])), 0)
    assert math.exp(found[0]) == pytest.approx(np.maximum(-draws, 0).mean(), rel=0.02)
    assert -math.inf < found[1] < -1e5 and found[2] == pytest.approx(math.log(1e3))
