"""Masks the secrets in what a trial prints.

A trial's output goes straight to its log, so that a crash loses none of it. Secrets are then
overwritten in place with as many asterisks, which is safe beside processes that append.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from trialwatch._core.secrets import count_known, remember_the_environment, without_secrets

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
