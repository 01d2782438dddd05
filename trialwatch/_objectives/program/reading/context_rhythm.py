"""What a curve's rows so far show: how its count moves, and which values it has had."""

import math
from decimal import Decimal

from trialwatch._objectives.program.reading.context import Point
from trialwatch._objectives.program.reading.counts import Count, Move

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
