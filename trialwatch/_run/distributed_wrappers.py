"""Looks through the wrappers that torch puts around a model."""

import sys
from typing import Any


def unwrapped(thing: Any) -> Any:
    """The model inside DistributedDataParallel, DataParallel and torch.compile."""
    if (torch := sys.modules.get("torch")) is None or not isinstance(thing, torch.nn.Module):
        return thing
    if isinstance(thing, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
        return unwrapped(thing.module)
    return thing if (compiled := getattr(thing, "_orig_mod", None)) is None else unwrapped(compiled)
