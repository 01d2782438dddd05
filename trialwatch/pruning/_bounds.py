"""Narrows each range to the part in which a new point is worth proposing.

A model is least sure at the ends of the ranges, so its ignorance alone would draw the search into
corners that no person would try. So a parameter stays in the central part of its range, and near
the baseline and the leader, until the forecast improves towards an end. Then its limit on that side
moves out, in two stages. A parameter that does nothing stays central, and a best value at an end
is still found.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trialwatch.pruning._gaussian_process import Array
from trialwatch.pruning._model import Model


class Stage(NamedTuple):
    """One limit, which holds on both sides of a range."""

    margin: float  # the share of the range that lies beyond it
    least_gain: float  # of a score, over the APPROACH to it, for it to give way


# From the inside out. They ask for little, since many a best value does lie at an end, as that of
# a model's width does. Stricter ones cost the search a fifth of its epochs.
STAGES = (Stage(margin=0.25, least_gain=0.0), Stage(margin=0.1, least_gain=0.06))
APPROACH = 0.15  # of a range
ROOM_AROUND_THE_LEADER = 0.05  # so that a weak but real gain can still be followed

Forecast = Callable[[Array], Array]  # for each point, a score: lower is better


class Bounds(NamedTuple):
    """A box within the unit cube."""

    low: Array
    high: Array

    def uniform(self, count: int, random: np.random.Generator) -> Array:
        shares = random.random((count, len(self.low)))
        return np.asarray(self.low + shares * (self.high - self.low))

    def step(self, points: Array, steps: Array) -> Array:
        """Move each point into the box, and then by its step.

        A step past a range's own end stops there, since the end is a value that a person would
        try. At a limit it is reflected, or many points would pile up on that one value.
        """
        moved = points.clip(self.low, self.high) + steps
        moved = np.where((moved < self.low) & (self.low > 0), 2 * self.low - moved, moved)
        moved = np.where((moved > self.high) & (self.high < 1), 2 * self.high - moved, moved)
        return np.asarray(moved.clip(self.low, self.high))


def bounds_for(model: Model, forecast: Forecast, leader: Array, baseline: Array | None) -> Bounds:
    """The box for a new point. Each limit is tested with the other parameters at the `leader`'s."""
    low, high = np.zeros_like(leader), np.ones_like(leader)
    if model.is_on_a_plateau():
        return Bounds(low, high)

    is_limited = np.array(
        [not (axis.is_categorical or axis.has_few_values) for axis in model.cube.axes.values()]
    )
    for margin, least_gain in reversed(STAGES):  # so that the innermost limit that holds is kept
        holds_low = _gains(margin + APPROACH, margin, leader, forecast) < least_gain
        holds_high = _gains(1 - margin - APPROACH, 1 - margin, leader, forecast) < least_gain
        low = np.where(is_limited & holds_low, margin, low)
        high = np.where(is_limited & holds_high, 1 - margin, high)

    kept_in = [leader - ROOM_AROUND_THE_LEADER, leader + ROOM_AROUND_THE_LEADER]
    if baseline is not None:
        kept_in.append(baseline)
    low = np.min([low, *kept_in], axis=0)
    high = np.max([high, *kept_in], axis=0)
    return Bounds(low.clip(min=0), high.clip(max=1))


def _gains(start: float, end: float, leader: Array, forecast: Forecast) -> Array:
    """For each parameter, by how much the forecast improves as it goes from `start` to `end`."""
    is_varied = np.eye(len(leader), dtype=bool)  # a row for each parameter
    points = np.concatenate([np.where(is_varied, start, leader), np.where(is_varied, end, leader)])
    at_start, at_end = np.split(forecast(points), 2)
    return np.asarray(at_start - at_end)
