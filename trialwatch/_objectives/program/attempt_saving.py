"""Tells whether a program is saving, so that a trial which completes early keeps a whole model.

A program is saving while it has a file open for writing that it opened in its latest epoch or
since. A log is told apart by its name, or by having been open for longer.
"""

import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import psutil

BETWEEN_LOOKS = 0.05  # seconds, at least
SHARE_OF_LOOKING = 0.05  # of the time, at most
STALLED = 60.0  # seconds after which a file that no longer grows is not being saved

_A_LOG = re.compile(
    r"(\.(log|out|err|csv|tsv|jsonl|wandb)|tfevents[^/]*|(?<![a-z])logs?[^/]*\.txt)$"
)
_TEXT = re.compile(r"\.(txt|json)$")


@dataclass
class _OpenFile:
    size: int
    opened: float  # when it was first seen
    grew: float


class Saving:
    def __init__(self, members: Callable[[], Iterable[psutil.Process]]) -> None:
        self._members = members
        self._files: dict[tuple[str, int], _OpenFile] = {}  # by path and inode
        self._next_look = 0.0
        self.counts_text = True  # a model may be text, but so may a file that is written all along

    def keep_watch(self) -> None:
        """Call this often while the program runs, to learn which files stay open."""
        if time.monotonic() >= self._next_look:
            self._look()

    def is_saving(self, since: float) -> bool:
        """Whether it is writing a file that was first seen after that moment."""
        self._look()
        now = time.monotonic()
        return any(
            file.opened >= since and now - file.grew < STALLED for file in self._files.values()
        )

    def freeze_unless_saving(self, since: float) -> bool:
        """Stop the processes, so that no save can begin before they are signalled."""
        members = list(self._members())
        for member in members:
            with suppress(psutil.Error):
                member.suspend()
        if not self.is_saving(since):
            return True
        for member in members:
            with suppress(psutil.Error):
                member.resume()
        return False

    def _look(self) -> None:
        started, files = time.monotonic(), {}
        for path in self._open_for_writing():
            with suppress(OSError):
                status = os.stat(path)
                file = self._files.get((path, status.st_ino))
                if file is None or status.st_size < file.size:  # a smaller one is being saved anew
                    file = _OpenFile(status.st_size, started, started)
                elif status.st_size > file.size:
                    file = _OpenFile(status.st_size, file.opened, started)
                files[path, status.st_ino] = file
        self._files = files
        took = time.monotonic() - started
        self._next_look = started + max(BETWEEN_LOOKS, took / SHARE_OF_LOOKING)

    def _open_for_writing(self) -> set[str]:
        paths: set[str] = set()
        for member in self._members():
            with suppress(psutil.Error, OSError):
                # Only Linux tells the mode.
                paths |= {f.path for f in member.open_files() if getattr(f, "mode", "w") != "r"}
        paths = {path for path in paths if not _A_LOG.search(path)}
        if not self.counts_text:
            paths = {path for path in paths if not _TEXT.search(path)}
        return {path for path in paths if not path.startswith("/dev/shm/")}  # a loader's batches
