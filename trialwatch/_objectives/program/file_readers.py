"""Reads the files that a program writes in its trial's folder, as they grow."""

import csv
import json
import os
import re
import time
import warnings
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Protocol

from trialwatch._errors import Notice
from trialwatch._files import HISTORY, PARAMS, READINGS, SPOOLS
from trialwatch._objectives.program.numbers import Values, numbers_in
from trialwatch._ownership import prefixed

LONGEST_RECORD = 1 << 22  # bytes
SAME_MOMENT = 0.3  # seconds for the other scalars of a step to arrive
_IN_A_QUOTED_CELL = re.compile(rb'(?:(?:"(?:[^"]|"")*+"[^,]*+|[^",][^,]*+|),)*+"(?:[^"]|"")*+')


class FileReader(Protocol):
    def read(self, last: bool) -> Iterator[Values]:
        """What is new. With `last`, nothing more will be written."""


class Files:
    def __init__(self, form: str, glob: str, directory: Path) -> None:
        self._form, self._glob, self._directory = form, glob, directory
        self.readers: dict[Path, FileReader] = {}

    def read(self, last: bool) -> Iterator[Values]:
        ours = [self._directory / name for name in (HISTORY, PARAMS, READINGS, *SPOOLS)]
        ours += [prefixed(path) for path in ours]
        with suppress(OSError):  # the program may remove a folder while it is listed
            found = list(self._directory.glob(self._glob))
            if self._form == "tensorboard":
                found += [inner for path in found for inner in path.rglob("*tfevents*")]
                found = [path for path in found if "tfevents" in path.name]
            new = {p for p in found if p not in self.readers and p not in ours and p.is_file()}
            for path in sorted(new, key=lambda path: (os.path.getmtime(path), path)):
                self.readers[path] = _KINDS[self._form](path)
        for reader in self.readers.values():
            yield from reader.read(last)


class _JsonLines:
    """A file may be written again, as Lightning does for a new column. Old records stay old."""

    def __init__(self, path: Path) -> None:
        self._path, self._seen = path, array("q")
        self._start_over()

    def _start_over(self) -> None:
        self._offset = self._count = 0
        self._first = self._latest = b""

    def read(self, last: bool) -> Iterator[Values]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in self._new_lines(file, last):
                if values := self._parse(line.decode("utf-8-sig", "replace")):
                    mark = hash(repr(sorted(values.items())))
                    self._count += 1
                    if self._count > len(self._seen) or self._seen[self._count - 1] != mark:
                        self._seen[self._count - 1 :] = array("q", [mark])
                        yield values

    def _new_lines(self, file: BinaryIO, last: bool) -> Iterator[bytes]:
        if not self._is_unchanged(file):
            self._start_over()
        file.seek(self._offset)
        while line := self._record(file):
            whole = line.endswith(b"\n") and not self._is_open(line)
            if not (whole or last or len(line) >= LONGEST_RECORD) or not self._is_unchanged(file):
                return
            self._offset += len(line)
            self._first, self._latest = self._first or line, line
            yield line

    def _record(self, file: BinaryIO) -> bytes:
        line = file.readline(LONGEST_RECORD)
        while self._is_open(line) and len(line) < 1 << 16 and (more := file.readline(1 << 16)):
            line += more
        return line

    def _is_unchanged(self, file: BinaryIO) -> bool:
        places = ((self._first, 0), (self._latest, self._offset - len(self._latest)))
        return all(os.pread(file.fileno(), len(known), at) == known for known, at in places)

    def _is_open(self, line: bytes) -> bool:
        return False

    def _parse(self, line: str) -> Values:
        with suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(line), dict):
                return numbers_in(record)
        return {}


class _Csv(_JsonLines):
    def _start_over(self) -> None:
        super()._start_over()
        self._header: list[str] = []

    def _is_open(self, line: bytes) -> bool:
        return b'"' in line and _IN_A_QUOTED_CELL.fullmatch(line) is not None

    def _parse(self, line: str) -> Values:
        with suppress(csv.Error):
            cells = (
                [] if line.startswith("#") else next(csv.reader([line], skipinitialspace=True), [])
            )
            if self._header and any(cells[len(self._header) :]):
                said = f"{self._path.name} has rows with more cells than its header: not read."
                warnings.warn(said, Notice, stacklevel=2)
            elif self._header:
                pairs = zip(self._header, cells, strict=False)
                return numbers_in({name: cell for name, cell in pairs if name})
            self._header = self._header or [cell.strip() for cell in cells]
        return {}


class _Events:
    """Each scalar is an event of its own, so those of one step are gathered into a record."""

    def __init__(self, path: Path) -> None:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

        self._path, self._loader = path, EventFileLoader(str(path))
        self._open, self._since = Values(), 0.0

    def read(self, last: bool) -> Iterator[Values]:
        from tensorboard.util.tensor_util import make_ndarray

        for event in self._loader.Load() if self._path.exists() else ():
            for value in event.summary.value:
                scalar = make_ndarray(value.tensor) if value.HasField("tensor") else None
                if scalar is None or scalar.shape or scalar.dtype.kind not in "fiu":
                    continue
                if self._open and (self._open["step"] != event.step or value.tag in self._open):
                    yield self._take()
                self._open |= {value.tag: float(str(scalar)), "step": float(event.step)}
                self._since = time.monotonic()
        if self._open and (last or time.monotonic() - self._since > SAME_MOMENT):
            yield self._take()

    def _take(self) -> Values:
        taken, self._open = self._open, {}
        return taken


_KINDS: dict[str, Callable[[Path], FileReader]] = {
    "csv": _Csv,
    "jsonl": _JsonLines,
    "tensorboard": _Events,
}
