"""A running program: its output, line by line, and the end of its whole tree."""

import fcntl
import os
import queue
import select
import selectors
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Generic, TypeVar

import psutil

from trialwatch._core.process_tree import ProcessTree
from trialwatch._objectives.program.reading.parsing import PIECE, Line, Splitter

# A copy of a program's output that is made outside the worker, so a kill of that loses no line.
#
# The program still writes to a pipe: given a file, `echo > /dev/stderr` would empty it.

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


GRACE = 2.0  # seconds from SIGTERM to SIGKILL; less than a worker has itself
STRAGGLERS = 0.5  # seconds for output that is still on its way when the program has ended
POLL = 0.1

Item = TypeVar("Item")


class RunningProgram(Generic[Item]):
    def __init__(
        self,
        words: list[str],
        folder: Path,
        environment: dict[str, str],
        keep: Callable[[bytes], object],
        foreground: bool = False,
        spools: Sequence[Path] = (),
    ) -> None:
        """In the `foreground` it has the terminal's input, for a debugger.

        `spools` are files for a copy of its standard output and error.
        """
        self._tree, self._keep = ProcessTree(), keep
        self._relays: dict[bool, Relay] = {}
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
            self._streams = selectors.DefaultSelector()
            self._splitters = [Splitter(is_error=True), Splitter(is_error=False)]
            for splitter in self._splitters:
                self._open(splitter, spools)
        except BaseException:
            self._tree.kill([])
            raise
        self._results: queue.SimpleQueue[list[Item] | BaseException | None] = queue.SimpleQueue()
        self._listener: threading.Thread | None = None
        self._ending = False
        self.is_heard_out = False  # it has ended, and `take` has given all

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def members(self) -> set[psutil.Process]:
        """The program, and all that it has started."""
        return self._tree.members([self._process])

    def listen(self, digest: Callable[[list[Line]], list[Item]]) -> None:
        """Hand its lines to `digest`, until it ends. `take` gives what that makes of them.

        That runs in a thread, so no line is lost to a signal, or waits in a pipe for the pruner.
        """
        self._listener = threading.Thread(target=self._listen, args=[digest], daemon=True)
        self._listener.start()

    def take(self, wait: float = POLL) -> list[Item]:
        """All that has been digested since the last call. It raises what `digest` has raised."""
        items: list[Item] = []
        with suppress(queue.Empty):
            while not self.is_heard_out:
                found = self._results.get(timeout=0 if items else wait)
                if isinstance(found, BaseException):
                    raise found
                self.is_heard_out = found is None
                items += found or ()
        return items

    def end(self, needs_longer: Callable[[], bool] = lambda: False) -> None:
        """Ask the whole tree to end, and kill it after `GRACE`, or when it no longer needs longer.

        The whole lines that it prints meanwhile are still digested.
        """
        if self._ending:
            return
        self._ending = True
        try:
            members = self.members()
            deadline = time.monotonic() + GRACE
            for member in members:
                with suppress(psutil.Error):
                    member.terminate()
                    member.resume()  # a stopped process acts on no signal
            while members := set(filter(_is_alive, members)):
                if time.monotonic() > deadline and not needs_longer():
                    break
                time.sleep(0.005)
        finally:
            self._tree.kill([self._process])
            if self._listener and self._listener.is_alive():
                self._listener.join()
            for key in list(self._streams.get_map().values()):
                self._close(key)
            self._streams.close()

    def _listen(self, digest: Callable[[list[Line]], list[Item]]) -> None:
        try:
            for lines in self._output():
                if found := digest(lines):
                    self._results.put(found)
        except BaseException as error:
            self._results.put(error)
        self._results.put(None)

    def _output(self) -> Iterator[list[Line]]:
        """What has come, and at least every `POLL` seconds."""
        while self.status is None:
            yield self._read()
        waited, pieces = 0.0, 0  # a child that it left may print for ever
        while self._streams.get_map() and waited < STRAGGLERS and pieces < 1000:
            started, lines = time.monotonic(), self._read()
            if not any(relay.is_finishing for relay in self._relays.values()):
                waited += time.monotonic() - started
            pieces += 1
            yield lines
        if self.status >= 0 and not self._ending:  # else a half line may be half a number
            yield [line for splitter in self._splitters for line in splitter.rest()]

    def _read(self) -> list[Line]:
        if not self._streams.get_map():
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(POLL)
            return []
        lines: list[Line] = []
        ready = [key for key, _ in self._streams.select(POLL)]
        if not ready:
            return [line for splitter in self._splitters for line in splitter.after_a_pause()]
        for key in sorted(ready, key=lambda key: not key.data.is_error):
            self._keep(piece := os.read(key.fd, PIECE))
            lines += key.data.feed(piece)
            if not piece:
                self._close(key)
        return lines

    def _open(self, splitter: Splitter, spools: Sequence[Path]) -> None:
        stream = self._process.stderr if splitter.is_error else self._process.stdout
        assert stream is not None
        if spools:
            self._relays[splitter.is_error] = relay = Relay(stream, spools[splitter.is_error])
            stream = relay.output
        self._streams.register(stream, selectors.EVENT_READ, splitter)

    def _close(self, key: selectors.SelectorKey) -> None:
        self._streams.unregister(key.fileobj).fileobj.close()  # type: ignore[union-attr]
        if relay := self._relays.pop(key.data.is_error, None):
            relay.close()


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
