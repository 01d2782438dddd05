"""Cuts one stream of a program's output into lines, as a terminal would show them."""

import ast
import codecs
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from trialwatch._core.text import without_colours

LONGEST_LINE = 4 << 20  # characters
PIECE = 1 << 16  # bytes that are read at a time

_LINE = re.compile(r"([^\r\n]*+)(\r*+\n|\r++|\Z)")
_CURSOR_UP = re.compile(r"\x1b\[\d*A")
_GAUGE = re.compile(r"%\||━|█|\[[=>.#]{10,}\]|\d+it \[\d")
_WORD = re.compile(r"[^\W\d]+")
_TQDM_BAR = re.compile(r".{0,200}?(?:\| *\S+/\S+|\d+it) \[\d\d:[^\]]{0,500}\](?= *[^\s\]])")


class Line(NamedTuple):
    text: str  # without colour codes
    is_error: bool = False  # it came on standard error
    is_bar: bool = False  # it is one draw of a progress bar
    stays: bool = True  # nothing will be drawn over it
    is_cut: bool = False  # it is only a piece of a line that is longer than LONGEST_LINE


class Splitter:
    """Takes a stream in pieces of any size, and gives each line when it is whole."""

    def __init__(self, is_error: bool) -> None:
        self.is_error = is_error
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished: list[str] = []
        self._unfinished_length = 0
        self._was_cut = False
        self._has_nested_bars = False  # these leave a line by \n, and come back up to it
        self._drawn = ""  # the line that the next one is drawn over
        self._held_return = ""  # a \r that may be the first half of \r\n

    def feed(self, piece: bytes) -> list[Line]:
        """The lines that this piece completes."""
        text = self._held_return + self._decoder.decode(piece)
        body = text.rstrip("\r")
        self._held_return = "\r" if body != text else ""
        end = max(body.rfind("\n"), body.rfind("\r")) + 1
        lines = self._lines(self._take_unfinished() + body[:end]) if end else []
        self._unfinished.append(body[end:])
        self._unfinished_length += len(body) - end
        if self._unfinished_length > LONGEST_LINE:
            lines.append(Line(self._take_unfinished(), self.is_error, stays=False, is_cut=True))
            self._was_cut = True
        return lines

    def after_a_pause(self) -> list[Line]:
        """The line that ended in \\r, now that no \\n has followed."""
        ending, self._held_return = self._held_return, ""
        return self._lines(self._take_unfinished() + ending) if ending else []

    def rest(self) -> list[Line]:
        """The last line, if the stream has ended without a line break."""
        return self._lines(self._take_unfinished() + self._held_return)

    def _take_unfinished(self) -> str:
        text = "".join(self._unfinished)
        self._unfinished = []
        self._unfinished_length = 0
        return text

    def _lines(self, text: str) -> list[Line]:
        lines: list[Line] = []
        for raw, ending in _LINE.findall(text):
            if "\x1b" in raw and _CURSOR_UP.search(raw):
                self._has_nested_bars = True
            returns = ending.endswith("\r")
            if shown := without_colours(raw):
                lines += self._classified(shown, returns)
            self._was_cut = False
        return lines

    def _classified(self, text: str, returns: bool) -> list[Line]:
        if self._was_cut or len(text) > LONGEST_LINE:
            return [Line(text, self.is_error, is_cut=True)]
        has_gauge = _GAUGE.search(text, 0, 1000) is not None
        if has_gauge and (bar := _TQDM_BAR.match(text)):  # another line was printed behind the bar
            behind = Line(text[bar.end() :], self.is_error)
            return [Line(bar[0], self.is_error, is_bar=True, stays=False), behind]
        is_bar = has_gauge or returns or self._redraws(text)
        self._drawn = text if returns else ""
        stays = not returns and not (has_gauge and self._has_nested_bars)
        return [Line(text, self.is_error, is_bar, stays)]

    def _redraws(self, text: str) -> bool:
        """Whether it is the last state of a line that is redrawn by hand, and not a new line."""
        if not self._drawn.strip():
            return False
        return _WORD.findall(self._drawn[:100])[:1] == _WORD.findall(text[:100])[:1]


# Numbers and records as programs write them.
#
# Every repeat in these patterns is bounded, so a search takes linear time.

Values = dict[str, float]
Fields = dict[str, Any]  # a record's single values, numbers or not

MOST_DEPTH = 8  # of a nested record

_WHOLE_PART = r"(?:[1-9]\d{0,2}(?:,\d{3}){1,6}|\d{1,40})"
_DIGITS = (
    rf"(?:{_WHOLE_PART}(?:\.\d{{0,60}})?|\.\d{{1,60}})(?:[eE][-+]?\d{{1,4}})?"
    r"(?!\d|\.\d|[eE][-+]?\d)"
)
_BARE = rf"[-+]?(?:{_DIGITS}|(?i:nan|inf(?:inity)?)(?![A-Za-z]))"
_WRAPPED = rf"(?:[Tt]ensor|[Aa]rray|np\.\w{{1,9}})\(\[?{_BARE}\]?(?:, ?[a-z][^()]{{0,120}})?\)"
NUMBER = rf"(?:{_WRAPPED}|{_BARE}%?)"
# 0,53 is not 0, and 1.2M is not 1.2.
ODD_NUMBER = rf"[-+]?(?:(?>{_WHOLE_PART}),\d|(?>{_DIGITS})[kKMGBT]\b)"
PLAIN_NUMBER = rf"(?!{ODD_NUMBER}){NUMBER}"
BARE_NUMBER = re.compile(rf"(?<![\w.]){_BARE}")

_SIMPLE = re.compile(r"-?\d{1,40}(?:\.\d{1,60})?")
_WHOLE = re.compile(NUMBER)
_IN_A_DICT = re.compile(rf"(?<=: )(?>{NUMBER})(?=[,}}])")


def number(text: str) -> float | None:
    """The number that the whole text is, if it is one."""
    text = text.strip()
    if _SIMPLE.fullmatch(text):  # most are, and this is quicker
        return float(text)
    if not _WHOLE.fullmatch(text):
        return None
    inner = BARE_NUMBER.search(text)
    return float(inner[0].replace(",", "")) if inner else None


def record_in(text: str) -> Fields | None:
    """The fields of a JSON object or a Python dict. A nested one gives keys with slashes."""
    for parse in (json.loads, ast.literal_eval, _with_numbers_as_text):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(record := parse(text), dict):
                return _flattened(record, prefix="")
    return None


def numbers_in(fields: Fields) -> Values:
    """The fields that are numbers. A number in quotes counts, as Transformers prints them."""
    found: Values = {}
    for name, value in fields.items():
        if type(value) is float:
            found[name] = value
        elif type(value) in (int, str) and (read := number(str(value))) is not None:
            found[name] = read
    return found


def _flattened(record: Mapping[Any, Any], prefix: str) -> Fields:
    fields: Fields = {}
    for name, value in record.items():
        if isinstance(value, Mapping) and prefix.count("/") < MOST_DEPTH:
            fields |= _flattened(value, f"{prefix}{name}/")
        elif isinstance(value, str | int | float):
            fields[f"{prefix}{name}"] = value
    return fields


def _with_numbers_as_text(text: str) -> object:
    """Parse a dict that holds `nan` or `tensor(1.)`, which are no literals."""
    return ast.literal_eval(_IN_A_DICT.sub(lambda match: repr(match[0]), text))
