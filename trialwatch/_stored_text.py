"""The one rule by which a parameter's value becomes stored text."""

import json
from typing import Any


def as_text(value: Any) -> str:
    """Equal only for values that are written alike: 1, 1.0 and true are three."""
    return json.dumps(value, ensure_ascii=False, default=_stand_in)


def as_stored(value: Any) -> Any:
    """The value as it is read back."""
    return json.loads(as_text(value))


def _stand_in(thing: Any) -> Any:
    """For an object given from Python: something that is the same in every process."""
    if hasattr(thing, "__qualname__"):
        return f"{thing.__module__}.{thing.__qualname__}"
    return thing.tolist() if hasattr(thing, "tolist") else repr(thing)
