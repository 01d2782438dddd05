"""Makes readings of the records in the files that a program writes in its trial's folder."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trialwatch._core.files import HISTORY, PARAMS, READINGS, SPOOLS
from trialwatch._core.ownership import prefixed
from trialwatch._objectives.program.reading.counts import count_in
from trialwatch._objectives.program.reading.forms import FileForm
from trialwatch._objectives.program.reading.parsing_numbers import Fields, number, numbers_in
from trialwatch._objectives.program.reading.readings import Reading, WantedKeys
from trialwatch._objectives.program.reading.readings_interface import FileReader
from trialwatch._objectives.program.reading.sources import (
    Source,
    as_words,
    label_of,
    last_phase_in,
    source_of_record,
)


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
