"""The pruners and the model, in a study whose `value` is its last reports."""

import json

import optuna
import pytest
from optuna.trial import TrialState

from trialwatch._core import keys
from trialwatch.pruning import OutlookPruner

NOISY = """
import random
def train(run, x):
    noise = random.Random(run.seed)
    for epoch in run.epochs(20):
        run.log("val", loss=(x - 0.3) ** 2 + 1 / (epoch + 1) + noise.gauss(0, 0.01))
"""


def is_pruned(curve, others, window):
    """Whether the outlook rule stops a curve of 20 steps. `others` are curves with their values."""
    study = optuna.create_study(pruner=OutlookPruner())
    attrs = {keys.LAST_STEP: 19} | ({keys.VALUE_WINDOW: window} if window else {})
    for reports, value in [*others, (curve, None)]:
        state = TrialState.RUNNING if value is None else TrialState.COMPLETE
        steps = dict(enumerate(reports))
        study.add_trial(
            optuna.create_trial(
                state=state, value=value, intermediate_values=steps, system_attrs=attrs
            )
        )
    return study.pruner.prune(study, study.trials[-1])


@pytest.mark.parametrize(("window", "expected"), [(None, True), (1, False), (3, False)])
def test_a_running_trials_lucky_report_is_no_bar(window, expected):
    others = [([0.6] * 20, 0.6), ([0.9, 0.1] + [0.9] * 10, None)]
    assert is_pruned([0.5] * 10, others, window) is expected


@pytest.mark.parametrize(("window", "expected"), [(None, False), (1, True), (3, True)])
def test_a_trials_own_lucky_report_does_not_save_it(window, expected):
    assert is_pruned([0.1] + [0.9] * 12, [([0.6] * 20, 0.6)], window) is expected


@pytest.mark.parametrize("value", ["last", {"last": 5}], ids=str)
def test_the_model_stays_on(project, value):
    project.write(NOISY, pruner="auto", trials=12, value=value).run()
    trials = project.trials()
    assert all(keys.FORECAST in trial.system_attrs for trial in trials)
    details = [trial.user_attrs["detail"] for trial in trials if trial.state == TrialState.PRUNED]
    assert details and all("its forecast is" in detail for detail in details)
    assert project.study().best_params["x"] == pytest.approx(0.3, abs=0.15)


@pytest.mark.parametrize(("prune_after", "most"), [(0, 18), (15, 5), (20, 0)])
def test_replay_heeds_prune_after(project, prune_after, most):
    points = [{"x": 0.3}, {"x": 1.0}]
    project.write(NOISY, trials=2, enqueue=points, value={"last": 5}, prune_after=prune_after).run()
    replays = json.loads(project.run("replay", "study.yaml", "--json").stdout)
    assert max(replay["epochs_saved"] for replay in replays) == most
