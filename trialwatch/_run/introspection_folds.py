"""Notices a loop whose rows are the folds of a cross-validation, and not the epochs of one model.

The numbers cannot tell the two apart, so this goes by the user's code.
"""

import re
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import numpy as np

from trialwatch._core.names import in_snake_case
from trialwatch._run.introspection import read_locals, user_frames
from trialwatch._run.introspection_bytecode import loop_variable, words_on_its_line

_FOLDS = re.compile(r"(^|_)(k|n|num)?folds?(_|$)|^(n_|num_)?splits$|^(s?kf|cv)$")
_SPLITTER = re.compile(r"\w*(KFold|ShuffleSplit|SeriesSplit|Leave\w+Out)|s?kf|k_?fold|cv|splitter")


class Folds:
    def __init__(self, package: str) -> None:
        self._package = package
        self._frames: list[FrameType] | None = None  # those with a name that speaks of folds
        self._before: dict[str, Any] = {}
        self.are_the_rows = False

    def begin_loop(self) -> None:
        """A loop of its own for each fold is another matter: its rows are a curve."""
        self._frames, self._before = None, {}

    def look(self, has_one_model: bool) -> None:
        """Call this whenever a row with the study's metric closes.

        In a loop that has named its model, only a variable that counts folds is believed.
        """
        if self._frames is None:
            frames = user_frames(self._package)
            self._frames = [frame for frame in frames if _speaks_of_folds(frame.f_code)]
            if self._frames and frames[0] is self._frames[0]:
                self.are_the_rows |= _is_a_loop_over_folds(frames[0], has_one_model)
        if self._frames:
            now = {name: value for frame in self._frames for name, value in _telling(frame).items()}
            changed = [
                name
                for name in self._before.keys() & now.keys()
                if not np.array_equal(self._before[name], now[name])
            ]
            indices = [name for name in changed if type(now[name]) is np.ndarray]
            is_another_split = len(indices) >= 2 and not has_one_model
            self.are_the_rows |= is_another_split or len(changed) > len(indices)
            self._before = now


def _is_a_loop_over_folds(frame: FrameType, has_one_model: bool) -> bool:
    """As in `for fold in run.epochs(5)` or `for i in run.epochs(len(folds))`."""
    if _FOLDS.search(in_snake_case(loop_variable(frame))):
        return True
    words = words_on_its_line(frame)
    others = [in_snake_case(word) for word in words - {"epochs"}]
    is_plain_loop = "epochs" in words and "epoch" not in " ".join(others) and not has_one_model
    return is_plain_loop and any(_FOLDS.search(word) and word.endswith("s") for word in others)


def _telling(frame: FrameType) -> dict[str, Any]:
    """A frame's number of a fold, and the arrays of indices that a splitter may have given it."""
    has_a_splitter = "split" in frame.f_code.co_names
    found = {}
    for name, value in read_locals(frame).items():
        is_a_count = issubclass(type(value), (int, np.integer)) and _FOLDS.search(
            in_snake_case(name)
        )
        is_indices = type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind == "i"
        if is_a_count or (is_indices and has_a_splitter):
            found[name] = value
    return found


@lru_cache(maxsize=256)
def _speaks_of_folds(code: CodeType) -> bool:
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars, *code.co_names)
    return any(_FOLDS.search(in_snake_case(name)) or _SPLITTER.fullmatch(name) for name in names)
