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


WITH_DEFAULTS = """
def train(run, x=0.0, wd=0.5, kind="c"):
    return x + wd + len(kind)
def other(run, x):
    return 100
"""
X = {"low": 0.1, "high": 1.0, "log": True}


def last_line(project, *words):
    return project.run("try", *words).stdout.splitlines()[-1]


def test_a_parameter_that_has_left_the_space_is_still_passed(project):
    project.write(WITH_DEFAULTS, space={"x": X, "wd": X}, metric=None, trials=1).run()
    value = project.trials()[0].value
    project.write(WITH_DEFAULTS, space={"x": X}, metric=None)
    expected = f"complete: {value}; in the search it had {value}"
    assert last_line(project, "study.yaml", "--trial", "0") == expected
    assert last_line(project, "runs/study", "--trial", "0") == expected


def test_the_baseline_is_repeated_with_its_values_outside_the_space(project):
    space = {"x": X, "kind": ["aa", "bbb"]}
    project.write(WITH_DEFAULTS, space=space, metric=None, trials=1, baseline="defaults").run()
    said = project.run("try", "study.yaml", "--trial", "baseline")
    assert said.stdout.endswith("1.5; in the search it had 1.5\n") and "(baseline)" in said.stderr
    assert last_line(project, "study.yaml", "space.x=1", "space.kind=aa") == "complete: 3.5"


@pytest.mark.parametrize(
    ("code", "overrides", "difference"),
    [
        (WITH_DEFAULTS.replace("0.5", "0.7"), [], "train.py has changed"),
        (WITH_DEFAULTS, ["objective=train.py:other"], 'objective was "train.py:train", and is'),
        (WITH_DEFAULTS, ["space.wd=2"], "wd was not set, and is 2"),
        (WITH_DEFAULTS, ["space.x=2"], "x was 0.25, and is 2"),
    ],
)
def test_what_differs_from_the_search_is_said_beside_its_value(
    project, code, overrides, difference
):
    project.write(WITH_DEFAULTS, space={"x": 0.25}, metric=None, trials=1).run()
    (project.folder / "train.py").write_text(code)
    said = project.run("try", "study.yaml", "--trial", "0", *overrides)
    assert f"in the search it had 1.75, but {difference}" in said.stdout
    assert difference in said.stderr


def test_keep_has_the_weights_that_scored_and_overwrites_nothing(project):
    import torch

    code = """
    import torch
    def train(run, x):
        model = torch.nn.Linear(1, 1)
        for epoch in run.epochs(3, model=model):
            model.bias.data.fill_(epoch)
            run.log("val", loss=abs(epoch - 1))
    """
    project.write(code)
    assert last_line(project, "study.yaml", "--keep", "a/b") == "Its weights: a/b/best.pt"
    saved = torch.load(project.folder / "a/b/best.pt")
    assert saved.get("model", saved)["bias"].item() == 1
    for taken in ("a/b", "train.py"):
        assert "new folder" in project.run("try", "study.yaml", "--keep", taken, status=2).stderr
    assert "name the model" in last_line(project.write(), "study.yaml", "--keep", "c")
    assert not (project.folder / "runs").exists()


@pytest.mark.processes
def test_keep_is_a_programs_directory(project):
    code = "import sys; open(sys.argv[1], 'x'); print('val/loss = 1')"
    project.write_script(code, command="python train.py {directory}/model.pt")
    assert last_line(project, "study.yaml", "--keep", "kept") == "Its weights: kept"
    names = {path.name for path in (project.folder / "kept").iterdir()}
    assert "model.pt" in names and "readings.jsonl" not in names
