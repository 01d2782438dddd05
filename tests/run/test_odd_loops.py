"""Loops and hooks that are a little off, and must still give no wrong number."""

import contextlib
import math
import threading
from collections import deque

import numpy as np
import optuna
import pytest
import torch

import trialwatch
from tests.support import interrupted_once, one_trial
from trialwatch._core.errors import Notice


def test_an_epoch_cut_short_sets_no_best():
    def train(run):
        with contextlib.suppress(MemoryError):
            for epoch in run.epochs(3):
                for batch, loss in enumerate([0.01, *[1.0] * 9]):
                    if (epoch, batch) == (1, 1):
                        raise MemoryError
                    run.batch("val", 8, loss=loss)

    with pytest.warns(Notice, match="part of the way"):
        assert one_trial(train, metric="val/loss").value == pytest.approx(0.901)


def test_a_break_after_a_whole_epoch_counts():
    def train(run):
        for epoch in run.epochs(3):
            for _ in range(4):
                run.batch("val", 8, loss=2 - epoch)
            if epoch:
                break

    assert one_trial(train, metric="val/loss").value == 1


def test_nan_can_be_skipped(project):
    code = """
    def train(run, x):
        for epoch in run.epochs(3):
            run.log("val", loss=[3, float("nan"), 2][epoch])
    """
    project.write(code, nan="skip", trials=1).run()
    assert project.study().best_trial.intermediate_values == {0: 3, 2: 2}


def test_a_dict_and_a_list_resume_in_place(tmp_path):
    def train(run, interrupt):
        state, seen = {"rate": 8.0}, []
        for epoch in run.epochs(4, state=state, seen=seen):
            if epoch == 2:
                interrupt()
            state["rate"] /= 2
            seen.append(epoch)
            run.log(rate=state["rate"], seen=sum(seen) + len(seen))

    calm, resumed = interrupted_once(train, tmp_path)
    assert resumed.began_at == 2
    for run in (calm, resumed):
        assert [(row["rate"], row["seen"]) for row in run.history][2:] == [(1, 6), (0.5, 10)]


def test_so_do_the_arrays_and_deques_in_them(tmp_path):
    def train(run, interrupt):
        total, recent = np.zeros(1), deque(maxlen=3)
        for epoch in run.epochs(4, state={"parts": (total, recent)}):
            if epoch == 2:
                interrupt()
            total += 1
            recent.append(epoch)
            run.log(total=total, recent=sum(recent))

    _, resumed = interrupted_once(train, tmp_path)
    assert (resumed.began_at, resumed.history[3]["total"], resumed.history[3]["recent"]) == (
        2,
        4,
        6,
    )


def test_a_changed_parameter_and_a_function_as_a_choice_resume(tmp_path):
    def train(run, interrupt):
        run.params["layers"].append(10)
        for epoch in run.epochs(3, state={}):
            if epoch == 2:
                interrupt()

    space = {"layers": [[64]], "act": [torch.nn.functional.relu]}
    _, resumed = interrupted_once(train, tmp_path, space=space)
    assert resumed.began_at == 2 and resumed.params["layers"] == [64, 10]
    stored = (resumed.directory / "params.json").read_text()
    assert '"layers": [64], "act": "torch.nn.functional.relu"' in stored


def test_a_run_takes_a_seed():
    assert trialwatch.Run(seed=7).seed == 7


def test_an_error_does_not_hide_behind_a_pruning():
    def raising(error):
        class Raises(trialwatch.Observer):
            def on_new_batch(self, *_):
                raise error

        return Raises()

    observers = [raising(optuna.TrialPruned()), raising(KeyError("mine"))]
    with pytest.raises(KeyError, match="mine"):
        one_trial(lambda run: run.batch("train", 1, loss=1), observers=observers)


def test_the_best_weights_load_after_a_group_was_added():
    run, model = trialwatch.Run(best={"loss": "min"}), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD([model.weight])
    for epoch in run.epochs(2, model=model, optimizer=optimizer):
        model.bias.data.fill_(epoch)
        run.log(loss=epoch)
        if epoch:
            optimizer.add_param_group({"params": [model.bias]})
    run.load_best()
    assert model.bias.item() == 0


def test_one_history_serves_two_trials_at_once(tmp_path):
    in_step = threading.Barrier(2, timeout=30)

    def train(run):
        for _ in run.epochs(3):
            in_step.wait()
            run.log(loss=run.trial.number)

    study, shared = optuna.create_study(), [trialwatch.observers.History()]
    objective = trialwatch.watch(train, metric="loss", observers=shared, directory=tmp_path)
    study.optimize(objective, 2, n_jobs=2)
    for trial in study.trials:
        rows = trialwatch.read_history(tmp_path / trial.user_attrs["uid"])
        assert [row["loss"] for row in rows] == [trial.number] * 3


def test_the_users_attributes_change_none_of_ours(project):
    code = """
    def train(run, x):
        for epoch in run.epochs(2):
            run.log("val", loss=2 - epoch)
        for key in ("uid", "epochs", "best/val/loss", "state"):
            run.trial.set_user_attr(key, -99)
    """
    project.write(code, trials=1).run()
    attrs = project.trials()[0].user_attrs
    assert (attrs["epochs"], attrs["best/val/loss"], attrs["user/epochs"]) == (2, 1, -99)
    assert "2 epochs trained" in project.run("status", "study.yaml").stdout
    assert "user/state" in project.run("export", "study.yaml").stdout


@pytest.mark.lengthy
def test_new_keys_cost_no_more_than_the_file_grows(tmp_path, monkeypatch):
    from trialwatch._run.metrics import history_file

    rewrites, replacing = [], history_file.atomic_write
    monkeypatch.setattr(history_file, "atomic_write", lambda p: rewrites.append(p) or replacing(p))
    monkeypatch.setattr(history_file, "MOST_TIME_REWRITING", 1 / math.factorial(20))
    with trialwatch.Run(directory=tmp_path) as run:
        for epoch in run.epochs(600):
            run.log(**{f"k{epoch}": 1.0})
    assert len(rewrites) < 300
    assert all(row[f"k{row['epoch']}"] == 1 for row in trialwatch.read_history(tmp_path))
