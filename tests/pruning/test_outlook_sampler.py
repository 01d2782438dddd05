import math

import numpy as np
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import TrialState

from trialwatch.pruning import OutlookSampler
from trialwatch.pruning._hindsight import Hindsight, HindsightSampler


def trial(state, curve, value=None):
    return optuna.create_trial(
        state=TrialState[state],
        value=value,
        params={"x": 0.5},
        distributions={"x": FloatDistribution(0, 1)},
        intermediate_values=dict(enumerate(curve)),
    )


def seen(trials, direction="minimize", ranks_pruned=True):
    study = optuna.create_study(direction=direction)
    study.add_trials(trials)
    recast = Hindsight(pruned_by_best=True).recast(
        study, study.trials, TPESampler() if ranks_pruned else RandomSampler()
    )
    assert [t.state for t in study.trials] == [t.state for t in trials]
    return [(t.state.name, t.value) for t in recast]


def test_a_pruned_trial_is_seen_by_its_best_value():
    assert seen([trial("PRUNED", [3, 1, 2], 2)]) == [("COMPLETE", 1)]
    assert seen([trial("PRUNED", [1, 3, 2], 2)], "maximize") == [("COMPLETE", 3)]


def test_failed_and_diverged_trials_are_seen_as_the_worst():
    trials = [trial("COMPLETE", [2, 1], 1), trial("PRUNED", [0, math.nan]), trial("FAIL", [0])]
    assert seen(trials)[1:] == [("PRUNED", None)] * 2
    assert seen(trials, ranks_pruned=False)[1:] == [("COMPLETE", 1.1)] * 2


def test_reports_are_not_mixed_with_values_of_another_scale():
    assert seen([trial("COMPLETE", [2, 1], 100), trial("PRUNED", [4, 3], 3)])[1] == ("PRUNED", 3)


def bowl(trial, names="xy"):
    """Pruned wherever it is no new best."""
    loss = sum((trial.suggest_float(name, 0, 1) - 0.3) ** 2 for name in names)
    trial.report(loss, 0)
    if trial.number and loss > trial.study.best_value:
        raise optuna.TrialPruned
    return loss


def searched(sampler, objective=bowl):
    study = optuna.create_study(sampler=sampler)
    study.enqueue_trial({"x": 0.0, "y": 0.0})
    study.optimize(objective, 80, catch=MemoryError)
    return study


def distance_from_earlier_trials(study):
    points = np.array([list(trial.params.values()) for trial in study.trials])
    return np.mean([np.linalg.norm(points[:i] - points[i], axis=1).min() for i in range(40, 80)])


@pytest.mark.lengthy
def test_it_explores_where_refining_gains_nothing():
    def flat_bottomed(trial):
        trial.report(loss := max(0.3, sum(trial.suggest_float(n, 0, 1) ** 2 for n in "uvwxyz")), 0)
        if trial.number:
            raise optuna.TrialPruned
        return loss

    samplers = OutlookSampler(seed=0), HindsightSampler(TPESampler(seed=0), Hindsight(True))
    ours, tpe = (distance_from_earlier_trials(searched(s, flat_bottomed)) for s in samplers)
    assert ours > 1.3 * tpe


@pytest.mark.lengthy
def test_it_refines_while_that_pays():
    def mean_best(kind):
        studies = [searched(kind(seed=s), lambda trial: bowl(trial, "uvwxyz")) for s in range(4)]
        return np.mean([study.best_value for study in studies])

    assert mean_best(OutlookSampler) < mean_best(RandomSampler) / 3


def test_it_does_not_explore_where_trials_fail():
    def objective(trial):
        if trial.suggest_float("x", 0, 1) + 0 * trial.suggest_float("y", 0, 1) > 0.5:
            raise MemoryError
        return bowl(trial)

    late = searched(OutlookSampler(seed=0), objective).trials[30:]
    assert sum(trial.state == TrialState.FAIL for trial in late) < len(late) / 5


def test_it_is_plain_tpe_while_nothing_is_pruned():
    def values(sampler):
        study = searched(sampler, lambda t: t.suggest_float("x", 0, 1) + t.suggest_float("y", 0, 1))
        return [trial.value for trial in study.trials]

    assert values(OutlookSampler(seed=0)) == values(TPESampler(seed=0))


def test_it_takes_every_kind_of_parameter_and_repeats_under_a_seed():
    kinds = {
        "rate": FloatDistribution(1e-5, 1, log=True),
        "width": IntDistribution(16, 64, step=16),
        "kind": CategoricalDistribution(["a", None, 3]),
        "single": IntDistribution(1, 1),
    }

    def draws():
        study = optuna.create_study(sampler=OutlookSampler(seed=1))
        for _ in range(25):
            asked = study.ask(kinds)
            asked.report(asked.params["rate"], 0)
            study.tell(asked, state=TrialState.PRUNED)
        return [t.params for t in study.trials]

    assert draws() == draws()


def test_a_second_study_learns_nothing_from_the_first():
    def towards(target):
        def objective(trial):
            return abs(trial.suggest_float("x", 0, 1) - target)

        study = optuna.create_study(sampler=sampler)
        study.optimize(objective, 40)
        return np.median([trial.params["x"] for trial in study.trials[20:]])

    sampler = OutlookSampler(seed=0)
    assert towards(0.1) < 0.3 and towards(0.9) > 0.7
