"""Picks the results from among the many values of the metric that a progress bar shows.

A bar is drawn many times, and each draw is a line to the rest of this package. A pass is one run
of a bar from empty to full. Which draws are results depends on the bar's type:

    EPOCHS              30%|███  | 3/10 [val_loss=0.5]               each new value
    RUNNING_MEAN        Epoch 3: 30%|███  | 30/100 [acc=0.9]         the last draw of each pass
    LATEST_EVALUATION   Epoch 3: 30%|███  | 30/100 [val_loss=0.5]    each new value, as in Lightning

The last two count batches, and make one pass in each epoch. A bar's type is guessed from its first
draw with the metric, and is corrected if the bar then behaves like another type.

`ProgressBars` tells the bars of a stream apart, and a `_Bar` follows each of them.
"""

import enum
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from trialwatch._objectives.program.reading.counts import (
    NO_COUNT,
    Count,
    count_in,
    epoch_and_step_in,
)
from trialwatch._objectives.program.reading.parsing import is_identical
from trialwatch._objectives.program.reading.readings import Conflict, Problem, Reading
from trialwatch._objectives.program.reading.sources import label_of

# Bars that are followed at a time. It bounds the memory where each draw has a new description.
MAX_BARS = 20
# A pass with more results than this, whose successor begins without a value, showed a running mean.
MAX_EVALUATIONS_IN_PASS = 2

_START_OF_GAUGE = re.compile(r"[|━█]")


class _BarType(enum.Enum):
    """What a bar counts and shows. The module's docstring has an example of each."""

    UNKNOWN = enum.auto()  # it has not shown the metric so far
    EPOCHS = enum.auto()
    RUNNING_MEAN = enum.auto()
    LATEST_EVALUATION = enum.auto()


class _BarName(NamedTuple):
    """What all draws of one bar have in common."""

    label: frozenset[str]  # of the description before its gauge
    total: float | None


@dataclass
class EpochAnnouncements:
    """Whether the program announces its epochs, as with `Epoch 1/10`. Its bars then count batches.

    Both streams share one, as tqdm draws on standard error and `print` writes to standard output.
    """

    were_seen: bool = False


class ProgressBars:
    """Follows the bars of one stream. Each method gives the readings to pass on, in their order."""

    def __init__(self, metric: str, announcements: EpochAnnouncements) -> None:
        self._metric = metric
        self._announcements = announcements
        self._bars: dict[_BarName, _Bar] = {}  # in the order in which they were last drawn
        self._latest_bar: _Bar | None = None
        # A bar that was erased, or whose line has ended. Its pass is over unless it is drawn next.
        self._left_bar: _Bar | None = None
        self._announced_epoch: float | None = None

    def add_draw(self, draw: Reading, stays: bool) -> Iterator[Reading]:
        """Give the results that this draw shows to be final, and then its other numbers.

        `stays` says that nothing will be drawn over it.
        """
        if not draw.text:  # spaces, which erase the bar
            self._left_bar = self._latest_bar
            return
        count = count_in(draw.text).updated_by(epoch_and_step_in(draw.values))
        bar = self._find_bar(draw.text, count)
        self._latest_bar = bar
        if self._left_bar is not None and self._left_bar is not bar:
            yield from self._left_bar.end_pass()
        self._left_bar = None

        if bar.type is _BarType.UNKNOWN and self._metric in draw.values:
            bar.type = self._guess_type(draw, count)
        # A bar without the metric tells where the training stands, as any other line does.
        count_to_pass_on = NO_COUNT
        if bar.type is _BarType.UNKNOWN:
            count_to_pass_on = Count(count.epoch, count.step)
            yield from self._note_epoch(count.epoch)

        yield from bar.add_draw(replace(draw, count=count, is_draw=True), stays)
        if stays:
            self._left_bar = bar
        if not bar.is_latest_result(draw):
            others = {key: value for key, value in draw.values.items() if key != self._metric}
            yield replace(draw, values=others, count=count_to_pass_on, is_draw=True)

    def add_line(self, reading: Reading) -> Iterator[Reading]:
        """Give a line that is no draw, after the result of any pass that it shows to be over."""
        if self._metric not in reading.values:
            yield from self._note_epoch(reading.count.epoch)
        elif self._left_bar is not None:
            yield from self._left_bar.end_pass()
        yield reading

    def finish(self) -> Iterator[Reading]:
        """End the pass of every bar, and give their results."""
        for bar in self._bars.values():
            yield from bar.end_pass()

    def _note_epoch(self, epoch: float | None) -> Iterator[Reading]:
        """End every bar's pass if a line without the metric has named a new epoch."""
        if epoch is None or epoch == self._announced_epoch:
            return
        # If the first epoch to be named is a high one, it is rather a setting: `epoch=100`.
        if epoch <= 1 or self._announced_epoch is not None:
            self._announcements.were_seen = True
        self._announced_epoch = epoch
        yield from self.finish()

    def _find_bar(self, text: str, count: Count) -> "_Bar":
        """The bar to which a draw belongs, which is a new one if none has its name."""
        description = _START_OF_GAUGE.split(text[: count.inner_offset], maxsplit=1)[0]
        name = _BarName(label_of(description), count.total)
        bar = self._bars.pop(name, None)
        if bar is None:
            bar = _Bar(self._metric)
        if len(self._bars) >= MAX_BARS:
            least_recent = next(iter(self._bars))
            del self._bars[least_recent]
        self._bars[name] = bar
        return bar

    def _guess_type(self, draw: Reading, count: Count) -> _BarType:
        counts_batches = (
            count.epoch is not None
            or self._announcements.were_seen
            or draw.source.counts_evaluation_batches
        )
        if not counts_batches:
            return _BarType.EPOCHS
        if draw.source.is_whole_evaluation:
            return _BarType.LATEST_EVALUATION
        return _BarType.RUNNING_MEAN


@dataclass
class _Pass:
    """What has happened in one run of a bar from empty to full."""

    n_results: int = 0
    n_values: int = 0  # that it has shown in turn; draws in a row with the same value are one
    has_advanced: bool = False  # from its first, empty state
    was_full: bool = False
    was_redrawn: bool = False  # in place, and not only printed line by line


class _Bar:
    """Follows one progress bar through its passes, and gives the draws that are results."""

    def __init__(self, metric: str) -> None:
        self.type = _BarType.UNKNOWN
        self._metric = metric
        self._count = NO_COUNT  # of the latest draw
        self._latest_draw_stayed = False
        self._shown: Reading | None = None  # the latest draw of this pass, if that has the metric
        self._latest_result: Reading | None = None
        self._n_results = 0
        self._every_pass_had_result = True
        self._pass = _Pass()

    def add_draw(self, draw: Reading, stays: bool) -> Iterator[Reading]:
        """Give the result of a pass that this draw ends, and the draw itself if it is a result."""
        has_metric = self._metric in draw.values
        metric_has_appeared = has_metric and self._shown is None

        if self._steps_once_per_epoch(draw.count):
            yield from self.end_pass()
            self.type = _BarType.EPOCHS
        elif self._begins_pass(draw.count, stays):
            yield from self._begin_pass(draw)

        previous = self._shown
        self._record_draw(draw, stays)
        if has_metric and self._changes_like_running_mean(draw, previous):
            self.type = _BarType.RUNNING_MEAN

        is_full = _is_full(draw.count)
        # Keras adds an epoch's evaluation to the last draw of its bar.
        ends_in_evaluation = (
            metric_has_appeared and is_full and self.type is _BarType.LATEST_EVALUATION
        )
        if ends_in_evaluation or (has_metric and self._is_result_at_once(draw, previous)):
            yield self._make_result(draw)
        elif stays and is_full and not self._may_be_drawn_again:
            yield from self.end_pass()
        if not stays:
            self._pass.was_redrawn = True

    def end_pass(self) -> Iterator[Reading]:
        """Give the value that the bar shows, if it is new or this pass still owes a result.

        Several things may show that a pass is over, so a second call gives nothing more.
        """
        if self._shown is None or self.type is _BarType.EPOCHS:
            return
        if self.type is _BarType.RUNNING_MEAN:
            expects_result = self._pass.has_advanced
        else:
            # An evaluation that equals the last one changes nothing in the bar. It is taken to
            # have been made if every earlier pass had one.
            expects_result = self._pass.was_full and self._every_pass_had_result
        owes_result = expects_result and not self._pass.n_results
        if self._is_new_value(self._shown) or owes_result:
            yield self._make_result(self._shown)

    def is_latest_result(self, draw: Reading) -> bool:
        """Whether the latest result is a copy of this draw, and so has its other numbers."""
        return self._latest_result is not None and self._latest_result.values is draw.values

    # Where a pass ends.

    @property
    def _may_be_drawn_again(self) -> bool:
        """Whether the pass may go on in a later line. Keras's does, below a line that cuts in."""
        return self.type is _BarType.RUNNING_MEAN and self._pass.was_redrawn

    def _steps_once_per_epoch(self, count: Count) -> bool:
        """Whether a bar that was taken to count batches turns out to count epochs.

        Such a bar names the next epoch before it is full, when it has shown one value and has
        advanced by at most one.
        """
        before = self._count
        if self.type is _BarType.EPOCHS or count.epoch is None or count.batch is None:
            return False
        if before.epoch is None or count.epoch == before.epoch:
            return False
        advance = count.batch - (before.batch or 0)
        is_in_same_pass = 0 <= advance <= 1 and not self._pass.was_full
        return is_in_same_pass and self._pass.n_values == 1 and not self._n_results

    def _begins_pass(self, count: Count, stays: bool) -> bool:
        """Whether a draw with this count is the first of a new pass."""
        before = self._count
        both_name_epochs = count.epoch is not None and before.epoch is not None
        if both_name_epochs and self.type is not _BarType.EPOCHS:
            if count.epoch != before.epoch:
                return True
            if self.type is not _BarType.RUNNING_MEAN:
                return False  # Lightning empties its bar before it names the next epoch
        if count.batch is None or before.batch is None:
            return self._latest_draw_stayed
        if count.batch < before.batch:
            return True
        # A bar that is not redrawn in place prints one line for each pass.
        return self._latest_draw_stayed and stays and not self._may_be_drawn_again

    def _begin_pass(self, first_draw: Reading) -> Iterator[Reading]:
        """End the current pass and give its result, as `first_draw` begins the next one."""
        self._refuse_if_results_were_batches(first_draw)
        if self._shows_evaluation_of_last_pass(first_draw):
            yield self._make_result(first_draw)
        else:
            yield from self.end_pass()
        if not self._pass.n_results:
            self._every_pass_had_result = False
        self._pass = _Pass()
        self._shown = None

    def _refuse_if_results_were_batches(self, first_draw: Reading) -> None:
        """Raise `Conflict` if a new pass shows that the last one's results were only batches."""
        if self._latest_result is None:
            return
        # A bar keeps showing the latest evaluation, where a running mean starts with no value.
        was_running_mean = (
            self._pass.n_results > MAX_EVALUATIONS_IN_PASS and self._metric not in first_draw.values
        )
        # A bar over epochs would not start again.
        counted_batches = self.type is _BarType.EPOCHS and self._pass.n_results > 1
        if was_running_mean or counted_batches:
            last_draw = self._latest_result if self._shown is None else self._shown
            quoted = replace(last_draw, count=NO_COUNT, source=self._latest_result.source)
            raise Conflict(Problem.BATCHES, quoted, quoted)

    def _shows_evaluation_of_last_pass(self, first_draw: Reading) -> bool:
        """Whether the bar was not drawn between an evaluation and the start of the next pass."""
        if self.type is not _BarType.LATEST_EVALUATION or self._metric not in first_draw.values:
            return False
        is_at_total = first_draw.count.batch == first_draw.count.total
        return self._pass.was_full and not is_at_total and self._is_new_value(first_draw)

    # What a draw within a pass means.

    def _record_draw(self, draw: Reading, stays: bool) -> None:
        has_metric = self._metric in draw.values
        if has_metric and self._differs(draw, self._shown):
            self._pass.n_values += 1
        if _is_full(draw.count):
            self._pass.was_full = True
        if draw.count.batch != 0:
            self._pass.has_advanced = True
        self._shown = draw if has_metric else None
        self._count = draw.count
        self._latest_draw_stayed = stays

    def _changes_like_running_mean(self, draw: Reading, previous: Reading | None) -> bool:
        """Whether what was taken for an evaluation has a new value in two draws in a row."""
        if self.type is not _BarType.LATEST_EVALUATION or previous is None:
            return False
        both_are_new = self._is_new_value(draw) and self._is_new_value(previous)
        return both_are_new and self._differs(draw, previous)

    def _is_result_at_once(self, draw: Reading, previous: Reading | None) -> bool:
        """Whether a draw with the metric is a result by itself, before its pass has ended."""
        if self.type is _BarType.RUNNING_MEAN:
            return False
        if self.type is _BarType.EPOCHS:
            if self._latest_result is None or not self._pass.n_results:
                return True
            names_new_epoch = self._latest_result.values.get("epoch") != draw.values.get("epoch")
            return names_new_epoch or self._is_new_value(draw)

        if not self._is_new_value(draw):
            return False
        batch = draw.count.batch
        if batch is not None and batch <= 1 and batch != draw.count.total:
            return False  # too early for an evaluation; Lightning flashes its sanity check here
        # Before the first result, a value that follows another may still be a running mean.
        return previous is None or self._n_results > 0

    def _is_new_value(self, draw: Reading) -> bool:
        return self._differs(draw, self._latest_result)

    def _differs(self, draw: Reading, other: Reading | None) -> bool:
        if other is None:
            return True
        return not is_identical(draw.values[self._metric], other.values[self._metric])

    def _make_result(self, draw: Reading) -> Reading:
        """Record a draw as the next result, and give it a count and a source that fit a curve."""
        self._n_results += 1
        self._pass.n_results += 1
        count = Count(self._count.epoch, self._count.step)
        if self.type is not _BarType.RUNNING_MEAN:
            # Number the results, so that each is a new row whatever epoch the bar shows.
            count = replace(count, batch=self._n_results)
        # All results of a bar are of one source, however its text changes.
        source = draw.source if self._latest_result is None else self._latest_result.source
        self._latest_result = replace(draw, count=count, source=source)
        return self._latest_result


def _is_full(count: Count) -> bool:
    """Whether a bar may be at its end. One with no total always may."""
    return count.total is None or count.batch == count.total
