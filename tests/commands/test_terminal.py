import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support import NASTY, SIMPLE, needed, wait_for

WAITS = f"""
import os, time
def train(run, x):
    print("chatter")
    if run.trial.number == 0:
        raise ValueError({NASTY!r} * 3)
    for epoch in run.epochs(5):
        while epoch == 3 and run.trial.number > 1 and not os.path.exists("go"):
            time.sleep(0.05)
        run.batch("train", 8, loss=1)
        run.log("val", loss=x + 1 / (epoch + 1))
"""


@pytest.fixture
def tmux(project):
    program = needed(shutil.which("tmux"), "tmux")

    def call(*words):
        command = [program, "-u", "-f", "/dev/null", "-S", "tmux.socket", *words]
        return subprocess.run(command, cwd=project.folder, capture_output=True, text=True).stdout

    yield call
    call("kill-server")


@pytest.mark.parametrize(("workers", "no_color"), [(1, ""), (4, "1")])
def test_on_a_terminal(project, tmux, workers, no_color):
    project.write(WAITS, workers=workers, trials=6)
    command = f"{shlex.quote(sys.executable)} -m trialwatch study.yaml; sleep 100"
    tmux("new", "-d", "-x", "80", "-y", "24", f"LC_ALL=C.UTF-8 NO_COLOR={no_color} {command}")

    def screen(*options):
        return tmux("capture-pane", "-p", "-S", "-", *options).rstrip()

    shown = wait_for(lambda: (s := screen()).count("3/5") == workers and "Best" in s and s)
    assert "1/6 trials" in shown and "█▃▁" in shown
    assert "[bold]" in shown and "chatter" not in shown
    assert len(shown.splitlines()) == 10 + workers  # nothing wrapped, and nothing left behind
    assert ("\x1b[" in screen("-e")) != bool(no_color)

    (project.folder / "go").touch()
    shown = wait_for(lambda: "To see them" in (s := screen()) and s)
    assert "Running" not in shown and "failed: ValueError" in shown


@pytest.mark.slow
def test_reruns_follow_the_search_and_erase_nothing_above_it(project, tmux):
    code = """
    import os, time
    def train(run, x):
        while "rerun_of" in run.trial.user_attrs and run.trial.number == 3:
            if os.path.exists("go"):
                raise ValueError("unlucky")
            time.sleep(0.05)
        return x + run.seed / 1e12
    """
    project.write(code, metric=None, baseline={"x": 2}, enqueue=[{"x": 0}], confirm=2)
    command = f"seq 5; {shlex.quote(sys.executable)} -m trialwatch study.yaml; sleep 100"
    tmux("new", "-d", "-x", "80", "-y", "24", f"export LC_ALL=C.UTF-8; {command}")

    def screen():
        return tmux("capture-pane", "-p", "-S", "-")

    shown = wait_for(lambda: "3/4 reruns" in (s := screen()) and "running" in s and s)
    assert shown.split()[:5] == list("12345")
    assert "0 (baseline), seed 2" in shown and "Best" not in shown
    (project.folder / "go").touch()
    shown = wait_for(lambda: "no verdict" in (s := screen()) and s)
    assert shown.split()[:5] == list("12345") and "Rerun of" not in shown
    assert shown.count("rerun of trial 0 (baseline), seed 2") == 1


def test_in_a_pipe_it_is_a_line_a_trial_and_verbose_adds_what_they_print(forked):
    (forked.folder / "go").touch()
    quiet = forked.write(WAITS, trials=2).launch().stderr
    assert [line.split()[2] for line in quiet.splitlines()[1:]] == [
        "failed",
        "complete",
        "complete",
    ]
    assert "\x1b" not in quiet and "chatter" not in quiet
    assert "3 | chatter" in forked.run("study.yaml", "trials=3", "--verbose").stderr


def test_in_a_notebook(tmp_path):
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel(cwd=tmp_path)
    client, outputs = manager.client(), []
    cell = f"""{SIMPLE}
import trialwatch
settings = dict(name="n", metric="val/loss", direction="min", space=dict(x=[0, 1, 2]))
from trialwatch._commands.study_results import results
results(trialwatch.search(settings, objective=train, trials=3))
"""
    try:
        client.start_channels()
        client.wait_for_ready(60)
        client.execute_interactive(cell, output_hook=outputs.append, timeout=120)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    shown = [
        (o["msg_type"], o["content"]["data"]["text/plain"])
        for o in outputs
        if "data" in o["content"]
    ]
    assert [kind for kind, _ in shown].count("display_data") == 1
    assert shown[-2][0] == "update_display_data" and "3/3 trials" in shown[-2][1]
    assert shown[-1][0] == "execute_result" and "Best trials of n (" in shown[-1][1]
    result = next(o["content"]["data"] for o in outputs if o["msg_type"] == "execute_result")
    assert "<polyline" in result["text/html"]
