"""The winner's weights are those that scored its value."""

import contextlib
import copy
import functools
import json
from pathlib import Path

import pytest
import torch

import trialwatch
from tests.support import interrupted_once, one_trial
from trialwatch._core.errors import InputError, Notice

# The model's bias is its epoch, so the weights tell which one they are from.
LOSSES, ACCURACIES = [3.0, 1.0, 2.0, 4.0, 5.0], [0.11, 0.22, 0.33, 0.77, 0.44]


def epoch_of(model):
    return round(model.bias.item())


def scores(model, batch=None):
    epoch = epoch_of(model)
    accuracy = {"value": ACCURACIES[epoch], "higher_is_better": True}
    return {"batch_size": 1, "loss": LOSSES[epoch], "acc": accuracy}


def at_epoch(model, epoch):
    model.bias.data.fill_(epoch)
    return model


def trained(run, model):
    for epoch in run.epochs(5, model=model):
        yield run.evaluate(at_epoch(model, epoch), [0], scores).metrics


def plain(run, model):
    list(trained(run, model))


def evaluates_first(run, model):
    at_epoch(model, 0)
    for epoch in run.epochs(4, model=model):
        run.evaluate(model, [0], scores)
        at_epoch(model, epoch + 1)


def logs_first(run, model):
    at_epoch(model, 0)
    for epoch in run.epochs(4, model=model):
        run.log("val", loss=LOSSES[epoch_of(model)])
        at_epoch(model, epoch + 1)


def meters_batches_first(run, model):
    at_epoch(model, 0)
    for epoch in run.epochs(4, model=model):
        for _ in range(2):
            run.batch("val", 8, loss=LOSSES[epoch_of(model)])
        at_epoch(model, epoch + 1)
        run.batch("train", 8, loss=0)


def swaps_an_average_in_later(run, model):
    for epoch in run.epochs(5, model=model):
        run.evaluate(at_epoch(model, epoch), [0], scores)
        at_epoch(model, 0)


def returns_the_best_accuracy(run, model):
    list(trained(run, model))
    return 1 - run.best["val/acc"]


def returns_a_maximum(run, model):
    accuracies = [metrics["acc"] for metrics in trained(run, model)]
    return -max(accuracies)


def returns_a_running_best_that_is_not_logged(run, model):
    best, waited = 0, 0
    for epoch in run.epochs(5, model=model):
        run.log("val", loss=LOSSES[epoch_of(at_epoch(model, epoch))])
        waited = waited + 1
        if waited < 99 and ACCURACIES[epoch] > best:
            best = ACCURACIES[epoch]
    error = 7 - best
    return error


def returns_the_last_loss(run, model):
    *_, last = trained(run, model)
    return last["loss"]


def returns_a_later_test(run, model):
    list(trained(run, model))
    return 17 + epoch_of(model)


def returns_an_evaluation_and_trains_on(run, model):
    list(trained(run, model))
    result = run.evaluate(at_epoch(model, 2), [0], scores, phase="test")
    at_epoch(model, 0)
    return result.metrics["loss"]


def returns_a_best_from_a_dict(run, model):
    bests = {"acc": 0}
    for metrics in trained(run, model):
        bests["acc"] = max(bests["acc"], metrics["acc"])
    return -bests["acc"]


def returns_the_best_with_a_penalty(run, model):
    list(trained(run, model))
    return run.best["val/loss"] + 0.123


@pytest.mark.parametrize(
    ("train", "epoch"),
    [
        (plain, 1),
        (evaluates_first, 1),
        (logs_first, 1),
        (meters_batches_first, 1),
        (swaps_an_average_in_later, 1),
        (returns_the_best_accuracy, 3),
        (returns_a_maximum, 3),
        (returns_a_running_best_that_is_not_logged, 3),
        (returns_the_last_loss, 4),
        (returns_a_later_test, 4),
        (returns_an_evaluation_and_trains_on, 2),
        (returns_a_best_from_a_dict, 3),
        (returns_the_best_with_a_penalty, 1),
    ],
)
def test_best_pt_is_of_the_epoch_that_scored(tmp_path, train, epoch):
    space = {"model": torch.nn.Linear(1, 1)}
    trial = one_trial(train, metric="val/loss", space=space, directory=tmp_path)
    saved = torch.load(tmp_path / trial.user_attrs["uid"] / "best.pt", weights_only=True)
    assert saved["model"]["bias"].item() == epoch


def test_the_winners_weights_give_its_value(project):
    code = """
    import torch, trialwatch
    x = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
    train_set, val_set = [(x[:5], x[:5, 0] + x[5:10, 1])], [(x[10:], x[10:, 0])]
    def train(run, lr):
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters(), lr=lr)
        for epoch in run.epochs(30, model=model, optimizer=optimizer):
            optimizer.zero_grad()
            trialwatch.regression(model, train_set[0])["loss"].mean().backward()
            optimizer.step()
            run.evaluate(model, val_set, trialwatch.regression)
    """
    project.write(code, space={"lr": [0.1, 0.3]}, trials=2).run()
    winner = project.study().best_trial
    assert winner.user_attrs["best_epoch/val/loss"] < 29
    model, x = torch.nn.Linear(4, 1), torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
    model.load_state_dict(torch.load(project.directory(winner) / "best.pt")["model"])
    again = trialwatch.evaluate(model, [(x[10:], x[10:, 0])], trialwatch.regression)
    assert again.metrics["loss"] == winner.value


def test_a_final_metric_keeps_the_final_weights(tmp_path):
    def train(run):
        list(trained(run, model := torch.nn.Linear(1, 1)))
        run.evaluate(model, [0], scores, phase="test")

    trial = one_trial(train, metric="final/test/loss", directory=tmp_path)
    assert torch.load(tmp_path / trial.user_attrs["uid"] / "best.pt")["model"]["bias"] == 4


@pytest.mark.parametrize(
    ("named", "key"), [(torch.nn.Linear(1, 1), "model"), (torch.nn.PReLU(), "evaluated")]
)
def test_an_evaluated_model_that_was_not_named_is_kept(tmp_path, named, key):
    def train(run):
        for epoch in run.epochs(5, model=named):
            run.evaluate(at_epoch(torch.nn.Linear(1, 1), epoch), [0], scores)

    trial = one_trial(train, metric="val/loss", directory=tmp_path)
    assert torch.load(tmp_path / trial.user_attrs["uid"] / "best.pt")[key]["bias"] == 1


def test_so_is_an_average_that_is_evaluated_by_hand_but_not_a_frozen_model(tmp_path):
    def train(run):
        model, average, teacher = (torch.nn.Linear(1, 1) for _ in range(3))
        for epoch in run.epochs(5, model=model):
            teacher(torch.ones(1))
            run.log("val", loss=LOSSES[epoch_of(at_epoch(average, epoch))])

    trial = one_trial(train, metric="val/loss", directory=tmp_path)
    saved = torch.load(tmp_path / trial.user_attrs["uid"] / "best.pt")
    assert saved.keys() == {"model", "average"} and saved["average"]["bias"] == 1


class MovingAverage:
    def __init__(self):
        self.shadow, self.backup = {}, {}

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


def loss_with_swapped_weights(model, weights):
    own = copy.deepcopy(model.state_dict())
    model.load_state_dict(weights)
    loss = LOSSES[epoch_of(model)]
    model.load_state_dict(own)
    return loss


def weights_of(epoch):
    return at_epoch(torch.nn.Linear(1, 1), epoch).state_dict()


def averages_in_a_dict(run, model):
    for epoch in run.epochs(5, model=model):
        ema, best_state, avg_losses = weights_of(epoch), weights_of(0), [torch.ones(())]  # noqa: F841
        run.log("val", loss=loss_with_swapped_weights(model, ema))


def averages_on_after_logging(run, model):
    ema, avg_grads = weights_of(0), list(weights_of(0).values())  # noqa: F841
    for _ in run.epochs(5, model=model):
        run.log("val", loss=loss_with_swapped_weights(model, ema))
        ema["bias"] += 1


def averages_anew_and_only_returns(run, model):
    ema, best = weights_of(0), 9.0
    for epoch in run.epochs(5, model=model):
        ema = weights_of(epoch)
        run.log("val", loss=10 - epoch)
        best = min(best, loss_with_swapped_weights(model, ema))
    return best


def averages_in_an_object(run, model):
    smooth = MovingAverage()
    smooth.params = list(model.parameters())
    for epoch in run.epochs(5, model=model):
        smooth.shadow, smooth.backup = weights_of(epoch), weights_of(0)
        run.log("val", loss=loss_with_swapped_weights(model, smooth.shadow))


def returns_another_best_of_a_named_average(run, model):
    ema, best = MovingAverage(), 9.0
    for epoch in run.epochs(5, model=model, ema=ema):
        ema.shadow = weights_of(epoch)
        run.log("val", loss=10 - epoch)
        best = min(best, loss_with_swapped_weights(model, ema.shadow))
    return best


@pytest.mark.parametrize(
    ("loop", "path"),
    [
        (averages_in_a_dict, ["ema"]),
        (averages_on_after_logging, ["ema"]),
        (averages_anew_and_only_returns, ["ema"]),
        (averages_in_an_object, ["smooth.shadow"]),
        (returns_another_best_of_a_named_average, ["ema", "shadow"]),
    ],
)
def test_an_average_that_is_swapped_out_before_the_metric_is_logged_is_kept(tmp_path, loop, path):
    def train(run):
        return loop(run, at_epoch(torch.nn.Linear(1, 1), 4))

    trial = one_trial(train, metric="val/loss", directory=tmp_path)
    saved = torch.load(tmp_path / trial.user_attrs["uid"] / "best.pt")
    assert saved.keys() == {"model", path[0]}
    weights = functools.reduce(dict.get, path, saved)
    assert loss_with_swapped_weights(torch.nn.Linear(1, 1), weights) == trial.value == 1


def test_a_name_alone_makes_no_average_of_the_weights(tmp_path):
    def train(run):
        model, avg_losses, avg_sizes = torch.nn.LazyLinear(1), [], [torch.ones(1)]  # noqa: F841
        for epoch in run.epochs(5, model=model, avg_losses=avg_losses):
            model(torch.ones(1))
            run.evaluate(at_epoch(model, epoch), [0], scores)
            avg_losses.append(LOSSES[epoch])
        run.load_best()
        return min(avg_losses)

    trial = one_trial(train, metric="val/loss", directory=tmp_path)
    saved = torch.load(tmp_path / trial.user_attrs["uid"] / "best.pt")
    assert trial.value == 1 and saved.keys() == {"model", "avg_losses"}
    assert saved["avg_losses"] == LOSSES[:2]


def test_weights_that_were_not_kept_are_not_passed_off(tmp_path):
    def train(run):
        return [metrics["loss"] for metrics in trained(run, torch.nn.Linear(1, 1))][2]

    with pytest.warns(Notice, match="were not kept"):
        one_trial(train, metric="val/loss", directory=tmp_path)
    assert not list(tmp_path.rglob("*.pt"))


def test_the_weights_of_a_returned_best_survive_a_kill(project):
    code = """
    import os, torch
    from trialwatch._core.errors import Interrupted
    def train(run, x):
        model, best = torch.nn.Linear(1, 1), 0
        for epoch in run.epochs(5, model=model):
            if epoch == 3 and not os.path.exists("once"):
                open("once", "w")
                raise Interrupted
            model.bias.data.fill_(epoch)
            run.log("val", loss=10 - epoch)
            best = max(best, [0.2, 0.7, 0.3, 0.4, 0.5][epoch])
        return -best
    """
    project.write(code, trials=1, checkpoint_every=1).run(status=130)
    assert "starts over" not in project.run().stderr
    (trial,) = project.trials()
    saved = torch.load(project.directory(trial) / "best.pt")
    assert (trial.value, saved["model"]["bias"].item()) == (-0.7, 1)


def test_a_returned_accuracy_beside_a_loss_to_maximize_is_refused():
    space = {"model": torch.nn.Linear(1, 1)}
    with pytest.raises(InputError, match="highest 'val/loss'"):
        one_trial(returns_the_best_accuracy, "maximize", metric="val/loss", space=space)


@pytest.mark.parametrize(("odd", "warns"), [(Path("data"), False), (range(3), True)])
def test_what_cannot_be_saved_does_not_cost_the_model(tmp_path, odd, warns):
    def train(run):
        model = torch.nn.Linear(1, 1)
        for epoch in run.epochs(5, model=model, state={"seen": 0, "odd": odd}):
            run.evaluate(at_epoch(model, epoch), [0], scores)

    with pytest.warns(Notice, match="state/odd") if warns else contextlib.nullcontext():
        trial = one_trial(train, metric="val/loss", directory=tmp_path)
    saved = torch.load(tmp_path / trial.user_attrs["uid"] / "best.pt", weights_only=True)
    assert (saved["model"]["bias"], saved["state"]["seen"]) == (1, 0)


def test_a_path_in_a_state_resumes(tmp_path):
    def train(run, interrupt):
        state = {"data": Path("a")}
        for epoch in run.epochs(3, state=state):
            if epoch == 2:
                interrupt()
            run.path = state["data"] = state["data"] / "b"

    _, resumed = interrupted_once(train, tmp_path)
    assert (resumed.began_at, resumed.path) == (2, Path("a/b/b/b"))


@pytest.mark.parametrize(
    ("name", "epoch"), [("mae", 1), ("top1_error", 1), ("f1_score", 4), ("mystery", None)]
)
def test_a_bare_value_from_inference_goes_by_its_name(name, epoch):
    class Model(torch.nn.Linear):
        def inference(self, batch):
            return {name: LOSSES[epoch_of(self)]}

    run, model = trialwatch.Run(), Model(1, 1)
    for index in run.epochs(5, model=model):
        run.evaluate(at_epoch(model, index), [torch.ones(1)])
    with contextlib.nullcontext() if epoch else pytest.raises(RuntimeError, match="best="):
        run.load_best()
        assert epoch_of(model) == epoch


def test_every_view_says_when_the_winner_has_no_weights(project):
    code = """
    def train(run, x):
        for epoch in run.epochs(1, state={}):
            run.log("val", loss=x)
    """
    done = project.write(code, sampler="grid", space={"x": [1, 2, 3, 4]}, trials=4).run()
    assert "no weights" not in done.stdout
    shown = [project.run("exclude", "study.yaml", 0, 1, 2), project.run("best", "study.yaml")]
    shown.append(project.run("show", "study.yaml", "best"))
    page = Path(project.run("report", "study.yaml").stdout.strip()).read_text()
    for text in [page, *(each.stdout for each in shown)]:
        assert "has no weights any more" in text
    assert json.loads(project.run("best", "study.yaml", "--json").stdout)[0]["number"] == 3


def test_a_row_may_have_a_key_that_is_no_text(tmp_path):
    class Names(trialwatch.Observer):
        def value(self):
            return {0: "cat"}

    def train(run):
        model = torch.nn.Linear(1, 1)
        for epoch in run.epochs(2, model=model):
            run.log("val", loss=LOSSES[epoch] + 0.123)
        return LOSSES[1] + 0.123

    assert one_trial(train, observers=[Names], directory=tmp_path).value == LOSSES[1] + 0.123


@pytest.mark.parametrize("container", [list, tuple, set])
def test_a_model_inside_named_data_is_refused(container):
    with pytest.raises(TypeError, match="holds a Linear"):
        list(trialwatch.Run().epochs(1, state={"nets": container([torch.nn.Linear(1, 1)])}))
