"""Copies of states, in main memory. No tensor is kept twice, and old buffers are used again."""

import copy
from typing import Any

from trialwatch._run.metrics.rows_values import is_tensor


class Snapshot:
    """With `overwrite`, the tensors of the `earlier` copy take the new values.

    Without it, they stand for the new ones that have not changed.
    """

    def __init__(self, overwrite: bool = False) -> None:
        self._overwrite = overwrite
        self._copies: dict[object, Any] = {}  # tied weights are one tensor under two names
        self._written: set[int] = set()
        self.size = 0  # of its tensors, in bytes

    def of(self, state: Any, earlier: Any = None) -> Any:
        if state is None or isinstance(state, (int, float, str)):
            return state
        if is_tensor(state):
            return self._tensor(state.detach(), earlier)
        if isinstance(state, dict):
            twin = copy.copy(state)  # keeps a state_dict's version metadata
            for key, value in state.items():
                twin[key] = self.of(value, earlier.get(key) if isinstance(earlier, dict) else None)
            return twin
        if type(state) in (list, tuple):
            alike = type(earlier) is type(state) and len(earlier) == len(state)
            return type(state)(map(self.of, state, earlier if alike else [None] * len(state)))
        self.size += getattr(state, "nbytes", 0)
        return copy.deepcopy(state)

    def _tensor(self, tensor: Any, earlier: Any) -> Any:
        if not _is_plain(tensor):
            if type(tensor).__name__ in ("DTensor", "ShardedTensor"):
                raise TypeError(
                    "A sharded tensor can be saved only in a module, an optimizer or a dict that "
                    "run.epochs is given, and only as a DTensor."
                )
            return tensor.to("cpu", copy=True)
        key = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if key not in self._copies:
            self._copies[key] = self._copy(tensor, earlier)
            self.size += tensor.nbytes
        return self._copies[key]

    def _copy(self, tensor: Any, earlier: Any) -> Any:
        fits = is_tensor(earlier) and _is_plain(earlier) and not earlier.is_inference()
        fits = fits and (earlier.shape, earlier.dtype) == (tensor.shape, tensor.dtype)
        if fits and self._overwrite and earlier.data_ptr() not in self._written:
            self._written.add(earlier.data_ptr())
            return earlier.copy_(tensor)
        here = tensor.cpu()
        if fits and not self._overwrite and _same_bits(here, earlier):
            return earlier
        return here.clone() if tensor.is_cpu else here


def copied(state: Any) -> Any:
    return Snapshot().of(state)


def _is_plain(tensor: Any) -> bool:
    import torch

    odd = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not odd


def _same_bits(one: Any, other: Any) -> bool:
    """`==` has -0.0 equal to 0.0, and NaN unequal to itself."""
    import torch

    kind = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(one.element_size())
    return kind is not None and torch.equal(one.view(kind), other.view(kind))
