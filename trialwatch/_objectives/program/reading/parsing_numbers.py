"""Numbers and records as programs write them.

Every repeat in these patterns is bounded, so a search takes linear time.
"""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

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
