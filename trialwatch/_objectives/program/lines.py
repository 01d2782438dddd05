"""Cuts one stream of a program's output into lines, as a terminal would show them."""

import re
from typing import NamedTuple

from trialwatch._text import without_colours

LONGEST_LINE = 1 << 16
_LINE = re.compile(r"([^\r\n]*+)(\r*+\n|\r++|\Z)")


class Line(NamedTuple):
    text: str
    is_error: bool  # it came on standard error
    redrawn: bool  # it may be drawn again, as a progress bar is


class Splitter:
    def __init__(self, is_error: bool) -> None:
        self.is_error, self._half_line = is_error, b""
        self._after_return = self._moves_up = False

    def feed(self, piece: bytes) -> list[Line]:
        """The lines that this piece completes."""
        text, lines, start = self._half_line + piece, [], 0
        cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        if piece and len(text) - cut > LONGEST_LINE:
            cut = text.rfind(b" ", -200, -100) + 1 or len(text)
        self._half_line = text[cut:]
        if self._after_return and text.startswith(b"\n"):  # \r\n came in two pieces
            lines.append(Line("", self.is_error, False))
        self._after_return = text.endswith(b"\r")
        if not self._moves_up and (up := text.find(b"\x1b[A", 0, cut)) >= 0:
            lines += self._lines(text[: (start := up)])
            self._moves_up = True
        return lines + self._lines(text[start:cut])

    def rest(self) -> list[Line]:
        return self._lines(self._half_line)

    def _lines(self, text: bytes) -> list[Line]:
        """Nested bars leave a line by \\n, and come back up to it."""
        return [
            Line(line, self.is_error, end.endswith("\r") or (self._moves_up and "%|" in line))
            for line, end in _LINE.findall(without_colours(text.decode(errors="replace")))
            if line
        ]
