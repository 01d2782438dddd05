"""The frames of the user's functions that have led to the current call, and their variables."""

import ctypes
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from trialwatch._core.libraries import is_library
from trialwatch._run.introspection_bytecode import keeps_its_locals

_CALLS_THE_OBJECTIVE = "trialwatch._objectives."
_HAS_A_COPY = sys.version_info < (3, 13)  # before PEP 667, f_locals is a copy of the variables


def frames_of_the_trial() -> Iterator[FrameType]:
    """Every frame from the caller's out to the training function's, those of libraries too."""
    frame = inspect.currentframe()
    while frame is not None and not _is_the_caller(frame):
        yield frame
        frame = frame.f_back


def user_frames(package: str) -> list[FrameType]:
    """The innermost first. `package` is the user's too, even where it is installed."""
    return [
        frame
        for frame in frames_of_the_trial()
        if _module_of(frame).partition(".")[0] == package
        or not is_library(frame.f_code.co_filename)
    ]


def read_locals(frame: FrameType) -> dict[str, Any]:
    """A frame's variables. Those of a function that keeps its `locals()` are left unread."""
    if keeps_its_locals(frame.f_code):
        return {}
    variables = frame.f_locals
    found = dict(variables)
    _forget(frame, variables)
    return found


def write_local(frame: FrameType, name: str, value: Any) -> None:
    variables = frame.f_locals
    variables[name] = value
    if _HAS_A_COPY:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    _forget(frame, variables)


def _forget(frame: FrameType, variables: dict[str, Any]) -> None:
    """The frame's copy would keep a batch and its outputs alive for a whole epoch."""
    may_use_it = not {"locals", "vars"}.isdisjoint(frame.f_code.co_names)
    if _HAS_A_COPY and frame.f_code.co_flags & inspect.CO_OPTIMIZED and not may_use_it:
        variables.clear()


def _is_the_caller(frame: FrameType) -> bool:
    """Whether it is the frame of ours that called the training function."""
    return frame.f_code.co_name == "train" and _module_of(frame).startswith(_CALLS_THE_OBJECTIVE)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))
