"""Every sampler searches today's space, all of it, and only what the function gets."""

from collections import Counter

import numpy as np
import optuna
import pytest

from tests.support import SIMPLE
from trialwatch._config import study_file
from trialwatch._core.seeds import derive_seed


def drawn(project, name="x"):
    return [trial.params[name] for trial in project.trials()]


@pytest.mark.parametrize(
    "sampler", ["qmc", "cmaes", "tpe", {"name": "nsga2", "population_size": 4}]
)
@pytest.mark.lengthy
def test_a_widened_range_is_searched(project, sampler):
    code = "def train(run, x, y): return (x - 7) ** 2 + y"
    space = dict.fromkeys("xy", {"low": 0.0, "high": 1.0})
    project.write(code, metric=None, space=space, sampler=sampler, trials=12).run()
    project.run("study.yaml", "space.x.high=10.0", "trials=70")
    assert project.states() == {"COMPLETE": 70}
    assert max(drawn(project)) > 3
    if sampler == "cmaes":  # and not at random
        assert np.median(np.abs(np.subtract(drawn(project)[-12:], 7))) < 1
    project.run("study.yaml", "space.x.high=0.5", "trials=80")
    assert project.states() == {"COMPLETE": 80} and max(drawn(project)[70:]) <= 0.5


def test_optunas_grid_sampler_visits_every_point(project):
    code = "def train(trial): return sum(trial.suggest_float(name, 0, 9) for name in 'ab')"
    grid = {"name": "optuna.samplers:GridSampler", "search_space": dict.fromkeys("ab", [1, 2, 3])}
    project.write(code, metric=None, space=None, sampler=grid, trials=9).run()
    assert len(set(zip(drawn(project, "a"), drawn(project, "b"), strict=True))) == 9
    assert project.run("rerun", "study.yaml").stdout.count(" ± 0 ") == 3


OWN_DRAWS = """
def train(trial):
    hidden = trial.suggest_categorical("hidden", [[8], [8, 8], [8, 8, 8]])
    return len(hidden) + (trial.suggest_int("gap", 1, 4) if len(hidden) > 1 else 0)
"""


def test_a_function_that_draws_for_itself_trains_no_point_twice(project):
    shown = project.write(OWN_DRAWS, metric=None, space=None, trials=30).run()
    assert "Every point" in shown.stderr and "hidden=[8]" in shown.stdout
    assert list(Counter(str(trial.params) for trial in project.trials()).values()) == [1] * 9
    for command in ("status", "export", "report"):
        project.run(command, "study.yaml")


def test_nor_do_parallel_workers(forked):
    forked.write(OWN_DRAWS, metric=None, space=None, trials=30, workers=3).launch()
    assert list(Counter(str(trial.params) for trial in forked.trials()).values()) == [1] * 9


def test_what_is_stored_is_what_the_function_got(project, monkeypatch):
    code = """
    import optuna, time
    class Slow(optuna.samplers.RandomSampler):
        def sample_independent(self, study, trial, name, kind):
            time.sleep(0.12)
            return "sgd" if name == "kind" else 0.9
    def train(run, kind, momentum=None):
        return 0 if momentum is None else 1
    """
    monkeypatch.setattr("trialwatch._storage.worker_storage.MAX_WRITE_DELAY", 0)
    space = {"kind": ["sgd", "adam"], "momentum": {"choices": [0.9], "when": {"kind": "sgd"}}}
    project.write(code, metric=None, space=space, sampler="train.py:Slow").run()
    assert [t.params for t in project.trials()] == [
        {"kind": "sgd", "momentum": 0.9},
        {"kind": "adam"},
    ]


@pytest.mark.parametrize("sampler", ["tpe", "random", "grid"])
def test_steps_give_the_decimals_and_the_ends_that_were_written(project, sampler):
    space = {"x": {"low": 0.1, "high": 0.9, "step": 0.1}}
    project.write(space=space, sampler=sampler, trials=9).run()
    assert sorted(drawn(project)) == [n / 10 for n in range(1, 10)]


def test_a_log_scale_with_steps(project):
    project.write(space={"x": {"low": 16, "high": 1024, "log": True, "step": 16}}, trials=12).run()
    assert all(x % 16 == 0 for x in drawn(project)) and np.median(drawn(project)) < 400


@pytest.mark.parametrize(
    ("form", "written"),
    [
        (np.array([0.1, 0.5], dtype="f4"), {"choices": [0.1, 0.5]}),
        (range(1, 4), {"choices": [1, 2, 3]}),
        ({2, 1}, {"choices": [1, 2]}),
        ({"low": np.int64(1), "high": np.int64(4)}, {"type": "int", "low": 1, "high": 4}),
    ],
)
def test_pythons_and_numpys_types_mean_what_they_say(form, written):
    study = {"name": "s", "objective": "a.py:f", "direction": "min", "space": {"x": form}}
    assert study_file.load(study).space.written() == {"x": written}


@pytest.mark.parametrize(
    ("argument", "form", "remarked"),
    [
        ("x", {"log": True}, True),
        ("x=0.5", {}, False),
        ("x: int", {"log": True}, False),
        ("x", {}, False),
    ],
)
def test_whole_numbers_that_may_not_be_meant(project, argument, form, remarked):
    code = SIMPLE.replace("run, x", f"run, {argument}")
    project.write(code, space={"x": {"low": 1, "high": 40} | form})
    for command in ("check", "run"):
        assert ("whole numbers" in project.run(command, "study.yaml").stderr) == remarked


@pytest.mark.parametrize("sampler", ["tpe", "grid"])
@pytest.mark.lengthy
def test_a_search_backs_away_from_a_want_of_memory(project, sampler):
    code = """
    def train(run, x):
        if x > LIMIT:
            raise RuntimeError("CUDA out of memory.")
        return x
    """
    space = {"x": list(range(40, 0, -1)) if sampler == "grid" else {"low": 0.0, "high": 1.0}}
    limit = "25" if sampler == "grid" else "0.02"
    project.write(code.replace("LIMIT", limit), space=space, sampler=sampler).run()
    assert project.states()["COMPLETE"] == 3
    project.write(code.replace("LIMIT", "-1"), space=space, sampler=sampler, trials=9)
    assert "10 failed trials" in project.run("study.yaml", "changed=same", status=1).stderr


def test_options_that_are_objects(project):
    code = SIMPLE.replace("epochs(3)", "epochs(9)").replace("1 / (epoch + 1)", "epoch / 1e6")
    median = {"name": "median", "n_startup_trials": 1}
    pruner = {"name": "optuna.pruners:PatientPruner", "wrapped_pruner": median, "patience": 1}
    project.write(code, pruner=pruner, enqueue=[{"x": 0.3}]).run()
    assert project.states() == {"COMPLETE": 1, "PRUNED": 2}
    missing = "sampler={name: tpe, constraints_func: train.py:limit}"
    assert "has no 'limit'" in project.run("check", "study.yaml", missing, status=2).stderr


def test_an_error_in_a_constraints_func_fails_the_trial(project):
    sampler = {"name": "tpe", "constraints_func": "train.py:limit"}
    project.write(SIMPLE + "def limit(trial): 1 / 0", sampler=sampler)
    assert "ZeroDivisionError" in project.run(status=1).stderr


def test_a_subclass_of_our_pruner_is_asked(project):
    code = SIMPLE + (
        "from trialwatch.pruning import OutlookPruner\n"
        "class Always(OutlookPruner):\n  def prune(self, study, trial): return True"
    )
    project.write(code, pruner="train.py:Always").run(status=1)
    assert project.states() == {"PRUNED": 3}


def test_a_hydra_function_is_refused(project):
    code = """
    import functools
    inside = {"__name__": "hydra.main"}  # as Hydra's decorator makes it
    exec("def decorated(config=None): pass", inside)
    train = functools.wraps(lambda config: 0)(inside["decorated"])
    """
    assert "@hydra.main" in project.write(code).run("check", "study.yaml", status=2).stderr


def test_choices_that_look_alike_stay_apart(forked):
    images = [f"docker://trainer:v{version}@gpu" for version in (1, 2)]
    code = "def train(run, x): return int(x[-5])"
    forked.write(code, metric=None, space={"x": images}, sampler="grid").launch()
    assert [trial.value for trial in forked.trials()] == [1, 2]


@pytest.mark.parametrize("sampler", ["tpe", "qmc"])
def test_an_edit_of_an_imported_module_reopens_the_space(project, sampler):
    code = "import sizes\ndef train(trial): return trial.suggest_int('x', 1, sizes.MOST)"
    project.write(code, metric=None, space=None, sampler=sampler, trials=6)
    for most in (2, 20):
        (project.folder / "sizes.py").write_text(f"MOST = {most}")
        project.run("study.yaml", "changed=same")
    assert project.states()["COMPLETE"] >= 4 and max(drawn(project)) > 2


@pytest.mark.parametrize(
    ("argument", "form", "kind"),
    [
        ("x: float", {}, float),
        ("x: float | None = None", {}, float),
        ("x=0.5", {}, float),
        ("x: float", {"type": "int"}, int),
        ("x: float", {"step": 1}, int),
        ("x: int = 2", {}, int),
    ],
)
@pytest.mark.lengthy
def test_a_float_argument_gets_floats(project, argument, form, kind):
    code = SIMPLE.replace("run, x", f"run, {argument}")
    project.write(code, space={"x": {"low": 0, "high": 3} | form}).run()
    assert {type(trial.params["x"]) for trial in project.trials()} == {kind}


def test_an_option_alone_does_not_change_the_sampler(project):
    project.write().run("study.yaml", "sampler.seed=1")
    assert "trialwatch:forecast" in project.trials()[0].system_attrs
    said = project.run("study.yaml", "sampler.n_startup_trials=2", status=2).stderr
    assert "the sampler is auto" in said


def test_tpe_is_optunas_beside_any_pruner(project):
    """With the same seeds, it draws what TPESampler draws from the same trials."""
    project.write(sampler="tpe", pruner="auto", trials=20).run()
    trials = project.trials()
    assert "PRUNED" in project.states()
    for trial in trials[12:]:
        sampler = optuna.samplers.TPESampler(seed=derive_seed(0, "sampler", trial.number, 0))
        plain = optuna.create_study(sampler=sampler)
        plain.add_trials(trials[: trial.number])
        assert plain.ask().suggest_float("x", 0, 1) == trial.params["x"]


@pytest.mark.lengthy
def test_the_default_sampler_searches_the_same_when_it_is_given_as_an_object(project):
    code = SIMPLE.replace("epochs(3)", "epochs(10)") + (
        "from trialwatch.pruning import ForecastSampler\nsampler = ForecastSampler(seed=5)"
    )
    project.write(code, pruner="auto", trials=10, sampler="train.py:sampler").run()
    project.run("study.yaml", "name=named", "output=runs/study", "sampler={name: auto, seed: 5}")
    as_object, by_name = (
        [(trial.params, trial.user_attrs.get("detail")) for trial in project.trials(name)]
        for name in ("study", "named")
    )
    assert as_object == by_name and any("its forecast" in str(detail) for _, detail in by_name)
