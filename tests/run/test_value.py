"""A trial's value is the number that was meant, or the launch stops."""

import contextlib
import statistics

import numpy as np
import optuna
import pytest
import torch
from sklearn.model_selection import KFold
from torch.utils.data import DataLoader

import trialwatch
from tests.support import one_trial
from trialwatch._core.errors import SearchError
from trialwatch.pruning import ForecastPruner, ForecastSampler

X = torch.ones(4, 1)
VAL, TEST = [(X, X)], [(X, 2 * X)]


def logs_a_curve(run):
    for loss in (2.0, 1.0, 0.1):
        run.log("val", loss=loss)


def meters_epochs_of_batches(run):
    for epoch in range(3):
        run.batch("val", 8, loss=epoch)


def trains_and_evaluates(run):
    for _ in range(3):
        run.batch("train", 8, loss=1)
        run.evaluate(torch.nn.Linear(1, 1), VAL, trialwatch.regression)


@pytest.mark.parametrize("train", [logs_a_curve, meters_epochs_of_batches, trains_and_evaluates])
def test_a_loop_that_closes_no_epoch_is_refused(train):
    with pytest.raises(SearchError, match=r"run\.end_epoch\(\)"):
        one_trial(train, metric="val/loss")


def test_one_evaluation_in_batches_is_no_loop():
    def train(run):
        for loss in (1, 2, 3):
            run.batch("val", 1, loss=loss)

    assert one_trial(train, metric="val/loss").value == 2


def test_a_test_set_does_not_replace_the_validation_set(project):
    code = """
    import torch, trialwatch
    def train(run, x):
        model, ones = torch.nn.Linear(1, 1), torch.ones(4, 1)
        for epoch in run.epochs(2):
            run.evaluate(model, [(ones, ones)], trialwatch.regression)
            run.evaluate(model, [(ones, 2 * ones)], trialwatch.regression)
    """
    assert 'phase="test"' in project.write(code).run(status=1).stderr
    assert project.states() == {"FAIL": 1}


def test_a_second_evaluation_that_is_no_second_data_set():
    samples = torch.utils.data.TensorDataset(X, X)

    def train(run):
        model = torch.nn.Linear(1, 1)
        for _ in run.epochs(1):
            run.evaluate(model, TEST, trialwatch.regression)
            model.bias.data += 1  # training, of which the run is not told
            run.evaluate(model, DataLoader(samples), trialwatch.regression)
            run.evaluate(model, DataLoader(samples, 3), lambda *_: {"batch_size": 1, "loss": 7})
            for data in (VAL, TEST):
                run.evaluate(model, data, trialwatch.regression, phase="other")

    assert one_trial(train, metric="val/loss").value == 7


def names_its_fold(run):
    for fold in run.epochs(3):
        run.log(acc=fold)


def counts_its_folds(run, folds=(1, 2, 3)):
    for i in run.epochs(len(folds)):
        run.log(acc=folds[i])


def splits_by_hand(run):
    for train_idx, val_idx in KFold(3).split(np.arange(9)):
        run.log(acc=train_idx[0] + val_idx[0])
        run.end_epoch()


def has_a_curve_for_each_fold(run):
    for fold in range(3):
        for epoch in range(2):
            run.log(acc=fold + epoch)
            run.end_epoch()


@pytest.mark.parametrize(
    "train", [names_its_fold, counts_its_folds, splits_by_hand, has_a_curve_for_each_fold]
)
def test_the_luckiest_fold_is_no_value(train):
    with pytest.raises(SearchError, match="luckiest fold"):
        one_trial(train, "maximize", metric="acc")


def test_one_fold_trained_for_many_epochs_is_a_curve():
    def train(run, fold=2, epochs_per_fold=3):
        for _ in run.epochs(epochs_per_fold):
            run.log(acc=fold + run.epoch)

    assert one_trial(train, "maximize", metric="acc").value == 4


SCORES = [[0.5, 0.5, 0.5, 0.6, 0.4], [0.9, 0.9, 0.9, 0.0, 0.3], [0.9, 0.9, 0.1, 0.1, 0.1]]


def by_name(run):
    for fold in run.epochs(5):
        run.log(loss=SCORES[run.trial.number][fold])
    return statistics.mean(row["loss"] for row in run.history)


def by_its_value(trial):
    for step, score in enumerate(SCORES[trial.number]):
        trial.report(score, step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return statistics.mean(SCORES[trial.number])


@pytest.mark.parametrize("objective", [trialwatch.watch(by_name, metric="loss"), by_its_value])
def test_folds_are_not_pruned_as_a_curve(objective):
    study = optuna.create_study(sampler=ForecastSampler(seed=0), pruner=ForecastPruner())
    study.optimize(objective, 3)
    assert study.best_trial.number == 2


@pytest.mark.parametrize("is_reset", [False, True])
def test_a_model_that_each_trial_trains_further_is_refused(is_reset):
    model = torch.nn.Linear(1, 1)

    def train(run):
        if is_reset:
            model.reset_parameters()
        for _ in run.epochs(2, model=model):
            model.bias.data -= 1
            run.log(loss=model.bias)

    study = optuna.create_study()
    refused = pytest.raises(SearchError, match="inside the function")
    with contextlib.nullcontext() if is_reset else refused:
        study.optimize(trialwatch.watch(train, metric="loss"), 2)
    assert study.trials[1].state.name == ("COMPLETE" if is_reset else "FAIL")


def test_a_new_split_in_each_epoch_of_one_model_is_a_curve():
    def train(run):
        for epoch in run.epochs(3, model=torch.nn.Linear(1, 1)):
            train_idx, val_idx = np.split(np.random.permutation(9), [6])
            run.log(acc=epoch + len(train_idx) + len(val_idx))

    assert one_trial(train, "maximize", metric="acc").value == 11
