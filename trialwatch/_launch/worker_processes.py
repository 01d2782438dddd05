"""Starts the processes of one worker, talks to them, and kills them.

A worker has one process for each rank, each with its own pipe for messages. All share one more pipe
for what they print outside any trial. They, and whatever they start, belong to one `ProcessTree`,
so none outlives the supervisor.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from trialwatch._core.process_tree import ProcessTree
from trialwatch._launch.messages import FromWorker, Order, ToWorker
from trialwatch._launch.resources import free_port, rank_environment

READ_BYTES = 1 << 16  # all that a pipe holds on Linux

# Run as `python -c _BOOTSTRAP DESCRIPTOR PATH...`. It leaves the objective no arguments to parse.
_BOOTSTRAP = (
    "import gc, sys; gc.set_threshold(100_000); "  # collecting takes a quarter of torch's import
    "sys.path[:] = sys.argv[2:]; del sys.argv[2:]; "
    "from trialwatch._launch.worker import main; main(int(sys.argv.pop()))"
)


def start_process(
    environment: dict[str, str], channel: Connection, output: int, process_group: int
) -> subprocess.Popen[bytes]:
    """Start a new interpreter, with this one's `sys.path`, that runs `worker.main` on `channel`."""
    paths = [os.path.abspath(path) for path in sys.path]
    return subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP, str(channel.fileno()), *paths],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env=environment,
        pass_fds=[channel.fileno()],
        process_group=process_group,
    )


class WorkerProcesses:
    """The ranks of one worker, as children of this process. They start when this is created."""

    def __init__(self, environment: dict[str, str], ranks: int) -> None:
        self._tree = ProcessTree()
        self._rendezvous_folder: tempfile.TemporaryDirectory[str] | None = None
        self._processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Connection] = []

        read_end, write_end = os.pipe()
        os.set_blocking(read_end, False)
        self._output: int | None = read_end  # None once it is closed
        self._unfinished_line = b""

        for own_environment in self._rank_environments(environment | self._tree.mark, ranks):
            ours, theirs = Pipe()
            process = start_process(own_environment, theirs, write_end, self._tree.group)
            theirs.close()
            self._processes.append(process)
            self._channels.append(ours)
        os.close(write_end)

    def send(self, message: ToWorker) -> None:
        """Send a message to every rank."""
        for channel in self._channels:
            _send(channel, message)

    def send_to_rank_0(self, message: ToWorker) -> None:
        _send(self._channels[0], message)

    def open_pipes(self) -> list[Connection | int]:
        """What to give `multiprocessing.connection.wait`, to wake when the worker has news."""
        pipes: list[Connection | int] = [pipe for pipe in self._channels if not pipe.closed]
        if self._output is not None:
            pipes.append(self._output)
        return pipes

    def receive(self) -> Iterator[tuple[int, FromWorker]]:
        """Yield each message that has arrived, after the rank that sent it. It never blocks."""
        for rank, channel in enumerate(self._channels):
            while not channel.closed and channel.poll():
                try:
                    yield rank, channel.recv()
                except (EOFError, OSError):
                    channel.close()

    def read_output(self) -> str:
        """Return the whole lines that have been printed outside any trial since the last call."""
        if self._output is None:
            return ""
        try:
            chunk = os.read(self._output, READ_BYTES)
        except BlockingIOError:
            return ""
        if not chunk:  # every process has closed its end
            self._close_output()
            return ""
        lines, newline, self._unfinished_line = (self._unfinished_line + chunk).rpartition(b"\n")
        return (lines + newline).decode(errors="replace")

    def exit_codes(self) -> list[int | None]:
        """The exit code of each rank, or None while it runs."""
        return [process.poll() for process in self._processes]

    def terminate(self) -> None:
        """Ask every rank to stop, by an order and by SIGTERM."""
        self.send(Order.INTERRUPT)
        for process in self._processes:
            process.terminate()

    def kill(self) -> None:
        """Kill the ranks and all that they have started, and close the pipes."""
        self._tree.kill(self._processes)
        for channel in self._channels:
            channel.close()
        self._close_output()
        if self._rendezvous_folder is not None:
            self._rendezvous_folder.cleanup()

    def _rank_environments(self, shared: dict[str, str], ranks: int) -> list[dict[str, str]]:
        """The environment of each rank. Several ranks get a folder in which to find each other."""
        if ranks == 1:
            return [shared]
        self._rendezvous_folder = tempfile.TemporaryDirectory(prefix="trialwatch-")
        folder = Path(self._rendezvous_folder.name)
        port = free_port()
        return [shared | rank_environment(rank, ranks, folder, port) for rank in range(ranks)]

    def _close_output(self) -> None:
        if self._output is not None:
            os.close(self._output)
            self._output = None


def _send(channel: Connection, message: ToWorker) -> None:
    with suppress(OSError):  # the process has died, which its exit code will show
        channel.send(message)
