"""A running program: its output, line by line, and the end of its whole tree."""

import os
import re
import selectors
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from trialwatch._process_tree import ProcessTree
from trialwatch._text import without_colours

GRACE = 2.0  # seconds from SIGTERM to SIGKILL; less than a worker has itself
STRAGGLERS = 0.5  # seconds for output that is still on its way when the program has ended
POLL, LONGEST_LINE = 0.1, 1 << 16
_LINE = re.compile(r"([^\r\n]*+)(\r*+\n|\r++|\Z)")


class Line(NamedTuple):
    text: str
    is_error: bool  # it came on standard error
    redrawn: bool  # it ended with \r, as a progress bar does


class Process:
    def __init__(
        self,
        words: list[str],
        folder: Path,
        environment: dict[str, str],
        keep: Callable[[bytes], object],
        foreground: bool = False,
    ) -> None:
        """In the `foreground` it has the terminal's input, for a debugger."""
        self._tree, self._keep = ProcessTree(), keep
        try:
            self._process = subprocess.Popen(
                words,
                cwd=folder,
                env=environment | self._tree.mark,
                stdin=None if foreground else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=None if foreground else self._tree.group,
            )
        except BaseException:
            self._tree.kill([])
            raise
        self._streams = selectors.DefaultSelector()
        for stream, is_error in ((self._process.stdout, False), (self._process.stderr, True)):
            assert stream is not None
            self._streams.register(stream, selectors.EVENT_READ, is_error)
        self._half_lines = {False: b"", True: b""}

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def output(self) -> Iterator[list[Line]]:
        """What has come, and at least every `POLL` seconds, until it ends."""
        while self.status is None:
            yield self._read(POLL)
        waited, pieces = 0.0, 0  # a child that it left may print for ever
        while self._streams.get_map() and waited < STRAGGLERS and pieces < 1000:
            started, lines = time.monotonic(), self._read(POLL)
            waited, pieces = waited + time.monotonic() - started, pieces + 1
            yield lines

    def end(self, heard: Callable[[list[Line]], object]) -> None:
        """`heard` gets the whole lines that it prints meanwhile."""
        try:
            members, end = self._tree.members([self._process]), time.monotonic() + GRACE
            for member in members:
                with suppress(psutil.Error):
                    member.terminate()
            while members and time.monotonic() < end:
                members = set(filter(_is_alive, members))
                heard(self._read(0.005, whole=True))
        finally:
            self._tree.kill([self._process])
            for key in list(self._streams.get_map().values()):
                self._close(key)
            self._streams.close()

    def _read(self, seconds: float, whole: bool = False) -> list[Line]:
        if not self._streams.get_map():
            if whole:
                time.sleep(seconds)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            return []
        lines = []
        for key, _ in sorted(self._streams.select(seconds), key=lambda ready: -ready[0].data):
            self._keep(piece := os.read(key.fd, LONGEST_LINE))
            text = self._half_lines[key.data] + piece
            cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
            if not piece:
                cut = 0 if whole else len(text)
                self._close(key)
            elif len(text) - cut > LONGEST_LINE:
                cut = text.rfind(b" ", -200, -100) + 1 or len(text)
            self._half_lines[key.data] = text[cut:]
            found = _LINE.findall(without_colours(text[:cut].decode(errors="replace")))
            lines += [Line(line, key.data, end.endswith("\r")) for line, end in found if line]
        return lines

    def _close(self, key: selectors.SelectorKey) -> None:
        self._streams.unregister(key.fileobj).fileobj.close()  # type: ignore[union-attr]


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
