"""CSV that reads back exactly, and in which text never becomes a formula."""

import csv
import io
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from time import perf_counter
from typing import Any

from trialwatch._core.errors import InputError, Notice
from trialwatch._core.files import HISTORY, atomic_write, blame_disk
from trialwatch._core.ownership import path_to_read, prefixed
from trialwatch._core.secrets import without_secrets

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")
_NEEDS_QUOTES = re.compile('[,;"\t\r\n]')  # some spreadsheets split at ; and tabs
_RESAVED = re.compile(rb"\xef\xbb\xbf|[^\n]*\r")  # with a byte order mark, or other line ends
_OTHER_SEPARATOR = re.compile(r'("[^"]*"|[^",\r\n]*)[;\t]')
MOST_TIME_REWRITING = 0.02
SMALL_FILE = 1 << 16  # bytes


def read_history(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The rows of a `history.csv`, or of a trial's folder. Empty cells are left out."""
    file = path_to_read(Path(path) / HISTORY) if Path(path).is_dir() else Path(path)
    columns, lines = read_cells(file)
    return [
        {name: _parse(cell) for name, cell in zip(columns, cells, strict=False) if cell}
        for cells in lines
    ]


def read_cells(file: Path) -> tuple[list[str], list[list[str]]]:
    """A history's column names, and each row's cells unparsed."""
    data = file.read_bytes()
    if not data.endswith((b"\n", b"\r")) and data.count(b"\n") > 1 and not _RESAVED.match(data):
        data = data[: data.rfind(b"\n") + 1]  # ours, and cut short by a crash or a full disk
        warnings.warn(f"{file}: its last line has no end, and is left out.", Notice, stacklevel=3)
    advice = "Save it as CSV in UTF-8, with commas between cells and points in numbers."
    try:
        text = data.decode("utf-8-sig")
        header, *lines = list(csv.reader(io.StringIO(text, newline=""))) or [[]]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{file} cannot be read ({error}). {advice}") from None
    if _OTHER_SEPARATOR.match(text):
        raise InputError(f"{file} has semicolons or tabs between its cells. {advice}")
    if '"' in text and not re.search(r"\d\.\d", text) and re.search(r'"-?\d+,\d+(E.\d+)?"', text):
        raise InputError(f"{file} has decimal commas. {advice}")
    return [name.removeprefix("'") for name in header], list(filter(any, lines))


def joined(cells: list[str]) -> str:
    """Cells from `read_cells`, as a line again."""
    return ",".join(map(_quoted, cells) if _NEEDS_QUOTES.search("".join(cells)) else cells)


class HistoryFile:
    """Appends a row in one write. A new column rewrites the file, atomically.

    If they keep coming to a large file, they wait for a later rewrite, or for `flush`. Once
    someone else has written to the file, it is left to them, and the rows go to one beside it.
    """

    def __init__(self, path: Path, rows: list[dict[str, Any]]) -> None:
        """What is at `path` is replaced, so the caller must have made sure that it may be."""
        self._path = path
        self._size: int | None = None  # as we have left it
        self._columns = _columns(rows)
        self._lines = [self._line(row) for row in rows]
        self._in_file: list[str] = []  # the columns that its header has
        self._next_rewrite = 0.0
        if rows:
            self.flush()
        else:
            path.unlink(missing_ok=True)
            self._size = -1  # so that even an empty file there is someone else's

    def is_as_we_left_it(self) -> bool:
        try:
            return self._size is None or os.stat(self._path).st_size == self._size
        except FileNotFoundError:
            return True

    def append(self, row: dict[str, Any]) -> None:
        self._columns |= dict.fromkeys(row)
        self._lines.append(self._line(row))
        line = self._lines[-1][0]
        if len(self._columns) > len(self._in_file):
            if perf_counter() >= self._next_rewrite:
                return self.flush()
            line = csv_line(dict.get(row, name) for name in self._in_file).encode(errors="replace")
        if not self.is_as_we_left_it():
            return self.flush()
        try:
            with open(os.open(self._path, os.O_WRONLY | os.O_APPEND), "wb") as file:
                file.write(line)
            self._size = self._size and self._size + len(line)
        except FileNotFoundError:
            self._in_file = []
            self.flush()
        except OSError as error:
            self._size = None  # a part of the line may be there
            blame_disk(error)
            raise

    def flush(self) -> None:
        if not self.is_as_we_left_it():
            self._path, self._in_file = prefixed(self._path), []
        if len(self._in_file) == (width := len(self._columns)):
            return
        started = perf_counter()
        with atomic_write(self._path) as file:
            file.write(csv_line(self._columns).encode(errors="replace"))
            file.writelines(line[:-1] + b"," * (width - had) + b"\n" for line, had in self._lines)
            size = file.tell()
        self._size, large = size, size > SMALL_FILE
        self._in_file = list(self._columns)
        self._next_rewrite = started + large * (perf_counter() - started) / MOST_TIME_REWRITING

    def _line(self, row: dict[str, Any]) -> tuple[bytes, int]:
        line = csv_line(dict.get(row, name) for name in self._columns)
        return line.encode(errors="replace"), len(self._columns)


def as_csv(rows: list[dict[str, Any]], first: Iterable[str] = ()) -> str:
    """A header with every key, then the rows."""
    columns = dict.fromkeys(first) | _columns(rows)
    lines = [csv_line(dict.get(row, name) for name in columns) for row in rows]
    return csv_line(columns) + "".join(lines)


def _columns(rows: Iterable[Mapping[str, Any]]) -> dict[str, None]:
    return {name: None for row in rows for name in row}


def csv_line(cells: Iterable[Any]) -> str:
    return ",".join([repr(cell) if type(cell) is float else _cell(cell) for cell in cells]) + "\n"


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        return str(value)
    value = without_secrets(value)
    # A leading apostrophe is how a spreadsheet is told "this is text".
    if value.lstrip(" ").startswith(_FORMULA_STARTS) or not isinstance(_parse(value), str):
        value = f"'{value}"
    return _quoted(value)


def _quoted(cell: str) -> str:
    return '"{}"'.format(cell.replace('"', '""')) if _NEEDS_QUOTES.search(cell) else cell


def _parse(cell: str) -> float | str:
    try:
        return int(cell) if cell.lstrip("-").isdecimal() else float(cell)
    except ValueError:
        return cell.removeprefix("'")
