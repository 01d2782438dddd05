"""Makes readings of the lines that a program prints on one stream."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from trialwatch._core.text import printable
from trialwatch._objectives.program.reading.counts import NO_COUNT, Count, count_in
from trialwatch._objectives.program.reading.forms import Forms
from trialwatch._objectives.program.reading.parsing import (
    LONGEST_LINE,
    ODD_NUMBER,
    Line,
    numbers_in,
)
from trialwatch._objectives.program.reading.progress_bars import Bars
from trialwatch._objectives.program.reading.readings import (
    Found,
    LineMatch,
    Reading,
    UnreadableRecord,
)
from trialwatch._objectives.program.reading.sources import (
    source_in_line,
    source_of_record,
    wording_of,
)

LONGEST_KEPT = 3000  # characters of a line, to quote it and to make a pattern of it
NEAR = 4  # lines below a heading

_BEFORE_QUOTED_CODE = re.compile(r'File ".*", line \d|\.py:\d+: \w*Warning')
_NAME_AND_VALUE = re.compile(r"[|│] ?[^\W\d][^|│]{0,80}[|│][^|│]{0,80}[|│]")  # a row of a table


class _Heading(NamedTuple):
    """A line such as `Validation...`, which names the phase of the metric just below it."""

    phase: str | None
    line: int


class PrintedLines:
    """Applies the forms to each line, and says where each reading came from."""

    def __init__(self, forms: Forms, origin: str, bars: Bars) -> None:
        self._forms, self._wanted, self._origin = forms, forms.wanted, origin
        self._bars = bars
        self._table: Reading | None = None  # the rows so far of a table of names and values
        self._heading: _Heading | None = None
        self._quotes_code_next = False
        self._line_number = 0
        self._is_at_a_new_line = True
        name = re.escape(self._wanted.metric)
        self._odd_number = re.compile(rf"(?<![\w/]){name}['\"]? ?[=:] ?['\"]?{ODD_NUMBER}")

    def read(self, line: Line) -> Iterator[Reading]:
        """The readings that this line completes."""
        self._line_number += self._is_at_a_new_line
        self._is_at_a_new_line = line.stays
        if self._is_quoted_code(line):
            return
        if line.is_cut and self._wanted.is_in(line.text):
            self._refuse(line.text, f"is longer than {LONGEST_LINE >> 20} MiB. Print less in it")
        text = "" if line.is_cut else " ".join(line.text.split())
        readings = self._readings_in(text, line.text)
        if _NAME_AND_VALUE.fullmatch(text):
            for reading in readings:
                yield from self._add_to_table(reading) if reading.values else [reading]
            return
        yield from self.after_a_pause()
        if line.is_bar:
            yield from self._bars.drawn(readings.pop(0), line.stays)
        for reading in readings:
            yield from self._bars.printed(reading)

    def after_a_pause(self) -> Iterator[Reading]:
        """A table that may have had more rows."""
        if self._table is not None:
            table, self._table = self._table, None
            yield table

    def finish(self) -> Iterator[Reading]:
        """What is still open when the program has ended well."""
        yield from self.after_a_pause()
        yield from self._bars.finish()

    def _is_quoted_code(self, line: Line) -> bool:
        """A traceback or a warning shows a line of the program's source."""
        is_code = self._quotes_code_next and line.text.startswith(" ")
        self._quotes_code_next = line.is_error and bool(_BEFORE_QUOTED_CODE.search(line.text[:500]))
        return is_code

    def _readings_in(self, text: str, as_printed: str) -> list[Reading]:
        """One reading, and one more for each further time that the line gives the metric."""
        match = self._match(text, as_printed)
        values = numbers_in(match.fields)
        of_the_metric = []
        for found in match.numbers:
            if found.key == self._wanted.metric:
                of_the_metric.append(found)
            else:
                values[found.key] = found.value
        reading = Reading(values, self._origin, text[:LONGEST_KEPT], fields=match.fields)
        self._note_phases(reading, match, text)
        if self._wanted.metric in values:
            reading.count = count_in(match.before_the_record).with_keys(values)
            around = (match.before_the_record, match.behind_the_record)
            reading.source = source_of_record(
                self._wanted.metric, match.fields, reading.count, *around
            )
            return [reading]
        if of_the_metric:
            return self._for_each_metric(reading, of_the_metric, text)
        self._refuse_a_lost_metric(text, match)
        wording = wording_of(text)
        reading.source, reading.loads_the_best = wording.source, wording.loads_the_best
        reading.count = self._with_keys(
            count_in(text) if wording.gives_the_count else NO_COUNT, reading
        )
        if wording.is_a_heading:
            self._heading = _Heading(wording.source.phase, self._line_number)
        elif reading.count.place():
            self._heading = None
        return [reading]

    def _match(self, text: str, as_printed: str) -> LineMatch:
        merged = LineMatch()
        for reader in self._forms.of_lines:
            match = reader.read(text, as_printed)
            if match is not None:
                known = {(found.key, found.start) for found in merged.numbers}
                numbers = [self._renamed(found) for found in match.numbers]
                merged.numbers += [new for new in numbers if (new.key, new.start) not in known]
                merged.fields |= match.fields
                merged.before_the_record += match.before_the_record
                merged.behind_the_record += match.behind_the_record
                merged.has_broken_record |= match.has_broken_record
        return merged

    def _renamed(self, found: Found) -> Found:
        """A pattern may name the metric as the study does, with `final/` before it."""
        is_the_metric = found.key == self._wanted.metrics[0] and self._wanted.wants_final
        return found._replace(key=self._wanted.metric) if is_the_metric else found

    def _for_each_metric(self, reading: Reading, found: list[Found], text: str) -> list[Reading]:
        count = self._with_keys(count_in(text, found[0].start), reading)
        heading, self._heading = self._heading, None
        readings: list[Reading] = []
        for each in sorted(found, key=lambda each: each.start):
            source = source_in_line(text, each.start, each.end, count)
            if source.phase is None and heading and self._line_number - heading.line <= NEAR:
                source = replace(source, phase=heading.phase)
            if readings and "best" in source.label - readings[0].source.label:
                continue  # val_loss: 0.5 (best val_loss: 0.4)
            if readings:
                source = replace(source, label=source.label | {f"(number {len(readings)})"})
            others = {} if readings else reading.values
            values = {**others, each.key: each.value}
            span = (each.start, each.end)
            readings.append(replace(reading, values=values, count=count, source=source, span=span))
        return readings

    def _with_keys(self, count: Count, reading: Reading) -> Count:
        """A pattern or a record names its counters. A pair such as `best epoch: 2` may be none."""
        if self._forms.written or reading.fields:
            return count.with_keys(reading.values)
        for key in [key for key in reading.values if key.lower() in ("epoch", "step")]:
            if (counted := getattr(count, key.lower())) is not None:
                reading.values[key] = counted
            elif key not in self._wanted.all:
                del reading.values[key]
        return count

    def _note_phases(self, reading: Reading, match: LineMatch, text: str) -> None:
        for found in match.numbers:
            if found.key in self._wanted.needed and found.key != self._wanted.metric:
                source = source_in_line(text, found.start, found.end, NO_COUNT)
                reading.phases[found.key] = source.phase

    def _refuse_a_lost_metric(self, text: str, match: LineMatch) -> None:
        """Stop at a line that gives the metric in a way that cannot be read."""
        if not self._wanted.is_in(text) or self._forms.written:
            return
        if self._odd_number.search(text):
            self._refuse(text, "has a number that is not plain. Give it a pattern in `read`")
        parts = self._wanted.metric.split("/")
        is_nested = len(parts) > 1 and all(re.search(rf"{re.escape(p)}['\"]:", text) for p in parts)
        if is_nested and match.has_broken_record:
            self._refuse(text, "is neither JSON nor a plain dict. Give it a pattern in `read`")

    def _add_to_table(self, reading: Reading) -> Iterator[Reading]:
        """A table of names and values is one record, in whatever order it gives them."""
        if self._table and self._table.values.keys() & reading.values.keys():
            yield from self.after_a_pause()
        earlier = self._table or reading
        main = reading if self._wanted.metric in reading.values else earlier
        values = earlier.values | reading.values
        phases = earlier.phases | reading.phases
        self._table = replace(main, values=values, phases=phases, count=NO_COUNT.with_keys(values))

    def _refuse(self, text: str, problem: str) -> None:
        raise UnreadableRecord(
            f"Line {self._line_number} of the program's {self._origin} may hold "
            f"'{self._wanted.metric}', and {problem}:\n  {printable(text[:200])}"
        )
