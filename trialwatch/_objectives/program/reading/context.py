"""Places a reading of the metric in the training, by what the lines before it have said."""

import math
from dataclasses import dataclass, field, replace
from decimal import Decimal

from trialwatch._objectives.program.reading.counts import Count, Move
from trialwatch._objectives.program.reading.readings import Reading

MOST_KINDS = 1000  # of training lines that are remembered


@dataclass(eq=False)
class Point:
    """A value of the metric, and its place."""

    reading: Reading
    value: float
    count: Count  # its own, filled in from the lines before it
    has_trained: bool = False  # those lines showed training, since the value before
    has_loaded_the_best: bool = False  # one of them said so


@dataclass
class _Since:
    """What one stream or file has said since it last gave the metric."""

    epoch: float | None = None
    step: float | None = None
    has_trained: bool = False
    has_loaded_the_best: bool = False


@dataclass
class _Origin:
    since: _Since = field(default_factory=_Since)
    epoch: float | None = None  # the latest that it has named
    has_counted: bool = False  # that is a count, and no printed setting


class Context:
    """Two streams keep no order between them, so a line is placed only by its own stream."""

    def __init__(self, is_resumed: bool) -> None:
        self._is_resumed = is_resumed
        self._origins: dict[str, _Origin] = {}
        self._fold: float | None = None
        self._training_lines: set[object] = set()

    def note(self, reading: Reading) -> None:
        """Take note of a reading without the metric."""
        count = reading.count
        if not count and reading.source.phase != "train" and not reading.loads_the_best:
            return
        origin = self._origins.setdefault(reading.origin, _Origin())
        origin.since.has_loaded_the_best |= reading.loads_the_best
        if count.epoch is not None and count.epoch != origin.epoch:
            origin.has_counted |= count.epoch <= 1 or origin.epoch is not None or self._is_resumed
            origin.epoch = count.epoch
            origin.since.epoch = count.epoch if origin.has_counted else None
        if count.fold is not None:
            self._fold = count.fold
        if not reading.source.is_evaluation:
            if count.step is not None:
                origin.since.step = count.step
            origin.since.has_trained |= self._shows_training(reading)

    def point_of(self, reading: Reading, value: float, before: Count) -> Point:
        """`before` is the count of the latest row."""
        origin, own = self._origins.setdefault(reading.origin, _Origin()), reading.count
        since, origin.since = origin.since, _Since()
        epoch = own.epoch
        if epoch is None:
            epoch = before.epoch if since.epoch is None else since.epoch
            is_a_later_step = Count(step=own.step).move_from(before) is Move.FORWARD
            if is_a_later_step and not Count(epoch).has_a_later_epoch(before):
                epoch = before.epoch  # in PPO, each step has epochs of its own
        step = own.step
        if step is None and since.step is not None and since.step > (before.step or -1):
            step = since.step  # another line's step can only show that training went on
        fold = self._fold if own.fold is None else own.fold
        count = replace(own, epoch=epoch, step=step, fold=fold)
        has_trained = since.has_trained and own.step is None  # else that step tells
        return Point(reading, value, count, has_trained, since.has_loaded_the_best)

    def _shows_training(self, reading: Reading) -> bool:
        """A training's line comes again and again, and a summary such as `train_runtime` once."""
        is_a_loss = reading.count.epoch is not None and "loss" in reading.values
        if reading.count.inner is None and reading.source.phase != "train" and not is_a_loss:
            return False
        if reading.is_draw and not reading.values and reading.count.epoch is None:
            return False  # it may as well be an evaluation's bar
        kind = (reading.source.phase, reading.count.inner is None, *reading.values)
        has_come_before = kind in self._training_lines
        if len(self._training_lines) < MOST_KINDS:
            self._training_lines.add(kind)
        return has_come_before and (reading.count.inner is not None or bool(reading.values))


# What a curve's rows so far show: how its count moves, and which values it has had.

ROUNDING = 0.005  # the share by which a value may differ from a repeat of one digit


class Rhythm:
    def __init__(self) -> None:
        self.rows = 0
        self.rows_in_epoch = 0  # in the latest row's
        self.has_moved = False  # the count has gone forward at least once
        self.has_whole_epochs = True  # Transformers counts rounded fractions, which may repeat
        self.step_before_last: float | None = None
        self._has_a_row_a_count = True
        self._values: dict[tuple[float | None, ...], float] = {}  # by their counts
        self._lowest, self._highest = math.inf, -math.inf

    @property
    def has_a_counter(self) -> bool:
        """Whether the count has shown that it counts the rows."""
        return self._has_a_row_a_count and self.rows > 1

    def add(self, row: Point, before: Point | None) -> None:
        if before is not None:
            self._note_the_move(row, before)
        self.rows += 1
        self.rows_in_epoch += 1
        self.has_whole_epochs &= row.count.epoch is None or row.count.epoch.is_integer()
        self._values[_key_of(row.count)] = row.value
        self._lowest = min(self._lowest, row.value)
        self._highest = max(self._highest, row.value)

    def repeats_the_best(self, point: Point) -> bool:
        """The best is the lowest or the highest, whichever the program means."""
        return is_rounded(point.value, self._lowest) or is_rounded(point.value, self._highest)

    def repeats_its_row(self, point: Point) -> bool:
        """Whether a row has had this count and this value."""
        value = self._values.get(_key_of(point.count)) if point.count else None
        return value is not None and is_rounded(value, point.value)

    def _note_the_move(self, row: Point, before: Point) -> None:
        is_a_new_epoch = row.count.has_a_later_epoch(before.count)
        if is_a_new_epoch:
            self.rows_in_epoch = 0
        own_move = row.reading.count.move_from(before.reading.count)
        has_moved = is_a_new_epoch or own_move is Move.FORWARD
        follows_a_first_look = self.rows == 1 and not before.count and bool(row.reading.count)
        self._has_a_row_a_count &= has_moved or follows_a_first_look
        self.has_moved |= has_moved
        self.step_before_last = before.count.step


def is_rounded(one: float, other: float) -> bool:
    """Whether two numbers are one, printed with more or fewer digits."""
    if not (math.isfinite(one) and math.isfinite(other)):
        return repr(one) == repr(other)
    spellings = [Decimal(repr(value)).as_tuple() for value in (one, other)]
    coarser = max(spellings, key=lambda spelling: spelling.exponent)
    # 0.5 may have been printed as 0.500, so one digit alone says too little.
    if len(coarser.digits) < 2 and not math.isclose(one, other, rel_tol=ROUNDING):
        return False
    last_digit: float = 10.0 ** int(coarser.exponent)
    return abs(one - other) <= 0.51 * last_digit


def _key_of(count: Count) -> tuple[float | None, ...]:
    return count.epoch, count.step, count.batch
