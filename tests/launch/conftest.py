import os
import subprocess
import sys
import tempfile

import pytest

from tests.launch import forking
from tests.support import Project, wait_for


class ForkedProject(Project):
    """Its launches and their workers are forked, which saves their imports. See forking.py."""

    def __init__(self, folder, address):
        super().__init__(folder)
        self._address = address

    def start(self, *words, env=None):
        return self.start_python(forking.LAUNCH, *(words or ["study.yaml"]), env=env)

    def start_python(self, code, *words, env=None):
        environment = os.environ | (env or {})
        process = forking.Captured(self._address, code, words, environment, self.folder)
        self.started.append(process)
        return process


@pytest.fixture(scope="session")
def fork_server():
    """The address of a server that forks processes."""
    with tempfile.TemporaryDirectory() as short:  # a socket's path is short
        address = f"{short}/socket"
        with subprocess.Popen([sys.executable, forking.__file__, address], stdin=subprocess.PIPE):
            wait_for(lambda: os.path.exists(address))
            yield address


@pytest.fixture
def forked(tmp_path, fork_server):
    made = ForkedProject(tmp_path, fork_server)
    yield made
    made.stop_all()
