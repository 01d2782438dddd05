"""The values that a user may log, and the mappings in which observers get them back.

Whatever is logged is reduced to scalars under keys such as `val/loss`:

    dict(flatten("val", {"loss": torch.tensor([1.0, 3.0]), "per_class": {"cat": 0.5}}))
    # {"val/loss": 2.0, "val/per_class/cat": 0.5}

A tensor on an accelerator stays there, since reading it would make the training wait. An observer's
`context` is a `BatchValues` after a batch, and a `Row` after an epoch.
"""

import math
import numbers
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from trialwatch._core.text import did_you_mean

Scalar = Any  # a float, or a 0-dimensional tensor of our own that is not on the CPU

POSITION_KEYS = ("epoch", "step")  # in every row; nothing that is logged replaces them
EXTREME_SUFFIXES = ("/min", "/max")

_REAL_DTYPE_KINDS = "biuf"  # NumPy's bool, signed, unsigned and float


class HigherIsBetter(float):
    """A float that brings its direction with it, wherever it is logged."""


def is_tensor(value: object) -> bool:
    """Whether `value` is a torch tensor. Asking does not import torch."""
    torch = sys.modules.get("torch")  # if it is not imported, there are no tensors
    return torch is not None and isinstance(value, torch.Tensor)


def is_nan(value: Any) -> bool:
    """As `math.isnan`, but False for the text and the `None` that a row may give."""
    try:
        return math.isnan(value)
    except (TypeError, OverflowError):
        return False


def flatten(key: str, value: Any) -> Iterator[tuple[str, Scalar]]:
    """Yield the scalars in a logged value, each with its key.

    `None` gives none, and a mapping gives one for each entry, under `key/name`. A tensor or an
    array gives its mean, a tuple its first item, and a function what it returns.
    """
    if value is None:
        return
    if isinstance(value, HigherIsBetter):
        yield key, value
    elif isinstance(value, (numbers.Real, np.bool_)):
        yield key, float(value)
    elif is_tensor(value) and not value.is_complex():
        yield key, _tensor_mean(value)
    elif isinstance(value, np.ndarray) and value.dtype.kind in _REAL_DTYPE_KINDS:
        yield key, float(value.mean(dtype=np.float64)) if value.size else math.nan
    elif isinstance(value, Mapping):
        for name, inner in value.items():
            yield from flatten(f"{key}/{name}", inner)
    elif isinstance(value, tuple) and value:
        yield from flatten(key, value[0])
    elif callable(value):
        try:
            result = value()
        except TypeError as error:
            raise TypeError(f"'{key}' is a function, and calling it failed: {error}") from error
        yield from flatten(key, result)
    else:
        raise TypeError(
            f"'{key}' cannot be metered: it is a {type(value).__name__}. Log a real number, a "
            "tensor or array, a tuple that starts with one, a function that returns one, or a "
            "mapping of these."
        )


def holds_samples(size: Any) -> bool:
    """Whether a batch's `size` is the batch itself: a tensor or array with a row a sample."""
    return (is_tensor(size) or isinstance(size, np.ndarray)) and size.ndim > 0


def weight_of(size: Any) -> Scalar:
    """The weight of a batch in its epoch's means, from the `size` that the user gave."""
    if holds_samples(size):
        return size.shape[0]
    if is_tensor(size) and not size.is_cpu:
        return _tensor_mean(size)  # unchecked, as a check would wait for the device
    if not (is_tensor(size) or isinstance(size, (numbers.Real, np.ndarray))):
        raise TypeError(
            f"A batch's size must be a number, or a tensor or array with a row a sample, not a "
            f"{type(size).__name__}. Try len(targets)."
        )
    weight = float(size)
    if not 0 <= weight < math.inf:
        raise ValueError(f"A batch's size must be a finite number, 0 or more, not {size}.")
    return weight


def widest_float(tensor: Any) -> Any:
    """The most precise dtype that the tensor's device has."""
    import torch

    return torch.float32 if tensor.is_mps else torch.float64  # Apple's GPUs have no float64


def _tensor_mean(tensor: Any) -> Scalar:
    """A float for a tensor on the CPU, and else a new tensor on the same device."""
    if tensor.is_cpu and tensor.ndim == 0:
        return float(tensor.item())
    dtype = widest_float(tensor)
    if tensor.ndim == 0:
        return tensor.detach().to(dtype, copy=True)  # its owner may later change it in place
    mean = tensor.detach().to(dtype).mean()
    return mean.item() if tensor.is_cpu else mean


def bare_key(key: str) -> str:
    """The key under which a mean is stored. Users may also write `val/loss` as `val/loss/mean`."""
    return key.removesuffix("/mean")


class Row(dict[str, Any]):
    """One epoch's values by key: a dict in which `KEY/mean` also finds `KEY`."""

    def resolve(self, key: str) -> str | None:
        """The name under which the row holds `key`, or None if it has no such value."""
        if dict.__contains__(self, key):
            return key
        bare = str(key).removesuffix("/mean")
        return bare if dict.__contains__(self, bare) else None

    def __missing__(self, key: str) -> Any:
        stored_as = self.resolve(key)
        if stored_as is None:
            raise KeyError(key)
        return self[stored_as]

    def __contains__(self, key: Any) -> bool:
        return self.resolve(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        stored_as = self.resolve(key)
        return default if stored_as is None else self[stored_as]


class BatchValues(Mapping[str, float]):
    """One batch's values by key. Only reading a value waits for its device."""

    def __init__(self, phase: str, values: Mapping[str, Any]) -> None:
        self.scalars: dict[str, Scalar] = dict(flatten(phase, values))

    def __getitem__(self, key: str) -> float:
        if key not in self.scalars:
            raise KeyError(f"This batch has no '{key}'. {did_you_mean(key, self.scalars)}")
        return float(self.scalars[key])

    def __contains__(self, key: object) -> bool:
        return key in self.scalars

    def __iter__(self) -> Iterator[str]:
        return iter(self.scalars)

    def __len__(self) -> int:
        return len(self.scalars)


def constant_in(history: Iterable[Row], key: str) -> Any:
    """The value of a key that exactly one row has, or else None.

    What is logged only once, such as a model's size, is taken to hold for every epoch.
    """
    values = (row[key] for row in history if key in row)
    first_two = list(islice(values, 2))
    return first_two[0] if len(first_two) == 1 else None
