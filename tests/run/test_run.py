import json
import math
import pickle
from dataclasses import replace

import numpy as np
import optuna
import pytest
import torch
from optuna.pruners import ThresholdPruner
from optuna.trial import TrialState
from tqdm import tqdm

import trialwatch
from tests.support import one_trial
from trialwatch import Run, SearchError


def curve(*values, key="loss"):
    def train(run):
        for epoch in run.epochs(len(values)):
            run.log("val", **{key: values[epoch]})

    return train


def test_the_value_is_the_best_epochs():
    trial = one_trial(curve(0.5, 0.912, 0.912, 0.861, key="acc"), "maximize", metric="val/acc")
    assert trial.value == 0.912
    assert trial.intermediate_values == {0: 0.5, 1: 0.912, 2: 0.912, 3: 0.861}
    attrs = dict(trial.user_attrs)
    assert attrs.pop("uid").startswith("0000-")
    assert attrs == {
        "epochs": 4,
        "best/val/acc": 0.912,
        "best_epoch/val/acc": 1,
        "at_best/val/acc": 0.912,
    }


def test_negative_scores_register():
    assert one_trial(curve(-5, -3, -4), "maximize", metric="val/loss/mean").value == -3


def test_a_pruned_trial_keeps_its_state_curve_and_best(tmp_path):
    pruner = ThresholdPruner(upper=5)
    trial = one_trial(curve(2, 1, 9, 0), pruner=pruner, metric="val/loss", directory=tmp_path)
    assert (trial.state, trial.value) == (TrialState.PRUNED, 9)
    assert trial.intermediate_values == {0: 2, 1: 1, 2: 9}
    assert (trial.user_attrs["best/val/loss"], trial.user_attrs["reason"]) == (1, "pruned")
    assert len(trialwatch.read_history(tmp_path / trial.user_attrs["uid"])) == 3


def test_the_pruner_is_not_asked_after_the_last_epoch():
    assert one_trial(curve(1, 9), pruner=ThresholdPruner(upper=5), metric="val/loss").value == 1


def test_swallowing_the_pruning_does_not_complete_the_trial():
    def train(run):
        try:
            curve(9, 1)(run)
        except Exception:
            return 0.0

    assert (
        one_trial(train, pruner=ThresholdPruner(upper=5), metric="val/loss").state.name == "PRUNED"
    )


@pytest.mark.parametrize(
    "train", [curve(1, math.nan, 0), curve(1, math.inf), curve(1, -math.inf), lambda run: math.nan]
)
def test_divergence_prunes(train):
    trial = one_trial(train, metric="val/loss")
    assert (trial.state, trial.user_attrs["reason"]) == (TrialState.PRUNED, "diverged")
    assert trial.user_attrs.get("best/val/loss", 1) == 1


def test_a_misspelt_metric_names_the_near_match():
    with pytest.raises(SearchError, match="Did you mean 'val/loss'"):
        one_trial(curve(1), metric="val/los")


def test_an_epoch_without_the_metric_is_not_reported():
    assert one_trial(curve(None, 2, None), metric="val/loss").intermediate_values == {1: 2}


@pytest.mark.parametrize("leave", ["break", "return", "held"])
def test_an_epoch_that_is_left_closes_unpruned(leave):
    def train(run):
        held = run.epochs(9) if leave == "held" else None
        for epoch in held or run.epochs(9):
            run.log("val", loss=[3, 9][epoch])
            if epoch == 1:
                if leave == "return":
                    return
                break

    trial = one_trial(train, pruner=ThresholdPruner(upper=5), metric="val/loss")
    assert (trial.value, trial.user_attrs["epochs"]) == (3, 2)


def test_an_epoch_that_raises_does_not_close(tmp_path):
    def train(run, x):
        for epoch in run.epochs(9):
            run.log("val", loss=3 - epoch)
            if epoch == 1:
                raise ValueError("too\nhot")

    trial = one_trial(
        train, catch=ValueError, metric="val/loss", space={"x": 4}, directory=tmp_path
    )
    attrs, folder = trial.user_attrs, tmp_path / trial.user_attrs["uid"]
    assert (attrs["epochs"], attrs["best/val/loss"], attrs["reason"]) == (
        1,
        3,
        "ValueError: too hot",
    )
    assert "Traceback" in (folder / "output.log").read_text()
    assert json.loads((folder / "params.json").read_text())["params"] == {"x": 4}


def test_values_after_the_loop_are_final():
    def train(run):
        for _ in run.epochs(9):
            run.log("val", loss=2)
            break
        run.log("val", loss=0)
        run.batch("test", 2, acc=1)

    trial = one_trial(train, metric="val/loss")
    assert (trial.value, trial.user_attrs["epochs"]) == (2, 1)
    assert (trial.user_attrs["final/val/loss"], trial.user_attrs["final/test/acc"]) == (0, 1)


def test_values_before_the_loop_do_not_spoil_the_first_epoch():
    run = Run()
    run.log(size=7, loss=100)
    for _ in run.epochs(2):
        run.log(loss=1)
    assert (run.history[0]["size"], run.history[0]["loss"]) == (7, 1)


def test_stop_ends_the_loop_and_completes():
    def train(run):
        for epoch in run.epochs(9):
            if epoch == 2:
                run.stop()
            run.log("val", loss=-epoch)

    trial = one_trial(train, metric="val/loss")
    assert (trial.value, trial.user_attrs["reason"]) == (-2, "stopped")


def test_several_loops_count_on():
    seen = []

    def train(run):
        for phase in ("pre", "val"):
            for epoch in run.epochs(2):
                seen.append((epoch, run.epoch))
                run.log(phase, loss=5 - epoch)

    assert one_trial(train, metric="val/loss").intermediate_values == {2: 5, 3: 4}
    assert seen == [(0, 0), (1, 1), (0, 2), (1, 3)]


def test_the_luckiest_fold_is_not_a_score():
    def folds(run):
        curve(2, 1)(run)
        curve(4, 3)(run)

    with pytest.raises(SearchError, match="2 loops logged"):
        one_trial(folds, metric="val/loss")
    assert one_trial(lambda run: folds(run) or 2, metric="val/loss").value == 2


def test_a_function_with_no_epochs_gets_one():
    trial = one_trial(lambda run: run.log("val", loss=np.float32(2)), metric="val/loss")
    assert (trial.value, trial.user_attrs["epochs"]) == (2, 1)


def test_several_metrics_come_from_the_first_ones_best_epoch():
    def train(run):
        for epoch in run.epochs(3):
            run.log(loss=[3, 1, 2][epoch], size=[1, 8, 5][epoch])

    trial = one_trial(train, ["minimize", "minimize"], metric=["loss", "size"])
    assert (trial.values, trial.intermediate_values) == ([1, 8], {})
    assert trial.user_attrs["best/size"] == 1


def test_returned_values():
    assert one_trial(lambda run: torch.tensor(2.0, requires_grad=True)).value == 2
    assert one_trial(lambda run: np.array([1, 2]), ["minimize"] * 2).values == [1, 2]
    for wrong in ("1", {"loss": 1}, (1, 2)):
        with pytest.raises(TypeError, match="must return 1 number"):
            one_trial(lambda run, wrong=wrong: wrong)


def test_misuse_is_explained():
    run = Run()
    with pytest.raises(TypeError, match="'lr', a float"):
        run.epochs(2, lr=0.1)
    with pytest.raises(TypeError, match="by name"):
        run.log({"loss": 1})
    loop = run.epochs(2, model=torch.nn.Linear(1, 1))
    next(loop)
    with pytest.raises(RuntimeError, match="end_epoch"):
        run.end_epoch()


def test_load_best_and_best_file(tmp_path):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = Run(best={"loss": "min"}, directory=tmp_path)
    for epoch in run.epochs(4, model=torch.nn.DataParallel(model), optimizer=optimizer):
        model.bias.data.fill_(epoch)
        run.log(loss=abs(epoch - 1))
    run.load_best()
    assert model.bias.item() == 1
    assert torch.load(tmp_path / "best.pt", weights_only=True)["model"]["bias"].item() == 1


@pytest.mark.filterwarnings("ignore:run.epochs was given")
def test_load_best_never_takes_another_folds_weights():
    run = Run(best={"loss": "min"})
    for fold in range(2):
        model = torch.nn.Linear(1, 1)
        for epoch in run.epochs(2, model=model):
            model.bias.data.fill_(10 * fold + epoch)
            run.log(loss=10 * fold + epoch)
        run.load_best()
        assert model.bias.item() == 10 * fold


def test_watch_takes_distributions_and_numpy_attributes(tmp_path):
    @trialwatch.watch(space={"n": optuna.distributions.IntDistribution(0, 1), "c": [[1], [2]]})
    def train(run):
        run.trial.set_user_attr("extra", np.float32(0.5))
        assert run.params["c"] in ([1], [2])
        return run.params["n"] + run.trial.suggest_float("x", 0, 1)

    study = optuna.create_study(storage=f"sqlite:///{tmp_path}/a.db")
    study.optimize(train, n_trials=2)
    assert study.best_trial.params.keys() == {"n", "c", "x"}
    assert study.best_trial.user_attrs["extra"] == 0.5
    assert [path.name for path in tmp_path.iterdir()] == ["a.db"]


def test_a_plain_objective_runs_unchanged(tmp_path):
    def objective(trial):
        assert type(trial) is optuna.Trial
        trial.suggest_float("x", 0, 1)
        for step, value in enumerate([3, 2, 9, 1]):
            trial.report(value, 10 * step)
            if trial.should_prune():
                raise optuna.TrialPruned

    trial = one_trial(objective, pruner=ThresholdPruner(upper=5), directory=tmp_path)
    assert (trial.state.name, trial.intermediate_values) == ("PRUNED", {0: 3, 10: 2, 20: 9})
    folder = tmp_path / trial.user_attrs["uid"]
    assert [row["value"] for row in trialwatch.read_history(folder)] == [3, 2, 9]
    assert json.loads((folder / "params.json").read_text())["params"] == trial.params
    assert trial.user_attrs["best/value"] == 2


def test_a_break_is_seen_behind_a_progress_bar():
    run = Run(best={"loss": "min"})
    bar = tqdm(run.epochs(5), disable=False)
    for _ in bar:
        run.log(loss=4)
        break
    run.log(loss=0)
    assert (bar.total, run.best) == (5, {"loss": 4})


def test_reading_the_run_in_a_finally_commits_no_broken_epoch():
    def train(run):
        try:
            for _ in run.epochs(2):
                run.log(loss=1)
                raise KeyError
        finally:
            assert run.epoch == 0

    assert "best/loss" not in one_trial(train, catch=KeyError, metric="loss").user_attrs


def test_a_second_metric_that_is_logged_once_is_a_constant():
    def train(run):
        run.log(size=100)
        curve(4, 1, 2)(run)

    trial = one_trial(train, ["minimize"] * 2, metric=["val/loss", "size"])
    assert (trial.values, trial.user_attrs["at_best/size"]) == ([1, 100], 100)


def test_fine_tuning_replaces_final_values_and_can_load_the_best():
    model = torch.nn.Linear(1, 1)

    def train(run):
        for loss, parameters in ((1, [model.bias]), (2, model.parameters())):
            for _ in run.epochs(1, model=model, optimizer=torch.optim.SGD(parameters)):
                model.bias.data.fill_(loss)
                run.log(loss=loss)
            run.log(test=loss)
        run.load_best()
        return model.bias

    trial = one_trial(train, metric="loss")
    assert (trial.value, trial.user_attrs["final/test"]) == (1, 2)


def test_what_a_hook_meters_belongs_to_its_epoch():
    class Evaluates(trialwatch.Observer):
        def on_new_epoch(self, task, epoch, context):
            task.log("val", loss=3 - epoch)

        def on_end_train(self, task, step):
            task.log(last=7)

    trial = one_trial(curve(None, None), metric="val/loss", observers=[Evaluates])
    assert (trial.intermediate_values, trial.user_attrs["final/last"]) == ({0: 3, 1: 2}, 7)


def test_a_plain_objectives_trial_can_be_pickled():
    assert one_trial(lambda trial: pickle.loads(pickle.dumps(trial)).number).value == 0


def test_a_best_key_that_is_never_logged_warns():
    with pytest.warns(UserWarning, match="Did you mean 'val/loss'"):
        one_trial(curve(1), metric="val/loss", best={"val/los": "min"})


def with_report_every(train, metric, every):
    watched = trialwatch.watch(train, metric=metric)
    watched.objective.goal = replace(watched.objective.goal, report_every=every)
    study = optuna.create_study()
    study.optimize(watched, n_trials=1)
    return study.trials[0]


@pytest.mark.filterwarnings("ignore:run.epochs was given")
@pytest.mark.parametrize("best", [1, 3])
def test_with_report_every_an_evaluation_keeps_its_own_weights(best):
    model = torch.nn.Linear(1, 1)

    def step(model, loss):
        return {"batch_size": 1, "loss": loss}

    def train(run):
        for epoch in run.epochs(4, model=model):
            for _ in range(4):
                model.bias.data.fill_(epoch)
                run.batch("train", 1)
            run.evaluate(model, data := [99], step)
            data[0] = abs(epoch - best)
            run.evaluate(model, data, step)
        run.load_best()

    attrs = with_report_every(train, "val/loss", 4).user_attrs
    assert (attrs["best/val/loss"], attrs["at_best/val/loss"]) == (0, 0)
    assert attrs["best_epoch/val/loss"] == model.bias.item() == best


def test_with_report_every_a_nan_after_the_last_report_still_prunes():
    def train(run):
        for _ in run.epochs(1):
            for loss in (1, 1, math.nan):
                run.batch("train", 1, loss=loss)

    assert with_report_every(train, "train/loss", 2).user_attrs["reason"] == "diverged"


def test_leaving_on_a_nan_before_any_evaluation_is_a_divergence():
    def train(run):
        for _ in run.epochs(3):
            run.batch("train", 1, loss=float("nan"))
            break

    assert one_trial(train, metric="val/loss").user_attrs["reason"] == "diverged"
