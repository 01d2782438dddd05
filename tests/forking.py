"""Starts launches and workers by forking a server that has imported torch and trialwatch.

A new interpreter spends seconds on those imports, and a fork spends none. What is forked is still a
real process, with its own pid, environment, signals and exit code, in which the real `main` runs.
But it is no child of whoever asked for it, and torch is loaded in it from the start. A test that
depends on either uses the `project` fixture, and not `forked`.

    python forking.py SOCKET                serve, until standard input closes
    python forking.py -m trialwatch WORD…   a launch with a server of its own, as under torchrun
"""

import gc
import importlib
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

PRELOADED = (
    "torch",
    "torch._dynamo",  # any optimizer imports it
    "trialwatch._commands.main",
    "trialwatch._commands.run",
    "trialwatch._launch.worker",
)
LAUNCH = "import runpy; runpy.run_module('trialwatch', run_name='__main__')"
WORKER = "import sys; from trialwatch._launch.worker import main; main(int(sys.argv.pop()))"


class Forked:
    """As `subprocess.Popen` of `python -c CODE WORD…`, forked by the server at `address`.

    `descriptors` are its standard output and error, and any more, whose numbers it gets as words.
    """

    def __init__(self, address, code, words, descriptors, env, cwd, path=None, group=None):
        self.args, self.returncode = words, None
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(address)
            socket.send_fds(client, [b"."], descriptors)
            self._connection = Connection(client.detach())
        self._connection.send((code, list(map(str, words)), dict(env), str(cwd), path, group))
        self.pid = self._connection.recv()

    def poll(self, timeout=0):
        if self.returncode is None and self._connection.poll(timeout):
            self.returncode = self._connection.recv()
            self._connection.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class Captured(Forked):
    """One whose output is kept for `communicate`."""

    def __init__(self, address, code, words, env, cwd):
        self._files = [tempfile.TemporaryFile("a+") for _ in range(2)]  # noqa: SIM115
        super().__init__(address, code, words, [file.fileno() for file in self._files], env, cwd)

    def communicate(self, timeout=None):
        self.wait(timeout)
        for file in self._files:
            file.seek(0)
        return [file.read() for file in self._files]


def fork_worker(address, environment, channel, output, process_group):
    """In place of `worker_processes.start_process`."""
    descriptors = [output, output, channel.fileno()]
    path = [os.path.abspath(folder) for folder in sys.path]
    return Forked(address, WORKER, [], descriptors, environment, os.getcwd(), path, process_group)


def prepare_to_serve(address):
    """Import what takes long, make launches fork their workers, and return a listening socket."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen()
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    sys.modules["trialwatch._launch.worker_processes"].start_process = partial(fork_worker, address)
    return listener


def serve(listener, lifeline):
    """Fork a process for each client, until the other end of the pipe `lifeline` closes."""
    while True:
        readable, _, _ = select.select([listener, lifeline], [], [])
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if lifeline in readable:
            os._exit(0)
        client, _ = listener.accept()
        if not os.fork():
            try:
                listener.close()
                run_and_report(client)
            finally:
                os._exit(0)
        client.close()


def run_and_report(client):
    """Fork the process that the client asks for, and send the client its exit code."""
    _, descriptors, _, _ = socket.recv_fds(client, 1, 3)
    connection = Connection(client.detach())
    request = connection.recv()
    if not (pid := os.fork()):
        become(connection, descriptors, *request)
    for descriptor in descriptors:
        os.close(descriptor)
    connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def become(connection, descriptors, code, words, env, cwd, path, group):
    out, err, *others = descriptors
    for descriptor, standard in ((os.open(os.devnull, os.O_RDONLY), 0), (out, 1), (err, 2)):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    # The server's own streams remember what kind of file they were opened on.
    sys.stdout, sys.stderr = (open(n, "w", buffering=1, closefd=False) for n in (1, 2))  # noqa: SIM115
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.argv = ["-c", *words, *map(str, others)]
    sys.path[:] = path or [cwd, *sys.path[1:]]
    if group:
        os.setpgid(0, group)
    connection.send(os.getpid())
    connection.close()

    status = 0
    try:
        exec(code, {})
    except SystemExit as leaving:
        status = leaving.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def launch_with_own_server(words):
    """Its workers must be in its session and its network namespace. LAUNCH_PID names it to them."""
    os.environ["LAUNCH_PID"] = str(os.getpid())
    listener = prepare_to_serve(f"forking-{os.getpid()}.socket")
    lifeline, held = os.pipe()
    if not os.fork():
        os.close(held)
        serve(listener, lifeline)
    listener.close()
    sys.argv[1:] = words
    runpy.run_module("trialwatch", run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "-m":
        launch_with_own_server(sys.argv[3:])
    else:
        serve(prepare_to_serve(sys.argv[1]), sys.stdin)
