import optuna
import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import LinearCyclicalScheduler
from ignite.metrics import Accuracy, ConfusionMatrix, Loss
from torch.utils.data import DataLoader, TensorDataset

import trialwatch
from tests.support import interrupted_once, one_trial
from trialwatch.integrations.ignite import attach

DATA = TensorDataset(torch.arange(10.0)[:, None] / 10, torch.arange(10) // 5)


def train(run, interrupt=lambda: None):
    model, criterion = torch.nn.Linear(1, 2), torch.nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    trainer = create_supervised_trainer(model, optimizer, criterion)
    metrics = {"loss": Loss(criterion), "acc": Accuracy(), "matrix": ConfusionMatrix(2)}
    evaluator = create_supervised_evaluator(model, metrics)
    attach(run, trainer, evaluator, model=model, optimizer=optimizer)
    trainer.add_event_handler(
        Events.ITERATION_STARTED, LinearCyclicalScheduler(optimizer, "lr", 1, 3, 5)
    )
    trainer.on(Events.EPOCH_COMPLETED | Events.COMPLETED)(
        lambda: evaluator.run(DataLoader(DATA, 4))
    )
    trainer.on(Events.ITERATION_STARTED(once=8))(lambda: interrupt())
    trainer.run(DataLoader(DATA, 4, shuffle=True), max_epochs=4)
    assert run.history[-1]["val/loss"] == evaluator.state.metrics["loss"]
    assert "val/matrix" not in run.history[-1]


def test_it_reports_and_prunes():
    trial = one_trial(train, metric="val/loss")
    assert list(trial.intermediate_values) == [0, 1, 2, 3]
    assert trial.user_attrs["final/val/loss"] == trial.intermediate_values[3]
    pruned = one_trial(train, metric="val/loss", pruner=optuna.pruners.ThresholdPruner(upper=0))
    assert (pruned.state.name, pruned.user_attrs["epochs"]) == ("PRUNED", 1)


def test_a_mapping_is_weighted_by_the_batch_and_stop_ends_the_run():
    run = trialwatch.Run()
    trainer = Engine(lambda engine, batch: {"x": batch[0].mean(), "predictions": batch[1]})
    attach(run, trainer)
    trainer.on(Events.EPOCH_STARTED(once=2))(lambda: run.stop())
    trainer.run(DataLoader(DATA, 4), max_epochs=9)
    assert [row["train/x"] for row in run.history] == pytest.approx([0.45] * 2)
    assert trainer.state.epoch == 2 and "train/predictions" not in run.history[0]


def test_it_resumes_bit_for_bit(tmp_path):
    calm, resumed = interrupted_once(train, tmp_path)
    assert resumed.began_at == 2
    for key in ("train/loss", "val/loss", "step"):
        assert [row[key] for row in resumed.history] == [row[key] for row in calm.history]


def test_the_winners_weights_give_its_value(tmp_path):
    torch.manual_seed(0)
    trial = one_trial(train, "maximize", metric="val/loss", directory=tmp_path)
    assert trial.user_attrs["best_epoch/val/loss"] < 3
    model = torch.nn.Linear(1, 2)
    model.load_state_dict(torch.load(tmp_path / trial.user_attrs["uid"] / "best.pt")["model"])
    evaluator = create_supervised_evaluator(model, {"loss": Loss(torch.nn.CrossEntropyLoss())})
    assert evaluator.run(DataLoader(DATA, 4)).metrics["loss"] == trial.value


@pytest.mark.parametrize("order", ["train val", "val train", "val test"])
def test_one_evaluator_for_several_data_sets(order):
    data = {"train": [1.0], "val": [2.0], "test": [3.0]}

    def train(run):
        trainer = Engine(lambda engine, batch: batch)
        evaluator = Engine(lambda engine, batch: engine.state.metrics.update(loss=batch))
        attach(run, trainer, evaluator)
        for name in order.split():
            trainer.on(Events.EPOCH_COMPLETED)(lambda _, name=name: evaluator.run(data[name]))
        trainer.run(data["train"])

    if "test" in order:
        with pytest.raises(trialwatch.SearchError, match="evaluator of its own"):
            one_trial(train, metric="val/loss")
    else:
        assert one_trial(train, metric="val/loss").value == 2


def test_the_weights_are_those_of_the_model_that_the_evaluator_ran(tmp_path):
    model, average = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)

    def train(run):
        trainer = Engine(lambda engine, batch: average.bias.data.fill_(engine.state.epoch))
        evaluator = Engine(lambda engine, _: engine.state.metrics.update(loss=average.bias.item()))
        attach(run, trainer, evaluator, model=model)
        trainer.on(Events.EPOCH_COMPLETED)(lambda: evaluator.run([1]))
        trainer.run([0], max_epochs=3)

    trial = one_trial(train, metric="val/loss", directory=tmp_path)
    saved = torch.load(tmp_path / trial.user_attrs["uid"] / "best.pt")
    assert saved["model"]["bias"] == trial.value == 1


def test_a_place_within_the_data_starts_over(tmp_path):
    def train(run, interrupt):
        trainer = Engine(lambda engine, batch: float(batch))
        attach(run, trainer, state={})
        trainer.on(Events.EPOCH_STARTED(once=3))(lambda: interrupt())
        trainer.run(range(7), max_epochs=4, epoch_length=2)

    _, again = interrupted_once(train, tmp_path)
    assert [row["train/loss"] for row in again.history] == [0.5, 2.5, 4.5, 3]


@pytest.mark.parametrize("first_validation", [1, 2])
def test_training_data_is_no_validation_in_the_epochs_that_lack_one(tmp_path, first_validation):
    def train(run, interrupt=lambda: None):
        data = [1.0]
        trainer = Engine(lambda engine, batch: batch)
        evaluator = Engine(lambda engine, batch: engine.state.metrics.update(loss=batch))
        attach(run, trainer, evaluator, state={})
        validates = Events.EPOCH_COMPLETED(lambda _, epoch: epoch % 2 == first_validation % 2)
        trainer.on(Events.EPOCH_COMPLETED)(lambda: evaluator.run(data))
        trainer.on(validates)(lambda: evaluator.run([2.0]))
        trainer.on(Events.EPOCH_STARTED(once=2))(lambda: interrupt())
        trainer.run(data, max_epochs=4)

    if first_validation == 2:
        with pytest.raises(trialwatch.SearchError, match="only over the training data"):
            one_trial(train, metric="val/loss")
        return
    calm, resumed = interrupted_once(train, tmp_path)
    assert resumed.began_at == 1
    for run in (calm, resumed):
        assert [row.get("val/loss") for row in run.history] == [2, None, 2, None]
