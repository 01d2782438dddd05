"""What observers get as `context`: an epoch's row, or a batch's values."""

import numbers
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from trialwatch._core.text import did_you_mean

# What a user may log, reduced to floats. A tensor on a device stays there, unread.

Scalar = Any  # a float, or a 0-dimensional tensor of our own that is not on the CPU


class HigherIsBetter(float):
    """A float that brings its direction with it, wherever it is logged."""


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # if it is not imported, there are no tensors
    return torch is not None and isinstance(value, torch.Tensor)


def leaves(key: str, value: Any) -> Iterator[tuple[str, Scalar]]:
    """The keys and scalars in a value: one, none for `None`, or several for a mapping."""
    if value is None:
        return
    if isinstance(value, HigherIsBetter):
        yield key, value
    elif isinstance(value, (numbers.Real, np.bool_)):
        yield key, float(value)
    elif is_tensor(value) and not value.is_complex():
        yield key, _tensor_mean(value)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield key, float(value.mean(dtype=np.float64)) if value.size else float("nan")
    elif isinstance(value, Mapping):
        for name, inner in value.items():
            yield from leaves(f"{key}/{name}", inner)
    elif isinstance(value, tuple) and value:
        yield from leaves(key, value[0])
    elif callable(value):
        try:
            result = value()
        except TypeError as error:
            raise TypeError(f"'{key}' is a function, and calling it failed: {error}") from error
        yield from leaves(key, result)
    else:
        raise TypeError(
            f"'{key}' cannot be metered: it is a {type(value).__name__}. Log a real number, a "
            "tensor or array, a tuple that starts with one, a function that returns one, or a "
            "mapping of these."
        )


def weight_of(size: Any) -> tuple[Scalar, Any]:
    """A batch's weight, and its input if the size was given as one."""
    if (is_tensor(size) or isinstance(size, np.ndarray)) and size.ndim:
        return size.shape[0], size
    if is_tensor(size) and not size.is_cpu:
        return _tensor_mean(size), None
    if not (is_tensor(size) or isinstance(size, (numbers.Real, np.ndarray))):
        raise TypeError(
            f"A batch's size must be a number, or a tensor or array with a row a sample, not a "
            f"{type(size).__name__}. Try len(targets)."
        )
    weight = float(size)
    if not 0 <= weight < float("inf"):
        raise ValueError(f"A batch's size must be a finite number, 0 or more, not {size}.")
    return weight, None


def widest_float(tensor: Any) -> Any:
    import torch

    return torch.float32 if tensor.is_mps else torch.float64  # Apple's GPUs have no float64


def _tensor_mean(tensor: Any) -> Scalar:
    if tensor.is_cpu and tensor.ndim == 0:
        return float(tensor.item())
    # Always a new tensor: the owner may later change theirs in place.
    wide = tensor.detach().to(widest_float(tensor), copy=tensor.ndim == 0)
    mean = wide.mean() if tensor.ndim else wide
    return mean.item() if tensor.is_cpu else mean


class Row(dict[str, Any]):
    """A dict in which `KEY/mean` also finds `KEY`."""

    def resolve(self, key: str) -> str | None:
        """The name under which the row holds `key`, if it does."""
        if dict.__contains__(self, key):
            return key
        bare = str(key).removesuffix("/mean")
        return bare if dict.__contains__(self, bare) else None

    def __missing__(self, key: str) -> Any:
        if (bare := self.resolve(key)) is None:
            raise KeyError(key)
        return self[bare]

    def __contains__(self, key: Any) -> bool:
        return self.resolve(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        found = self.resolve(key)
        return default if found is None else self[found]


class BatchValues(Mapping[str, float]):
    """A batch's values by key. Only reading one waits for its device."""

    def __init__(self, phase: str, values: Mapping[str, Any]) -> None:
        self.scalars: dict[str, Scalar] = dict(leaves(phase, values))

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
    """The value of a key that was logged only once, such as a size: it holds for every epoch."""
    logged = list(islice((row[key] for row in history if key in row), 2))
    return logged[0] if len(logged) == 1 else None
