"""The things that change in place: tensors, arrays, random generators, and state_dicts."""

import random
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from trialwatch._run.checkpoint.encoding import is_of_torch
from trialwatch._run.stateful.snapshot import (
    as_savable,
    checksum_of_array,
    checksum_of_tensor,
    copied,
    is_plain_tensor,
)

SAMPLE = 1 << 10  # values of one gradient, by which a new one is told from the last
_EMPTY_STATE_DICTS = (
    "lightning.pytorch.callbacks.callback",
    "lightning.pytorch.core",
    "trialwatch",
)


class Unresumable(Exception):
    """The loop has state that no checkpoint can hold. The message says which."""


class Contents(ABC):
    @abstractmethod
    def saved(self) -> Any:
        """What a checkpoint needs, or None if the resumed function will have built the same."""

    @abstractmethod
    def restore(self, saved: Any) -> None: ...


class TensorContents(Contents):
    def __init__(self, tensor: Any) -> None:
        self._tensor, self._checksum = tensor, checksum_of_tensor(tensor)

    def saved(self) -> Any:
        is_same = checksum_of_tensor(self._tensor) == self._checksum
        return None if is_same else self._tensor.detach()

    def restore(self, saved: Any) -> None:
        if saved.shape != self._tensor.shape:
            raise ValueError("a tensor has changed its shape")
        self._tensor.detach().copy_(saved)


class ArrayContents(Contents):
    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self._checksum = checksum_of_array(array)

    def saved(self) -> Any:
        is_same = checksum_of_array(self._array) == self._checksum
        return None if is_same else as_savable(self._array)

    def restore(self, saved: Any) -> None:
        self._array[...] = saved


class GeneratorContents(Contents):
    """A generator of Python, NumPy or torch."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def saved(self) -> Any:
        generator = self._generator
        if isinstance(generator, random.Random):
            return generator.getstate()
        if isinstance(generator, np.random.Generator):
            return generator.bit_generator.state
        if isinstance(generator, np.random.RandomState):
            return generator.get_state(legacy=False)
        return generator.get_state()

    def restore(self, saved: Any) -> None:
        generator = self._generator
        if isinstance(generator, random.Random):
            generator.setstate(saved)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = saved
        else:
            generator.set_state(saved)


class StateDictContents(Contents):
    """An optimizer, a scheduler, a gradient scaler or the like."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def saved(self) -> Any:
        return as_savable(self._owner.state_dict())

    def restore(self, saved: Any) -> None:
        self._owner.load_state_dict(copied(saved))


class PendingGradients(Contents):
    """Gradients that have been accumulated for a step that the optimizer has not yet taken."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._at_the_last_step: Any = None
        self.hook = optimizer.register_step_post_hook(self._note_the_step)

    def saved(self) -> Any:
        now, then = self._sample(), self._at_the_last_step
        is_used = now is None or (then is not None and now.shape == then.shape and now.equal(then))
        gradients = [] if is_used else [each.grad for each in parameters_of(self._optimizer)]
        return gradients if any(g is not None and g.any() for g in gradients) else None

    def restore(self, saved: Any) -> None:
        for parameter, gradient in zip(parameters_of(self._optimizer), saved, strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)

    def _note_the_step(self, *_: Any) -> None:
        self._at_the_last_step = self._sample()

    def _sample(self) -> Any:
        for group in reversed(self._optimizer.param_groups):
            for parameter in reversed(group["params"]):
                if is_plain_tensor(gradient := parameter.grad):
                    return gradient.detach().flatten()[:SAMPLE].clone()
        return None


class TableContents(Contents):
    """A pandas table, which a loop may add its rows to."""

    def __init__(self, table: Any) -> None:
        self._table, self._shape = table, table.shape

    def saved(self) -> Any:
        if self._table.shape != self._shape:
            raise Unresumable("is a table that grows. Keep its rows in a list")

    def restore(self, saved: Any) -> None:
        """No checkpoint has it."""


class Unsaved(Contents):
    def __init__(self, why: str) -> None:
        self._why = why

    def saved(self) -> Any:
        raise Unresumable(self._why)

    def restore(self, saved: Any) -> None:
        """No checkpoint has it."""


def contents_of(thing: Any) -> Contents | None:
    kind = type(thing)
    if is_plain_tensor(thing):
        return TensorContents(thing)
    if is_of_torch(thing, "Tensor") and thing.requires_grad and hasattr(thing, "placements"):
        return Unsaved("is sharded, and is not named in run.epochs")
    if kind is np.ndarray and thing.flags.writeable:
        return ArrayContents(thing)
    if kind.__module__.startswith("pandas") and kind.__name__ in ("DataFrame", "Series"):
        return TableContents(thing)
    if kind in (random.Random, np.random.Generator, np.random.RandomState):
        return GeneratorContents(thing)
    if is_of_torch(thing, "Generator"):
        return GeneratorContents(thing)
    if is_of_torch(thing, "utils.data.DataLoader") and thing.persistent_workers:
        return Unsaved("has persistent_workers=True, and their random states cannot be saved")
    return StateDictContents(thing) if _has_a_state_dict(thing) else None


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _has_a_state_dict(thing: Any) -> bool:
    """A module is looked into part by part. A data set's state is its place within one pass."""
    kind = type(thing)
    method = getattr(kind, "state_dict", None)
    if method is None or not hasattr(kind, "load_state_dict") or hasattr(kind, "__iter__"):
        return False
    is_empty = str(getattr(method, "__module__", "")).startswith(_EMPTY_STATE_DICTS)
    return not is_empty and not is_of_torch(thing, "nn.Module")
