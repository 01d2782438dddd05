"""The names of a trial's files, and how a file is replaced in one step."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from trialwatch._core.errors import DISK_NOTE, is_disk_full
from trialwatch._core.libraries import PACKAGE_FOLDER
from trialwatch._core.secrets import without_secrets
from trialwatch._core.text import counted, printable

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
def atomic_write(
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
        if is_disk_full(error) and (not if_full or shutil.disk_usage(if_full).free < NO_ROOM):
            error.add_note(DISK_NOTE)


def append_to_log(directory: Path, text: str) -> None:
    with suppress(OSError), (directory / LOG).open("ab") as log:
        log.write(without_secrets(text).encode(errors="replace"))


# What matters of a failed trial's log.

MOST_READ = 1 << 22  # bytes, from the end
_STARTS = ("Traceback (most recent call last)", "Fatal Python error")
_FRAME = re.compile(r'\s+File "(.*)", line \d+')
_LIBRARY = re.compile(rf"(site|dist)-packages|/lib/python|^<|^{re.escape(PACKAGE_FOLDER)}/")


def log_excerpt(directory: Path, most: int = 1800) -> str:
    """Its last traceback in about `most` characters, with the user's frames and the message."""
    lines = last_lines(directory / LOG)
    starts = [at for at, line in enumerate(lines) if line.startswith(_STARTS)]
    start = starts[-1] if starts else 0
    shown, room = dict[int, str](), most - 100
    for at in _by_importance(lines, start):
        line = printable(without_secrets(lines[at])[:1000].expandtabs(4))
        line = line if len(line) <= most // 9 else f"{line[: most // 9]}…"
        apart = not shown.keys() & {at - 1, at + 1}  # so it brings a mark of what is left out
        if (room := room - len(line) - 1 - 24 * apart) < 0:
            break
        shown[at] = line
    parts, expected = [], 0
    for at in sorted(shown):
        parts += [f"[… {counted(at - expected, 'line')} …]"] * (at > expected) + [shown[at]]
        expected = at + 1
    if len(shown) < len(lines) or any(line.endswith("…") for line in shown.values()):
        parts.append(
            printable(f"[The whole log is {directory.parent.name}/{directory.name}/{LOG}]")
        )
    return "\n".join(parts)


def _by_importance(lines: list[str], start: int) -> list[int]:
    frames = {at: m[1] for at in range(start, len(lines)) if (m := _FRAME.match(lines[at]))}
    theirs = [at for at, file in frames.items() if not _LIBRARY.search(file)]
    after = range(min(frames, default=len(lines)), len(lines))
    message = next((at for at in after if not lines[at].startswith(" ")), len(lines) - 1)
    first = [message, *(at + i for at in theirs[-1:] + theirs[:1] for i in (0, 1)), start]
    then = [len(lines) - 1, message + 1, message + 2]
    then += [at + i for at in theirs[:-5:-1] for i in (0, 1)]
    rest = range(len(lines) - 1, max(0, len(lines) - 200) - 1, -1)
    return [at for at in dict.fromkeys([*first, *then, *rest]) if 0 <= at < len(lines)]


def last_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - MOST_READ))
            return file.read().decode(errors="replace").splitlines()
    except OSError:
        return []
