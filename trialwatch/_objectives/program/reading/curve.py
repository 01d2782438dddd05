"""Decides what each value of the metric is: the next row, a closing evaluation, or a conflict.

A curve comes from one source, and has one row for each count. A value that is not plainly the
next row is held. If the program then ends, it was the closing evaluation. If the curve goes on, it
was a second thing under the metric's name, unless it only repeated a value.
"""

import math
import re

from trialwatch._objectives.program.reading import inner_loops
from trialwatch._objectives.program.reading.context import Point, Rhythm, is_rounded
from trialwatch._objectives.program.reading.counts import NO_COUNT, Count, Move
from trialwatch._objectives.program.reading.readings import Conflict, Problem, WantedKeys
from trialwatch._objectives.program.reading.sources import BATCH

MOST_HELD = 20
FEW_VALUES = 4  # a line with more is a list of settings, and no first evaluation

_MEMBER_OF_JSON = re.compile(r'"[^"]+": ')  # a line of an object that is printed over many


class Curve:
    def __init__(self, wanted: WantedKeys, reads_a_counter: bool) -> None:
        """Without `reads_a_counter`, a count never makes a conflict. It may still end the curve."""
        self._wanted, self._reads_a_counter = wanted, reads_a_counter
        self._last: Point  # the latest row, once there is one
        self._first_counted: Point | None = None
        self._held: list[Point] = []
        self._cycles = inner_loops.Cycles()
        self._headings = inner_loops.CrowdedHeadings()
        self._rhythm = Rhythm()
        self._has_a_file_of_many_rows = False
        self._is_count_stuck = False  # it has stayed the same for three values or more
        self._doubled: Conflict | None = None  # the first count had two values, which may be chance

    @property
    def count(self) -> Count:
        """Of the latest row."""
        return self._last.count if self._rhythm.rows else NO_COUNT

    def add(self, point: Point) -> list[Point]:
        """Return the points that are now known to be rows. Raise `Conflict` if there is one."""
        inner_loops.refuse_a_batch_with_its_mean(point.reading)
        if not self._rhythm.rows:
            if "best" in point.reading.source.label and abs(point.value) in (0, math.inf):
                return []  # the best so far, before there is one
            self._cycles.check(point)
            return self._accept([point])
        self._refuse_another_fold(point)
        if self._is_of_the_curve(point):
            return self._add_of_its_kind(point)
        if self._is_next_in_other_words(point):
            return self._go_on(point)
        is_a_remark = point.reading.source.differs_by_a_remark(self._last.reading.source)
        if not (self._repeats_a_row(point) or is_a_remark or self._may_close(point)):
            raise Conflict(Problem.TWO_SOURCES, self._last.reading, point.reading)
        if is_a_remark and self._is_the_first_rows_own_line(point):
            self._last = self._first_counted = point
            return []
        return self._hold(point)

    def finish(self) -> Point | None:
        """When the program has ended: its closing evaluation, if it has made one."""
        doubles = self._doubles()
        if doubles and self._doubled and self._rhythm.rows == 3:  # two counts, with two values each
            raise self._doubled
        self._headings.end_epoch(self.count.epoch, self._rhythm.rows_in_epoch)
        if self._wanted.wants_final:
            for other in self._held[1:]:
                if not is_rounded(self._held[0].value, other.value):
                    raise Conflict(Problem.TWO_VALUES, self._held[0].reading, other.reading)
        closing = [point for point in self._held if not self._repeats_a_row(point)] or self._held
        return closing[-1] if closing else None

    def _is_the_first_rows_own_line(self, point: Point) -> bool:
        """`Saving, loss=0.5` has come before `Epoch 1 loss=0.5`."""
        has_the_count = bool(point.reading.count) and not self._last.reading.count
        return self._rhythm.rows == 1 and has_the_count and self._repeats_a_row(point)

    def _move(self, point: Point) -> Move:
        return point.count.move_from(self._last.count)

    def _is_of_the_curve(self, point: Point) -> bool:
        return point.reading.source.is_like(self._last.reading.source)

    def _add_of_its_kind(self, point: Point) -> list[Point]:
        move, repeats = self._move(point), self._rhythm.repeats_its_row(point)
        self._refuse_another_file(point)
        if move is Move.BACK and not repeats and _MEMBER_OF_JSON.match(point.reading.text):
            raise Conflict(Problem.OUT_OF_ORDER, self._last.reading, point.reading)
        if not repeats:
            self._cycles.check(point)
        if not repeats and inner_loops.are_batches(self._last, point, self._rhythm.rows_in_epoch):
            raise Conflict(Problem.BATCHES, self._last.reading, point.reading)
        if not self._held and self._has_old_weights(point):
            return self._hold(point)
        if self._is_count_stuck and self._doubled and move is Move.FORWARD:
            raise self._doubled  # so it is a counter after all
        if move in (Move.FORWARD, Move.UNKNOWN) or self._is_between_counts(point):
            return self._go_on(point)
        if not self._rhythm.has_a_counter and self._may_ignore_the_count(point):
            return self._go_on(point)
        if gone_back := self._going_on_from_earlier(point):
            return self._accept([gone_back, point])
        return self._hold(point)

    def _is_between_counts(self, point: Point) -> bool:
        """Whether training has gone on, though the count is the same."""
        is_further = point.reading.source.is_further_than(self._last.reading.source)
        has_gone_on = point.has_trained or is_further or self._is_count_stuck
        return self._move(point) is Move.SAME and has_gone_on

    def _may_ignore_the_count(self, point: Point) -> bool:
        """Whether a count that has not moved on may be none at all."""
        if not self._is_bound_by_its_count(point):
            return True
        if self._move(point) is Move.BACK:  # such as the length of an episode
            return point.count.epoch is None and not self._rhythm.has_moved
        if point.reading.count.place():
            return False
        # The epoch of another line may be a setting or a notice. Only a regular pattern tells.
        self._headings.note_another_value(self._last, point)
        return True

    def _is_bound_by_its_count(self, point: Point) -> bool:
        return (self._reads_a_counter or point.reading.is_draw) and bool(point.count.place())

    def _has_old_weights(self, point: Point) -> bool:
        """Whether nothing was trained since the latest row, though the count does not say so."""
        if self._move(point) in (Move.UNKNOWN, Move.SAME):
            return point.has_loaded_the_best and not point.has_trained
        # Lightning gives the evaluation after `fit` the next epoch, and the very next step.
        old, new = self._last.count, point.count
        if old.epoch is None or old.step is None or old.step <= old.epoch + 1:
            return False
        is_next = (new.epoch, new.step) == (old.epoch + 1, old.step + 1)
        return is_next and self._rhythm.step_before_last != old.step - 1

    def _is_next_in_other_words(self, point: Point) -> bool:
        """Whether a line of another wording goes on with the same curve."""
        last, move = self._last.reading, self._move(point)
        old, new, own = last.source, point.reading.source, point.reading.count
        if old.is_of_another_phase(new) or old.file_label != new.file_label:
            return False
        # `[warm-up] epoch 2 loss=…`, and then `[main] epoch 3 loss=…`
        if move is Move.FORWARD and own.place() and (BATCH in old.label) == (BATCH in new.label):
            is_a_new_epoch = own.has_a_later_epoch(self._last.count)
            return is_a_new_epoch or new.is_evaluation or old.differs_by_a_remark(new)
        if self._repeats_a_row(point):
            return False
        # `loss=…`, and then `New best! loss=…`
        if old.differs_by_a_remark(new):
            return move in (Move.FORWARD, Move.UNKNOWN) or point.has_trained
        # `Before training: loss=…`, and then `epoch 1 loss=…`
        is_a_first_look = (
            self._rhythm.rows == 1 and not last.count and len(last.values) <= FEW_VALUES
        )
        is_apart = bool(own.place()) or old.label > new.label
        return is_a_first_look and is_apart and old.is_from_before(new)

    def _may_close(self, point: Point) -> bool:
        """Whether another kind of line may be the evaluation after training."""
        source = self._last.reading.source
        if self._wanted.wants_final:
            return True
        if self._move(point) not in (Move.SAME, Move.BACK) or not source.is_evaluation:
            return False
        return self._rhythm.has_a_counter or (source.key_names_phase and not point.reading.form)

    def _hold(self, point: Point) -> list[Point]:
        self._held.append(point)
        if len(self._held) > MOST_HELD:  # the first new one shows a conflict, and the last closes
            del self._held[MOST_HELD // 2]
        doubles = self._doubles()
        if len(doubles) < 2 or self._rhythm.has_a_counter:
            return []
        # A third value for one count: either that is no counter, or these are no rows.
        conflict = Conflict(Problem.TWO_VALUES, self._last.reading, doubles[0].reading)
        if self._last.reading.count.epoch is not None and self._rhythm.has_whole_epochs:
            raise conflict
        if self._rhythm.rows == 1:
            self._is_count_stuck, self._doubled = True, conflict
        return self._accept(doubles)

    def _doubles(self) -> list[Point]:
        """The held values that are new, and have the latest row's kind and count."""
        return [
            point
            for point in self._held
            if self._is_of_the_curve(point)
            and self._move(point) is Move.SAME
            and not self._repeats_a_row(point)
        ]

    def _go_on(self, point: Point) -> list[Point]:
        """The curve goes on, so what is held was no closing evaluation."""
        doubles = self._doubles()
        if doubles and self._is_bound_by_its_count(point):
            self._refuse_unless_by_chance(doubles[0])
        elif not doubles and self._rhythm.rows > 2 and not self._is_count_stuck:
            self._doubled = None
        missed = []
        for held in self._held:
            is_a_repeat = self._repeats_a_row(held) or is_rounded(held.value, point.value)
            if not self._is_of_the_curve(held) and not is_a_repeat:
                raise Conflict(Problem.TWO_SOURCES, self._last.reading, held.reading)
            if held in doubles or (
                self._is_of_the_curve(held) and self._move(held) is not Move.SAME
            ):
                missed.append(held)
        return self._accept([*missed, point])

    def _refuse_unless_by_chance(self, double: Point) -> None:
        """An evaluation before training may share the first count, and two episodes a step."""
        conflict = Conflict(Problem.TWO_VALUES, self._last.reading, double.reading)
        if self._doubled is not None:
            raise self._doubled
        if self._rhythm.rows == 1:
            self._doubled = conflict
        elif double.count.epoch is not None and self._rhythm.has_whole_epochs:
            raise conflict

    def _going_on_from_earlier(self, point: Point) -> Point | None:
        """The held point to which the count went back, if it now goes on from there."""
        held = self._held[-1] if self._held else None
        if held is None or not self._is_of_the_curve(held) or self._move(held) is not Move.BACK:
            return None
        if point.count.move_from(held.count) is not Move.FORWARD:
            return None
        if self._rhythm.repeats_its_row(held) and self._rhythm.repeats_its_row(point):
            return None  # a summary prints the curve once more
        first = self._first_counted
        is_at_the_start = first and held.count.move_from(first.count) is not Move.FORWARD
        if first and is_at_the_start and self._is_bound_by_its_count(held):
            raise Conflict(Problem.RESTART, first.reading, held.reading)
        return held  # it has gone back to a checkpoint

    def _accept(self, points: list[Point]) -> list[Point]:
        for point in points:
            before = self._last if self._rhythm.rows else None
            if before is not None and point.count.has_a_later_epoch(before.count):
                self._headings.end_epoch(before.count.epoch, self._rhythm.rows_in_epoch)
            self._rhythm.add(point, before)
            if self._first_counted is None and point.count.place():
                self._first_counted = point
            self._last = point
        self._held = []
        return points

    def _repeats_a_row(self, point: Point) -> bool:
        """Whether it only says the latest or the best value again, which can change no result."""
        old, new = self._last.reading.source, point.reading.source
        if old.phase and new.phase and old.phase != new.phase:
            return False
        if is_rounded(point.value, self._last.value):
            return True
        return self._rhythm.repeats_the_best(point) or self._rhythm.repeats_its_row(point)

    def _refuse_another_fold(self, point: Point) -> None:
        old, new = self._last.count, point.count
        has_changed = None not in (old.fold, new.fold) and old.fold != new.fold
        # Where the count goes on, it is an episode that has a seed of its own.
        if has_changed and Count(new.epoch, new.step).move_from(old) is not Move.FORWARD:
            raise Conflict(Problem.FOLDS, self._last.reading, point.reading)

    def _refuse_another_file(self, point: Point) -> None:
        """Files that differ in a number are one source if each goes on where the last one ended."""
        last = self._last.reading
        if point.reading.form is None or point.reading.origin == last.origin:
            self._has_a_file_of_many_rows = True
        elif self._has_a_file_of_many_rows and self._move(point) in (Move.BACK, Move.UNKNOWN):
            raise Conflict(Problem.TWO_SOURCES, last, point.reading)
