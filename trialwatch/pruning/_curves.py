"""A trial's reports as losses, with what the pruner asks of them kept at hand."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import islice, pairwise

from optuna import Study
from optuna.trial import FrozenTrial

from trialwatch._core import keys
from trialwatch._core.ranking import Losses, Ranking, losses

Reports = Mapping[int, float | Sequence[float]]


def maximized(study: Study) -> tuple[bool, ...]:
    return Ranking.of(study.directions).maximize


class Curve:
    """It grows a report at a time, so a long trial's epochs cost no more than a short one's."""

    def __init__(self, trial: FrozenTrial, maximize: Sequence[bool]) -> None:
        self.number, self._maximize = trial.number, maximize
        self._start_over()
        self.follow(trial)

    def _start_over(self) -> None:
        self.steps: list[int] = []
        self.values: list[Losses] = []
        self.bests: list[Losses] = []  # so far, each objective on its own
        self.point: Losses = ()  # the report at which the first objective was best
        self.diverged = False  # whether the latest report is NaN or infinite
        self._spikes = [0.0] * len(self._maximize)
        self._count = 0
        self._latest: tuple[int, object] | None = None

    def follow(self, trial: FrozenTrial) -> None:
        several = len(self._maximize) > 1
        reports: Reports = (
            keys.curve_in(trial.system_attrs) if several else trial.intermediate_values
        )
        self.planned: int | None = trial.system_attrs.get(keys.LAST_STEP)
        new = sorted(islice(reversed(reports.items()), max(0, len(reports) - self._count)))  # type: ignore[call-overload]
        if self._latest is not None:
            step, value = self._latest
            if (
                len(reports) < self._count
                or reports.get(step) != value
                or (new[:1] and new[0][0] <= step)
            ):
                self._start_over()  # a resumed trial went back, or steps came out of order
                new = sorted(reports.items())
        for step, value in new:
            self._add(step, value)

    def _add(self, step: int, value: float | Sequence[float]) -> None:
        self._count, self._latest = self._count + 1, (step, value)
        point = losses(value if isinstance(value, Sequence) else [value], self._maximize)
        self.diverged = not all(map(math.isfinite, point))
        if self.diverged:
            return
        if not self.point or point[0] < self.point[0]:
            self.point = point
        self.bests.append(tuple(map(min, point, self.bests[-1])) if self.bests else point)
        self.steps.append(step)
        self.values.append(point)
        if len(self.values) > 2:
            for objective, (before, middle, after) in enumerate(
                zip(*self.values[-3:], strict=True)
            ):
                self._spikes[objective] += max(0.0, middle - max(before, after))

    @property
    def end(self) -> int:
        """The last step that it planned or reached."""
        return max(self.planned or 0, self.steps[-1])

    def gain_after(self, step: float, objective: int) -> float:
        then = self.bests[max(0, bisect_right(self.steps, step) - 1)]
        return then[objective] - self.bests[-1][objective]

    def slope(self, objective: int) -> float:
        """The gain a step, over the last third of the reports."""
        back = max(1, len(self.steps) // 3)
        gain = self.bests[-1 - back][objective] - self.bests[-1][objective]
        return gain / (self.steps[-1] - self.steps[-1 - back])

    def spikes(self, objective: int) -> float:
        """How far a report is worse than both of its neighbours, on average. A trend adds none."""
        return self._spikes[objective] / max(1, len(self.values) - 2)

    def jitter(self, objective: int) -> float:
        """The largest recent turn for the worse."""
        recent = self.values[-1 - min(16, max(1, len(self.values) // 3)) :]
        return max(0.0, *(b[objective] - a[objective] for a, b in pairwise(recent)))
