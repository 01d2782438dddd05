"""The form `{csv: GLOB}`: a table with a header, as people and loggers write them."""

import csv
import re
from collections.abc import Iterator
from itertools import chain

from trialwatch._objectives.program.reading.file_readers import (
    LONGEST_RECORD,
    GrowingFile,
    NewLines,
)
from trialwatch._objectives.program.reading.parsing_numbers import Fields, number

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
