"""A Gaussian process over parameters and progress, which predicts a trial's last value.

Its kernel has three parts. Like points have like curves: by all parameters at once, and by each on
its own. Each trial drifts from that in its own way. And all share one mean curve.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Array = np.ndarray
Hints = Callable[[Array], Array]  # for each point, what each earlier study expects of it

# The settings are a log length for each parameter, and a shape. Each prior is a mean and a width.
LENGTH = (-0.15, 1.1)  # for six parameters
SHAPE = {
    "joint": (0.35, 0.5),  # log size of the part that takes all parameters at once
    "alone": (-0.7, 0.5),  # and of the part that takes each alone
    "memory": (1.0, 0.35),  # log of the progress over which those parts stay alike
    "growth": (0.55, 0.35),  # how much wider they are at the end than at the start
    "own": (-2.45, 0.55),  # log size of a trial's own drift
    "own memory": (0.4, 0.35),
    "noise": (-2.6, 0.55),
}
ALONE_LENGTH = 0.27
SHARED = 1.1  # the variance of the mean curve at the end
TRUST, DOUBT = 0.5, 0.5  # the mean and the spread of a hint's weight


class Rows(NamedTuple):
    """What has been seen: each value, with its trial's index and its progress from 0 to 1."""

    trial: Array
    progress: Array
    value: Array


def prior(parameters: int) -> tuple[Array, Array]:
    length = (LENGTH[0] + math.log(parameters / 6) / 2, LENGTH[1])
    means, widths = np.array([*[length] * parameters, *SHAPE.values()]).T
    return means, widths


class Process:
    def __init__(
        self,
        points: Array,
        is_choice: Array,
        rows: Rows,
        settings: Array,
        hints: Hints | None = None,
    ) -> None:
        self.points, self._is_choice, self._rows, self._hints = points, is_choice, rows, hints
        self._size, self.settings = len(is_choice), settings
        self._times, self._at = np.unique(rows.progress, return_inverse=True)
        self._gaps = self._gaps_to(points)
        self._same = rows.trial[:, None] == rows.trial
        self._hinted = self._hints_at(points)[rows.trial]
        self._values = rows.value - TRUST * self._hinted.sum(axis=1)
        self._solved: tuple[Array, Array] | None = None

    def fit(self, steps: int) -> None:
        """Move the settings towards the likeliest."""
        from scipy.optimize import minimize

        means, widths = prior(self._size)

        def misfit(scores: Array) -> tuple[float, Array]:
            value, slopes = self.misfit(means + widths * scores)
            return value + scores @ scores / 2, slopes * widths + scores

        start, limits = (self.settings - means) / widths, {"maxfun": steps, "maxiter": steps}
        found = minimize(misfit, start, jac=True, bounds=[(-3, 3)] * len(start), options=limits)
        self.settings, self._solved = means + widths * found.x, None

    def predict(self, points: Array, trial: int | None = None) -> tuple[Array, Array]:
        """The mean and the spread at the end: of new trials, or of the one with this index."""
        from scipy.linalg import blas, lapack

        if self._solved is None:
            lower = lapack.dpotrf(self._covariance(self.settings)[0], lower=1)[0]
            self._solved = lower, blas.dtrsv(lower, self._values, lower=1)
        (lower, weights), hinted = self._solved, self._hints_at(points)
        space = _InSpace.of(self.settings, *self._gaps_to(points))
        time = _InTime.of(self.settings, self._rows.progress, np.ones(1))
        shared = (space.joint + space.alone)[self._rows.trial] * time.like + time.mean
        shared += (
            time.own * (self._rows.trial == trial)[:, None] + DOUBT**2 * self._hinted @ hinted.T
        )
        solved = blas.dtrsm(1.0, lower, shared, lower=1)
        joint, _, _, _, own, _, _ = np.exp(2 * self.settings[self._size :])
        variance = joint + space.sizes.sum() + own + SHARED + DOUBT**2 * (hinted**2).sum(axis=1)
        spread = np.sqrt(np.maximum(variance - (solved**2).sum(axis=0), 1e-6))
        return solved.T @ weights + TRUST * hinted.sum(axis=1), spread

    def misfit(self, settings: Array) -> tuple[float, Array]:
        """The negative log likelihood, and its slope in each setting."""
        from scipy.linalg import lapack

        covariance, space, time, in_space, in_time = self._covariance(settings)
        lower, failed = lapack.dpotrf(covariance, lower=1)
        if failed:
            return 1e9, np.zeros_like(settings)
        inverse = lapack.dpotri(lower, lower=1)[0]
        inverse = inverse + inverse.T - np.diag(np.diag(inverse))
        weights = inverse @ self._values
        pull = inverse - np.outer(weights, weights)
        trials, times = (
            np.eye(len(self.points))[self._rows.trial],
            np.eye(len(self._times))[self._at],
        )
        by_trial = trials.T @ (pull * in_time) @ trials
        like = times.T @ (pull * in_space) @ times * time.like
        own = times.T @ (pull * self._same) @ times * time.own
        squares, alike = self._gaps
        alone = space.sizes * np.tensordot(alike, by_trial, 2)
        lengths = space.weights * np.tensordot(squares, by_trial * space.slope, 2) - alone
        shape = [
            *((by_trial * space.joint).sum(), alone.sum()),
            *((like * time.like_slope).sum() / 2, ((like + own) * time.early).sum() / 2),
            *(own.sum(), (own * time.own_slope).sum() / 2),
            np.trace(pull) * math.exp(2 * settings[-1]),
        ]
        return self._values @ weights / 2 + np.log(np.diag(lower)).sum(), np.r_[lengths / 2, shape]

    def _covariance(self, settings: Array) -> tuple[Array, "_InSpace", "_InTime", Array, Array]:
        def spread(matrix: Array, indexes: Array) -> Array:
            return matrix.take(indexes, 0).take(indexes, 1)

        space, time = (
            _InSpace.of(settings, *self._gaps),
            _InTime.of(settings, self._times, self._times),
        )
        in_space = spread(space.joint + space.alone, self._rows.trial)
        in_time = spread(time.like, self._at)
        covariance = in_space * in_time + spread(time.own, self._at) * self._same
        covariance += spread(time.mean, self._at) + DOUBT**2 * self._hinted @ self._hinted.T
        covariance.flat[:: len(covariance) + 1] += math.exp(2 * settings[-1]) + 1e-5
        return covariance, space, time, in_space, in_time

    def _gaps_to(self, others: Array) -> tuple[Array, Array]:
        """For each parameter: squared distances, and how alike they make two points."""
        squares = np.square(self.points.T[:, :, None] - others.T[:, None, :])
        squares[self._is_choice] = (squares[self._is_choice] > 0) / 2
        return squares, np.exp(squares * (-0.5 / ALONE_LENGTH**2))

    def _hints_at(self, points: Array) -> Array:
        return self._hints(points) if self._hints else np.zeros((len(points), 0))


class _InSpace(NamedTuple):
    joint: Array  # Matérn 5/2
    alone: Array
    slope: Array
    weights: Array
    sizes: Array

    @classmethod
    def of(cls, settings: Array, squares: Array, alike: Array) -> "_InSpace":
        lengths, (joint, alone) = settings[: (size := len(squares))], settings[size : size + 2]
        weights = np.exp(-2 * lengths)
        # A parameter that matters more is both shorter and larger.
        sizes = np.exp(2 * alone - lengths + LENGTH[0] + math.log(size / 6) / 2) / size
        far = np.sqrt(5 * np.tensordot(weights, squares, 1))
        fall = np.exp(2 * joint - far)
        near = (1 + far) * fall
        return cls(
            near + far * far * fall / 3, np.tensordot(sizes, alike, 1), near * 5 / 3, weights, sizes
        )


class _InTime(NamedTuple):
    like: Array  # Matérn 3/2, and so is `own`
    own: Array
    mean: Array
    like_slope: Array
    own_slope: Array
    early: Array

    @classmethod
    def of(cls, settings: Array, ours: Array, theirs: Array) -> "_InTime":
        memory, growth, own, own_memory, _ = settings[-5:]
        gap, early = np.abs(ours[:, None] - theirs), ours[:, None] + theirs - 2
        far, own_far = (3**0.5 * gap / math.exp(scale) for scale in (memory, own_memory))
        return cls(
            (1 + far) * np.exp(growth * early - far),
            (1 + own_far) * np.exp(2 * own + growth * early - own_far),
            1 + 2 * np.outer(1 - ours, 1 - theirs) + (SHARED - 1) * np.exp(-8 * gap * gap),
            far * far / (1 + far),
            own_far * own_far / (1 + own_far),
            early,
        )


def regression(points: Array, is_choice: Array, values: Array) -> Process:
    """For what has no curve, such as a size or a cost."""
    rows = Rows(np.arange(len(values)), np.ones(len(values)), values)
    process = Process(points, is_choice, rows, prior(len(is_choice))[0])
    process.fit(12)
    return process
