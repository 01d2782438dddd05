"""Small helpers for what is shown to people."""

import difflib
import math
import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

from trialwatch._core.secrets import without_secrets

Item = TypeVar("Item")

# Control characters, bidirectional overrides, and what UTF-8 or XML cannot carry.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_CODES = re.compile(
    r"\x1b(?:\[[0-?]{0,64}[ -/]?[@-~]|\][^\x07\x1b]{0,512}(?:\x07|\x1b\\)|\(B)|\x08"
)


def closest_match(word: object, choices: Iterable[object]) -> str | None:
    """The choice that is spelt most like `word`, in any case, or None if none is near."""
    by_lower_case = _by_lower_case(choices)
    near = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1, cutoff=0.5)
    return by_lower_case[near[0]] if near else None


def did_you_mean(word: object, known: Iterable[object]) -> str:
    """A sentence that names the nearest known word, or all of them if none is near."""
    names = list(_by_lower_case(known).values())
    match = closest_match(word, names)
    if match is not None:
        return f"Did you mean '{match}'?"
    return f"Choose from: {', '.join(names)}." if names else ""


def _by_lower_case(names: Iterable[object]) -> dict[str, str]:
    return {str(name).lower(): str(name) for name in names}


def printable(text: object) -> str:
    """One line that cannot steer a terminal, and shows no secret."""
    return escaped(without_secrets(str(text)))


def escaped(text: str, keep: str = "") -> str:
    """With its control characters spelt out, but for those in `keep`."""
    if text.replace(keep, "").isprintable():  # far quicker than the pattern
        return text
    return _UNPRINTABLE.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)


def without_colours(text: str) -> str:
    """Or a terminal's other codes."""
    return _CODES.sub("", text)


def printable_lines(text: str) -> str:
    return "\n".join(printable(line.rstrip("\r").expandtabs(4)) for line in text.split("\n"))


def format_value(value: object) -> str:
    """A value for the eye: floats to four significant digits."""
    if isinstance(value, float):
        return f"{value:.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    return printable(value)


def thinned(items: Sequence[Item], most: int) -> Sequence[Item]:
    """At most `most`, evenly spaced, and the last among them."""
    return items[:: -math.ceil(len(items) / most) or -1][::-1]


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g}ms"
    if seconds < 60:
        return f"{seconds:.3g}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
