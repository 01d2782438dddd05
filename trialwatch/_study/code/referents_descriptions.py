"""Describes a notebook's value by what would show an edit, and is the same when it is run again.

So data counts by its shape and not by its numbers, which may be drawn anew each time.
"""

import enum
import os
import re
import tempfile
from functools import partial
from pathlib import PurePath
from types import ModuleType
from typing import Any

import numpy as np

MOST_ITEMS = 100  # a longer list is data
MOST_DEPTH = 4
_A_DEVICE = re.compile(r"cpu|mps|cuda(:\d+)?")
_OF_TORCH = ("torch.nn.", "torch.optim.", "torch.utils.data.", "torchvision.transforms.")
# By name, and not all attributes, as a newer torch may add some.
_SETTINGS = (
    *("batch_size", "drop_last", "sampler", "dataset", "tensors", "transform", "transforms"),
    *("p", "size", "mean", "std", "reduction", "label_smoothing", "ignore_index", "margin"),
    *("beta", "delta", "negative_slope", "in_features", "out_features", "out_channels"),
)


def description_of(thing: Any, depth: int = 0) -> Any:
    """Plain data. The entries of a mapping, and the attributes of an object, are left out."""
    kind = type(thing)
    if issubclass(kind, (str, PurePath)):
        return _of_text(str(thing))
    if thing is None or kind in (bool, int, float):
        return thing
    if issubclass(kind, np.generic):
        return thing.item()
    if issubclass(kind, enum.Enum):
        return thing.name
    if kind in (list, tuple, set, frozenset, dict):
        return _of_container(thing, depth)
    if kind is partial:
        return [description_of(thing.func), len(thing.args), sorted(thing.keywords)]
    if issubclass(kind, ModuleType):
        return thing.__name__
    if callable(thing) and isinstance(name := getattr(thing, "__qualname__", None), str):
        return name
    if kind.__name__ in ("Tensor", "ndarray", "DataFrame"):
        return list(thing.shape)
    if kind.__module__.startswith(_OF_TORCH) and depth < MOST_DEPTH:
        return [kind.__name__, _settings_of(thing, depth)]
    return kind.__name__


def _of_text(text: str) -> str:
    """Only the end of an absolute path is the same on every host."""
    if _A_DEVICE.fullmatch(text) or os.path.dirname(text) == tempfile.gettempdir():
        return ""
    return os.path.basename(text) if os.path.isabs(text) else text


def _of_container(items: Any, depth: int) -> Any:
    if len(items) > MOST_ITEMS or depth >= MOST_DEPTH:
        return len(items)
    described = [description_of(item, depth + 1) for item in items]
    if isinstance(items, dict) and depth:  # nothing else looks into a dict within a list
        described += [description_of(value, depth + 1) for value in items.values()]
    return described if isinstance(items, (list, tuple)) else sorted(described, key=repr)


def _settings_of(thing: Any, depth: int) -> dict[str, Any]:
    """Of a layer, a loss, a transform or a loader: its usual settings, and its children's."""
    settings = {
        key: description_of(value, depth + 1)
        for key, value in sorted(vars(thing).items())
        if key in _SETTINGS
    }
    children = thing.children() if hasattr(thing, "children") else ()
    return settings | {"children": [description_of(child, depth + 1) for child in children]}
