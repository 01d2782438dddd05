"""Finds the results among the many draws of a progress bar that shows the metric.

A bar is one of three kinds:

    over epochs    30%|███  | 3/10 [val_loss=0.5]            each new value is a result
    running        Epoch 3: 30%|███  | 30/100 [acc=0.9]      only the last state of a pass is one
    displaying     Epoch 3: 30%|███  | 30/100 [val_loss=0.5] each new value is one, as in Lightning

The last two count batches, and go through one pass in each epoch.
"""

import enum
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trialwatch._objectives.program.reading.counts import Count, count_in, places_in
from trialwatch._objectives.program.reading.readings import Conflict, Problem, Reading
from trialwatch._objectives.program.reading.sources import label_of

MOST_BARS = 20  # that are followed at a time

_GAUGE = re.compile(r"[|━█]")


class Kind(enum.Enum):
    WITHOUT_THE_METRIC = enum.auto()  # so far
    OVER_EPOCHS = enum.auto()
    RUNNING = enum.auto()
    DISPLAYING = enum.auto()


@dataclass
class Heading:
    """Whether the program has announced an epoch, on either stream, so that bars count batches."""

    was_seen: bool = False


class Bars:
    """The bars of one stream."""

    def __init__(self, metric: str, heading: Heading) -> None:
        self._metric, self._heading = metric, heading
        self._bars: dict[object, _Bar] = {}  # by their descriptions and totals
        self._latest: _Bar | None = None  # the one that was drawn last
        self._left: _Bar | None = None  # erased or left behind, so it is over if another follows
        self._epoch: float | None = None  # that this stream has announced

    def drawn(self, draw: Reading, stays: bool) -> Iterator[Reading]:
        """Give the results that this draw shows to be final, and then its other numbers."""
        if not draw.text:
            self._left = self._latest
            return
        count = count_in(draw.text).with_keys(places_in(draw.values))
        bar = self._latest = self._bar_of(draw, count)
        if self._left is not None and self._left is not bar:
            yield from self._left.end_pass()
        self._left = None
        if bar.kind is Kind.WITHOUT_THE_METRIC and self._metric in draw.values:
            bar.kind = self._kind_of(draw, count)
        is_another = bar.kind is Kind.WITHOUT_THE_METRIC
        if is_another:
            yield from self._announce(count.epoch)
        yield from bar.drawn(replace(draw, count=count, is_draw=True), stays)
        if stays:
            self._left = bar
        if not bar.has_given(draw):
            others = {key: value for key, value in draw.values.items() if key != self._metric}
            own_count = Count(count.epoch, count.step) if is_another else Count()
            yield replace(draw, values=others, count=own_count, is_draw=True)

    def printed(self, reading: Reading) -> Iterator[Reading]:
        """Give a line that is no draw, after the result of any bar that it shows to be over."""
        if self._metric in reading.values:
            yield from self._left.end_pass() if self._left else ()
        else:
            yield from self._announce(reading.count.epoch)
        yield reading

    def finish(self) -> Iterator[Reading]:
        for bar in self._bars.values():
            yield from bar.end_pass()

    def _announce(self, epoch: float | None) -> Iterator[Reading]:
        if epoch is None or epoch == self._epoch:
            return
        self._heading.was_seen |= epoch <= 1 or self._epoch is not None  # and no printed setting
        self._epoch = epoch
        for bar in self._bars.values():
            yield from bar.end_pass()

    def _bar_of(self, draw: Reading, count: Count) -> "_Bar":
        description = _GAUGE.split(draw.text[: count.inner_starts_at], maxsplit=1)[0]
        name = (label_of(description), count.total)
        bar = self._bars.pop(name, None) or _Bar(self._metric)
        if len(self._bars) >= MOST_BARS:
            del self._bars[next(iter(self._bars))]  # the one that was drawn longest ago
        self._bars[name] = bar
        return bar

    def _kind_of(self, draw: Reading, count: Count) -> Kind:
        source = draw.source
        if count.epoch is None and not self._heading.was_seen and not source.counts_an_evaluation:
            return Kind.OVER_EPOCHS
        return Kind.DISPLAYING if source.evaluates_at_its_count else Kind.RUNNING


@dataclass
class _Pass:
    """One run of a bar from empty to full."""

    results: int = 0
    changes: int = 0  # of the value that it shows
    has_moved: bool = False
    was_full: bool = False
    was_redrawn: bool = False


class _Bar:
    def __init__(self, metric: str) -> None:
        self._metric = metric
        self.kind = Kind.WITHOUT_THE_METRIC
        self._count = Count()  # of the latest draw
        self._stayed = False
        self._shown: Reading | None = None  # the latest draw, if it has the metric
        self._result: Reading | None = None  # the latest
        self._results = 0
        self._each_pass_had_one = True
        self._pass = _Pass()

    def drawn(self, draw: Reading, stays: bool) -> Iterator[Reading]:
        count, has_the_metric = draw.count, self._metric in draw.values
        appears = has_the_metric and self._shown is None
        if self._is_one_step_an_epoch(count):
            yield from self.end_pass()
            self.kind = Kind.OVER_EPOCHS
        elif self._begins_a_pass(count, stays):
            yield from self._turn(draw)
        earlier, self._shown = self._shown, draw if has_the_metric else None
        self._count, self._stayed = count, stays
        is_full = count.total is None or count.batch == count.total
        self._pass.was_full |= is_full
        self._pass.has_moved |= count.batch != 0
        if has_the_metric:
            self._pass.changes += self._differs(draw, earlier)
        ends_with_it = appears and is_full and self.kind is Kind.DISPLAYING  # as Keras's does
        if ends_with_it or (has_the_metric and self._is_a_result(draw, earlier)):
            yield self._give(draw)
        elif stays and is_full and not self._may_be_drawn_again:
            yield from self.end_pass()
        self._pass.was_redrawn |= not stays

    @property
    def _may_be_drawn_again(self) -> bool:
        """Keras's last state comes below any line that has interrupted its bar."""
        return self.kind is Kind.RUNNING and self._pass.was_redrawn

    def end_pass(self) -> Iterator[Reading]:
        """Give the last state, unless this pass has given it or only shows an old result."""
        shown = self._shown
        if shown is None or self.kind is Kind.OVER_EPOCHS:
            return
        if self.kind is Kind.RUNNING:
            is_due = self._pass.has_moved
        else:  # an evaluation that repeats the last value shows no change, so the rhythm must tell
            is_due = self._pass.was_full and self._each_pass_had_one
        if self._differs(shown, self._result) or (is_due and not self._pass.results):
            yield self._give(shown)

    def has_given(self, draw: Reading) -> bool:
        return self._result is not None and self._result.values is draw.values

    def _turn(self, first: Reading) -> Iterator[Reading]:
        """End the pass before the one that `first` begins."""
        # A bar that displays evaluations keeps the latest, and one of a running mean starts empty.
        was_running = self._pass.results > 2 and self._metric not in first.values
        counted_batches = self.kind is Kind.OVER_EPOCHS and self._pass.results > 1
        if (was_running or counted_batches) and self._result:
            last = replace(self._shown or self._result, count=Count(), source=self._result.source)
            raise Conflict(Problem.BATCHES, last, last)
        is_empty = first.count.batch != first.count.total
        shows_a_result = self.kind is Kind.DISPLAYING and is_empty and self._metric in first.values
        if shows_a_result and self._pass.was_full and self._differs(first, self._result):
            yield self._give(first)  # the bar was not drawn again between the two
        else:
            yield from self.end_pass()
        self._each_pass_had_one &= self._pass.results > 0
        self._pass = _Pass()
        self._shown = None

    def _is_one_step_an_epoch(self, count: Count) -> bool:
        """Whether the epoch has changed in the middle of a bar that has shown only one value."""
        before = self._count
        if self.kind is Kind.OVER_EPOCHS or count.epoch is None or count.batch is None:
            return False
        is_next = before.epoch is not None and count.epoch != before.epoch
        goes_on = 0 <= count.batch - (before.batch or 0) <= 1 and not self._pass.was_full
        return is_next and goes_on and self._pass.changes == 1 and not self._results

    def _begins_a_pass(self, count: Count, stays: bool) -> bool:
        before = self._count
        if self.kind is not Kind.OVER_EPOCHS and None not in (count.epoch, before.epoch):
            if count.epoch != before.epoch:
                return True
            if self.kind is not Kind.RUNNING:
                return False  # Lightning empties its bar before it names the next epoch
        if count.batch is None or before.batch is None:
            return self._stayed
        is_a_line_of_its_own = self._stayed and stays and not self._may_be_drawn_again
        return count.batch < before.batch or is_a_line_of_its_own

    def _is_a_result(self, draw: Reading, earlier: Reading | None) -> bool:
        """Whether this draw is a result by itself, before its pass has ended."""
        is_new = self._differs(draw, self._result)
        if self.kind is Kind.OVER_EPOCHS:
            given = self._result.values if self._result else {}
            return (
                is_new or not self._pass.results or given.get("epoch") != draw.values.get("epoch")
            )
        if self.kind is Kind.RUNNING or not is_new:
            return False
        if earlier and self._differs(earlier, self._result) and self._differs(draw, earlier):
            self.kind = Kind.RUNNING
            return False
        batch = draw.count.batch
        if batch is not None and batch <= 1 and batch != draw.count.total:
            return False  # too early for an evaluation; Lightning flashes its sanity check here
        return earlier is None or self._results > 0

    def _differs(self, draw: Reading, other: Reading | None) -> bool:
        if other is None:
            return True
        return repr(draw.values[self._metric]) != repr(other.values[self._metric])  # NaN too

    def _give(self, draw: Reading) -> Reading:
        self._results += 1
        self._pass.results += 1
        count = Count(self._count.epoch, self._count.step)
        if self.kind is not Kind.RUNNING:  # each result is a new one, whatever epoch is shown
            count = replace(count, batch=self._results)
        source = self._result.source if self._result else draw.source
        self._result = replace(draw, count=count, source=source)
        return self._result
