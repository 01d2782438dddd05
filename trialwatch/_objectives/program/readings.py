"""Gathers what is read into epochs, and keeps them in a file for a trial that may resume."""

import json
import math
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import dropwhile, pairwise
from pathlib import Path
from time import perf_counter

from trialwatch._files import replacing
from trialwatch._metrics.meters import Meter
from trialwatch._objectives.program.numbers import Values
from trialwatch._text import printable

MOST_KEYS = 200  # beside those that the study names
_PLACES = ("epoch", "step")


@dataclass
class Reading:
    """An epoch: all that was read up to one value of the metric."""

    meters: dict[str, Meter] = field(default_factory=dict)
    place: Values = field(default_factory=dict)  # the program's own epoch and step
    seconds: float = 0.0

    def comes_before(self, other: "Reading") -> bool | None:
        """None, if they have nothing to tell it by."""
        known = [key for key in _PLACES if key in self.place and key in other.place]
        return [self.place[k] for k in known] < [other.place[k] for k in known] if known else None

    def as_line(self) -> bytes:
        sums = {key: meter.sums() for key, meter in self.meters.items()}
        return f"{json.dumps([sums, self.place, self.seconds])}\n".encode()


class Gatherer:
    def __init__(self, metric: str, wanted: Collection[str]) -> None:
        self._metric, self._wanted = metric, wanted
        self.keys: dict[str, str] = {}  # as read, and as stored
        self.open, self._opened = Reading(), perf_counter()
        self.in_a_bar: str | None = None  # a progress bar shows one value many times

    def add(self, values: Values, redrawn: bool = False) -> Reading | None:
        """Return the epoch that these close, if they do."""
        closes = self._metric in values
        if closes:
            mark = repr([values[self._metric], values.get("epoch")])
            closes, self.in_a_bar = mark != self.in_a_bar, mark if redrawn else None
        for key, value in values.items():
            if key.lower() in _PLACES and key not in self._wanted:
                self.open.place[key.lower()] = value
            elif (key != self._metric or closes) and (name := self._name(key)):
                self.open.meters.setdefault(name, Meter()).add(value, 1)
        if not closes:
            return None
        closed, self.open, now = self.open, Reading(), perf_counter()
        self.open.place = {key: at for key, at in closed.place.items() if key == "epoch"}
        closed.seconds, self._opened = now - self._opened, now
        return closed

    def _name(self, key: str) -> str | None:
        has_room = len(self.keys) < MOST_KEYS and len(key) <= 100
        if key not in self.keys and (has_room or key in self._wanted):
            self.keys[key] = printable(key)
        return self.keys.get(key)


class Journal:
    def __init__(self, path: Path, resumed: bool) -> None:
        self._path = path
        self.earlier: list[Reading] = []  # of earlier attempts
        # A crash may have cut the last line short.
        with suppress(ValueError, TypeError), path.open("rb" if resumed else "w+b") as file:
            for sums, place, seconds in map(json.loads, file):
                meters = {key: Meter.of(*each) for key, each in sums.items()}
                self.earlier.append(Reading(meters, place, seconds))
        self._is_cut = not resumed

    def catch_up(self, left: Iterable[Reading]) -> None:
        """The program may have written more than was read, before both were killed."""
        for position, reading in enumerate(left):
            is_later = self.earlier[-1].comes_before(reading) if self.earlier else True
            if position >= len(self.earlier) if is_later is None else is_later:
                self.earlier.append(reading)
        self._rewrite()

    def gap_before(self, first: Reading) -> str | None:
        """Where a row is missing between the earlier ones and this one, if one is."""
        if not first.place:
            return None
        key = next(key for key in _PLACES if key in first.place)
        *before, last = [r.place[key] for r in self.earlier if key in r.place] or [math.inf]
        usual = max((b - a for a, b in pairwise([*before, last])), default=0)
        if first.place[key] - last > max(usual, 1 if key == "epoch" else last):
            return f"between {key} {last:g} and {first.place[key]:g}"
        return None

    def add(self, readings: list[Reading]) -> list[Reading]:
        """The first new one drops those that are being read again. Return those that count."""
        if not self._is_cut and self.earlier and self.earlier[-1].place:
            # A resumed program may first show where it stands.
            readings = list(dropwhile(lambda reading: not reading.place, readings))
        if readings and not self._is_cut:
            while self.earlier and self.earlier[-1].comes_before(readings[0]) is False:
                self.earlier.pop()
            self._rewrite()
            self._is_cut = True
        if readings:
            with self._path.open("ab") as file:
                file.writelines(reading.as_line() for reading in readings)
        return readings

    def _rewrite(self) -> None:
        with replacing(self._path) as file:
            file.writelines(reading.as_line() for reading in self.earlier)
