"""Tells a value's kind by its type alone. `isinstance` would touch a `LostOnResuming`."""

import sys
from operator import attrgetter
from typing import Any

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})


def is_of_torch(thing: Any, name: str) -> bool:
    """`name` is a class within torch, such as "nn.Module"."""
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(thing), attrgetter(name)(torch))


def is_plain_tensor(thing: Any) -> bool:
    """Whether it is a dense tensor or parameter, with all of its values on this rank."""
    if not is_of_torch(thing, "Tensor"):
        return False
    torch = sys.modules["torch"]
    is_odd = thing.is_meta or thing.is_quantized or thing.is_nested or thing.layout != torch.strided
    return type(thing) in (torch.Tensor, torch.nn.Parameter) and not is_odd


def is_unchanged(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in SCALARS and old == new)
