"""Numbers as programs write them. Every repeat is bounded, so a search takes linear time."""

import re
from collections.abc import Mapping
from typing import Any

Values = dict[str, float]

_DIGITS = (
    r"(?:(?:[1-9]\d{0,2}(?:,\d{3}){1,6}|\d{1,40})(?:\.\d{0,60})?|\.\d{1,60})(?:[eE][-+]?\d{1,4})?"
    r"(?!\d|\.\d|[eE][-+]?\d)"
)
_BARE = rf"[-+]?(?:{_DIGITS}|(?i:nan|inf(?:inity)?)(?![A-Za-z]))"
_WRAPPED = rf"(?:[Tt]ensor|[Aa]rray|np\.\w{{1,9}})\(\[?{_BARE}\]?(?:, ?[a-z][^()]{{0,120}})?\)"
NUMBER = rf"(?:{_WRAPPED}|{_BARE}%?)"
NOT_CUT = r"(?!,\d|\.?[kKMGBT]\b)"  # 0,53 is not 0, and 1.2M is not 1.2
_WHOLE = re.compile(NUMBER)
_INNER = re.compile(rf"(?<![\w.]){_BARE}")
MOST_DEPTH = 8


def number(text: str) -> float | None:
    if not _WHOLE.fullmatch(text := text.strip()):
        return None
    inner = _INNER.search(text)
    return float(inner[0].replace(",", "")) if inner else None


def numbers_in(record: Mapping[Any, Any], prefix: str = "") -> Values:
    """A nested mapping gives keys with slashes. Text counts, as Transformers prints it."""
    found: Values = {}
    for name, value in record.items():
        if isinstance(value, Mapping) and prefix.count("/") < MOST_DEPTH:
            found |= numbers_in(value, f"{prefix}{name}/")
        elif type(value) is float:
            found[f"{prefix}{name}"] = value
        elif type(value) in (int, str) and (read := number(str(value))) is not None:
            found[f"{prefix}{name}"] = read
    return found
