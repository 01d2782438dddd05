"""Masks the secrets in nested data: parameters, settings, attributes and command lines.

masked({"db": {"password": "x"}, "args": ["--token", "abcdef"]})
# {"db": {"password": "***"}, "args": ["--token", "***"]}
"""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

from trialwatch._core.names import in_snake_case
from trialwatch._core.secrets import (
    MASK,
    Meaning,
    count_known,
    is_secret,
    meaning_of,
    remember,
    remember_the_environment,
    without_secrets,
)

Mask = Callable[[str], str]

_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")
_WORD_WITH_A_VALUE = re.compile(r"([-+]*[\w.-]+)=(.*)", re.DOTALL)
_FORMS = ("value", "choices")  # in the long form of a parameter, these hold the parameter's values


def masked(value: Any, name: str = "") -> Any:
    """A copy with each secret masked. `name` is the name that the value stands under."""
    return _replaced(value, name, lambda secret: MASK)


def remember_secrets(value: Any, name: str = "") -> None:
    """From now on, mask the secrets that this value holds wherever they stand, as in an error."""

    def note(secret: str) -> str:
        remember(secret)
        return secret

    _replaced(value, name, note)


@lru_cache(maxsize=4096)
def name_within(outer: str, key: object) -> str:
    """The name that an entry of a mapping stands under, where the mapping's name is `outer`."""
    holds_secrets = in_snake_case(outer).endswith(("secrets", "credentials"))
    if key in _FORMS or holds_secrets:
        return outer if meaning_of(str(key)) is not Meaning.PASSWORD else str(key)
    return f"{outer.rpartition('.')[2]}.{key}"  # `wandb: {key: …}` is `wandb.key`


def name_of_word(outer: str, before: object, word: str) -> str:
    """The name that an item of a list stands under: the option before it, or else the list's."""
    follows_an_option = isinstance(before, str) and _OPTION.fullmatch(before)
    return str(before) if follows_an_option and not word.startswith("--") else outer


def _replaced(value: Any, name: str, mask: Mask) -> Any:
    if type(value) is float:  # the common case, for every attribute of every epoch
        return value
    if isinstance(value, dict):
        if value.keys() == {"name", "value"}:  # as Kubernetes lists an environment
            name = str(value["name"])
        return {
            _replaced(key, "", mask): _replaced(inner, name_within(name, key), mask)
            for key, inner in value.items()
        }
    if type(value) in (list, tuple):
        pairs = zip([None, *value], value, strict=False)
        return type(value)(_replaced_item(item, before, name, mask) for before, item in pairs)
    if is_secret(name, value):
        return mask(str(value))
    return without_secrets(value, mask) if isinstance(value, str) else value


def _replaced_item(item: Any, before: Any, name: str, mask: Mask) -> Any:
    """A list may be a command line, in which a word is named by the option before it."""
    if not isinstance(item, str):
        return _replaced(item, name, mask)
    name = name_of_word(name, before, item)
    word = _WORD_WITH_A_VALUE.fullmatch(item)
    if word and not is_secret(name, item) and is_secret(word[1], word[2]):
        return f"{word[1]}={mask(word[2])}"
    return _replaced(item, name, mask)


# Masks the secrets in what a trial prints.
#
# A trial's output goes straight to its log, so that a crash loses none of it. Secrets are then
# overwritten in place with as many asterisks, which is safe beside processes that append.

PAUSE = 0.5  # seconds between two looks at a log that is being written
PIECE = 1 << 20  # bytes


def mask_file(path: Path, start: int = 0, growing: bool = False) -> int:
    """Mask the file from `start` on, and return the offset that was reached.

    In a file that is `growing`, a last line that has no end yet is left for the next call.
    """
    with suppress(OSError), path.open("r+b", buffering=0) as file:
        while piece := os.pread(file.fileno(), PIECE, start):
            is_full = len(piece) == PIECE
            whole_lines = piece[: max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1]
            if growing or is_full:
                piece = whole_lines or (piece if is_full else b"")
            if not piece:
                break
            text = piece.decode(errors="surrogateescape")
            if (clean := without_secrets(text, _asterisks)) != text:
                os.pwrite(file.fileno(), clean.encode(errors="surrogateescape"), start)
            start += len(piece)
    return start


@contextmanager
def masking(log: Path) -> Iterator[None]:
    """Mask the log while it is written, and once more at the end."""
    ended = threading.Event()
    reached, known = 0, count_known()

    def catch_up(growing: bool) -> None:
        nonlocal reached, known
        remember_the_environment()  # the trial may have loaded a .env file
        if count_known() != known:
            reached, known = 0, count_known()
        reached = mask_file(log, reached, growing)

    def watch() -> None:
        while not ended.wait(PAUSE):
            catch_up(growing=True)

    watcher = threading.Thread(target=watch, name="trialwatch-masking", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        catch_up(growing=False)


class MaskedStream:
    """Stands in for standard output or error, where a trial prints to the terminal."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(without_secrets(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _asterisks(secret: str) -> str:
    return "*" * len(secret.encode(errors="surrogateescape"))
