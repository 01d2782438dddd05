"""The form that needs no `read`: JSON objects, Python's dicts, and `name=0.5` or `name: 0.5`."""

import re
from dataclasses import dataclass, field
from itertools import islice

from trialwatch._objectives.program.arguments import PLACEHOLDER
from trialwatch._objectives.program.reading.parsing import (
    BARE_NUMBER,
    NUMBER,
    ODD_NUMBER,
    PLAIN_NUMBER,
    number,
    record_in,
)
from trialwatch._objectives.program.reading.readings import Found, LineMatch, WantedKeys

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


# The form that is text with placeholders: `valid loss {val/loss}`.

MOST_MATCHES = 10  # in one line


@dataclass
class _Piece:
    """The part of a pattern between two `{}`."""

    regex: str = ""
    keys: list[str] = field(default_factory=list)


class Pattern:
    """Finds the pieces between the `{}` from left to right, each once, so no line can hang it.

    A key that is written twice, as in `[{batch}/{batch}]`, must be the same number twice.
    """

    def __init__(self, written: str, wanted: WantedKeys) -> None:
        text = " ".join(written.split())
        pieces = _pieces_of(text)
        self._pieces = [(re.compile(piece.regex), piece.keys) for piece in pieces]
        self.keys: list[str] = list(dict.fromkeys(key for piece in pieces for key in piece.keys))
        if not self.keys:
            raise ValueError("it needs a {key} for each number to read.")
        # One of numbers alone would match again further along any row of a table.
        self._has_a_word = re.search(r"[^\W\d]{2}", PLACEHOLDER.sub(" ", text)) is not None

    def read(self, line: str, as_printed: str) -> LineMatch | None:
        numbers: list[Found] = []
        position = 0
        for _ in range(MOST_MATCHES if self._has_a_word else 1):
            found, position = self._match_from(line, position)
            if not found:
                break
            numbers += found
        return LineMatch(numbers) if numbers else None

    def _match_from(self, line: str, position: int) -> tuple[list[Found], int]:
        found: dict[str, Found] = {}
        for regex, keys in self._pieces:
            match = regex.search(line, position)
            if match is None:
                return [], position
            position = match.end()
            for group, key in enumerate(keys, 1):
                value = number(match[group])
                if value is None or (key in found and found[key].value != value):
                    return [], position
                found.setdefault(key, Found(key, value, *match.span(group)))
        return list(found.values()), position


def _pieces_of(text: str) -> list[_Piece]:
    starts_with_a_word = re.match(r"\w", text) is not None
    pieces = [_Piece(r"(?<!\w)" if starts_with_a_word else "")]
    position = 0
    for match in PLACEHOLDER.finditer(text):
        piece = pieces[-1]
        piece.regex += re.escape(text[position : match.start()])
        position = match.end()
        if match[1] is None:
            piece.regex += re.escape(match[0][0])
        elif key := match[1].partition(":")[0].strip():  # it may be copied from an f-string
            before = " ?" if piece.regex else r"(?<![\w.+-])"
            spells_the_rest = re.match(r",[{\d]|[kKMGBT]", text[position:])
            piece.regex += f"{before}({NUMBER if spells_the_rest else PLAIN_NUMBER})"
            piece.keys.append(key)
        else:
            pieces.append(_Piece())
    ending = text[position:]
    ends_with_a_word = re.search(r"\W\w+$", ending) is not None  # and not with a unit
    pieces[-1].regex += re.escape(ending) + (r"(?!\w)" if ends_with_a_word else "")
    return pieces


# The form that is a regular expression: `{regex: 'loss (?P<val__loss>\S+)'}`.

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
