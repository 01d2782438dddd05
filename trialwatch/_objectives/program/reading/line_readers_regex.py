"""The form that is a regular expression: `{regex: 'loss (?P<val__loss>\\S+)'}`."""

import re
from itertools import islice

from trialwatch._objectives.program.reading.line_readers_pattern import MOST_MATCHES
from trialwatch._objectives.program.reading.parsing_numbers import BARE_NUMBER, ODD_NUMBER, number
from trialwatch._objectives.program.reading.readings import WantedKeys
from trialwatch._objectives.program.reading.readings_interface import Found, LineMatch

LONGEST_NUMBER = 130  # characters

_ODD = re.compile(ODD_NUMBER)


def group_name(key: str) -> str:
    """The name of the group that gives a key: `__` stands for `/`, and `_` for other signs."""
    return re.sub(r"\W", "_", key.replace("/", "__"))


class Regex:
    """Each named group marks a number, which is read whole even if the group holds only a part."""

    def __init__(self, written: str, wanted: WantedKeys) -> None:
        try:
            self._regex = re.compile(written)
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"it is not a regular expression: {error}.") from None
        known = {group_name(key): key for key in wanted.all}
        self._key_of = {
            name: known.get(name, name.replace("__", "/")) for name in self._regex.groupindex
        }
        self.keys = list(self._key_of.values())
        if not self.keys:
            raise ValueError(r"it needs a named group, such as (?P<val__loss>\S+).")

    def read(self, line: str, as_printed: str) -> LineMatch | None:
        numbers: list[Found] = []
        for match in islice(self._regex.finditer(as_printed), MOST_MATCHES):
            found = [self._number_at(match, name) for name in self._key_of if match[name]]
            numbers += [_without_runs_of_spaces(each, as_printed) for each in found if each]
            if not re.search(r"[^\W\d]{2}", match[0]):  # numbers alone would match along a table
                break
        return LineMatch(numbers) if numbers else None

    def _number_at(self, match: re.Match[str], name: str) -> Found | None:
        line, key = match.string, self._key_of[name]
        start, end = match.span(name)
        as_grouped = number(match[name])
        whole = _number_over(line, start, end)
        if whole is None or self._is_cut_on_purpose(match, name, whole):
            return None if as_grouped is None else Found(key, as_grouped, start, end)
        spells_the_rest = whole.end() == end < match.end()  # as in (?P<size>[\d.]+)M
        if not spells_the_rest and _ODD.match(line, whole.start()):
            return None
        is_one_number = as_grouped is not None or not re.search(r"\d", line[whole.end() : end])
        value = number(whole[0])
        return Found(key, value, *whole.span()) if is_one_number and value is not None else None

    def _is_cut_on_purpose(self, match: re.Match[str], name: str, whole: re.Match[str]) -> bool:
        """Whether the expression gives the rest of the number to another group, or to a dash."""
        if whole[0].startswith("-") and f"-(?P<{name}>" in self._regex.pattern:
            return True
        others = [match.span(other) for other in self._key_of if other != name]
        return any(start < whole.end() and whole.start() < end for start, end in others)


def _without_runs_of_spaces(found: Found, as_printed: str) -> Found:
    start = len(" ".join(as_printed[: found.start + 1].split())) - 1
    return found._replace(start=start, end=start + found.end - found.start)


def _number_over(line: str, start: int, end: int) -> re.Match[str] | None:
    """The first whole number that overlaps `line[start:end]`."""
    for match in BARE_NUMBER.finditer(line, max(0, start - LONGEST_NUMBER), end + LONGEST_NUMBER):
        if match.end() > start:
            return match if match.start() < end else None
    return None
