"""The process, fitted to a study's trials: what each point is worth, against the leader."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trialwatch._core.unit_cube import Coordinates
from trialwatch.pruning._curves import Evidence, Trace
from trialwatch.pruning._gaussian_process import SHAPE, Array, Hints, Process, Rows, prior

MOST_ROWS = 160
PACE = 0.15  # progress is a share of the length to this power: early epochs change most
START = (1 / 30) ** PACE
OF_RANKS = 0.6  # of the scale of values. The rest is a log.


class Model:
    """`traces` must hold a finite loss. Those that broke stand as bad results."""

    def __init__(
        self,
        traces: Sequence[Trace],
        evidence: Evidence,
        coordinates: Coordinates,
        settings: Mapping[str, Any],
        hints: Hints | None = None,
    ) -> None:
        self.traces, self._coordinates, self._hints = traces, coordinates, hints
        bests = np.array([trace.best for trace in traces if trace.best < np.inf])
        bad = float(np.quantile(bests, 0.9, method="higher"))
        rows: list[tuple[int, float, float]] = []
        for index, trace in enumerate(traces):
            if trace.broke:
                rows.append((index, 1.0, bad))
            elif trace.best < np.inf:
                readings = trace.readings(evidence.usual_length, evidence.by_best)
                room = MOST_ROWS - len(rows) - len(traces) + index
                rows += [(index, *reading) for reading in readings[: max(1, room)]]
        trials, shares, self._losses = np.array(rows).T
        self._scores = _scores(self._losses, shares, bests)
        progress = np.maximum((shares**PACE - START) / (1 - START), -0.5)
        self._rows = Rows(trials.astype(int), progress, self._scores)
        self.tried = np.array([coordinates.places(t.number, t.params) for t in traces])
        self.process = self._process(self._rows, _as_array(settings, coordinates))

    @property
    def settings(self) -> dict[str, Any]:
        """By name, as a later trial may have other parameters."""
        found, names = self.process.settings.tolist(), self._coordinates.axes
        return {"lengths": dict(zip(names, found, strict=False)), "shape": found[len(names) :]}

    def score_of(self, loss: float) -> float:
        order = np.argsort(self._losses)
        return float(np.interp(loss, self._losses[order], self._scores[order]))

    def loss_of(self, score: float) -> float:
        """Below the lowest that was seen, the scale goes on as it ended."""
        losses, first = np.unique(self._losses, return_index=True)
        scores, near = self._scores[first], min(len(losses) - 1, 3)
        slope = (losses[near] - losses[0]) / (scores[near] - scores[0] or 1)
        return float(np.interp(score, scores, losses) + slope * min(0, score - scores[0]))

    def expect(self, running: Sequence[int], floor: float) -> None:
        """Take these trials to end as forecast, so that the next does not go where they are."""
        points = self.process.points
        ends = [max(self.process.predict(points[[at]], at)[0][0], floor) for at in running]
        trial, progress, value = self._rows
        rows = Rows(np.r_[trial, running], np.r_[progress, np.ones(len(ends))], np.r_[value, ends])
        self.process = self._process(rows, self.process.settings)

    def _process(self, rows: Rows, settings: Array) -> Process:
        points = self._coordinates.filled(self.tried)
        return Process(points, self._coordinates.is_choice, rows, settings, self._hints)


def _as_array(settings: Mapping[str, Any], coordinates: Coordinates) -> Array:
    usual, known = prior(len(coordinates.axes))[0], settings.get("lengths", {})
    lengths = [known.get(name, usual[0]) for name in coordinates.axes]
    shape = settings.get("shape", ())
    return np.array([*lengths, *(shape if len(shape) == len(SHAPE) else usual[len(lengths) :])])


def _scores(losses: Array, shares: Array, bests: Array) -> Array:
    """A scale on which no unit or offset matters, and the good end has the most room."""
    from scipy.special import ndtri

    places = np.unique(losses, return_inverse=True)[1]
    mass = np.bincount(places, np.sqrt(shares))  # so that early epochs take little of it
    ranks = ndtri((np.cumsum(mass) - mass / 2) / mass.sum())[places]
    above, bests = losses / 2 - losses.min() / 2, bests / 2 - losses.min() / 2  # cannot overflow
    good, bad = np.quantile(bests, [0.3, 0.9])
    shift = max(0.7 * good, 1e-3 * bad) or above.max() or 1.0
    logs = np.log(np.minimum(above, max(bad, np.quantile(above, 0.9))) + shift)
    return _standard(OF_RANKS * _standard(ranks) + (1 - OF_RANKS) * _standard(logs))


def _standard(values: Array) -> Array:
    return np.asarray((values - values.mean()) / (values.std() + 1e-9))
