"""What a function's bytecode says of it. Bytecode is there even where the source is not."""

import dis
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple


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
