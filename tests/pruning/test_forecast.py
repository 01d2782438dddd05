"""The default pair: what it must do on any study. How well it searches is in benchmarks/."""

import math
import pickle
import re
import subprocess
import sys

import numpy as np
import optuna
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from trialwatch._core import keys
from trialwatch._core.errors import Notice
from trialwatch._core.ranking import Ranking
from trialwatch.pruning import ForecastPruner, ForecastSampler
from trialwatch.pruning._evidence import TrialSummary
from trialwatch.pruning._forecaster import Forecaster

RANGE = {"low": 0.0, "high": 1.0}
BOWL = """
import os
from trialwatch._core.errors import Interrupted
def train(run, x, y):
    for epoch in run.epochs(10, state={}):
        if f"{run.trial.number} {epoch}" == os.environ.get("STOP"):
            raise Interrupted
        run.batch("train", 1)
        run.batch("train", 1)
        run.log("val", loss=(x - 0.2) ** 2 + (y - 0.7) ** 2 + 0.1 / (epoch + 1))
"""


def bowl(trial):
    return (trial.suggest_float("x", 0, 1) - 0.2) ** 2 + (trial.suggest_float("y", 0, 1) - 0.7) ** 2


def searched(
    level=bowl, trials=30, curve=None, value=min, unit=lambda loss: loss, seed=0, **options
):
    """In plain Optuna, where no length is known beforehand."""

    def objective(trial):
        at, reports = level(trial), []
        for step in range(10):
            reports.append(curve(trial, at, step) if curve else at + 0.1 / (step + 1))
            trial.report(unit(reports[-1]), step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return unit(value(reports))

    pair = {"sampler": ForecastSampler(seed=seed), "pruner": ForecastPruner()}
    study = optuna.create_study(**pair, **options)
    study.optimize(objective, trials, catch=MemoryError)
    return study


def epochs(study):
    return sum(len(trial.intermediate_values) for trial in study.trials)


def test_it_finds_a_bowl_and_stops_most_trials():
    study = searched()
    assert study.best_value < 0.011 and epochs(study) < 200
    assert study.best_value == min(min(t.intermediate_values.values()) for t in study.trials)


def test_no_scale_offset_or_direction_matters():
    plain, other = (
        searched(trials=12),
        searched(trials=12, unit=lambda v: 7 - 1e3 * v, direction="maximize"),
    )
    for ours, theirs in zip(plain.trials, other.trials, strict=True):
        assert ours.params == pytest.approx(theirs.params) and ours.state == theirs.state


@pytest.mark.lengthy
def test_slow_starters_are_found_out():
    def curve(trial, x, step):  # the better the end, the worse the first half
        return 2 + x if step < 5 else 1 - x

    study = searched(lambda trial: trial.suggest_float("x", 0, 1), 40, curve)
    assert study.best_params["x"] > 0.9


@pytest.mark.lengthy
def test_choices_conditions_and_steps_drawn_in_the_function():
    def level(trial):
        width = abs(math.log2(trial.suggest_categorical("width", [64, 8, 16, 32])) - 5)
        if trial.suggest_categorical("kind", ["a", "b", "c"]) == "b":
            return width + abs(trial.suggest_float("rate", 1e-4, 1, log=True) - 0.01)
        return width + 1 + trial.suggest_int("depth", 1, 9, step=2) / 10

    best = searched(level, 40).best_params
    assert (best["kind"], best["width"]) == ("b", 32)


@pytest.mark.parametrize("trouble", ["fails", "diverges", "gives up", "is infeasible"])
@pytest.mark.lengthy
def test_it_keeps_away_from_trouble(trouble):
    def level(trial):
        x, y = trial.suggest_float("x", 0, 1), trial.suggest_float("y", 0, 1)
        if trouble == "is infeasible":
            trial.set_constraint("x", x - 0.4)
        elif x > 0.4 and trouble != "diverges":
            raise MemoryError if trouble == "fails" else optuna.TrialPruned
        return math.nan if x > 0.4 and trouble == "diverges" else y - x

    study = searched(level, 40)
    assert sum(trial.params["x"] > 0.45 for trial in study.trials[20:]) <= 7
    assert study.best_value < -0.25


@pytest.mark.parametrize(
    ("value", "modelled"),
    [
        (lambda reports: reports[-1], True),
        (lambda reports: round(min(reports), 3), True),
        (np.mean, False),
    ],
    ids=["last", "rounded", "mean"],
)
def test_a_value_that_is_not_the_best_report(value, modelled, recwarn):
    study = searched(curve=lambda trial, at, step: at + abs(step - 6) / 10, value=value)
    notices = [str(each.message) for each in recwarn if each.category is Notice]
    assert ["neither its best report nor its last" in each for each in notices] == (
        [] if modelled else [True]
    )
    assert ("trialwatch:forecast" in study.trials[-1].system_attrs) == modelled
    assert sum(trial.state.name == "COMPLETE" for trial in study.trials) > 1


@pytest.mark.parametrize("factor", [1e300, 1e-300])
@pytest.mark.lengthy
def test_extreme_values_give_the_search_of_ordinary_ones(factor):
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        extreme = searched(trials=15, unit=lambda loss: factor * loss)
    for ours, theirs in zip(extreme.trials, searched(trials=15).trials, strict=True):
        assert ours.params == pytest.approx(theirs.params) and ours.state == theirs.state


@pytest.mark.parametrize("unit", [lambda loss: 1.0, round], ids=["flat", "two levels"])
def test_where_values_tie_the_model_goes_on_exploring(unit):
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        trials = searched(trials=15, unit=unit).trials
    assert {trial.state.name for trial in trials} <= {"COMPLETE", "PRUNED"} and len(trials) == 15
    fit = trials[-1].system_attrs["trialwatch:forecast"]["settings"]
    assert np.isfinite([*fit["lengths"].values(), *fit["shape"]]).all()
    proposed = np.array([list(trial.params.values()) for trial in trials[6:]])
    assert len(np.unique(proposed, axis=0)) == 9 and np.ptp(proposed, axis=0).min() > 0.4


def test_with_no_reports_under_threads_and_after_pickling():
    study = optuna.create_study(sampler=ForecastSampler(seed=0), pruner=ForecastPruner())
    study.optimize(bowl, 10, n_jobs=2)
    study = pickle.loads(pickle.dumps(study))
    study.optimize(bowl, 15)
    assert study.best_value < 0.005


def test_trials_that_run_at_once_do_not_crowd():
    study = searched(trials=5)  # later it knows the best spot, and rightly refines it
    points = []
    for trial in [study.ask() for _ in range(4)]:
        bowl(trial)
        points.append(list(trial.params.values()))
    assert min(math.dist(a, b) for a in points for b in points if a is not b) > 0.03


def test_several_objectives_and_many_parameters_are_handed_over():
    several = optuna.create_study(directions=["minimize"] * 2, sampler=ForecastSampler(seed=0))
    with pytest.warns(Notice, match="TPE in place of its model, because .* several objectives"):
        several.optimize(lambda trial: (bowl(trial), trial.params["x"]), 12)
    with pytest.warns(Notice, match="more than 40 parameters"):
        many = searched(lambda trial: sum(trial.suggest_float(f"{n}", 0, 1) for n in range(50)), 12)
    assert not [s for s in (several, many) if "trialwatch:forecast" in s.trials[-1].system_attrs]


def test_a_stopped_trial_tells_its_forecast(project):
    project.write(BOWL, space=dict.fromkeys("xy", RANGE), pruner=None, trials=15).run()
    pruned = [trial for trial in project.trials() if trial.state.name == "PRUNED"]
    assert len(pruned) > 4
    for trial in pruned:
        numbers = re.fullmatch(
            r"at epoch \d, it has reached (\S+), and its forecast is (\S+) "
            r"\((\S+) to (\S+)\)\. .*'s (\S+)",
            trial.user_attrs["detail"],
        )
        reached, middle, low, high, bar = map(float, numbers.groups())
        assert low <= middle <= high <= reached
        assert bar <= middle, "a trial that is expected to lead goes on"
        assert trial.system_attrs[keys.FORECAST_RANGE] == pytest.approx([low, high], rel=1e-3)


def test_points_have_few_digits():
    values = [value for trial in searched().trials for value in trial.params.values()]
    assert all(value == round(value, 4) for value in values)


def test_the_model_uses_one_thread_and_gives_the_others_back(monkeypatch):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    while_proposing = set()
    propose = Forecaster.propose

    def watched(*arguments):
        while_proposing.update(threads())
        return propose(*arguments)

    searched(trials=6)  # so that scipy's own library is loaded
    monkeypatch.setattr(Forecaster, "propose", watched)
    with threadpool_limits(2, user_api="blas"):
        searched(trials=2)
        assert while_proposing == {1} and threads() == {2}


def test_under_repeats_the_model_stays_on_though_the_folds_differ(project):
    code = """
    def train(run, x, y):
        for epoch in run.epochs(6):
            bowl = (x - 0.2) ** 2 + (y - 0.7) ** 2
            run.log("val", loss=bowl + 0.1 / (epoch + 1) + 0.01 * run.repeat)
    """
    project.write(code, space=dict.fromkeys("xy", RANGE), pruner=None, trials=16, repeats=3).run()
    trials = project.trials()
    assert keys.FORECAST in trials[-1].system_attrs
    assert project.study().best_value < 0.1 / 6 + 0.01 + 0.005
    cut_short = [trial for trial in trials if keys.FORECAST_RANGE in trial.system_attrs]
    assert cut_short
    for trial in cut_short:  # the value to beat is a mean, as the views show it
        number, value = re.search(r"trial (\d+)'s (\S+)$", trial.user_attrs["detail"]).groups()
        assert float(value) == pytest.approx(trials[int(number)].value, rel=1e-3)


def test_a_first_repeat_within_the_leaders_spread_is_not_cut_short(project):
    code = """
    def train(run, x):
        for epoch in run.epochs(6):
            run.log("val", loss=x * (1 + epoch) + 20 * run.repeat)
    """
    project.write(code, pruner=None, trials=14, repeats=2, value="last").run()
    assert all(trial.user_attrs["repeats"] for trial in project.trials())


@pytest.mark.parametrize(
    "settings", [{}, {"report_every": 2}, {"budget": "90 epochs", "trials": None}]
)
@pytest.mark.lengthy
def test_an_interrupted_search_ends_the_same(project, monkeypatch, settings):
    usual = {
        "space": dict.fromkeys("xy", RANGE),
        "pruner": None,
        "trials": 16,
        "checkpoint_every": 1,
    }
    project.write(BOWL, **usual | settings).run("study.yaml", "name=calm", "output=runs/study")
    calm = project.trials("calm")
    for trial in calm[3::4]:
        monkeypatch.setenv("STOP", f"{trial.number} {trial.user_attrs['epochs'] - 1}")
        project.run(status=130)
    monkeypatch.delenv("STOP")
    project.run()
    told = [[(t.params, t.intermediate_values) for t in each] for each in (calm, project.trials())]
    assert told[0] == told[1] and "PRUNED" in project.states()


def test_it_imports_no_torch():
    code = (
        "import optuna, sys, trialwatch.pruning as p\n"
        "study = optuna.create_study(sampler=p.ForecastSampler())\n"
        "study.optimize(lambda trial: trial.suggest_float('x', 0, 1), 9)\n"
        "sys.exit('torch' in sys.modules or 'scipy' not in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_a_trial_that_is_stopped_between_repeats_is_no_failure(project):
    code = "def train(run, x): return (x - 0.3) ** 2 + 0.001 * (run.seed % 7)"
    project.write(code, pruner=None, trials=8, repeats=3).run()
    stopped = [trial for trial in project.trials() if trial.state.name == "PRUNED"]
    ranking = Ranking.of(project.study().directions)
    assert stopped and not any(TrialSummary(trial, ranking).is_failure for trial in stopped)


def test_no_point_is_trained_twice_on_a_plateau():
    def level(trial):
        trial.suggest_int("layers", 2, 2)
        noise = np.random.default_rng(trial.number).normal(0, 0.01)
        return max(0, math.log10(trial.suggest_float("lr", 1e-5, 0.1, log=True)) + 3) + noise

    rates = [trial.params["lr"] for trial in searched(level, 25).trials]
    assert len(set(rates)) == len(rates)


def test_a_repeat_with_a_huge_value_is_stopped(project):
    code = "def train(run, x): return 1e200 if x > 0.6 else x + 0.001 * run.repeat"
    project.write(code, pruner=None, trials=2, repeats=3, enqueue=[{"x": 0.2}, {"x": 0.9}]).run()
    assert project.states() == {"COMPLETE": 1, "PRUNED": 1}
