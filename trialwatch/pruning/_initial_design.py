"""The first points of a search, which cover the space before there is a model to choose any.

Trial 0 is near the middle of every range. The next five are a Latin hypercube: each parameter falls
once in each fifth of the central part of its range, in an order of its own. The design goes by the
trial's number, so a trial that is enqueued takes the place of one of its points.
"""

import numpy as np

from trialwatch._core.unit_cube import Axis

# Few, since a search may have only ten trainings, and the model's prior can do with little.
INITIAL_DESIGN_SIZE = 6
# With a warm start, the earlier studies have already shown the model the space.
WARM_INITIAL_DESIGN_SIZE = 3

# The central part of each range that is used. The ends of a range are seldom good.
WIDTH_FOR_FIRST_TRIAL = 0.1
WIDTH_FOR_HYPERCUBE = 0.7


def initial_coordinate(
    trial_number: int, axis: Axis, uniform: float, parameter_random: np.random.Generator
) -> float:
    """One parameter's coordinate in a trial of the initial design.

    `uniform` is a random number for this trial and parameter. `parameter_random` must be seeded by
    the parameter alone, so that all trials agree on its order without knowing of each other.
    """
    if trial_number == 0:
        return uniform if axis.is_categorical else _narrow(uniform, WIDTH_FOR_FIRST_TRIAL)

    order = parameter_random.permutation(INITIAL_DESIGN_SIZE - 1)
    coordinate = float((order[trial_number - 1] + uniform) / len(order))
    has_few_values = axis.levels is not None and len(axis.levels) < INITIAL_DESIGN_SIZE
    if axis.is_categorical or has_few_values:
        return coordinate  # each value gets its turn
    return _narrow(coordinate, WIDTH_FOR_HYPERCUBE)


def _narrow(coordinate: float, width: float) -> float:
    return 0.5 + width * (coordinate - 0.5)
