"""Test hosts: network namespaces on a bridge of their own, with no way out."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress

from tests.support import needed


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


class Host:
    def __init__(self, network, number):
        self.name, self.address = f"{network}-{number}", f"10.77.0.{number}"
        self.hub, self.port = f"{network}-1", f"port{number}"
        self.prefix = ("ip", "netns", "exec", self.name)

    def cable(self, state):
        ip("-n", self.hub, "link", "set", self.port, state)

    def processes(self):
        """Only the test has started any here."""
        return [int(pid) for pid in ip("netns", "pids", self.name).split()]

    def kill(self):
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@contextmanager
def hosts(count):
    """The first holds the bridge."""
    needed(shutil.which("ip") and os.geteuid() == 0, "iproute2, with root's rights,")
    network, made = f"trialwatch-{os.urandom(3).hex()}", []
    try:
        for number in range(1, count + 1):
            host = Host(network, number)
            ip("netns", "add", host.name)
            made.append(host)
            if number == 1:
                ip("-n", host.name, "link", "add", "eth0", "type", "bridge")
            else:
                peer = ("peer", "name", "eth0", "netns", host.name)
                ip("-n", host.hub, "link", "add", host.port, "type", "veth", *peer)
                ip("-n", host.hub, "link", "set", host.port, "master", "eth0", "up")
            if number == 1:  # else a bridge takes a port's, and it changes as ports come and go
                ip("-n", host.name, "link", "set", "eth0", "address", "02:00:00:00:00:01")
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", host.name, "link", "set", link, "up")
        yield made
    finally:
        for host in made:
            host.kill()
            ip("netns", "delete", host.name)
