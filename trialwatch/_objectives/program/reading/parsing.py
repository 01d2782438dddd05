"""Cuts one stream of a program's output into lines, as a terminal would show them."""

import codecs
import re
from typing import NamedTuple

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
