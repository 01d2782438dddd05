"""Gathers readings into rows: each value of the metric, with the numbers that belong to it.

A number belongs to the row of the next metric, or of the one on its own line. One that directly
follows the metric joins that row where this is sure: see `_belongs_to`.
"""

import time
from dataclasses import dataclass, field, replace

from trialwatch._core.text import printable
from trialwatch._objectives.program.reading.context import Context, Point
from trialwatch._objectives.program.reading.counts import is_counter, places_in
from trialwatch._objectives.program.reading.curve import Curve
from trialwatch._objectives.program.reading.parsing import Values
from trialwatch._objectives.program.reading.readings import Conflict, Problem, Reading, WantedKeys
from trialwatch._objectives.program.reading.sources import phase_of_key
from trialwatch._run.metrics.meters import Meter

MOST_KEYS = 200  # in the first row, and again in later ones, beside those that the study names
LONGEST_KEY = 100
DIRECTLY = 0.25  # seconds in which a line still directly follows the metric's


@dataclass
class ProgramRow:
    meters: dict[str, Meter] = field(default_factory=dict)
    place: Values = field(default_factory=dict)  # the program's own epoch and step
    seconds: float = 0.0
    read_at: float = 0.0
    beside_the_metric: frozenset[str] = frozenset()  # the keys of the metric's own line


@dataclass
class _Waiting:
    """A row whose metric has been read, and to which the next lines may still add."""

    row: ProgramRow
    point: Point
    unsure: list[Reading] = field(default_factory=list)  # they join it if a pause follows
    is_followed_directly: bool = True


class Rows:
    """The rows of one run of a program."""

    def __init__(self, wanted: WantedKeys, reads_a_counter: bool, is_resumed: bool = False) -> None:
        self._wanted = wanted
        self._curve = Curve(wanted, reads_a_counter)
        self._context = Context(is_resumed)
        self.open = ProgramRow()  # what has been read since the last row
        self.keys: dict[str, None] = {}  # that rows have had
        self._waiting: _Waiting | None = None
        self._followers: set[str] = set()  # the keys that came behind the metric in the first row
        self._first_readings: dict[str, Reading] = {}  # of the other needed keys
        self._first: ProgramRow | None = None
        self._latest: ProgramRow | None = None

    def add(self, reading: Reading) -> list[ProgramRow]:
        """Return the rows that this reading completes."""
        self._refuse_two_phases(reading)
        if self._wanted.metric not in reading.values:
            return self._add_other(reading)
        complete = self.close_waiting(after_a_pause=False)
        value = reading.values[self._wanted.metric]
        points = self._curve.add(self._context.point_of(reading, value, self._curve.count))
        if not points:
            self._meter(self.open, reading, but_the_metric=True)
        return complete + self._make_rows(points)

    def tick(self) -> list[ProgramRow]:
        """Return the first row, once nothing more can follow it directly."""
        waiting = self._waiting
        is_first = waiting is not None and waiting.row is self._first
        if waiting and is_first and time.monotonic() - waiting.row.read_at > DIRECTLY:
            return self.close_waiting(after_a_pause=True)
        return []

    def close_waiting(self, after_a_pause: bool) -> list[ProgramRow]:
        waiting, self._waiting = self._waiting, None
        if waiting is None:
            return []
        for reading in waiting.unsure:
            if after_a_pause:
                self._join(waiting.row, reading)
            else:
                self._note(reading)
        self._followers = {key for key in self._followers if _has(waiting.row, key)}
        return [waiting.row]

    def finish(self) -> tuple[list[ProgramRow], dict[str, Meter]]:
        """When the program has ended: any more rows, and what was read after the last one."""
        complete = self.close_waiting(after_a_pause=True)
        closing = self._curve.finish()
        final = dict(self.open.meters)
        if self._first is not None and self._first is self._latest:
            only = self._first.meters  # evaluated once, so that is after the last row as well
            keys = self._followers | ({self._wanted.metric} if self._wanted.wants_final else set())
            final = {key: only[key] for key in only if key in keys} | final
        if closing is not None:
            final[self._wanted.metric] = _meter_of(closing.value)
        return complete, final

    def key_that_comes_late(self) -> str | None:
        """A needed key that is read behind each row, so that each value falls in the next one."""
        first, latest = self._first, self._latest
        if first is None or latest is None:
            return None
        for key in sorted(self._wanted.needed_in_rows):
            is_a_curve = key in latest.meters or key in self._wanted.metrics
            if key in self.open.meters and key not in first.meters and is_a_curve:
                return key
        return None

    def _make_rows(self, points: list[Point]) -> list[ProgramRow]:
        complete = []
        for point in points:
            complete += self.close_waiting(after_a_pause=False)
            row, self.open = self.open, ProgramRow()
            self._meter(row, point.reading)
            seen = replace(point.reading.count, epoch=point.count.epoch)
            row.place = seen.place() | row.place | point.reading.count.place()
            row.read_at = time.monotonic()
            row.beside_the_metric = frozenset(point.reading.values)
            self.keys |= dict.fromkeys(row.meters)
            self._first, self._latest = self._first or row, row
            if row is self._first or self._lacks_a_follower(row):
                self._waiting = _Waiting(row, point)
            else:
                complete.append(row)
        return complete

    def _add_other(self, reading: Reading) -> list[ProgramRow]:
        waiting = self._waiting
        if waiting is None or reading.is_draw or not reading.values:
            self._note(reading)
        elif waiting.row is self._first:
            self._offer_to_the_first(waiting, reading)
        elif any(_named(key) in self._followers for key in reading.values):
            self._join(waiting.row, reading)
            if not self._lacks_a_follower(waiting.row):
                return self.close_waiting(after_a_pause=False)
        else:
            self._note(reading)
        return []

    def _offer_to_the_first(self, waiting: _Waiting, reading: Reading) -> None:
        """The first row shows which keys the program prints behind the metric."""
        keys = {key for key in reading.values if not is_counter(key)}
        own, its = reading.count.place(), waiting.row.place
        is_new = not keys & waiting.row.meters.keys()
        fits = is_new and all(own[name] == its[name] for name in own.keys() & its.keys())
        is_a_lone_step = not keys and "step" in own and "step" not in its
        if fits and keys and waiting.is_followed_directly and _belongs_to(waiting, reading, keys):
            self._join(waiting.row, reading)
        elif fits and (keys & self._wanted.needed_in_rows or is_a_lone_step):
            waiting.unsure.append(reading)
        else:
            waiting.is_followed_directly = False
            self._note(reading)

    def _join(self, row: ProgramRow, reading: Reading) -> None:
        if row is self._first:
            self._followers |= {_named(key) for key in reading.values if not _has(row, key)}
        self._meter(row, reading)
        self.keys |= dict.fromkeys(row.meters)

    def _lacks_a_follower(self, row: ProgramRow) -> bool:
        return not all(_has(row, key) for key in self._followers)

    def _note(self, reading: Reading) -> None:
        """Keep a reading for the next row."""
        self._meter(self.open, reading)
        self._context.note(reading)

    def _meter(self, row: ProgramRow, reading: Reading, but_the_metric: bool = False) -> None:
        metric = self._wanted.metric
        # Under the name `loss`, an evaluation's own line must not be averaged with the training's.
        replaces = reading.is_draw or (metric in reading.values and reading.source.is_evaluation)
        places = {} if but_the_metric else places_in(reading.values)
        row.place |= places
        for key, value in reading.values.items():
            is_a_place = key.lower() in ("epoch", "step") and key not in self._wanted.all
            if is_a_place or (but_the_metric and key == metric) or not self._has_room(row, key):
                continue
            name = printable(key) if key not in self.keys and key not in row.meters else key
            if replaces or name not in row.meters:
                row.meters[name] = Meter()
            row.meters[name].add(value, 1)

    def _has_room(self, row: ProgramRow, key: str) -> bool:
        """Settings are printed before results, so a new key takes the oldest one's place."""
        if key in row.meters or key in self.keys or key in self._wanted.all:
            return True
        if len(key) > LONGEST_KEY or len(self.keys) >= 2 * MOST_KEYS:
            return False
        if len(row.meters) < MOST_KEYS + len(self._wanted.all):
            return True
        spare = (old for old in row.meters if old not in self.keys and old not in self._wanted.all)
        if (oldest := next(spare, None)) is not None:
            del row.meters[oldest]
        return True

    def _refuse_two_phases(self, reading: Reading) -> None:
        """A second metric or a constraint must not be a mean of two things either."""
        for key, phase in reading.phases.items():
            first = self._first_readings.setdefault(key, reading)
            if phase and first.phases[key] not in (None, phase):
                raise Conflict(Problem.TWO_SOURCES, first, reading, key)


def _belongs_to(waiting: _Waiting, reading: Reading, keys: set[str]) -> bool:
    """Whether a line has the same count as the metric's, or is of the same evaluation."""
    metrics = waiting.point.reading
    if reading.count.place() and reading.count.place() == metrics.count.place():
        return True
    phases = {phase_of_key(key) or reading.source.phase for key in keys}
    return metrics.source.is_evaluation and phases == {metrics.source.phase}


def _named(key: str) -> str:
    return key.lower() if key.lower() in ("epoch", "step") else key


def _has(row: ProgramRow, key: str) -> bool:
    return key in row.meters or _named(key) in row.place


def _meter_of(value: float) -> Meter:
    meter = Meter()
    meter.add(value, 1)
    return meter
