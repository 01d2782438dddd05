"""With `report_every`: the metric's values since its last report."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from trialwatch._metrics.meters import Meter

if TYPE_CHECKING:
    from trialwatch._run.run import Run


class Window(Meter):
    """An evaluation may be reported many steps after it was made, so its moment is marked."""

    def clear(self) -> None:
        super().clear()
        self.marked: tuple[int, int] | None = None  # the count of values then, and the epoch
        self._before_evaluation: tuple[int, Meter] | None = None

    def add_evaluation(self, run: Run, meter: Meter) -> None:
        """It replaces one from the same epoch."""
        earlier = self._before_evaluation
        kept = earlier[1] if earlier and earlier[0] == run._epoch else Meter().merge(self)
        self.clear()
        self.merge(kept).merge(meter)
        self._before_evaluation = (run._epoch, kept)
        if run.rank:
            run._stateful.hold()  # rank 0 says only later whether these weights are the best
        self.mark(run)

    def pool(self, run: Run) -> None:
        """Move every rank's values to rank 0, which reports them."""
        others, marked = run._ranks.gather(Meter().merge(self), "report")[1:], self.marked_epoch
        if run.rank:
            return self.clear()
        for theirs in others:
            self.merge(theirs)
        if marked is not None:
            self.marked = (self.count, marked)

    def mark(self, run: Run) -> None:
        """What came in since the last mark describes the weights as they are now."""
        if run.rank or not self.read().weight or run._goal.metrics[0].startswith("train/"):
            return
        if self.marked_epoch is None and math.isfinite(self.mean):
            self.marked = (self.count, run._epoch)
            run._stateful.offer(-self.mean if run._goal.maximize[0] else self.mean)

    @property
    def marked_epoch(self) -> int | None:
        """The epoch of the last mark, if no value has come since."""
        return self.marked[1] if self.marked and self.marked[0] == self.count else None
