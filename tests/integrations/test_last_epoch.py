"""Under each framework and on two ranks, `value: {last: N}` keeps the last epoch's weights."""

import pytest
import torch

import trialwatch
from tests.integrations import test_ignite, test_lightning, test_transformers
from trialwatch._commands.progress import LineProgress
from trialwatch._config import study_file
from trialwatch._launch import launch
from trialwatch._launch.in_process import InProcess
from trialwatch._run.run import loop_of
from trialwatch._study.results import Results

pytestmark = pytest.mark.filterwarnings("ignore")


def with_lightning(run):
    test_lightning.fit(run, max_epochs=4)


def with_transformers(run):
    trainer, _ = test_transformers.trainer_for(run, run.directory, num_train_epochs=4)
    trainer.train()


@pytest.mark.parametrize(
    ("train", "metric"),
    [
        (with_lightning, "val_loss"),
        (with_transformers, "val/loss"),
        (test_ignite.train, "val/loss"),
    ],
)
def test_the_weights_are_the_last_epochs(tmp_path, train, metric):
    weights = []

    class Remember(trialwatch.Observer):
        def on_new_epoch(self, task, epoch, context):
            state = loop_of(task).state.stateful.weights()["model"]
            weights.append({name: tensor.clone() for name, tensor in state.items()})

    # The loss is maximized, so that the last epoch is not the best.
    settings = {"metric": metric, "direction": "max", "value": {"last": 2}, "trials": 1, "seed": 0}
    study = study_file.load(
        settings | {"objective": train, "observers": [Remember], "output": tmp_path, "name": "a"}
    )
    assert launch.launch_on(InProcess, study, LineProgress(study)).error is None

    results = Results(study)
    (trial,) = results.trials
    losses = [row[metric] for row in trialwatch.read_history(results.directory(trial))]
    assert losses[-1] < max(losses)
    assert trial.values == pytest.approx([sum(losses[-2:]) / 2])
    assert results.scored(trial)[metric] == losses[-1]
    torch.testing.assert_close(torch.load(results.weights(trial))["model"], weights[-1])


ON_RANKS = """
import torch
def train(run, x):
    model = torch.nn.Linear(1, 1, bias=False)
    for epoch in run.epochs(4, model=model):
        model.weight.data.fill_(epoch)
        run.batch("train", 1, loss=1.0)
        if epoch < 3:
            run.log("val", loss=epoch + run.rank)
    run.load_best()
    assert model.weight.item() == 2
"""


@pytest.mark.slow
def test_every_rank_keeps_the_same_epoch(forked):
    forked.write(ON_RANKS, ranks=2, trials=1, value={"last": 2}).launch()
    (trial,) = forked.trials()
    assert trial.value == 2.0
    assert torch.load(forked.directory(trial) / "best.pt")["model"]["weight"].item() == 2
