"""What training a point may gain: its expected improvement, for its risk and its cost."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from trialwatch._core.unit_cube import Coordinates
from trialwatch.pruning._context import EarlierStudy
from trialwatch.pruning._curves import Evidence, Trace
from trialwatch.pruning._gaussian_process import Array, Hints, regression
from trialwatch.pruning._model import Model

Adjustment = Callable[[Array], Array]  # to the log of each point's worth


def log_improvement(mean: Array, spread: Array, target: float) -> Array:
    """The log of how far a normal value is expected to fall below the target."""
    from scipy.special import erfcx, log_ndtr

    lead = (target - mean) / spread
    # The density over the tail, by erfcx, which stays exact where both of those vanish.
    hazard = math.sqrt(2 / math.pi) / erfcx(-np.minimum(lead, 20) / math.sqrt(2))
    return np.asarray(np.log(spread * np.maximum(lead + hazard, 1e-12)) + log_ndtr(lead))


def chance_of_ranking(traces: Sequence[Trace], coordinates: Coordinates) -> Adjustment | None:
    """That a point neither breaks a constraint, nor fails or diverges."""
    from scipy.special import log_ndtr

    known = [trace for trace in traces if trace.excesses]
    sizes = {
        name: np.median([abs(t.excesses[name]) for t in known if name in t.excesses]) or 1.0
        for name in {name for trace in known for name in trace.excesses}
    }
    worst = np.array([max(v / sizes[name] for name, v in t.excesses.items()) for t in known])
    worst = np.arcsinh(np.clip(worst, -1e3, 1e3)) + np.where(worst > 0, 0.1, -0.1)
    broke = np.array([1.0 if trace.broke else -1.0 for trace in traces])
    processes = [
        regression(_points(some, coordinates), coordinates.is_choice, y / np.sqrt(np.mean(y**2)))
        for some, y in ((known, worst), (traces, broke))
        if (y > 0).any()
    ]

    def chance(points: Array) -> Array:
        return np.asarray(sum(log_ndtr(-np.divide(*each.predict(points))) for each in processes))

    return chance if processes else None


def cheapness(
    traces: Sequence[Trace], costs: Sequence[float], coordinates: Coordinates
) -> Adjustment | None:
    """`costs` are of whole trainings."""
    logs = np.log(costs)
    if len(logs) < 3 or logs.std() < 0.2:
        return None
    scores = (logs - logs.mean()) / logs.std()
    process = regression(_points(traces, coordinates), coordinates.is_choice, scores)
    return lambda others: -logs.std() * process.predict(others)[0]


def hints_from(earlier: Sequence[EarlierStudy], kinds: Coordinates) -> Hints | None:
    """What each earlier study expects of a point, on a scale of its own."""
    processes = []
    for study in earlier:
        if len(study.ranking.maximize) > 1:
            continue
        evidence = Evidence(study.ranking)
        evidence.update(study.trials)
        if evidence.leader and evidence.count > 2 and evidence.kinds.keys() & kinds.axes.keys():
            process = Model(evidence.modelled(), evidence, Coordinates(kinds.kinds), {}).process
            process.fit(30)
            processes.append((process, process.predict(process.points)[0].mean()))

    def hints(points: Array) -> Array:
        found = [process.predict(points)[0] - middle for process, middle in processes]
        return np.asarray(np.column_stack(found) / len(found))

    return hints if processes else None


def _points(traces: Sequence[Trace], coordinates: Coordinates) -> Array:
    return coordinates.filled(np.array([coordinates.places(t.number, t.params) for t in traces]))
