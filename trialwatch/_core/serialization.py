"""Turns any value into the JSON that is stored for it.

The text is the same in every process, so it can be compared with what an earlier launch stored.
It holds no memory address and no secret, and names our own objects as users import them.

    as_text({"act": torch.nn.ReLU, "sizes": np.array([1, 2]), "api_key": "abc123"})
    # {"act": "torch.nn.modules.activation.ReLU", "sizes": [1, 2], "api_key": "***"}
"""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from trialwatch._core.masking import masked
from trialwatch._core.names import with_public_names
from trialwatch._core.secrets import without_secrets

MAX_ARRAY_SIZE = 1000  # items. A larger array is data, and is stored as its abridged repr.
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")

# The reprs that version 0.1 stored. In each, the one group that matches is a Python literal.
_NUMPY_SCALAR_REPR = re.compile(r"np\.\w+\((.*)\)|np\.(True|False)_")
_ARRAY_OR_SET_REPR = re.compile(r"(?:array|tensor)\((\[.*\])[^\]]*\)|(\{[^:]+\})", re.DOTALL)


def as_text(value: Any, name: str = "") -> str:
    """The value as JSON, with its secrets masked.

    Two texts are equal only if the values are written alike, so 1, 1.0 and true all differ.
    `name` is the name that the value stands under, which may show that it is a secret.
    """

    def encode_object(thing: Any) -> Any:
        return masked(_stand_in(thing), name)

    return json.dumps(masked(value, name), ensure_ascii=False, default=encode_object)


def as_stored(value: Any) -> Any:
    """The value as it will be read back from storage."""
    return json.loads(as_text(value))


def normalize_stored(stored: Any) -> Any:
    """Convert a value that any release has stored to the form in which it is stored today.

    Version 0.1 stored NumPy's values, tensors and sets by their repr, and kept addresses and
    secrets. Earlier releases also named our own objects by the private modules that they were in.
    """
    if isinstance(stored, dict):
        return {key: normalize_stored(inner) for key, inner in stored.items()}
    if isinstance(stored, list):
        return [normalize_stored(item) for item in stored]
    if not isinstance(stored, str):
        return stored
    if match := _NUMPY_SCALAR_REPR.fullmatch(stored):
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(match[1] or match[2])
    if match := _ARRAY_OR_SET_REPR.fullmatch(stored):
        with suppress(ValueError, SyntaxError):
            return as_stored(ast.literal_eval(match[1] or match[2]))
    return without_secrets(with_public_names(_ADDRESS.sub("", stored)))


def _stand_in(thing: Any) -> Any:
    """Plain data that stands for an object which JSON cannot hold, the same in every process."""
    if hasattr(thing, "__qualname__"):  # a class or a function
        return with_public_names(f"{thing.__module__}.{thing.__qualname__}")
    if isinstance(thing, (set, frozenset)):
        return sorted(thing, key=as_text)
    size = thing.numel() if hasattr(thing, "numel") else getattr(thing, "size", 0)
    if hasattr(thing, "tolist") and size <= MAX_ARRAY_SIZE:  # a tensor or an array
        return thing.tolist()
    return with_public_names(_ADDRESS.sub("", repr(thing)))
