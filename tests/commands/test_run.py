import json

import optuna
import pytest

import trialwatch
from tests.support import SIMPLE, Project, plain_storage


def test_the_main_job_in_an_awkward_folder(tmp_path):
    project = Project(tmp_path / "my {études} 100%20?").write(trials=4)
    done = project.launch()
    assert "To see them: trialwatch dashboard study.yaml" in done.stdout
    assert done.stderr.count("complete") == 4
    study = project.study()
    assert study.metric_names == ["val/loss"]
    assert (
        study.user_attrs["trialwatch:launch:0"]["versions"]["trialwatch"] == trialwatch.__version__
    )

    best = json.loads(project.run("best", "study.yaml", "-n", "2", "--json").stdout)
    winner = study.best_trial
    assert len(best) == 2
    assert best[0].pop("scored")["val/loss"] == winner.value
    assert best[0] == {
        "number": winner.number,
        "uid": winner.user_attrs["uid"],
        "state": "COMPLETE",
        "value": winner.value,
        "params": winner.params,
        "best": {"val/loss": winner.value},
        "directory": str(project.directory(winner)),
        "weights": None,
    }
    stored = json.loads((project.directory(winner) / "params.json").read_text())
    assert list(stored) == ["uid", "number", "params", "seed"]

    project.run()
    assert project.trials() == study.trials[:4]
    project.run("study.yaml", "trials=6")
    assert len({trial.params["x"] for trial in project.trials()}) == 6


def test_bad_input_writes_nothing(forked):
    forked.write(space={"y": 1})
    assert "study.yaml:7" in forked.run(status=2).stderr
    forked.write("import json\njson.loads('')")
    error = forked.launch(status=2).stderr
    assert 'train.py", line 2' in error
    assert "JSONDecodeError" in error
    assert "Did you mean 'best'" in forked.run("bset", "study.yaml", status=2).stderr
    assert sorted(path.name for path in forked.folder.iterdir()) == ["study.yaml", "train.py"]


def test_help_and_version(project):
    assert "exit status" in project.run("--help").stdout
    assert trialwatch.__version__ in project.run("--version").stdout


def test_the_function_gets_exactly_what_was_written(project):
    code = """
    def train(run, c, opt, fixed, momentum=None):
        print(repr((c, opt, momentum, fixed)), file=open("seen", "a"))
        fixed["k"].append(0)
        return 0
    """
    choices = [1, 1.0, True, "1", None, [64, 64], {"a": 1}]
    space = {
        "momentum": {"low": 0.1, "high": 0.3, "step": 0.2, "when": {"opt": "sgd"}},
        "c": choices,
        "opt": ["adam", "sgd"],
        "fixed": {"value": {"k": []}},
    }
    project.write(code, space=space, sampler="grid", trials=None, metric=None).run()
    options = [("adam", None), ("sgd", 0.1), ("sgd", 0.3)]
    assert project.lines("seen") == [repr((c, *o, {"k": []})) for c in choices for o in options]
    best = json.loads(project.run("best", "study.yaml", "-n", "99", "--json").stdout)
    assert repr([entry["params"]["c"] for entry in best[::3]]) == repr(choices)


@pytest.mark.parametrize(
    ("sampler", "pruner", "classes"),
    [
        ("random", "median", "RandomSampler MedianPruner"),
        ({"name": "qmc", "scramble": True}, "percentile", "QMCSampler PercentilePruner"),
        ("cmaes", "asha", "CmaEsSampler SuccessiveHalvingPruner"),
        (
            {"name": "gp", "n_startup_trials": 7},
            {"name": "threshold", "upper": 1.1},
            "GPSampler ThresholdPruner",
        ),
        (
            {"name": "nsga2", "population_size": 4},
            "optuna.pruners:MedianPruner",
            "NSGAIISampler MedianPruner",
        ),
        (
            {"name": "optuna.samplers:TPESampler", "n_startup_trials": 2},
            "hyperband",
            "TPESampler HyperbandPruner",
        ),
    ],
    ids=str,
)
@pytest.mark.lengthy
def test_every_sampler_and_pruner(project, monkeypatch, sampler, pruner, classes):
    code = """
    def train(run, x, y):
        assert run.trial.number != 3
        for epoch in run.epochs(4):
            run.log("val", loss=x * y + 1 / (epoch + 1))
    """
    kind = getattr(optuna.samplers, classes.split()[0])
    draws, sample = [], kind.sample_relative
    monkeypatch.setattr(kind, "sample_relative", lambda *a: draws.append(a[2].number) or sample(*a))
    unit = {"low": 0.0, "high": 1.0}
    project.write(code, sampler=sampler, pruner=pruner, trials=12, space={"x": unit, "y": unit})
    project.run()
    states, trials = project.states(), project.trials()
    assert (states["COMPLETE"] + states["PRUNED"], states["FAIL"]) == (12, 1)
    assert len({str(trial.params) for trial in trials}) >= 11
    assert draws == list(range(13))
    for trial in [trial for trial in trials if trial.state.name == "PRUNED"]:
        assert (
            f"{classes.split()[1]} judged" in (project.directory(trial) / "output.log").read_text()
        )


def test_enqueue_observers_best_and_patience(project):
    code = """
    import trialwatch
    class Scaled(trialwatch.Observer):
        def __init__(self, factor): self.factor, self.epochs = factor, 0
        def on_new_epoch(self, task, epoch, context): self.epochs += 1
        def value(self): return {"scaled": self.factor * self.epochs}
    def train(run, x):
        for epoch in run.epochs(9):
            run.log("val", loss=x + abs(epoch - 1))
    """
    observers = [{"name": "train.py:Scaled", "factor": 10, "priority": 1}]
    project.write(code, enqueue=[{"x": 1}], observers=observers, best={"scaled": "max"}, patience=2)
    project.run()
    project.run("study.yaml", "trials=4")
    trials = project.trials()
    assert [trial.params["x"] == 1 for trial in trials] == [True, False, False, False]
    for trial in trials:
        attrs = trial.user_attrs
        assert (attrs["reason"], attrs["epochs"], attrs["best/scaled"]) == ("patience", 4, 40)


def test_report_every_prunes_in_the_middle_of_an_epoch(project):
    code = """
    def train(run, x):
        for epoch in run.epochs(2):
            for batch in range(5):
                run.batch("train", 1, loss=x * [9, 7, 1, 1, 2, 4, 8, 8, 8, 8][run.step])
    """
    pruner = {"name": "threshold", "upper": 10}
    options = {"metric": "train/loss", "report_every": 2, "pruner": pruner, "sampler": "grid"}
    project.write(code, space={"x": [1, 2]}, **options).run()
    whole, pruned = project.trials()
    assert whole.intermediate_values == {2: 8, 4: 1, 6: 3, 8: 8, 10: 8}
    assert whole.value == whole.user_attrs["best/train/loss"] == 1
    assert (pruned.state.name, pruned.intermediate_values) == ("PRUNED", {2: 16})


def test_several_objectives(project):
    code = "def train(run, x):\n  for _ in run.epochs(2): run.log(a=x, b=abs(x - 3))"
    options = {"metric": ["a", "b"], "direction": ["min", "min"], "trials": None, "sampler": "grid"}
    project.write(code, space={"x": [5, 1, 3, 2]}, **options).run()
    front = json.loads(project.run("best", "study.yaml", "--json").stdout)
    assert [entry["value"] for entry in front] == [[1, 2], [2, 1], [3, 0]]


def test_a_study_file_may_name_a_watched_or_plain_objective(project):
    code = """
    import trialwatch
    @trialwatch.watch(metric="loss", space={"x": [1, 2, 3]})
    def train(run, x): run.log(loss=x)
    def plain(trial):
        trial.report(9, 5)
        return trial.suggest_int("n", 4, 4)
    """
    project.write(code, metric=None, space=None).run()
    assert sorted(trial.value for trial in project.trials()) == [1, 2, 3]
    project.run("study.yaml", "objective=train.py:plain", "output=runs/study", "name=plain")
    assert [(t.value, t.intermediate_values) for t in project.trials("plain")] == [(4, {5: 9})] * 3


def test_failures_in_a_row_stop_the_launch(project):
    project.write("def train(run, x):\n  raise ValueError('\\x1b[2Jno')", max_failures=2)
    error = project.run(status=1).stderr
    assert "2 failed trials in a row" in error
    assert 'train.py", line 2' in error
    assert "\x1b" not in error
    assert project.states() == {"FAIL": 2}


def test_a_misspelt_metric_stops_at_once_and_can_be_mended(project):
    assert "Did you mean 'val/loss'" in project.write(metric="val/los").run(status=1).stderr
    project.write().run()
    assert project.states() == {"FAIL": 1, "COMPLETE": 3}


def test_we_carry_on_plain_optunas_study_and_it_ours(project, location):
    def objective(trial):
        return trial.suggest_float("x", 0, 1)

    study = optuna.create_study(study_name="study", storage=plain_storage(location))
    study.optimize(objective, n_trials=2)
    study.ask()  # left running for ever
    project.write(SIMPLE, storage=location, trials=4).run()
    study.optimize(objective, n_trials=1)
    assert project.states() == {"COMPLETE": 5, "RUNNING": 1}
    study.set_user_attr("trialwatch:format", 2)
    assert "newer" in project.run("study.yaml", "trials=9", status=2).stderr
    assert len(project.trials()) == 6
