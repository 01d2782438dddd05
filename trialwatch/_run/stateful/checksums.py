"""Tells cheaply whether a tensor or an array has changed."""

import sys
import zlib
from typing import Any

import numpy as np

# Data may be far too large to read at each checkpoint, so of a large one only some values are read.
# An epoch's training or shuffling changes most of what it touches; flags and counts may be sparse.
MOST_FLOATS, MOST_OTHERS = 1 << 16, 1 << 24


def is_plain_tensor(thing: Any) -> bool:
    """Whether it is a dense tensor or parameter, with all of its values on this rank."""
    torch = sys.modules.get("torch")
    if torch is None or type(thing) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_odd = thing.is_meta or thing.is_quantized or thing.is_nested
    return not is_odd and thing.layout == torch.strided


def checksum_of_array(array: np.ndarray) -> int:
    stride = _stride(array.size, is_float=array.dtype.kind == "f")
    return zlib.crc32(array.tobytes() if stride == 1 else array.flat[::stride].tobytes())


def checksum_of_tensor(tensor: Any) -> int:
    torch = sys.modules["torch"]
    tensor = tensor.detach()
    stride = _stride(tensor.numel(), tensor.is_floating_point())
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


def _stride(size: int, is_float: bool) -> int:
    return size // (MOST_FLOATS if is_float else MOST_OTHERS) | 1
