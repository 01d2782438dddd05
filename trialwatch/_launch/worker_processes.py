"""The processes that fill one worker's place: its ranks, and whatever they start."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from trialwatch._core.process_tree import ProcessTree
from trialwatch._launch.messages import Order
from trialwatch._launch.resources import free_port, rank_environment

_WORKER = (
    "import gc, sys; gc.set_threshold(100_000); "  # collecting takes a quarter of torch's import
    "sys.path[:] = sys.argv[2:]; del sys.argv[2:]; "
    "from trialwatch._launch.worker import main; main(int(sys.argv.pop()))"
)


class WorkerProcesses:
    def __init__(self, environment: dict[str, str], ranks: int) -> None:
        self._tree = ProcessTree()
        self._scratch = tempfile.TemporaryDirectory(prefix="trialwatch-") if ranks > 1 else None
        self._output, output = os.pipe()
        os.set_blocking(self._output, False)
        self._half_line = b""
        self._processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Connection] = []
        port = free_port() if ranks > 1 else 0
        for rank in range(ranks):
            own = environment | self._tree.mark
            if self._scratch:
                own |= rank_environment(rank, ranks, Path(self._scratch.name), port)
            self._start(own, output)
        os.close(output)

    def _start(self, environment: dict[str, str], output: int) -> None:
        ours, theirs = Pipe()
        paths = [os.path.abspath(path) for path in sys.path]
        process = subprocess.Popen(
            [sys.executable, "-c", _WORKER, str(theirs.fileno()), *paths],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            pass_fds=[theirs.fileno()],
            process_group=self._tree.group,
        )
        theirs.close()
        self._processes.append(process)
        self._channels.append(ours)

    def tell(self, message: Any, everyone: bool = True) -> None:
        for channel in self._channels if everyone else self._channels[:1]:
            with suppress(OSError):
                channel.send(message)

    def waitables(self) -> list[Any]:
        return [c for c in self._channels if not c.closed] + (
            [self._output] if self._output else []
        )

    def messages(self) -> Iterator[tuple[int, Any]]:
        """What has arrived, with each sender's rank."""
        for rank, channel in enumerate(self._channels):
            while not channel.closed and channel.poll():
                try:
                    yield rank, channel.recv()
                except (EOFError, OSError):
                    channel.close()

    def printed(self) -> str:
        """The whole lines that were printed outside any trial."""
        with suppress(BlockingIOError):
            if self._output and (chunk := os.read(self._output, 1 << 16)):
                lines, end, self._half_line = (self._half_line + chunk).rpartition(b"\n")
                return (lines + end).decode(errors="replace")
            if self._output:
                os.close(self._output)
                self._output = 0
        return ""

    def exit_codes(self) -> list[int | None]:
        return [process.poll() for process in self._processes]

    def ask_to_stop(self) -> None:
        self.tell(Order.STOP)
        for process in self._processes:
            process.terminate()

    def kill(self) -> None:
        self._tree.kill(self._processes)
        for channel in self._channels:
            channel.close()
        if self._output:
            os.close(self._output)
            self._output = 0
        if self._scratch:
            self._scratch.cleanup()
