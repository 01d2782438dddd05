"""Notices a loop whose rows are the folds of a cross-validation, and not the epochs of one model.

The numbers cannot tell the two apart, so this goes by the names in the user's code.
"""

import re
from functools import lru_cache
from numbers import Integral
from types import CodeType, FrameType
from typing import Any

import numpy as np

from trialwatch._run.introspection.bytecode import words_on_its_line
from trialwatch._run.introspection.frames import read_locals, user_frames
from trialwatch._secrets.names import in_snake_case

_FOLDS = re.compile(r"(^|_)(k|n|num)?folds?(_|$)|^(n_|num_)?splits$|^(s?kf|cv)$")
_HELD_OUT = re.compile(r"(^|_)(val|valid|test)_(idx|ind|index|indices|ids)$")
_FITTED = re.compile(r"(^|_)(tr|trn|train)_(idx|ind|index|indices|ids)$")


class Folds:
    def __init__(self, package: str) -> None:
        self._package = package
        self._frames: list[FrameType] | None = None  # those with a variable worth watching
        self._before: dict[str, Any] = {}
        self.are_the_rows = False

    def begin_loop(self) -> None:
        """A loop of its own for each fold is another matter: its rows are a curve."""
        self._frames, self._before = None, {}

    def look(self, in_run_epochs: bool) -> None:
        """Call this whenever a row with the study's metric closes."""
        if self._frames is None:
            frames = user_frames(self._package)
            self._frames = [frame for frame in frames if _telling_names(frame.f_code)]
            if in_run_epochs and frames:
                self.are_the_rows |= _is_a_loop_over_folds(frames[0])
        if self._frames:
            now = {name: value for frame in self._frames for name, value in _telling(frame).items()}
            self.are_the_rows |= _is_another_fold(self._before, now)
            self._before = now


def _is_a_loop_over_folds(frame: FrameType) -> bool:
    """As in `for fold in run.epochs(5)` or `for i in run.epochs(len(folds))`."""
    words = [in_snake_case(word) for word in words_on_its_line(frame) - {"epochs"}]
    is_plain_loop = "epochs" in words_on_its_line(frame)
    return is_plain_loop and any(map(_FOLDS.search, words)) and "epoch" not in " ".join(words)


def _is_another_fold(before: dict[str, Any], now: dict[str, Any]) -> bool:
    """A fold's number has changed, or both the fitted and the held-out indices have."""
    changed = [n for n in before.keys() & now.keys() if not np.array_equal(before[n], now[n])]
    if any(_FOLDS.search(name) and isinstance(now[name], Integral) for name in changed):
        return True
    arrays = [name for name in changed if isinstance(now[name], np.ndarray)]
    return any(map(_HELD_OUT.search, arrays)) and any(map(_FITTED.search, arrays))


def _telling(frame: FrameType) -> dict[str, Any]:
    variables = read_locals(frame)
    return {
        in_snake_case(name): variables[name]
        for name in _telling_names(frame.f_code)
        if issubclass(type(variables.get(name)), (int, np.integer, np.ndarray))
    }


@lru_cache(maxsize=256)
def _telling_names(code: CodeType) -> tuple[str, ...]:
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    patterns = (_FOLDS, _HELD_OUT, _FITTED)
    return tuple(n for n in names if any(p.search(in_snake_case(n)) for p in patterns))
