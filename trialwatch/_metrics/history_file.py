"""CSV that reads back exactly, and in which text never becomes a formula."""

import csv
import io
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trialwatch._files import HISTORY, replacing

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")
_NEEDS_QUOTES = re.compile('[,;"\t\r\n]')  # some spreadsheets split at ; and tabs


def read_history(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The rows of a `history.csv`, or of a trial's folder. Empty cells are left out."""
    file = Path(path) / HISTORY if Path(path).is_dir() else Path(path)
    columns, lines = read_cells(file)
    return [
        {name: _parse(cell) for name, cell in zip(columns, cells, strict=False) if cell}
        for cells in lines
    ]


def read_cells(file: Path) -> tuple[list[str], list[list[str]]]:
    """A history's column names, and each row's cells unparsed."""
    data = file.read_bytes()
    whole_lines = data[: data.rfind(b"\n") + 1]  # a running trial may be writing the last
    lines = csv.reader(io.StringIO(whole_lines.decode("utf-8-sig", "replace"), newline=""))
    return [name.removeprefix("'") for name in next(lines, [])], list(filter(None, lines))


def joined(cells: list[str]) -> str:
    """Cells from `read_cells`, as a line again."""
    return ",".join(map(_quoted, cells) if _NEEDS_QUOTES.search("".join(cells)) else cells)


class HistoryFile:
    """Appends a row in one write. A row with a new column rewrites the file, atomically."""

    def __init__(self, path: Path, rows: list[dict[str, Any]]) -> None:
        self._path = path
        self._columns: dict[str, None] = {}
        if rows:
            self._rewrite(rows)
        else:
            path.unlink(missing_ok=True)

    def append(self, row: dict[str, Any]) -> None:
        if not row.keys() <= self._columns.keys():
            self._rewrite([*(read_history(self._path) if self._columns else []), row])
            return
        line = csv_line(dict.get(row, name) for name in self._columns).encode(errors="replace")
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        try:
            while line:
                line = line[os.write(descriptor, line) :]
        finally:
            os.close(descriptor)

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        with replacing(self._path) as file:
            file.write(as_csv(rows).encode(errors="replace"))
        self._columns = _columns(rows)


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
