import json

import pytest

from tests.support import SIMPLE

RECORDING = """
import json
def train(run, lr=0.01, decay=0, kind="sgd", sizes=(8, 8), epochs=3):
    got = dict(lr=lr, decay=decay, kind=kind, sizes=repr(sizes), epochs=epochs)
    open("got.jsonl", "a").write(json.dumps(got) + "\\n")
    for epoch in run.epochs(epochs, state={}):
        run.log("val", loss=lr + decay + 1 / (epoch + 1))
"""
SPACE = {
    "lr": {"low": 1e-4, "high": 1e-1, "log": True},
    "decay": {"low": 1e-6, "high": 1e-2, "log": True},
    "kind": ["adam", "lamb"],
    "sizes": [[4], [16]],
    "epochs": 4,
}


def got(project):
    return [json.loads(line) for line in project.lines("got.jsonl")]


def marked(project):
    return [trial.number for trial in project.trials() if trial.user_attrs.get("baseline") is True]


@pytest.mark.parametrize("sampler", ["auto", "tpe", "qmc", "gp", "random"])
def test_a_baseline_outside_the_space_trains_as_it_is_and_is_stored_at_the_nearest_end(
    project, sampler
):
    project.write(RECORDING, space=SPACE, baseline={"lr": 0.5}, sampler=sampler, trials=8).run()
    own = {"lr": 0.5, "decay": 0, "kind": "sgd", "sizes": "(8, 8)", "epochs": 4}
    assert got(project)[0] == own
    assert project.states() == {"COMPLETE": 8}
    assert project.trials()[0].params == {"lr": 0.1, "decay": 1e-6}
    assert marked(project) == [0]
    shown = json.loads(project.run("show", "study.yaml", "baseline", "--json").stdout)
    assert shown["params"] == own | {"sizes": [8, 8]}

    project.run("rerun", "study.yaml", "baseline", "--seeds", 1)
    assert got(project)[-1] == own


def test_the_baseline_keeps_its_weights_and_its_own_constant(project):
    baseline = {"lr": 0.5, "epochs": 2}
    project.write(RECORDING, space=SPACE, baseline=baseline, keep_best=1, trials=4).run()
    assert [each["epochs"] for each in got(project)] == [2, 4, 4, 4]
    with_weights = [
        t.number for t in project.trials() if (project.directory(t) / "best.pt").exists()
    ]
    assert with_weights == [0, project.study().best_trial.number]
    project.run("rerun", "study.yaml", "baseline", "--seeds", 1)
    assert got(project)[-1]["epochs"] == 2


def test_an_edited_baseline_is_trained_past_the_limit_and_the_old_one_is_ordinary(project):
    project.write(SIMPLE, baseline={"x": 0.9}).run()
    project.run()
    assert (len(project.trials()), marked(project)) == (3, [0])
    project.run("study.yaml", "baseline.x=0.3")
    assert (project.trials()[3].params, marked(project)) == ({"x": 0.3}, [3])
    project.run()
    assert (len(project.trials()), marked(project)) == (4, [0])
    project.run("study.yaml", "baseline=null")
    assert marked(project) == []
    assert json.loads(project.run("status", "study.yaml", "--json").stdout)["baseline"] is None


@pytest.mark.parametrize("ending", ["raise ValueError('too large')", "return float('nan')"])
def test_a_baseline_without_a_value_stops_the_launch_and_is_tried_again(project, ending):
    code = f"import os\ndef train(run, x):\n  if os.path.exists('bad'): {ending}\n  return x"
    project.write(code, baseline={"x": 5}, metric=None)
    (project.folder / "bad").touch()
    assert "The baseline has no value" in project.run(status=1).stderr
    assert len(project.trials()) == 1
    assert "has no value" in project.run("status", "study.yaml").stdout
    assert "No failed point" in project.run("retry", "study.yaml").stdout
    (project.folder / "bad").unlink()
    project.run()
    assert marked(project) == [1]
    assert project.trials()[1].value == 5


@pytest.mark.parametrize(("baseline", "trained"), [(2, [2, 1, 3]), (7, [7, 1, 2, 3])])
def test_a_grid_repeats_no_baseline_and_loses_no_point_to_one(project, baseline, trained):
    code = "def train(run, x):\n  return x"
    space = {"x": {"low": 1, "high": 3}}
    settings = {"sampler": "grid", "trials": None, "metric": None}
    project.write(code, space=space, baseline={"x": baseline}, **settings).run()
    assert [trial.value for trial in project.trials()] == trained


def test_an_enqueued_point_that_is_the_baseline_is_trained_once(project):
    project.write(SIMPLE, baseline={"x": 0.5}, enqueue=[{"x": 0.5}, {"x": 0.25}]).run()
    assert [trial.params["x"] for trial in project.trials()[:2]] == [0.5, 0.25]


def test_groups_and_conditions_take_the_functions_defaults(project):
    code = """
    def train(run, optim={"name": "adam", "lr": 0.25}, momentum=None):
        return optim["lr"] + (momentum or 0)
    """
    space = {
        "optim": {"name": ["adam", "sgd"], "lr": {"low": 0.1, "high": 1.0}},
        "momentum": {"low": 0.1, "high": 0.9, "when": {"optim.name": "sgd"}},
    }
    project.write(code, space=space, baseline="defaults", metric=None, trials=1).run()
    assert project.trials()[0].params == {"optim.name": "adam", "optim.lr": 0.25}
    project.run("study.yaml", "baseline={optim: {name: sgd}, momentum: 0.5}")
    assert project.trials()[1].value == 0.75


def test_a_plain_optuna_objective_gets_the_baseline_from_its_suggest_calls(project):
    code = """
    def train(trial):
        decay = trial.suggest_float("decay", 1e-6, 1e-2, log=True)
        return decay + len(trial.suggest_categorical("kind", ["adam", "lamb"]))
    """
    project.write(code, space=None, metric=None, baseline={"decay": 0})
    assert "draws 'kind'" in project.run(status=1).stderr
    project.run("study.yaml", "baseline.kind=sgd")
    baseline = project.trials()[1]
    assert (baseline.value, baseline.params) == (3, {"decay": 1e-6})
    stored = json.loads((project.directory(baseline) / "params.json").read_text())
    assert stored["params"] == {"decay": 0, "kind": "sgd"}
    rerun = project.run("rerun", "study.yaml", "baseline", "--seeds", 1, "--json").stdout
    (entry,) = json.loads(rerun)
    assert (entry["values"], entry["params"]) == ([3], {"decay": 0, "kind": "sgd"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"baseline": "defaults"}, "no default was found for x"),
        ({"baseline": {"xx": 1}}, "Did you mean 'x'"),
        ({"baseline": [1]}, "today's values"),
        ({"confirm": 1}, "one seed"),
        ({"confirm": 3, "trials": None, "timeout": "1h"}, "Add `trials`"),
        ({"confirm": 3, "metric": ["a", "b"], "direction": ["min", "min"]}, "one objective"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(project, settings, message):
    project.write(SIMPLE, **settings)
    assert message in project.run("check", "study.yaml", status=2).stderr
    assert not (project.folder / "runs").exists()


def test_the_default_pruner_lets_a_trial_go_on_that_is_ahead_of_a_leading_baseline(project):
    code = """
    import random
    def train(run, lr):
        noise = random.Random(run.seed)
        for epoch in run.epochs(5):
            run.log("val", loss=abs(lr - 0.01) + 1 / (epoch + 1) + noise.gauss(0, 0.001))
    """
    space = {"lr": {"low": 1e-4, "high": 0.1, "log": True}}
    project.write(code, space=space, baseline={"lr": 0.05}, pruner="auto", trials=6).run()
    assert project.study().best_trial.number > 0


def test_a_parameter_that_joins_or_leaves_at_its_default_makes_no_new_baseline(project):
    lr_only = {"lr": SPACE["lr"]}
    project.write(RECORDING, space=lr_only, baseline="defaults").run()
    project.write(RECORDING, space=lr_only | {"decay": SPACE["decay"]}, baseline="defaults")
    project.run("study.yaml", "trials=4")
    assert json.loads(project.run("show", "study.yaml", 0, "--json").stdout)["params"]["decay"] == 0
    project.run("study.yaml", "baseline={decay: 0}")
    project.write(RECORDING, space=lr_only, baseline="defaults").run()
    assert (len(project.trials()), marked(project)) == (4, [0])


def test_a_retried_baseline_has_its_own_values_and_does_not_beat_itself(project):
    code = "def train(run, x):\n  return -x - run.trial.number"
    project.write(code, metric=None, baseline={"x": 9}, trials=1).run()
    project.run("retry", "study.yaml", "baseline")
    assert "No trial beats your baseline" in project.run().stdout
    assert [trial.value for trial in project.trials()] == [-9, -10]


def test_a_fresh_start_does_not_take_the_old_baseline_for_a_warm_point(project):
    project.write(SIMPLE, baseline={"x": 0.3}).run()
    project.write(SIMPLE.replace("epochs(3)", "epochs(2)"), baseline={"x": 0.3})
    project.run("study.yaml", "changed=fresh")
    assert [trial.params["x"] for trial in project.trials()].count(0.3) == 1
