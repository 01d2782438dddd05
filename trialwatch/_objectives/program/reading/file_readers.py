"""Follows a text file of records while a program appends to it, or writes it again."""

import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NoReturn

from trialwatch._core.text import printable
from trialwatch._objectives.program.reading.parsing_numbers import Fields, numbers_in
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
