"""Copies of states, in main memory. No tensor is kept twice, and old buffers are used again."""

import copy
import sys
import threading
import zipfile
import zlib
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from trialwatch._core.files import atomic_write
from trialwatch._core.ownership import mark_as_ours, path_to_write
from trialwatch._run.metrics.rows import is_tensor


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


# One write at a time, beside the training.


class Background:
    def __init__(self) -> None:
        self._idle = threading.Event()
        self._idle.set()
        self._error: BaseException | None = None
        self.rested_at = 0.0  # when it has been idle for as long as its last write took

    @property
    def is_busy(self) -> bool:
        return not self._idle.is_set()

    def start(self, write: Callable[[], None]) -> None:
        waiting = [write]  # so that the thread holds nothing of a write that is done
        idle = threading.Event()

        def work() -> None:
            started = perf_counter()
            try:
                waiting.pop()()
            except BaseException as error:
                self._error = error
            self.rested_at = 2 * perf_counter() - started
            idle.set()

        threading.Thread(target=work, name="trialwatch-checkpoint", daemon=True).start()
        self._idle = idle  # only now: an interruption before this leaves nothing to wait for

    def wait(self) -> None:
        self._idle.wait()

    def check(self) -> None:
        """Raise what a write has raised, once."""
        error, self._error = self._error, None
        if error is not None:
            raise error


# Files that `torch.load(weights_only=True)` opens, which may hold arrays, paths and deques.

_TAG = "trialwatch:type"
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, complex})


class Unsavable(TypeError):
    """A state holds an object that only an unsafe load could bring back."""


def as_savable(content: Any) -> Any:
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


def save_file(content: Any, path: Path, guard: Callable[[], None]) -> None:
    import torch

    with atomic_write(path, durable=True, guard=guard, choose=path_to_write) as file:
        torch.save(content, file)
        mark_as_ours(file)


def load_file(path: Path) -> Any:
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


# Tells cheaply whether a tensor or an array has changed.

# Data may be far too large to read at each checkpoint, so of a large one only some values are read.
# Training changes most of a parameter, while flags and counts may change in very few places.
MOST_WEIGHTS, MOST_FLOATS, MOST_OTHERS = 1 << 16, 1 << 20, 1 << 24


def is_plain_tensor(thing: Any) -> bool:
    """Whether it is a dense tensor or parameter, with all of its values on this rank."""
    torch = sys.modules.get("torch")
    if torch is None or type(thing) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_odd = thing.is_meta or thing.is_quantized or thing.is_nested
    return not is_odd and thing.layout == torch.strided


def checksum_of_array(array: np.ndarray) -> int:
    stride = _stride(array.size, MOST_FLOATS if array.dtype.kind == "f" else MOST_OTHERS)
    return zlib.crc32(array.tobytes() if stride == 1 else array.flat[::stride].tobytes())


def checksum_of_tensor(tensor: Any) -> int:
    torch = sys.modules["torch"]
    most = MOST_FLOATS if tensor.is_floating_point() else MOST_OTHERS
    stride = _stride(tensor.numel(), MOST_WEIGHTS if type(tensor) is torch.nn.Parameter else most)
    tensor = tensor.detach()
    if stride > 1:
        tensor = tensor.take(torch.arange(0, tensor.numel(), stride, device=tensor.device))
    if tensor.dtype not in (torch.float32, torch.int64):  # NumPy lacks some, such as bfloat16
        tensor = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
        tensor = tensor.view(torch.uint8)
    return zlib.crc32(tensor.numpy(force=True).tobytes())


def checksums_of_last_parameters(model: Any) -> tuple[int, ...]:
    """Of the last two that train. They change with every step."""
    parameters = list(model.parameters()) if hasattr(model, "named_parameters") else []
    parameters = ([each for each in parameters if each.requires_grad] or parameters)[-2:]
    return tuple(map(checksum_of_tensor, filter(is_plain_tensor, parameters)))


def _stride(size: int, most: int) -> int:
    return size // most | 1  # odd, so that it does not stay in one column
