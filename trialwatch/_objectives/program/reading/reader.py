"""Reads one run of a program: its lines and its files go in, and rows come out."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trialwatch._core.errors import SearchError
from trialwatch._core.files import HISTORY, PARAMS, READINGS, SPOOLS
from trialwatch._core.ownership import prefixed
from trialwatch._core.text import did_you_mean, printable
from trialwatch._objectives.program.reading import refusals
from trialwatch._objectives.program.reading.counts import count_in
from trialwatch._objectives.program.reading.explanations import Samples, counts_batches
from trialwatch._objectives.program.reading.forms import FileForm, Forms
from trialwatch._objectives.program.reading.inputs import PrintedLines
from trialwatch._objectives.program.reading.parsing import Fields, Line, Values, number, numbers_in
from trialwatch._objectives.program.reading.progress_bars import Bars, Heading
from trialwatch._objectives.program.reading.readings import (
    Conflict,
    FileReader,
    Problem,
    Reading,
    WantedKeys,
)
from trialwatch._objectives.program.reading.rows import ProgramRow, Rows
from trialwatch._objectives.program.reading.sources import (
    Source,
    as_words,
    label_of,
    last_phase_in,
    source_of_record,
)
from trialwatch._run.metrics.meters import Meter

# Makes readings of the records in the files that a program writes in its trial's folder.


class WrittenFiles:
    """The files of one form of `read`, as they appear and grow."""

    def __init__(self, form: FileForm, wanted: WantedKeys, directory: Path) -> None:
        self.form, self._wanted, self._directory = form, wanted, directory
        self.readers: dict[Path, FileReader] = {}
        self.passed_over: Fields = {}  # the latest record with the metric that `where` left out
        ours = [directory / name for name in (HISTORY, PARAMS, READINGS, *SPOOLS)]
        self._ours = {*ours, *map(prefixed, ours)}

    def read(self, last: bool) -> Iterator[Reading]:
        """The new records. With `last`, nothing more will be written."""
        self._find_new_files()
        for path, reader in self.readers.items():
            origin = str(reader.origin_of(path).relative_to(self._directory))
            for fields in reader.read(last):
                if all(_is(fields.get(key), value) for key, value in self.form.where.items()):
                    yield self._reading(fields, origin)
                elif self._wanted.metric in fields:
                    self.passed_over = fields

    def _find_new_files(self) -> None:
        with suppress(OSError):  # the program may remove a folder while it is listed
            paths = self._directory.glob(self.form.glob)
            files = {file for path in paths for file in self.form.reader.files_at(path)}
            new = filter(Path.is_file, files - self.readers.keys() - self._ours)
            for path in sorted(new, key=_in_the_order_of_writing):
                self.readers[path] = self.form.reader(path, self._wanted)

    def _reading(self, fields: Fields, origin: str) -> Reading:
        values = numbers_in(fields)
        path_words = as_words(origin)
        count = count_in(path_words.replace("_", " ")).with_keys(values)
        reading = Reading(values, origin, count=count, fields=fields)
        for key in self._wanted.needed:
            if key in values:
                source = source_of_record(key, fields, count)
                reading.phases[key] = source.phase or last_phase_in(path_words)
                if key == self._wanted.metric:
                    self._describe(reading, source, path_words)
        return reading

    def _describe(self, reading: Reading, source: Source, path_words: str) -> None:
        phase = reading.phases.pop(self._wanted.metric)
        reading.source = replace(source, phase=phase, file_label=label_of(path_words))
        reading.form = {self.form.name: self.form.glob, "where": self.form.where}


def _is(found: Any, wanted: Any) -> bool:
    """Whether a record's value is the one that `where` names. A CSV has only text."""
    if found is None or wanted is None:
        return found is wanted
    if isinstance(wanted, bool) or isinstance(found, bool):
        return str(found).lower() == str(wanted).lower()
    as_number = number(str(found))
    return bool(found == wanted or (as_number is not None and as_number == number(str(wanted))))


def _in_the_order_of_writing(path: Path) -> tuple[float, list[str]]:
    """Files of the same instant go by their names, with 9 before 10."""
    return os.path.getmtime(path), [part.zfill(12) for part in re.split(r"(\d+)", str(path))]


SHARE_OF_LOOKING = 0.05  # of the time goes into looking at files, at most
SHORTEST_WAIT, LONGEST_WAIT = 0.05, 2.0  # seconds between two looks
PASSES_HEARD_OUT = 3  # of batches after a conflict, in which a summary line may come
MOST_KEYS_LISTED = 30

Shown = Callable[[str, Values], None]  # is told what each line or record was read as


class Reader:
    """Each method returns the rows that are new, or raises `SearchError` if the curve is unsure."""

    def __init__(self, forms: Forms, directory: Path, shown: Shown | None = None) -> None:
        self._forms, self._wanted, self._shown = forms, forms.wanted, shown
        self._files = [WrittenFiles(form, forms.wanted, directory) for form in forms.of_files]
        self.begin(is_resumed=False)

    def begin(self, is_resumed: bool) -> None:
        """The program starts. Records that are in its files already stay read."""
        heading = Heading(was_seen=False)
        self._streams = [
            PrintedLines(self._forms, name, Bars(self._wanted.metric, heading))
            for name in ("output", "standard error")
        ]
        self._rows = Rows(self._wanted, self._forms.reads_a_counter, is_resumed)
        self._samples = Samples(self._wanted)
        self._conflict: Conflict | None = None
        self._passes_since_conflict = 0
        self._latest_batch = 0.0
        self._next_look = 0.0
        self._latest_row_at = time.monotonic()
        self.final: dict[str, Meter] = {}  # what was read after the last row, once it has ended

    def read(self, lines: list[Line]) -> list[ProgramRow]:
        """Call this with the lines that have come, and with none when there is a pause."""
        rows = self._add(self._in_lines(lines))
        started = time.monotonic()
        if self._files and started >= self._next_look:
            rows += self._add(self._in_files(last=False))
            wait = (time.monotonic() - started) / SHARE_OF_LOOKING
            self._next_look = started + min(LONGEST_WAIT, max(SHORTEST_WAIT, wait))
        if self._conflict is None:
            return self._timed(rows + self._rows.tick())
        if self._has_heard_enough(self._conflict):
            self._raise_any_conflict()
        return []

    def finish(self) -> list[ProgramRow]:
        """The program has ended well, so its last line and its last records are whole."""
        rows = self._add(reading for stream in self._streams for reading in stream.finish())
        rows += self._add(self._in_files(last=True))
        return self._timed(rows + self._finish_rows())

    def break_off(self) -> list[ProgramRow]:
        """The program has failed or been ended. A half-written line may be half a number."""
        rows = self._add(self._in_lines([])) + self._add(self._in_files(last=False))
        self._raise_any_conflict()
        return self._timed(rows + self._rows.close_waiting(after_a_pause=True))

    def left_in_files(self) -> Iterator[ProgramRow]:
        """The rows in what earlier attempts wrote. These may overlap, so each stands by itself."""
        rows = Rows(self._wanted, self._forms.reads_a_counter, is_resumed=True)
        for reading in self._in_files(last=False):
            rows.add(reading)
            if self._wanted.metric in reading.values:
                yield from rows.close_waiting(after_a_pause=True)
                rows = Rows(self._wanted, self._forms.reads_a_counter, is_resumed=True)

    def check_order(self) -> None:
        """Refuse a needed key whose values have each fallen into the row after their own."""
        if key := self._rows.key_that_comes_late():
            raise SearchError(
                f"The program gives '{key}' after '{self._wanted.metric}', which closes an epoch, "
                "so each value falls in the next one. Give it before, or in one line."
            )

    def why_no_metric(self) -> list[str]:
        """What was read in place of the metric, and any `read` that would find it."""
        keys = list(self._rows.open.meters)
        hint = did_you_mean(self._wanted.metric, keys)
        listed = ", ".join(keys[-MOST_KEYS_LISTED:]) or "none"
        said = [f"Keys that were read: {listed}. {hint if hint.startswith('Did') else ''}"]
        for files in self._files:
            if not files.readers:
                glob = files.form.glob
                said.append(f"No file in the trial's folder matches {glob}. Pass it {{directory}}.")
            elif files.passed_over:
                has = {key: files.passed_over.get(key) for key in files.form.where}
                said.append(
                    printable(f"`where` left out every record with it. The last has {has}.")
                )
        return said

    def suggestions(self) -> list[str]:
        return refusals.suggestions(self._samples, self._forms)

    def _in_lines(self, lines: list[Line]) -> Iterator[Reading]:
        for line in lines if self._forms.of_lines else ():
            yield from self._streams[line.is_error].read(line)
        for stream in self._streams if not lines else ():
            yield from stream.after_a_pause()

    def _in_files(self, last: bool) -> Iterator[Reading]:
        for files in self._files:
            yield from files.read(last)

    def _add(self, readings: Iterable[Reading]) -> list[ProgramRow]:
        rows: list[ProgramRow] = []
        try:
            for reading in readings:
                rows += self._add_one(reading)
        except Conflict as conflict:  # of a bar
            self._conflict = self._conflict or conflict
        return rows

    def _add_one(self, reading: Reading) -> list[ProgramRow]:
        is_of_the_metric = self._wanted.metric in reading.values
        if self._shown and reading.values and (is_of_the_metric or not reading.is_draw):
            self._shown(reading.text, reading.values)
        self._samples.add(reading)
        if self._conflict is None and not self._forms.written:
            self._conflict = self._samples.unread_evaluation()
        if self._conflict is not None:
            if is_of_the_metric:
                batch = reading.count.inner or 0.0
                self._passes_since_conflict += batch <= self._latest_batch
                self._latest_batch = batch
            return []
        try:
            return self._rows.add(reading)
        except Conflict as conflict:
            self._conflict = conflict
            return []

    def _has_heard_enough(self, conflict: Conflict) -> bool:
        """Among lines of batches, the one to suggest is the summary, which comes after them."""
        if (
            conflict.problem not in (Problem.BATCHES, Problem.TWO_SOURCES)
            or conflict.second.is_draw
        ):
            return True
        has_a_summary = not all(map(counts_batches, self._samples.all))
        return has_a_summary or self._passes_since_conflict >= PASSES_HEARD_OUT

    def _finish_rows(self) -> list[ProgramRow]:
        self._raise_any_conflict()
        try:
            rows, self.final = self._rows.finish()
        except Conflict as conflict:
            raise refusals.refusal_of(conflict, self._samples, self._forms) from None
        return rows

    def _raise_any_conflict(self) -> None:
        if self._conflict is not None:
            raise refusals.refusal_of(self._conflict, self._samples, self._forms)

    def _timed(self, rows: list[ProgramRow]) -> list[ProgramRow]:
        """Rows that arrive together share the time since the one before."""
        if rows:
            seconds = (rows[-1].read_at - self._latest_row_at) / len(rows)
            self._latest_row_at = rows[-1].read_at
            for row in rows:
                row.seconds = seconds
        return rows
