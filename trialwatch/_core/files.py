"""The names of a trial's files, and how a file is replaced in one step."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from trialwatch._core.errors import DISK_NOTE, is_want_of_space
from trialwatch._core.secrets import without_secrets

PARAMS = "params.json"
HISTORY = "history.csv"
LOG = "output.log"
CHECKPOINT = "checkpoint.pt"
READINGS = "readings.jsonl"  # a program's rows, while its trial is unfinished
SPOOLS = ("stdout.spool", "stderr.spool")  # and its output, if it can resume
GIVEN_CONFIG = "given-config"  # + a suffix: a program's {config}
SECRET_CONFIG = "secret-config"  # likewise, if that holds a secret, and only while the program runs
BEST = "best.pt"
PARTIAL = ".partial"
NO_ROOM = 1 << 20  # bytes: a disk with less is full


@contextmanager
def replacing(
    path: Path,
    *,
    durable: bool = False,
    guard: Callable[[], None] | None = None,
    choose: Callable[[Path], Path] | None = None,
) -> Iterator[BinaryIO]:
    """Write a file so that readers see the old one or the whole new one.

    At the last moment, `guard` may raise to keep the old one, and `choose` may name another path.
    """
    partial = f"{path}.{os.urandom(4).hex()}{PARTIAL}"
    try:
        with open(partial, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if guard:
            guard()
        os.replace(partial, choose(path) if choose else path)
    except BaseException as error:
        Path(partial).unlink(missing_ok=True)
        blame_disk(error)
        raise


def blame_disk(error: BaseException, if_full: Path | None = None) -> None:
    """Mark a want of space as an outage: in a write of ours, or in any if this folder is full."""
    with suppress(OSError):
        if is_want_of_space(error) and (not if_full or shutil.disk_usage(if_full).free < NO_ROOM):
            error.add_note(DISK_NOTE)


def append_to_log(directory: Path, text: str) -> None:
    with suppress(OSError), (directory / LOG).open("ab") as log:
        log.write(without_secrets(text).encode(errors="replace"))
