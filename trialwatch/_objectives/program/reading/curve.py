"""Decides what each reading of the metric is: the next row, a closing evaluation, or a conflict.

A curve comes from one source, and has one row for each count. A reading that is not the next row
is held. If the program then ends, it was the closing evaluation. If the curve goes on, it was a
second thing under the metric's name, unless it only repeated a value.
"""

import enum
import math
import re
from dataclasses import dataclass
from decimal import Decimal

from trialwatch._objectives.program.reading.counts import Count, places_in
from trialwatch._objectives.program.reading.numbers import NUMBER
from trialwatch._objectives.program.reading.readings import Conflict, Problem, Reading, WantedKeys
from trialwatch._objectives.program.reading.sources import BATCH

ROUNDING = 0.005  # the share by which a value may differ from its rounded repeat

_MEAN_BEHIND = re.compile(rf" ?\( ?{NUMBER}\)")  # Acc@1: 75.0 (60.2)
_UNQUOTED = Reading({})
_BEFORE_TRAINING = re.compile(r"initial\w*|before|train\w*|baseline|start\w*|zero|shot|untrained")


class Move(enum.Enum):
    """Where a count stands against an earlier one."""

    FORWARD = enum.auto()
    SAME = enum.auto()
    BACK = enum.auto()
    UNKNOWN = enum.auto()


@dataclass
class Point:
    """A reading of the metric, with what the lines before it have said of the training."""

    reading: Reading
    value: float
    count: Count  # its own, filled in from those lines
    has_trained: bool = False  # whether any of them showed training, since the reading before
    has_loaded_the_best: bool = False  # likewise, whether one said that
    may_be_closing: bool = False  # only by such signs, so it is a row if the curve goes on


def mean_behind(reading: Reading) -> bool:
    """Whether the metric's number is followed by another in brackets, as a batch's is by a mean."""
    return bool(reading.span and _MEAN_BEHIND.match(reading.text, reading.span[1]))


class Curve:
    def __init__(self, wanted: WantedKeys, reads_a_counter: bool) -> None:
        self._wanted, self._reads_a_counter = wanted, reads_a_counter
        self.rows: list[Point] = []
        self._held: list[Point] = []
        self._lowest, self._highest = math.inf, -math.inf
        self._has_a_row_a_count = True  # so far, from the second row on
        self._rows_in_epoch = 0

    def add(self, point: Point) -> list[Point]:
        """Return the points that are now known to be rows. Raise `Conflict` if there is one."""
        self._refuse_a_batch_with_its_mean(point)
        if not self.rows:
            return self._accept([point])
        last = self.rows[-1]
        self._refuse_another_fold(last, point)
        move = _move(last.count, point.count)
        if point.reading.source.is_like(last.reading.source):
            self._refuse_batches(last, point, move)
            point.may_be_closing = not self._held and self._seems_untrained(last, point, move)
            if not point.may_be_closing and self._is_next_of_its_kind(point, move):
                return self._go_on(point)
            if move is not Move.FORWARD and (gone_back := self._going_on_from_earlier(point)):
                return self._accept([gone_back, point])
        elif self._is_next_in_other_words(last, point, move):
            return self._go_on(point)
        elif not self._repeats_a_row(point) and not self._may_close(last, point, move):
            raise Conflict(Problem.TWO_SOURCES, last.reading, point.reading)
        self._held.append(point)
        return []

    def finish(self) -> tuple[list[Point], Point | None]:
        """When the program has ended: any more rows, and the closing evaluation."""
        new = [point for point in self._held if not self._repeats_a_row(point)]
        if len(self.rows) == 1 and new and all(self._is_of_the_curve(point) for point in new):
            own = self.rows[0].reading.count
            if own.epoch is not None and len(new) > 1:
                raise Conflict(Problem.TWO_VALUES, self.rows[0].reading, new[0].reading)
            if len(new) > 1 or not (
                own.place() or new[0].may_be_closing
            ):  # a number that never moves is no counter
                return self._accept([p for p in self._held if self._is_of_the_curve(p)]), None
        if self._wanted.wants_final and len(self._held) > 1:
            first, *others = self._held
            for other in others:
                if not _is_rounded(first.value, other.value):
                    raise Conflict(Problem.TWO_VALUES, first.reading, other.reading)
        closing = new or self._held
        return [], closing[-1] if closing else None

    @property
    def _has_a_counter(self) -> bool:
        """Whether the count has shown that it counts the rows."""
        return self._has_a_row_a_count and len(self.rows) > 1

    def _is_of_the_curve(self, point: Point) -> bool:
        return point.reading.source.is_like(self.rows[-1].reading.source)

    def _seems_untrained(self, last: Point, point: Point, move: Move) -> bool:
        """Whether the weights are old ones, though the count does not say so."""
        if move is Move.UNKNOWN:
            return point.has_loaded_the_best
        # Lightning gives the evaluation after `fit` the next epoch, and the next step.
        old, new = last.count, point.count
        if old.epoch is None or old.step is None or old.step <= old.epoch + 1:
            return False
        usually_one = len(self.rows) > 1 and self.rows[-2].count.step == old.step - 1
        return (new.epoch, new.step) == (old.epoch + 1, old.step + 1) and not usually_one

    def _is_next_of_its_kind(self, point: Point, move: Move) -> bool:
        if move in (Move.FORWARD, Move.UNKNOWN):
            return True
        if move is Move.BACK:
            return not self._has_a_counter and not self._trusts(point)
        if self._has_a_counter or places_in(point.reading.values):
            return False
        return point.has_trained or not self._reads_a_counter

    def _is_next_in_other_words(self, last: Point, point: Point, move: Move) -> bool:
        """A line may change its wording, as after a warm-up, or when it has good news."""
        old, new = last.reading.source, point.reading.source
        if old.is_of_another_phase(new) or old.file_label != new.file_label:
            return False
        own = point.reading.count
        if move is Move.FORWARD and own.place() and (BATCH in old.label) == (BATCH in new.label):
            is_a_new_epoch = _move(Count(last.count.epoch), Count(own.epoch)) is Move.FORWARD
            return is_a_new_epoch or new.is_evaluation or old.differs_by_a_remark(new)
        if self._repeats_a_row(point):
            return False
        if old.differs_by_a_remark(new):
            return move in (Move.FORWARD, Move.UNKNOWN)
        was_before_training = all(map(_BEFORE_TRAINING.fullmatch, old.label - new.label))
        is_counted = bool(own.place()) and not last.reading.count
        return len(self.rows) == 1 and was_before_training and (is_counted or old.label > new.label)

    def _may_close(self, last: Point, point: Point, move: Move) -> bool:
        """Whether another kind of line may be the evaluation after training."""
        if self._wanted.wants_final:
            return True
        source = last.reading.source
        if move not in (Move.SAME, Move.BACK) or not source.is_evaluation:
            return False
        return self._has_a_counter or (source.key_names_phase and not point.reading.form)

    def _go_on(self, point: Point) -> list[Point]:
        """The curve goes on, so what is held was no closing evaluation."""
        last, missed = self.rows[-1], []
        for held in self._held:
            went_back = _move(last.count, held.count) is Move.BACK
            if held.may_be_closing or (went_back and self._is_of_the_curve(held)):
                missed.append(held)
            elif not self._repeats_a_row(held):
                problem = Problem.TWO_VALUES if self._is_of_the_curve(held) else Problem.TWO_SOURCES
                raise Conflict(problem, last.reading, held.reading)
        return self._accept([*missed, point])

    def _going_on_from_earlier(self, point: Point) -> Point | None:
        """The held point to which the count went back, if it now goes on from there."""
        if not self._held or not self._is_of_the_curve(held := self._held[-1]):
            return None
        went_back = _move(self.rows[-1].count, held.count) is Move.BACK
        if not went_back or _move(held.count, point.count) is not Move.FORWARD:
            return None
        if self._repeats_its_row(held) and self._repeats_its_row(point):
            return None  # a summary prints the curve once more
        first = next(row for row in self.rows if _move(row.count, held.count) is not Move.UNKNOWN)
        if self._trusts(held) and _move(first.count, held.count) is not Move.FORWARD:
            raise Conflict(Problem.RESTART, first.reading, held.reading)
        return held

    def _trusts(self, point: Point) -> bool:
        return self._reads_a_counter and bool(point.count.place())

    def _accept(self, points: list[Point]) -> list[Point]:
        for point in points:
            if self.rows:
                self._note_the_rhythm(self.rows[-1], point)
            self._lowest = min(self._lowest, point.value)
            self._highest = max(self._highest, point.value)
            if len(self.rows) > 2:  # only the first two and the last are ever quoted
                self.rows[-1] = Point(_UNQUOTED, self.rows[-1].value, self.rows[-1].count)
            self.rows.append(point)
        self._held = []
        return points

    def _note_the_rhythm(self, last: Point, point: Point) -> None:
        epochs = _move(Count(last.count.epoch), Count(point.count.epoch))
        self._rows_in_epoch = 0 if epochs is Move.FORWARD else self._rows_in_epoch + 1
        own = _move(last.reading.count, point.reading.count)
        self._has_a_row_a_count &= Move.FORWARD in (epochs, own) or (
            len(self.rows) == 1 and not last.count and bool(point.reading.count)
        )

    def _repeats_a_row(self, point: Point) -> bool:
        """Whether it only says the latest or the best value again, which can change no result."""
        last = self.rows[-1]
        old, new = last.reading.source, point.reading.source
        if old.phase and new.phase and old.phase != new.phase:
            return False
        values = (last.value, self._lowest, self._highest)
        return any(_is_rounded(point.value, value) for value in values) or (
            point.count.place() != last.count.place() and self._repeats_its_row(point)
        )

    def _repeats_its_row(self, point: Point) -> bool:
        same = (row for row in self.rows if _move(row.count, point.count) is Move.SAME)
        return any(_is_rounded(row.value, point.value) for row in same)

    def _refuse_another_fold(self, last: Point, point: Point) -> None:
        if None not in (last.count.fold, point.count.fold) and last.count.fold != point.count.fold:
            raise Conflict(Problem.FOLDS, last.reading, point.reading)

    def _refuse_a_batch_with_its_mean(self, point: Point) -> None:
        """Such as `Test: [0/78] Acc@1: 75.0 (75.0)`."""
        reading, own = point.reading, point.reading.count
        is_short_of_its_end = own.batch is not None and own.batch != own.total
        if reading.source.counts_an_evaluation and is_short_of_its_end and mean_behind(reading):
            raise Conflict(Problem.BATCHES, reading, reading)

    def _refuse_batches(self, last: Point, point: Point, move: Move) -> None:
        """A counter that runs within each epoch counts batches, unless it places an evaluation."""
        old, new = last.reading.count, point.reading.count
        if point.reading.is_draw or old.inner is None or new.inner is None:
            return
        is_one_epoch = last.count.epoch is not None and last.count.epoch == point.count.epoch
        names_the_step = "step" in places_in(point.reading.values)
        if point.reading.source.evaluates_at_its_count or names_the_step:
            goes_by_one = self._rows_in_epoch > 1 and old.inner <= self._rows_in_epoch + 1
            are_batches = goes_by_one and move is Move.FORWARD and new.inner < old.inner
        elif new.inner > old.inner:
            are_batches = is_one_epoch and new.batch is not None
        elif new.inner == old.inner:
            are_batches = new.total is not None and new.inner < new.total - 1
        else:
            has_run = self._rows_in_epoch > 0 and (new.total is not None or move is Move.FORWARD)
            are_batches = has_run and not self._repeats_its_row(point)
        if are_batches:
            raise Conflict(Problem.BATCHES, last.reading, point.reading)


def _move(old: Count, new: Count) -> Move:
    """By the first counter that both have, and in which they differ."""
    move = Move.UNKNOWN
    for before, now in ((old.epoch, new.epoch), (old.step, new.step), (old.batch, new.batch)):
        if before is not None and now is not None:
            if now != before:
                return Move.FORWARD if now > before else Move.BACK
            move = Move.SAME
    return move


def _is_rounded(one: float, other: float) -> bool:
    """Whether two numbers are one, printed with more or fewer digits."""
    if not (math.isfinite(one) and math.isfinite(other)):
        return repr(one) == repr(other)
    coarser = max(int(Decimal(repr(value)).as_tuple().exponent) for value in (one, other))
    is_close = math.isclose(one, other, rel_tol=ROUNDING)
    return is_close and abs(one - other) <= 0.51 * 10.0**coarser
