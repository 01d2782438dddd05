"""Tells cheaply whether a tensor or an array has changed."""

import sys
import zlib
from typing import Any

import numpy as np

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
