"""The frames of the user's functions that have led to the current call, and their variables."""

import ctypes
import dis
import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from trialwatch._core.libraries import is_library
from trialwatch._core.names import in_snake_case

# What a function's bytecode says of it. Bytecode is there even where the source is not.


@dataclass(frozen=True)
class FunctionFacts:
    """Of a training function, as far as they are known before it runs."""

    package: str = ""  # it counts as the user's own code, even where it is installed
    returns_a_value: bool = False
    has_an_epoch_variable: bool = False


class Assignment(NamedTuple):
    target: str | None  # None for a `return`
    words: frozenset[str]  # the names and texts in its expression


def facts_of(function: Any) -> FunctionFacts:
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    if code is None:
        return FunctionFacts(package, returns_a_value=True)
    has_epoch = "epoch" in (*code.co_varnames[code.co_argcount :], *code.co_cellvars)
    return FunctionFacts(package, _returns_a_value(code), has_epoch)


@lru_cache(maxsize=256)
def returned_words(code: CodeType) -> frozenset[str]:
    """The names and texts that go into what a function returns, directly or through a variable."""
    assignments = list(_assignments(code))
    words: set[str] = set()
    targets: set[str | None] = {None}
    while targets:
        found = {word for each in assignments if each.target in targets for word in each.words}
        targets = set(found - words)
        words |= found
    return frozenset(words)


@lru_cache(maxsize=256)
def keeps_its_locals(code: CodeType) -> bool:
    """Whether it has `config = locals()`. Reading its frame would change that very dict."""
    return any(each.words in ({"locals"}, {"vars"}) for each in _assignments(code))


@lru_cache(maxsize=1024)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that it uses, with those of the functions within it."""
    inner = (names_in(constant) for constant in code.co_consts if inspect.iscode(constant))
    return frozenset(code.co_names).union(*inner)


def words_on_its_line(frame: FrameType) -> frozenset[str]:
    """The names on the line that a frame is at."""
    return _words_on_line(frame.f_code, frame.f_lineno)


def is_unpacking_loop(frame: FrameType) -> bool:
    """Whether a frame is at the head of a loop like `for i, epoch in enumerate(…)`."""
    first = _start_of_the_loops_body(frame)
    return first is not None and first.opname == "UNPACK_SEQUENCE"


def loop_variable(frame: FrameType) -> str:
    """`fold`, for a frame that is at the head of `for fold in …`."""
    first = _start_of_the_loops_body(frame)
    return next(_words_in(first.argval), "") if first else ""


def _start_of_the_loops_body(frame: FrameType) -> dis.Instruction | None:
    instructions = _instructions(frame.f_code)
    at = max(index for index, each in enumerate(instructions) if each.offset <= frame.f_lasti)
    return instructions[at + 1] if instructions[at].opname == "FOR_ITER" else None


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


@lru_cache(maxsize=256)
def _returns_a_value(code: CodeType) -> bool:
    instructions = _instructions(code)
    for before, instruction in zip([instructions[0], *instructions], instructions, strict=False):
        source = instruction if instruction.opname == "RETURN_CONST" else before
        is_none = source.opname.endswith("_CONST") and source.argval is None
        if instruction.opname in ("RETURN_VALUE", "RETURN_CONST") and not is_none:
            return True
    return False


@lru_cache(maxsize=256)
def _words_on_line(code: CodeType, line: int) -> frozenset[str]:
    here = (
        each for each in _instructions(code) if each.positions and each.positions.lineno == line
    )
    return frozenset(word for each in here for word in _words_in(each.argval))


def _assignments(code: CodeType) -> Iterator[Assignment]:
    """Each store and each return, with what was loaded since the statement before it."""
    instructions = _instructions(code)
    loaded: set[str] = set()
    for instruction, following in zip(instructions, [*instructions[1:], None], strict=True):
        name, words = instruction.opname, list(_words_in(instruction.argval))
        # Leaving a loop or a `with` comes between a returned value and its return.
        ends_a_statement = name == "POP_TOP" and following and following.opname != "RETURN_VALUE"
        if name == "RETURN_VALUE":
            yield Assignment(None, frozenset(loaded))
            loaded = set()
        elif name.startswith("STORE_"):
            yield from (Assignment(target, frozenset(loaded)) for target in words[:1])
            loaded = set(words[1:])  # Python 3.13 joins a store and the next load
        elif ends_a_statement or name.startswith(("POP_JUMP", "JUMP_BACKWARD", "FOR_ITER")):
            loaded = set()
        elif name.startswith("LOAD_"):
            loaded.update(words)


def _words_in(argument: Any) -> Iterator[str]:
    if isinstance(argument, str):
        yield argument
    elif isinstance(argument, tuple):
        for part in argument:
            yield from _words_in(part)
    elif isinstance(argument, CodeType):  # a comprehension or a lambda
        yield from _words_in((*argument.co_names, *argument.co_freevars, *argument.co_consts))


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


# Notices a loop whose rows are the folds of a cross-validation, and not the epochs of one model.
#
# The numbers cannot tell the two apart, so this goes by the user's code.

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
