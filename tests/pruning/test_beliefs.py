"""What the search makes of parameters by their names, and of those that do nothing."""

import numpy as np
import optuna
import pytest

from trialwatch._core import keys
from trialwatch.pruning import ForecastPruner, ForecastSampler


def searched(loss_of, seed=0, trials=16, **ranges):
    def objective(trial):
        params = {name: trial.suggest_float(name, *each) for name, each in ranges.items()}
        return loss_of(**params)

    study = optuna.create_study(sampler=ForecastSampler(seed=seed), pruner=ForecastPruner())
    study.optimize(objective, trials)
    return study


def test_the_rate_is_believed_to_matter_most_and_a_minor_parameter_least():
    study = searched(lambda **_: 1.0, trials=5, lr=(0, 1), other=(0, 1), beta2=(0, 1))
    lengths = study.trials[-1].system_attrs[keys.FORECAST]["settings"]["lengths"]
    assert lengths["lr"] < lengths["other"] < lengths["beta2"]


def test_the_trials_overrule_a_belief():
    def loss_of(lr, dropout):  # the rate does nothing, and more dropout is better
        return 1 - dropout

    assert searched(loss_of, lr=(0, 1), dropout=(0, 0.5)).best_params["dropout"] > 0.47


def test_a_parameter_that_does_nothing_is_tried_on_both_sides():
    study = searched(lambda lr, idle: (lr - 0.4) ** 2, lr=(0, 1), idle=(0, 1))
    tried = [trial.params["idle"] for trial in study.trials]
    assert min(tried) < 0.25
    assert max(tried) > 0.75


@pytest.mark.lengthy
def test_parameters_that_do_nothing_keep_away_from_their_ends_and_get_no_hint(project):
    code = """
    import math
    def train(run, lr, a, b, c):
        for epoch in run.epochs(4):
            run.log("val", loss=(math.log10(lr) + 2.5) ** 2 + 1 / (epoch + 1))
    """
    space = {name: {"low": 1.0, "high": 2.0} for name in "abc"}
    space["lr"] = {"low": 1e-4, "high": 0.1, "log": True}
    project.write(code, space=space, pruner=None, trials=None, budget="40 epochs")
    idle = []
    for seed in range(3):
        ended = project.run("study.yaml", f"seed={seed}", f"name=s{seed}", "output=runs/study")
        assert "To widen it" not in ended.stdout
        idle += [trial.params[name] for trial in project.trials(f"s{seed}") for name in "abc"]
    # Random draws would put a tenth of them there, and a search with no limits a fifth.
    assert np.mean(abs(np.array(idle) - 1.5) > 0.45) < 0.1
