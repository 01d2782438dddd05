import subprocess

import pytest

SEEDED = """
import random
def train(run, x, epochs):
    shift = run.trial.suggest_float("shift", 0, 1)
    for epoch in run.epochs(epochs):
        run.log("val", loss=x + shift + random.random() + run.seed % 7 + run.trial.number / 99)
"""
PLAIN = """
import random
def train(trial, x, epochs):
    return x + trial.suggest_float("shift", 0, 1) + random.random()
"""


def test_a_draw_stores_nothing(project):
    said = project.write().run("try", "study.yaml", "space.x=0.3").stdout.splitlines()
    assert [line.split()[1] for line in said[:4]] == ["val/loss", "1", "0.5", "0.3333"]
    assert said[4] == f"complete: {1 / 3}" and not (project.folder / "runs").exists()


@pytest.mark.parametrize("code", [SEEDED, PLAIN])
def test_a_trial_is_repeated_exactly_whatever_the_file_says_now(project, code):
    space = {"x": {"low": 0.0, "high": 1.0}, "epochs": 3}
    project.write(code, space=space, seed=None, metric="val/loss" if code is SEEDED else None).run()
    before, best = project.trials(), project.study().best_trial
    project.write(code, space=space | {"epochs": 1}, metric="val/loss" if code is SEEDED else None)
    words = ("try", "study.yaml", "--trial", "best")
    assert f"complete: {best.value};" in project.run(*words).stdout
    value = project.run(*words, "space.x=5").stdout.split("complete: ")[1].partition(";")[0]
    assert float(value) == pytest.approx(best.value - best.params["x"] + 5)
    assert project.trials() == before


def test_a_failure_shows_its_traceback(project):
    said = project.write("def train(run, x): 1 / 0").run("try", "study.yaml", status=1)
    assert 'train.py", line 1' in said.stderr and "failed: ZeroDivisionError" in said.stdout


@pytest.mark.parametrize("as_script", [False, True])
def test_a_debugger_works(project, as_script):
    if as_script:
        project.write_script("secret = 41\nbreakpoint()\nprint('val/loss =', 1 + 1)")
    else:
        project.write("def train(run, x):\n  secret = 41\n  breakpoint()\n  return 2")
    process = project.start("try", "study.yaml", stdin=subprocess.PIPE, stderr=subprocess.STDOUT)
    said = process.communicate("p secret + 1\nc\n", timeout=60)[0]
    assert "(Pdb) 42" in said and "complete: 2.0" in said
    assert ("read val/loss=2  from:" in said) == as_script
