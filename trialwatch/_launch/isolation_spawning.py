"""Lets what a script or a notebook defines reach DataLoader workers that are spawned.

It came here by value, so they cannot import it by its name.
"""

import sys
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle


def send_by_value() -> None:
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign]


def _reduce(pickler: object, thing: Any) -> Any:
    if isinstance(thing, (type, FunctionType)) and isinstance(module := thing.__module__, str):
        registered = module in cloudpickle.list_registry_pickle_by_value()
        if module == "__main__" or module not in sys.modules or registered:
            return _load, (cloudpickle.dumps(thing),)
    return NotImplemented


def _load(pickled: bytes) -> Any:
    send_by_value()  # its batches may hold such classes too
    return cloudpickle.loads(pickled)
