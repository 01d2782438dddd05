"""The first points of a search, which cover the space before there is a model to choose any.

The first is near the middle of every range. The next three are a Latin hypercube: each parameter
falls once in each third of the central part of its range, in an order of its own. A trial's
position in the design follows from its number, so an enqueued one takes the place of a point.
"""

import numpy as np

from trialwatch._core.unit_cube import Axis

# Few, since a search may have only ten trainings, and the model's prior can do with little.
INITIAL_DESIGN_SIZE = 4
# After warm points only the middle is tried, in case they mislead. The earlier studies have already
# shown the model the space.
WARM_INITIAL_DESIGN_SIZE = 1

# The central part of each range that is used. The ends of a range are seldom good.
WIDTH_FOR_FIRST_TRIAL = 0.1
WIDTH_FOR_HYPERCUBE = 0.5


def initial_coordinate(
    position: int, axis: Axis, uniform: float, parameter_random: np.random.Generator
) -> float:
    """One parameter's coordinate at a position in the initial design.

    A warm point has a position below 0, and gets the middle for a parameter that it lacks.

    `uniform` is a random number for this trial and parameter. `parameter_random` must be seeded by
    the parameter alone, so that all trials agree on its order without knowing of each other.
    """
    if position <= 0:
        return uniform if axis.is_categorical else _narrow(uniform, WIDTH_FOR_FIRST_TRIAL)

    order = parameter_random.permutation(INITIAL_DESIGN_SIZE - 1)
    coordinate = float((order[position - 1] + uniform) / len(order))
    if axis.is_categorical or axis.has_few_values:
        return coordinate  # any of its values may have a turn
    return _narrow(coordinate, WIDTH_FOR_HYPERCUBE)


def _narrow(coordinate: float, width: float) -> float:
    return 0.5 + width * (coordinate - 0.5)
