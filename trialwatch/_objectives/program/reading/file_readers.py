"""Follows a text file of records while a program appends to it, or writes it again."""

import csv
import importlib.util
import os
import re
import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NoReturn

from trialwatch._core.text import printable
from trialwatch._objectives.program.reading.parsing import Fields, number, numbers_in, record_in
from trialwatch._objectives.program.reading.readings import UnreadableRecord, WantedKeys

LONGEST_RECORD = 32 << 20  # bytes
_COMPARED = 4096  # bytes at the file's start and before the offset, to see that it is the same


class NewLines:
    """The whole lines of a file from an offset on. It notes when they have run out."""

    def __init__(self, file: BinaryIO, offset: int, number: int, last: bool) -> None:
        self._file, self._last = file, last
        self.offset = offset
        self.number = number  # of the latest line
        self.have_run_out = False
        self.record_start = offset
        file.seek(offset)

    def __iter__(self) -> Iterator[str]:
        while not self.is_too_long:
            line = self._file.readline(LONGEST_RECORD + 1)
            is_whole = line.endswith(b"\n") or self._last or len(line) > LONGEST_RECORD
            if not line or not is_whole:
                break
            self.offset += len(line)
            self.number += 1
            yield line.decode("utf-8-sig", "replace")
        self.have_run_out = True

    @property
    def is_too_long(self) -> bool:
        return self.offset - self.record_start > LONGEST_RECORD


class GrowingFile(ABC):
    """Gives each record once, also when the file is written again with its old records.

    Lightning does that whenever its CSV gains a column.
    """

    def __init__(self, path: Path, wanted: WantedKeys) -> None:
        self.path, self.wanted = path, wanted
        self._given = array("q")  # a hash of each record's numbers
        self.start_over()

    @staticmethod
    def check(observers: str) -> None:
        return None

    @staticmethod
    def files_at(path: Path) -> list[Path]:
        return [path]

    @staticmethod
    def origin_of(file: Path) -> Path:
        return file

    @abstractmethod
    def records(self, lines: NewLines, last: bool) -> Iterator[Fields]:
        """Parse the lines, and give something for each whole record: {} if it holds nothing."""

    def start_over(self) -> None:
        self._offset = self._line_number = self._record_number = 0
        self._landmarks = (b"", b"")

    def read(self, last: bool) -> Iterator[Fields]:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            if self._landmarks_in(file) != self._landmarks:
                self.start_over()
            lines = NewLines(file, self._offset, self._line_number, last)
            try:
                yield from self._new_records(file, lines, last)
            except UnreadableRecord:
                if self._landmarks_in(file) == self._landmarks:  # else it is being written again
                    raise

    def refuse(self, problem: str) -> NoReturn:
        """Stop the launch at the record that is being read."""
        place = printable(f"{self.path}, line {self._line_number + 1}")
        raise UnreadableRecord(f"{place}: {problem}")

    def _new_records(self, file: BinaryIO, lines: NewLines, last: bool) -> Iterator[Fields]:
        for fields in self.records(lines, last):
            if lines.is_too_long or self._landmarks_in(file) != self._landmarks:
                break
            self._offset = lines.record_start = lines.offset
            self._line_number = lines.number
            self._landmarks = self._landmarks_in(file)
            if self._is_new(fields):
                yield fields
        if lines.is_too_long:
            self.refuse(f"this record is longer than {LONGEST_RECORD >> 20} MiB. Write less in it.")

    def _is_new(self, fields: Fields) -> bool:
        numbers = numbers_in(fields)
        if not numbers:
            return False
        mark, position = hash(repr(sorted(numbers.items()))), self._record_number
        self._record_number += 1
        if position < len(self._given) and self._given[position] == mark:
            return False
        self._given[position:] = array("q", [mark])
        return True

    def _landmarks_in(self, file: BinaryIO) -> tuple[bytes, bytes]:
        size = min(self._offset, _COMPARED)
        return os.pread(file.fileno(), size, 0), os.pread(file.fileno(), size, self._offset - size)


# The form `{csv: GLOB}`: a table with a header, as people and loggers write them.

DELIMITERS = ",;\t|"
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?%?")


class CsvTable(GrowingFile):
    """Finds the header below any title or comments, and the delimiter from that header."""

    def start_over(self) -> None:
        super().start_over()
        self._header: list[str] = []
        self._delimiter = ","
        self._has_rows = False

    def records(self, lines: NewLines, last: bool) -> Iterator[Fields]:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_RECORD))
        remaining = iter(lines)
        for line in remaining:
            if self._take_as_header(line) or line.startswith("#") or not self._header:
                yield {}
                continue
            try:
                cells = _cells(chain([line], remaining), self._delimiter)
            except csv.Error as error:
                self.refuse(f"this is not a row of a table ({error}).")
            if not lines.have_run_out:
                yield self._fields(cells)
            elif last and not lines.is_too_long and self._has_the_metric:
                self.refuse("a quote is opened here and never closed. Write it with csv.writer.")

    @property
    def _has_the_metric(self) -> bool:
        return self.wanted.metric in self._header

    def _take_as_header(self, line: str) -> bool:
        """A header names the metric; or else it is the widest line of words above the first row."""
        names_the_metric = self.wanted.metric in line
        if not names_the_metric and (self._has_rows or self._has_the_metric):
            return False
        splits = {mark: _cells_of_a_title(line, mark) for mark in DELIMITERS}
        fitting = [mark for mark in DELIMITERS if self.wanted.metric in splits[mark]]
        delimiter = max(fitting or DELIMITERS, key=lambda mark: len(splits[mark]))
        cells = splits[delimiter]
        if self._header and any(number(cell) is not None for cell in cells):
            return False
        is_wider = not line.startswith("#") and len(cells) > len(self._header)
        if not fitting and (self._has_the_metric or not is_wider):
            return False
        self._header, self._delimiter = cells, delimiter
        return True

    def _fields(self, cells: list[str]) -> Fields:
        if any(cells[len(self._header) :]):
            if self._has_the_metric:
                self.refuse(
                    f"this row has {len(cells)} cells, and the header has {len(self._header)}, so "
                    "its columns are not known. Write the header again when a column is added."
                )
            return {}
        pairs = zip(self._header, cells, strict=False)
        fields = {name: self._with_a_point(cell) for name, cell in pairs if name and cell}
        cell = fields.get(self.wanted.metric, "")
        if number(cell) is None and re.match(r"\W{0,3}\d", cell):
            self.refuse(f"'{self.wanted.metric}' is {cell[:40]!r}. Write it as a plain number.")
        self._has_rows |= any(number(cell) is not None for cell in fields.values())
        return fields

    def _with_a_point(self, cell: str) -> str:
        """Semicolons separate cells where the comma is the decimal sign."""
        has_comma = self._delimiter == ";" and _DECIMAL_COMMA.fullmatch(cell)
        return cell.replace(",", ".") if has_comma else cell


def _cells(lines: Iterator[str], delimiter: str) -> list[str]:
    """One record, of as many lines as its quotes hold."""
    cells = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _cells_of_a_title(line: str, delimiter: str) -> list[str]:
    try:
        return _cells(iter([line.lstrip("# ")]), delimiter)
    except csv.Error:
        return []


# The form `{jsonl: GLOB}`: a JSON object on each line.


class JsonLines(GrowingFile):
    """Lines that hold no object, such as a title, are passed over unless they name the metric."""

    def start_over(self) -> None:
        super().start_over()
        self._has_the_metric = False

    def records(self, lines: NewLines, last: bool) -> Iterator[Fields]:
        for line in lines:
            if lines.is_too_long:
                return
            start = line.find("{")
            fields = record_in(line[start:].strip()) if start >= 0 else None
            if fields is None and self._may_hold_the_metric(line):
                self.refuse(
                    f"this is not a JSON object, and it may hold '{self.wanted.metric}'. "
                    "Write one whole object on each line."
                )
            self._has_the_metric |= self.wanted.metric in (fields or ())
            yield fields or {}

    def _may_hold_the_metric(self, line: str) -> bool:
        name = self.wanted.metric.rpartition("/")[2]
        if f'{name}":' in line or f"{name}':" in line:
            return True
        return self._has_the_metric and line.lstrip().startswith("{")


# The form `{tensorboard: GLOB}`: the scalars of event files.

SAME_MOMENT = 0.3  # seconds for the other scalars of a step to arrive


class EventFile:
    """Each scalar is an event of its own, so those of one step are gathered into a record."""

    def __init__(self, path: Path, wanted: WantedKeys) -> None:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

        self._path = path
        self._loader = EventFileLoader(str(path))
        self._record: Fields = {}
        self._latest_arrival = 0.0

    @staticmethod
    def check(observers: str) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise ValueError("it needs: pip install tensorboard")
        if "TensorBoard" in observers:
            raise ValueError("it would read what the TensorBoard observer writes. Remove that.")

    @staticmethod
    def files_at(path: Path) -> list[Path]:
        return [path] if "tfevents" in path.name else list(path.rglob("*tfevents*"))

    @staticmethod
    def origin_of(file: Path) -> Path:
        """As in TensorBoard, the files of one folder are one run."""
        return file.parent

    def read(self, last: bool) -> Iterator[Fields]:
        for step, tag, value in self._new_scalars():
            if self._record and (self._record["step"] != step or tag in self._record):
                yield self._take_record()
            self._record |= {tag: value, "step": step}
            self._latest_arrival = time.monotonic()
        if self._record and (last or time.monotonic() - self._latest_arrival > SAME_MOMENT):
            yield self._take_record()

    def _new_scalars(self) -> Iterator[tuple[int, str, float]]:
        from tensorboard.util.tensor_util import make_ndarray

        for event in self._loader.Load() if self._path.exists() else ():
            for entry in event.summary.value:
                array = make_ndarray(entry.tensor) if entry.HasField("tensor") else None
                if array is not None and not array.shape and array.dtype.kind in "fiu":
                    # By way of text, float32's 0.1 is 0.1 and not 0.10000000149.
                    yield event.step, entry.tag, float(str(array))

    def _take_record(self) -> Fields:
        record, self._record = self._record, {}
        return record
