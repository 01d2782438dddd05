"""A running program: its output, line by line, and the end of its whole tree."""

import os
import queue
import re
import selectors
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from trialwatch._process_tree import ProcessTree
from trialwatch._text import without_colours

GRACE = 2.0  # seconds from SIGTERM to SIGKILL; less than a worker has itself
STRAGGLERS = 0.5  # seconds for output that is still on its way when the program has ended
POLL, LONGEST_LINE = 0.1, 1 << 16
_LINE = re.compile(r"([^\r\n]*+)(\r*+\n|\r++|\Z)")

Item = TypeVar("Item")


class Line(NamedTuple):
    text: str
    is_error: bool  # it came on standard error
    redrawn: bool  # it may be drawn again, as a progress bar is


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
        self._results: queue.Queue[Any] = queue.Queue(16)
        self._listener: threading.Thread | None = None
        self._ending = self._moves_up = False
        self._after_return = {False: False, True: False}

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def digested(self, digest: Callable[[list[Line]], list[Item]]) -> Iterator[list[Item]]:
        """What `digest` makes of its output, until it ends.

        That runs in a thread, so no line is lost to a signal, or waits in a pipe for the pruner.
        """
        self._listener = threading.Thread(target=self._listen, args=[digest], daemon=True)
        self._listener.start()
        while (found := self._results.get()) is not None:
            if isinstance(found, BaseException):
                raise found
            yield found

    def end(self) -> None:
        """The whole lines that it prints meanwhile are still digested."""
        self._ending = True
        try:
            members, end = self._tree.members([self._process]), time.monotonic() + GRACE
            for member in members:
                with suppress(psutil.Error):
                    member.terminate()
            while (members := set(filter(_is_alive, members))) and time.monotonic() < end:
                time.sleep(0.005)
        finally:
            self._tree.kill([self._process])
            if self._listener and self._listener.is_alive():
                self._listener.join()
            for key in list(self._streams.get_map().values()):
                self._close(key)
            self._streams.close()

    def _listen(self, digest: Callable[[list[Line]], list[Any]]) -> None:
        try:
            for lines in self._output():
                if found := digest(lines):
                    self._hand_over(found)
        except BaseException as error:
            self._hand_over(error)
        self._hand_over(None)

    def _hand_over(self, found: Any) -> None:
        while not self._ending:
            with suppress(queue.Full):
                return self._results.put(found, timeout=POLL)

    def _output(self) -> Iterator[list[Line]]:
        """What has come, and at least every `POLL` seconds."""
        while self.status is None:
            yield self._read()
        waited, pieces = 0.0, 0  # a child that it left may print for ever
        while self._streams.get_map() and waited < STRAGGLERS and pieces < 1000:
            started, lines = time.monotonic(), self._read()
            waited, pieces = waited + time.monotonic() - started, pieces + 1
            yield lines
        if self.status >= 0 and not self._ending:  # else a half line may be half a number
            yield [
                line
                for is_error in (True, False)
                for line in self._lines(self._half_lines[is_error], is_error)
            ]

    def _read(self) -> list[Line]:
        if not self._streams.get_map():
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(POLL)
            return []
        lines = []
        for key, _ in sorted(self._streams.select(POLL), key=lambda ready: -ready[0].data):
            self._keep(piece := os.read(key.fd, LONGEST_LINE))
            text = self._half_lines[key.data] + piece
            cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
            if not piece:
                self._close(key)
            elif len(text) - cut > LONGEST_LINE:
                cut = text.rfind(b" ", -200, -100) + 1 or len(text)
            self._half_lines[key.data] = text[cut:]
            if self._after_return[key.data] and text.startswith(b"\n"):  # \r\n came in two pieces
                lines.append(Line("", key.data, False))
            self._after_return[key.data] = text.endswith(b"\r")
            start = 0
            if not self._moves_up and (up := text.find(b"\x1b[A", 0, cut)) >= 0:
                lines += self._lines(text[: (start := up)], key.data)
                self._moves_up = True
            lines += self._lines(text[start:cut], key.data)
        return lines

    def _lines(self, text: bytes, is_error: bool) -> list[Line]:
        """Nested bars leave a line by \\n, and come back up to it."""
        return [
            Line(line, is_error, end.endswith("\r") or (self._moves_up and "%|" in line))
            for line, end in _LINE.findall(without_colours(text.decode(errors="replace")))
            if line
        ]

    def _close(self, key: selectors.SelectorKey) -> None:
        self._streams.unregister(key.fileobj).fileobj.close()  # type: ignore[union-attr]


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
