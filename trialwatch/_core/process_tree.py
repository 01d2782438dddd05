"""A process group that ends with its owner, however that dies."""

import os
import signal
import subprocess
from collections.abc import Iterable
from contextlib import suppress

import psutil

# Waits for its owner's end of a pipe to close. Then it kills all that have the mark in their
# environment, in whatever session, and its own group.
_GUARD = """trap '' INT TERM HUP; read line
for file in $(grep -ls "$0" /proc/[0-9]*/environ); do
  file=${file%/*}; kill -s KILL ${file##*/}
done
kill -s KILL 0"""


class ProcessTree:
    """Start processes with `process_group=tree.group`, and `tree.mark` in their environment."""

    def __init__(self) -> None:
        name = f"TRIALWATCH_TREE_{os.urandom(8).hex()}"
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.environ.get("PATH", os.defpath)},  # an outer tree must not kill it
            process_group=0,  # of its own, so that Ctrl-C reaches only the owner
        )
        self.group, self.mark = self._guard.pid, {name: "1"}

    def members(self, started: Iterable[subprocess.Popen[bytes]]) -> set[psutil.Process]:
        """Those in the group, those that were started, and their children in other groups."""
        found, own = set(), {process.pid for process in started if process.poll() is None}
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if pid != self.group and (pid in own or os.getpgid(pid) == self.group):
                    found.add(process := psutil.Process(pid))
                    found.update(process.children(recursive=True) if pid in own else ())
        return found

    def kill(self, started: list[subprocess.Popen[bytes]]) -> None:
        members = self.members(started)
        for process in started:
            process.kill()
        with suppress(subprocess.TimeoutExpired, ValueError):
            self._guard.communicate(b"\n", timeout=2)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.group, signal.SIGKILL)
        for member in members:
            with suppress(psutil.Error):
                member.kill()
        for process in (*started, self._guard):
            process.kill()
            process.wait()
