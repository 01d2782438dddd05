"""Makes reports of the study's metric: from each row, or from every N steps' values."""

import math
from dataclasses import dataclass
from typing import Any

from trialwatch._run.metrics.meters import Meter, Meters
from trialwatch._run.metrics.rows import Row, constant_in
from trialwatch._run.state import RunState


@dataclass(slots=True)
class Report:
    step: int  # as Optuna is told it
    values: list[Any]  # by metric; None for one that is missing
    epoch: int  # whose weights scored it
    current: bool = True  # whether the weights are still those
    last: bool = False  # no training is left to save


class ByEpoch:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self.window = Meter()  # the metric's values since its last report; by epoch, none wait
        self.marked: tuple[int, int] | None = None  # the window's count at a mark, and the epoch
        self.last_step: int | None = None

    def of_row(self, row: Row) -> Report | None:
        state = self._state
        if not state.goal.metrics:
            return None
        first, *others = state.goal.metrics
        values = [row.get(first), *(row.get(k, constant_in(state.history, k)) for k in others)]
        return Report(state.epoch, self._known(values), state.epoch, last=state.closing.last)

    def _known(self, values: list[Any]) -> list[Any]:
        skipped = self._state.goal.skips_nan and any(value != value for value in values)
        return [None] * len(values) if skipped else values

    def planned_step(self, end: int) -> int:
        """The last step, while an epoch closes, of a loop that runs up to the epoch `end`."""
        return end - 1

    def clear(self) -> None:
        """A loop begins."""

    def evaluated(self, meters: Meters) -> None:
        """An evaluation has been metered."""

    def is_due(self, step: int) -> bool:
        return False

    def of_step(self) -> Report | None:
        return None

    def before_hooks(self) -> None:
        """An epoch is closing."""

    def after_hooks(self) -> None:
        """It has closed."""

    def remainder(self) -> Report | None:
        """What is still to be reported when the function ends."""
        return None


class ByStep(ByEpoch):
    """An evaluation may be reported many steps after it was made, so its moment is marked."""

    def __init__(self, state: RunState, every: int) -> None:
        super().__init__(state)
        metric = state.goal.metrics[0]
        self._every, self._of_training = every, metric.startswith("train/")
        state.echoes |= dict.fromkeys([metric, metric.removesuffix("/mean")], self.window)
        self._left_over = Meter()
        self._before_evaluation: tuple[int, Meter] | None = None

    def of_row(self, row: Row) -> Report | None:
        return None

    def planned_step(self, end: int) -> int:
        return self._state.step + self._state.closing.steps * (end - self._state.epoch - 1)

    def clear(self) -> None:
        self.window.clear()
        self.marked = self._before_evaluation = None

    def evaluated(self, meters: Meters) -> None:
        """It replaces one from the same epoch."""
        state = self._state
        for key in meters.by_key.keys() & state.echoes.keys() if self._in_training else ():
            earlier = self._before_evaluation
            replaces = earlier and earlier[0] == state.epoch
            kept = earlier[1] if earlier and replaces else Meter().merge(self.window)
            self.clear()
            self.window.merge(kept).merge(meters.by_key[key])
            self._before_evaluation = (state.epoch, kept)
            if state.ranks.size > 1:
                state.stateful.hold()  # rank 0 says only later whether these weights are the best
            self._mark()

    def is_due(self, step: int) -> bool:
        return step % self._every == 0

    def of_step(self) -> Report | None:
        self._pool()
        if not (self.window.read().weight and self._in_training):
            return None
        return self._take(self.window, self._state.step, self._state.epoch)

    def before_hooks(self) -> None:
        self._pool()
        self._mark()

    def after_hooks(self) -> None:
        self._left_over = Meter().merge(self.window)  # values after the loop must not join it

    def remainder(self) -> Report | None:
        # A few leftover training batches are no fair report, unless there is no other.
        if not self._left_over.weight or (self._of_training and self.last_step is not None):
            return None
        step = max(self._state.step, 0 if self.last_step is None else self.last_step + 1)
        return self._take(self._left_over, step, self._state.epoch - 1, last=True)

    @property
    def _in_training(self) -> bool:
        return self._state.span is not None or not self._state.span_starts

    def _marked_epoch(self, values: Meter) -> int | None:
        """The epoch of the last mark, if no value has come since."""
        return self.marked[1] if self.marked and self.marked[0] == values.count else None

    def _take(self, values: Meter, step: int, epoch: int, last: bool = False) -> Report:
        marked = self._marked_epoch(values)
        known = self._known([values.mean])
        report = Report(step, known, epoch if marked is None else marked, marked is None)
        report.last, self._left_over = last, Meter()
        self.clear()
        return report

    def _pool(self) -> None:
        """Move every rank's values to rank 0, which reports them."""
        if (ranks := self._state.ranks).size == 1:
            return
        others = ranks.gather(Meter().merge(self.window), "report")[1:]
        if ranks.rank:
            return self.clear()
        marked = self._marked_epoch(self.window)
        for theirs in others:
            self.window.merge(theirs)
        if marked is not None:
            self.marked = (self.window.count, marked)

    def _mark(self) -> None:
        """What came in since the last mark describes the weights as they are now."""
        state, window = self._state, self.window.read()
        if state.ranks.rank or not window.weight or self._of_training:
            return
        if self._marked_epoch(window) is None and math.isfinite(window.mean):
            self.marked = (window.count, state.epoch)
            state.stateful.offer(-window.mean if state.goal.maximize[0] else window.mean)
