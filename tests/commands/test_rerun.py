import json
import signal
import statistics

import pytest

from tests.support import SIMPLE, wait_for

NOISY = """
import os, random, time
def train(run, x, layers, noise):
    assert layers == [8, 8]
    shift = run.trial.suggest_float("shift", 0, 0.001)
    luck = random.Random(f"{run.seed}{x}").random() * noise
    for epoch in run.epochs(6):
        if os.path.exists("slow"):
            open("began", "w").close()
            time.sleep(1000)
        run.log("val", loss=x + shift + luck)
"""


def searched(project, noise, **settings):
    space = {"x": [0, 1, 2], "layers": [[8, 8]], "noise": noise}
    project.write(NOISY, space=space, enqueue=[{"x": x} for x in (2, 1, 0)], **settings).run()
    return project.trials()


def test_reruns_are_unpruned_parallel_resumable_and_apart(forked):
    before = searched(forked, 0.01, pruner="auto")
    words = ("rerun", "study.yaml", "-n", "2", "--seeds", "3")
    (forked.folder / "slow").touch()
    interrupted = forked.start(*words)
    wait_for((forked.folder / "began").exists)
    interrupted.send_signal(signal.SIGTERM)
    forked.finish(interrupted, 143)
    (forked.folder / "slow").unlink()

    first, second = json.loads(forked.launch(*words, "workers=2", "--json").stdout)
    assert list(first) == ["uid", "params", "values", "mean", "std", "directories"]
    assert (first["uid"], second["params"]["x"]) == (before[2].user_attrs["uid"], 1)
    assert len({*first["values"], before[2].value}) == 4
    assert first["mean"] == pytest.approx(statistics.mean(first["values"]))
    assert first["std"] == pytest.approx(statistics.stdev(first["values"]))
    assert "more than the noise" in forked.run(*words).stdout
    repeats = forked.trials("study.rerun")
    assert [(t.state.name, t.user_attrs["epochs"]) for t in repeats] == [("COMPLETE", 6)] * 6
    assert repeats[0].params == before[2].params
    assert forked.trials() == before


def test_a_lead_within_the_noise(project):
    searched(project, 1000)
    assert "within the noise" in project.run("rerun", "study.yaml", "--seeds", "2").stdout


def test_a_failed_repeat_is_null_and_is_tried_again(project):
    code = """
    import os
    def train(run, x):
        if os.path.exists("fail"):
            os.remove("fail")
            raise OSError
        return x
    """
    project.write(code, trials=1, metric=None).run()
    (project.folder / "fail").touch()
    words, x = ("rerun", "study.yaml", "--seeds", "2", "--json"), project.trials()[0].value
    assert json.loads(project.run(*words).stdout)[0]["values"] == [None, x]
    assert json.loads(project.run(*words).stdout)[0]["values"] == [x, x]


def test_seeds_that_change_nothing_give_no_verdict(project):
    code = "import random\ndef train(run, x):\n  random.seed(1337)\n  return x + random.random()"
    project.write(code).run()
    shown = project.run("rerun", "study.yaml").stdout
    assert "The seeds changed nothing" in shown and "noise" not in shown


def test_a_pinned_value_reaches_a_function_that_draws_it_and_each_kind_keeps_weights(project):
    code = """
    def train(run):
        for epoch in run.epochs(1, state={}):
            pass
        return run.trial.suggest_int("y", 1, 99)
    """
    project.write(code, space=None, metric=None, trials=1, keep_best=1).run()
    for y in (3, 5):
        words = ("study.yaml", f"space.y={y}")
        found = json.loads(project.run("rerun", *words, "--seeds", 2, "--json").stdout)
        assert found[0]["values"] == [y, y]
        assert f"complete: {y}.0" in project.run("try", *words, "--trial", 0).stdout
    assert len(list(project.folder.glob("runs/study/reruns/*/best.pt"))) == 2
    assert "/reruns/" in project.run("best", "runs/study", "name=study.rerun", "--json").stdout


def test_repeats_that_ran_out_of_time_say_so_and_are_kept_apart(project):
    project.write(SIMPLE, trials=1, time_per_trial=1e-9).run()
    words = ("rerun", "study.yaml", "--seeds", 1)
    assert "time_per_trial" in project.run(*words).stdout
    assert "time_per_trial" not in project.run(*words, "time_per_trial=1h").stdout
    assert [trial.user_attrs["epochs"] for trial in project.trials("study.rerun")] == [1, 3]


def test_a_parameter_that_has_left_the_space_is_still_given(project):
    code = "def train(run, lr, dropout=0.0):\n  return lr + abs(dropout - 0.5)"
    settings = {"sampler": "grid", "metric": None, "trials": None}
    project.write(code, space={"lr": [0.1], "dropout": [0.1, 0.5]}, **settings).run()
    project.write(code, space={"lr": [0.1]}, **settings)
    (entry,) = json.loads(project.run("rerun", "study.yaml", "best", "--seeds", 1, "--json").stdout)
    assert (entry["params"]["dropout"], entry["values"]) == (0.5, [0.1])
