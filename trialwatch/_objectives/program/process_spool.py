"""A copy of a program's output that is made outside the worker, so a kill of that loses no line.

The program still writes to a pipe: given a file, `echo > /dev/stderr` would empty it.
"""

import fcntl
import os
import select
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from trialwatch._objectives.program.reading.parsing import PIECE, Line, Splitter

PATIENCE = 5.0  # seconds for a killed worker's program to end


class Relay:
    """Passes a stream on as `output`, and copies it to a file, which is locked until it ends."""

    def __init__(self, source: IO[bytes], path: Path) -> None:
        path.unlink(missing_ok=True)  # an earlier attempt may still write to that one
        with path.open("wb") as file:
            with suppress(OSError):  # not every file system has locks
                fcntl.flock(file, fcntl.LOCK_EX)
            # It is in no process tree, and ignores SIGPIPE, so it outlasts the worker.
            self._tee = subprocess.Popen(
                ["tee", "-a", path.absolute()],
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
                pass_fds=[file.fileno()],
                process_group=0,
                restore_signals=False,
            )
        assert self._tee.stdout is not None
        self._source, self.output = source, self._tee.stdout

    @property
    def is_finishing(self) -> bool:
        """Nothing can write to it any more, so the end of `output` is sure to come."""
        (poll := select.poll()).register(self._source, select.POLLHUP)
        return bool(poll.poll(0))

    def close(self) -> None:
        self._source.close()
        self._tee.kill()
        self._tee.wait()


def lines_left(path: Path, is_error: bool) -> Iterator[Line]:
    """The whole lines of an earlier attempt, once its program has ended."""
    splitter, end = Splitter(is_error), time.monotonic() + PATIENCE
    with suppress(FileNotFoundError), path.open("rb") as file:
        while _is_locked(file) and time.monotonic() < end:
            time.sleep(0.02)
        while piece := file.read(PIECE):
            yield from splitter.feed(piece)


def _is_locked(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
