import math

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from trialwatch.pruning import OutlookSampler
from trialwatch.pruning._hindsight import Hindsight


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
    recast = Hindsight(pruned_by_best=True).recast(study, study.trials, ranks_pruned)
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


def test_it_explores_more_than_tpe_and_still_finds_the_optimum():
    def spread_and_best(sampler):
        study = optuna.create_study(sampler=sampler)
        study.optimize(lambda t: sum((t.suggest_float(n, 0, 1) - 0.3) ** 2 for n in "xy"), 80)
        return np.median([t.value for t in study.trials[40:]]), study.best_value

    ours = spread_and_best(OutlookSampler(seed=0))
    assert ours[0] > 2 * spread_and_best(optuna.samplers.TPESampler(seed=0))[0]
    assert ours[1] < 0.005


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
            study.tell(asked, asked.params["rate"])
        return [t.params for t in study.trials]

    assert draws() == draws()
