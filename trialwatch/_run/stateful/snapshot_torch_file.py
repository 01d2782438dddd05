"""Files that `torch.load(weights_only=True)` opens, which may hold arrays, paths and deques."""

import copy
import zipfile
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from trialwatch._core.files import replacing
from trialwatch._core.ownership import mark_as_ours, path_to_write

_TAG = "trialwatch:type"
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, complex})


class Unsavable(TypeError):
    """A state holds an object that only an unsafe load could bring back."""


def encoded(content: Any) -> Any:
    """In new containers, with the same tensors and the same arrays' memory."""
    return _encode(content, "")


def savable_part(content: Any, left_out: list[str], where: str = "") -> Any:
    """As `encoded`, with None for each entry that cannot be saved. Those join `left_out`."""
    with suppress(Unsavable):
        return _encode(content, where)
    if not isinstance(content, dict):
        left_out.append(f"'{where.lstrip('/')}' (a {type(content).__name__})")
        return None
    return {
        str(key): savable_part(inner, left_out, f"{where}/{key}") for key, inner in content.items()
    }


def write(content: Any, path: Path, guard: Callable[[], None]) -> None:
    import torch

    with replacing(path, durable=True, guard=guard, choose=path_to_write) as file:
        torch.save(content, file)
        mark_as_ours(file)


def load(path: Path) -> Any:
    import torch

    with zipfile.ZipFile(path) as archive:  # torch does not check the checksums itself
        if damaged := archive.testzip():
            raise ValueError(f"{damaged} fails its checksum")
    return _decode(torch.load(path, map_location="cpu", weights_only=True))


def _encode(value: Any, where: str) -> Any:
    if type(value) in _PLAIN:
        return value
    import torch

    if isinstance(value, (torch.Tensor, torch.dtype, torch.device)):
        return value
    if isinstance(value, dict):
        twin = copy.copy(value) if type(value) in (OrderedDict, Counter) else {}
        twin.clear()
        for key, inner in value.items():
            twin[_encode(key, where)] = _encode(inner, f"{where}/{key}")
        return twin
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {
            _TAG: "ndarray",
            "items": torch.from_numpy(np.require(value, requirements=["C", "W"])),
        }
    if isinstance(value, Path):
        return {_TAG: "path", "items": str(value)}
    if isinstance(value, deque):
        return {_TAG: "deque", "items": _encode(list(value), where), "maxlen": value.maxlen}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(_encode(inner, where) for inner in value)
    if isinstance(value, float):
        return float(value)
    raise Unsavable(f"'{where.lstrip('/')}' is a {type(value).__name__}")


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        if value.get(_TAG) == "ndarray":
            return value["items"].numpy()
        if value.get(_TAG) == "path":
            return Path(value["items"])
        if value.get(_TAG) == "deque":
            return deque(_decode(value["items"]), value["maxlen"])
        for key, inner in value.items():
            value[key] = _decode(inner)
    elif type(value) in (list, tuple):
        return type(value)(map(_decode, value))
    return value
