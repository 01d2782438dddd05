"""The study's `value`: which epochs give a trial its value, and all that follows them."""

import json

import pytest
import torch

from tests.support import interrupted_once
from trialwatch._config.study_file import load
from trialwatch._core import keys
from trialwatch._run.outcome import value_when_pruned
from trialwatch._study.results import Results
from trialwatch._study.scored import values_so_far

LOSSES = [0.9, 0.1, 0.5, 0.7, 0.3]
MEAN = {"last": 3}
# The model's one weight is the epoch that it has last trained.
TRAIN = """
import math, torch
nan = math.nan
METRIC = "val/loss"
def train(run, x):
    model = torch.nn.Linear(1, 1, bias=False)
    losses = {losses}
    for epoch in run.epochs(len(losses), model=model):
        model.weight.data.fill_(epoch)
        run.batch("train", 1, loss=1.0)
        if losses[epoch] is not None:
            run.log("val", loss=losses[epoch], size=10 * epoch + 1, flat=0.1)
    {ending}
"""
PROGRAM = f"""
for epoch, loss in enumerate({LOSSES}):
    print(f"epoch {{epoch + 1}} val_loss={{loss}}")
"""


def trained(project, losses=LOSSES, ending="", status=0, **settings):
    project.write(TRAIN.format(losses=losses, ending=ending), trials=1, **settings)
    project.run(status=status)
    return project.trials()[0]


def epoch_of_weights(project, trial):
    return torch.load(project.directory(trial) / "best.pt")["model"]["weight"].item()


@pytest.mark.parametrize(
    ("settings", "losses", "value", "epoch"),
    [
        ({"value": "best"}, LOSSES, 0.1, 1),
        ({"value": "last"}, LOSSES, 0.3, 4),
        ({"value": MEAN}, LOSSES, 0.5, 4),
        ({"value": MEAN}, [0.2, 0.4], 0.3, 1),
        ({"value": MEAN}, [0.9, 0.1, None, 0.2, 0.6, None], 0.3, 4),
        ({"value": MEAN, "nan": "skip"}, "[0.9, 0.1, nan, 0.2, 0.6, nan]", 0.3, 4),
        ({"value": "last", "patience": 2}, LOSSES, 0.7, 3),
        ({"value": "last", "time_per_trial": 1e-9}, LOSSES, 0.9, 0),
        ({"value": MEAN, "report_every": 1}, LOSSES, 0.5, 4),
        ({"value": "last", "report_every": 1}, [0.1, 0.4, None, None], 0.4, 1),
    ],
    ids=str,
)
def test_the_value_the_weights_and_the_figures_agree(project, settings, losses, value, epoch):
    trial = trained(project, losses, **settings)
    assert trial.value == pytest.approx(value)
    assert trial.user_attrs["at_best/val/loss"] == trial.value
    assert epoch_of_weights(project, trial) == epoch
    assert trial.system_attrs[keys.SCORED]["row"] == project.history(trial)[epoch]


def test_bests_and_reports_stay_as_they_were_logged(project):
    trial = trained(project, value=MEAN)
    assert (trial.user_attrs["best/val/loss"], trial.user_attrs["best_epoch/val/loss"]) == (0.1, 1)
    assert list(trial.intermediate_values.values()) == LOSSES


def test_other_objectives_and_constraints_are_means_over_the_same_epochs(project):
    both = {"metric": ["val/loss", "val/size"], "direction": ["min", "min"]}
    bounds = {"val/size": {"max": 31}, "val/flat": {"max": 0.1}}  # 0.1 * 3 / 3 is above 0.1
    trial = trained(project, value=MEAN, constraints=bounds, **both)
    assert trial.values == pytest.approx([0.5, 31])
    assert trial.user_attrs["at_best/val/size"] == 31
    assert trial.user_attrs["feasible"] is True


def test_a_constraint_that_only_the_best_epoch_meets_is_broken(project):
    trial = trained(project, value="last", constraints={"val/size": {"max": 20}}, status=1)
    assert trial.user_attrs["detail"] == "val/size is 41, and its max is 20"


def test_the_metric_beside_a_final_one_follows(project):
    both = {"metric": ["final/test", "val/loss"], "direction": ["min", "min"]}
    trial = trained(project, ending="run.log(test=7)", value=MEAN, **both)
    assert trial.values == pytest.approx([7, 0.5])


@pytest.mark.parametrize(
    "returned", ["run.best['val/loss']", "run.best[METRIC]", "min(losses[: run.epoch])"]
)
def test_a_returned_value_wins_with_its_weights(project, returned):
    trial = trained(project, ending=f"return {returned}", value="last")
    assert trial.value == 0.1
    assert trial.system_attrs[keys.SCORED]["row"]["epoch"] == 1
    assert epoch_of_weights(project, trial) == 1


def test_load_best_loads_what_best_pt_holds(project):
    ending = "run.load_best(); run.log(loaded=model.weight)"
    trial = trained(project, [0.1, 0.4, None], ending, value="last")
    assert trial.user_attrs["final/loaded"] == epoch_of_weights(project, trial) == 1


def test_a_pruned_trial_is_shown_by_what_it_had_reached(project):
    trained(project, value={"last": 2}, pruner={"name": "threshold", "lower": 0.2}, status=1)
    (trial,) = Results(load(project.folder / "study.yaml")).trials
    assert values_so_far(trial, ["val/loss"]) == [0.5]
    assert value_when_pruned(project.trials()[0]) == 0.5
    assert trial.user_attrs["detail"].startswith("at epoch 1, ")


def test_a_program_follows_it(project):
    project.write_script(PROGRAM, metric="val_loss", trials=1, value=MEAN).run()
    (entry,) = json.loads(project.run("best", "study.yaml", "--json").stdout)
    assert entry["value"] == pytest.approx(0.5)
    assert (entry["scored"]["epoch"], entry["scored"]["val_loss"]) == (4, 0.3)


def test_a_resumed_trial_keeps_the_epochs_before_its_checkpoint(tmp_path):
    def train(run, interrupt):
        for epoch in run.epochs(len(LOSSES), state={}):
            if epoch == 4:
                interrupt()
            run.log("val", loss=LOSSES[epoch])

    _, resumed = interrupted_once(train, tmp_path, None, metric="val/loss", value=MEAN)
    assert resumed.began_at == 4
    assert resumed.trial.study.trials[0].value == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("code", "metric", "message"),
    [
        ("def train(run, x): return x", None, "needs a `metric`"),
        ("def train(trial, x): return x", None, "plain Optuna objective returns"),
        ("def train(run, x): pass", "final/test", "comes after the training"),
    ],
)
def test_it_is_refused_where_it_can_have_no_effect(project, code, metric, message):
    assert message in project.write(code, metric=metric, value="last").run(status=2).stderr


def test_it_cannot_change_within_a_study(project):
    project.write(trials=1, value=MEAN).run()
    refusal = project.run("study.yaml", "value=best", status=2).stderr
    assert "the stored study's is {last: 3}" in refusal
    project.run("study.yaml", "value=best", "changed=fresh")
    (old,), (new,) = project.trials("study.1"), project.trials()
    assert new.value == new.user_attrs["best/val/loss"]
    assert old.value > old.user_attrs["best/val/loss"]
