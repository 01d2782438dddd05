"""The names of a trial's files, and how a file is replaced in one step."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARAMS = "params.json"
HISTORY = "history.csv"
LOG = "output.log"
CHECKPOINT = "checkpoint.pt"
BEST = "best.pt"
PARTIAL = ".partial"


@contextmanager
def replacing(
    path: Path, *, durable: bool = False, guard: Callable[[], None] | None = None
) -> Iterator[BinaryIO]:
    """Readers see the old file or the whole new one. `guard` may raise to keep the old."""
    partial = f"{path}.{os.urandom(4).hex()}{PARTIAL}"
    try:
        with open(partial, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if guard:
            guard()
        os.replace(partial, path)
    except BaseException:
        Path(partial).unlink(missing_ok=True)
        raise


def last_lines(path: Path, most: int = 40) -> str:
    """The end of a log, or nothing if there is no such file."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 16_384))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-most:])
    except OSError:
        return ""


def append_to_log(directory: Path, text: str) -> None:
    with suppress(OSError), (directory / LOG).open("ab") as log:
        log.write(text.encode(errors="replace"))
