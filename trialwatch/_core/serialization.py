"""The one rule by which a value becomes stored text: no address, and no secret."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from trialwatch._core.masking import masked
from trialwatch._core.secrets import without_secrets

LONGEST_ARRAY = 1000  # items; a longer one is data, and is stored as its summary
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def as_text(value: Any, name: str = "") -> str:
    """Equal only for values that are written alike: 1, 1.0 and true are three.

    `name` is the name that the value stands under, which may show that it is a secret.
    """
    value = masked(value, name)
    return json.dumps(value, ensure_ascii=False, default=lambda v: masked(_stand_in(v), name))


def as_stored(value: Any) -> Any:
    """The value as it is read back."""
    return json.loads(as_text(value))


def normalize_stored(stored: Any) -> Any:
    """What version 0.1 stored, as it is stored today. It wrote NumPy's values by their repr."""
    if isinstance(stored, dict):
        return {key: normalize_stored(inner) for key, inner in stored.items()}
    if isinstance(stored, list):
        return list(map(normalize_stored, stored))
    if not isinstance(stored, str):
        return stored
    if match := re.fullmatch(r"np\.\w+\((.*)\)|np\.(True|False)_", stored):
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(match[1] or match[2])
    if match := re.fullmatch(r"(?:array|tensor)\((\[.*\])[^\]]*\)|(\{[^:]+\})", stored, re.DOTALL):
        with suppress(ValueError, SyntaxError):
            return as_stored(ast.literal_eval(match[1] or match[2]))
    return without_secrets(_ADDRESS.sub("", stored))


def _stand_in(thing: Any) -> Any:
    """For an object given from Python: something that is the same in every process."""
    if hasattr(thing, "__qualname__"):
        return f"{thing.__module__}.{thing.__qualname__}"
    if isinstance(thing, (set, frozenset)):
        return sorted(thing, key=as_text)
    size = thing.numel() if hasattr(thing, "numel") else getattr(thing, "size", 0)
    if hasattr(thing, "tolist") and size <= LONGEST_ARRAY:
        return thing.tolist()
    return _ADDRESS.sub("", repr(thing))
