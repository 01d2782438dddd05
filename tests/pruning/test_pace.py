"""Slow starters, under both pruners."""

import math

import optuna
import pytest

from trialwatch._core import keys
from trialwatch.pruning import ForecastPruner, ForecastSampler, OutlookPruner

LENGTH = 20
PEAKS_EARLY = [3.6, 2.7, 2.55, 2.52] + [2.52 + 0.02 * n for n in range(1, 17)]
IMPROVES_TO_THE_END = [2.52 + 1.1 * 0.5**epoch for epoch in range(LENGTH)]
STARTS_SLOWLY = [2.48 + 1.55 * math.exp(-((epoch / 7) ** 2)) for epoch in range(LENGTH)]


@pytest.fixture(params=["forecast", "outlook"])
def lengths(request):
    """How far each curve gets, one after the other. `params` has a value for each of them."""

    def lengths(*curves, **params):
        def objective(trial):
            trial.suggest_float("x", 0, 1)
            for name, values in params.items():
                trial.suggest_float(name, values[trial.number], values[trial.number])
            curve = curves[trial.number]
            trial.storage.set_trial_system_attr(trial._trial_id, keys.LAST_STEP, len(curve) - 1)
            for step, loss in enumerate(curve):
                trial.report(loss, step)
                if step < len(curve) - 1 and trial.should_prune():
                    raise optuna.TrialPruned
            return min(curve)

        pruner = ForecastPruner() if request.param == "forecast" else OutlookPruner()
        study = optuna.create_study(sampler=ForecastSampler(seed=0), pruner=pruner)
        study.optimize(objective, len(curves))
        return [len(trial.intermediate_values) for trial in study.trials]

    return lengths


def test_a_slow_starter_goes_on_where_the_leader_had_time_to_spare(lengths):
    assert lengths(PEAKS_EARLY, STARTS_SLOWLY) == [20, 20]


def test_it_is_stopped_where_the_leader_needed_all_its_epochs(lengths):
    assert lengths(IMPROVES_TO_THE_END, STARTS_SLOWLY)[1] < 5


def test_a_trial_that_trails_and_has_stalled_is_stopped(lengths):
    worse = [loss + 0.3 for loss in PEAKS_EARLY]
    assert 4 < lengths(PEAKS_EARLY, worse)[1] <= 8


def test_a_trial_that_crawls_is_stopped(lengths):
    crawls = [4.0 - 0.001 * epoch for epoch in range(LENGTH)]
    assert lengths(PEAKS_EARLY, crawls)[1] <= 3


def test_a_plateau_before_the_leaders_own_drop_is_not_a_peak(lengths):
    def with_a_drop(plateau, end):
        return [3.0] + [plateau] * 9 + [end] * 10

    assert lengths(with_a_drop(1.0, 0.5), with_a_drop(1.0, 0.4)) == [20, 20]


@pytest.mark.parametrize(("name", "long"), [("warmup_ratio", 0.27), ("warmup_steps", 500)])
def test_a_longer_warmup_is_not_punished(lengths, name, long):
    leader, poor, warms_up = [1.7, 1.5, 1.42, 1.4], [2.6, 2.5, 2.45, 2.4], [2.9, 1.45, 1.33, 1.3]
    assert lengths(leader, poor, warms_up, **{name: [0, 0, long]})[2] == 4


def test_a_trial_that_is_ahead_of_the_leaders_curve_goes_on(lengths):
    poor, leader = [0.69, 0.68, 0.675, 0.669], [0.666, 0.51, 0.589, 0.471]
    assert lengths(poor, leader, [0.635, 0.362, 0.696, 0.608]) == [4, 4, 4]


def test_no_verdict_on_a_reading_from_before_any_training(lengths):
    def from_scratch(start, end):
        return [end + (start - end) * 0.4**row for row in range(6)]

    curves = [from_scratch(4.17 + 0.01 * n, end) for n, end in enumerate([2.5, 3.2, 3.0, 3.4, 2.4])]
    assert min(lengths(*curves)) > 1


def test_a_fine_tuning_is_won_by_its_lowest_good_rate(project):
    code = """
    import math
    def train(run, lr):
        for epoch in run.epochs(20):
            progress = (epoch + 1) * (lr / 2e-5) ** 0.6
            overfitting = 0.01 * max(0, progress - 12)
            floor = 2.5 + 0.03 * math.log(lr / 2e-5) ** 2
            run.log("val", loss=floor + 1.5 * math.exp(-((progress / 5) ** 2)) + overfitting)
    """
    space = {"lr": {"low": 1e-5, "high": 1e-3, "log": True}}
    project.write(code, space=space, pruner=None, trials=None, budget="200 epochs").run()
    assert project.study().best_params["lr"] == pytest.approx(2e-5, rel=0.3)
