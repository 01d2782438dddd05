"""Tells a value's kind by its type alone. `isinstance` would touch a `LostOnResuming`."""

import sys
from operator import attrgetter
from typing import Any

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})


def is_of_torch(thing: Any, name: str) -> bool:
    """`name` is a class within torch, such as "nn.Module"."""
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(thing), attrgetter(name)(torch))


def is_unchanged(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in SCALARS and old == new)
