"""Another user reads a study whose project, or whose trials' folders, are closed to them."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import pytest

import trialwatch
from tests.support import Project, needed

pytestmark = pytest.mark.processes

NOBODY = 65534
PROGRAM = "import sys; open(sys.argv[1] + '/model.pt', 'w'); print('val/loss = 1')"
VIEWS = [["status"], ["best"], ["show", "0"], ["show", "1"], ["report"]]


@contextlib.contextmanager
def as_another_user():
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.fixture
def shared():
    """A folder that everyone can reach, which pytest's own are not."""
    needed(os.geteuid() == 0, "root's rights")
    # The test works from there too, as the checkout may be closed to the other user.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.chmod(folder, 0o777)
        yield Path(folder)


@pytest.mark.parametrize("is_program", [True, False])
def test_every_view_opens(shared, is_program):
    owner = Project(shared / "private")
    settings = {"output": str(shared / "study"), "baseline": {"x": 0.5}, "trials": 2}
    if is_program:
        command = [str(owner.folder / "python"), "train.py", "{directory}", "{config}"]
        owner.write_script(PROGRAM, command=command, config="base.yaml", **settings)
        (owner.folder / "base.yaml").write_text("x: 0.5")
        (owner.folder / "python").symlink_to(sys.executable)
    else:
        owner.write(**settings)
    owner.folder.chmod(0o700)
    owner.run()
    reader = Project(shared)

    def read_all():
        for command, *words in VIEWS:
            # Not the page, whose template is in a checkout that may be private.
            output = ["--output", f"{os.geteuid()}.md"] if command == "report" else []
            assert reader.run(command, "study", *words, *output).stdout

    read_all()  # this imports what the views need, from an interpreter that may be private too
    best = trialwatch.results(shared / "study").best
    with as_another_user():
        assert trialwatch.results(shared / "study").best == best
        assert "baseline" in str(trialwatch.results(shared / "study"))
        read_all()
        said = reader.run("show", "study", "0", "--command", status=2).stderr
        assert ("cannot be read" if is_program else "no study file") in said
    for closed in [*shared.glob("study/trials/*"), shared / "study/trials"]:
        closed.chmod(0o700)
        with as_another_user():
            read_all()
