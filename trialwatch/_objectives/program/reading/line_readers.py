"""The form that needs no `read`: JSON objects, Python's dicts, and `name=0.5` or `name: 0.5`."""

import re

from trialwatch._objectives.program.reading.parsing_numbers import PLAIN_NUMBER, number, record_in
from trialwatch._objectives.program.reading.readings import WantedKeys
from trialwatch._objectives.program.reading.readings_interface import Found, LineMatch

LONGEST_OTHER_RECORD = 1 << 16  # characters: a longer one is parsed only if it names the metric

_ANY_NAME = r"[^\W\d][\w./@-]{0,63}+"
_NO_TIME_DATE_OR_FILE = r"(?!:\d|-\w|\.[A-Za-z]|(?!m?s\b)\w)"


class Pairs:
    def __init__(self, wanted: WantedKeys) -> None:
        self._wanted = wanted
        self.keys: list[str] = []
        names = "|".join([*map(re.escape, wanted.all), _ANY_NAME])
        self._pair = re.compile(
            rf"""(?<![\w/@])({names})(?<!\.py)['"]? ?[=:] ?['"]?((?>{PLAIN_NUMBER}))"""
            rf"{_NO_TIME_DATE_OR_FILE}"
        )

    def read(self, line: str, as_printed: str) -> LineMatch | None:
        if ":" not in line and "=" not in line:
            return None
        found = LineMatch()
        start, end = line.find("{"), line.rfind("}") + 1
        parts = [(0, len(line))]
        if 0 <= start < end and (end - start < LONGEST_OTHER_RECORD or self._wanted.is_in(line)):
            fields = record_in(line[start:end])
            found.has_broken_record = fields is None
            if fields is not None:
                found.fields = fields
                found.before_the_record = line[:start]
                found.behind_the_record = line[end:]
                parts = [(0, start), (end, len(line))]
        for part in parts:
            for match in self._pair.finditer(line, *part):
                if (value := number(match[2])) is not None:
                    found.numbers.append(Found(match[1], value, *match.span(2)))
        return found
