"""The form that is text with placeholders: `valid loss {val/loss}`."""

import re
from dataclasses import dataclass, field

from trialwatch._objectives.program.arguments_placeholders import PLACEHOLDER
from trialwatch._objectives.program.reading.parsing_numbers import NUMBER, PLAIN_NUMBER, number
from trialwatch._objectives.program.reading.readings import WantedKeys
from trialwatch._objectives.program.reading.readings_interface import Found, LineMatch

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
