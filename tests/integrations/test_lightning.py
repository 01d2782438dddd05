import lightning
import optuna
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader, TensorDataset

import trialwatch
from tests.support import interrupted_once, one_trial
from trialwatch.integrations.lightning import WatchCallback

pytestmark = pytest.mark.filterwarnings("ignore")
DATA = TensorDataset(torch.arange(10.0)[:, None] / 10, torch.arange(10) % 2)


class Module(lightning.LightningModule):
    def __init__(self, before_step=lambda module: None):
        super().__init__()
        self.network = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(1, 2))
        self.auc, self.before_step = torchmetrics.AUROC("binary"), before_step
        self.validations = 0

    def training_step(self, batch, index):
        self.before_step(self)
        x, y = batch
        loss = torch.nn.functional.cross_entropy(self.network(x), y)
        self.log("train_loss", loss)
        self.log("train/x", x.mean(), on_epoch=True)
        self.log("largest", x.max(), on_epoch=True, reduce_fx="max")
        self.log("count", 2.0, on_epoch=True, reduce_fx="sum")
        if index == 1:
            self.log("sometimes", 5.0 + self.current_epoch)
        return loss

    def on_train_epoch_end(self):
        if self.current_epoch == 1:
            self.log("at_the_end", 3.0)

    def validation_step(self, batch):
        x, y = batch
        self.log("val_loss", torch.nn.functional.cross_entropy(self.network(x), y))
        self.auc.update(x[:, 0], y)
        self.log("val/auc", self.auc)

    def on_validation_epoch_end(self):
        self.validations += not self.trainer.sanity_checking
        self.log("validations", float(self.validations))

    def test_step(self, batch):
        self.log("test/x", batch[0].mean())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(run, module=None, shuffle=False, callbacks=(), **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    options = {"max_epochs": 3, "accelerator": "cpu"} | quiet | options
    trainer = lightning.Trainer(callbacks=[WatchCallback(run), *callbacks], **options)
    trainer.fit(module or Module(), DataLoader(DATA, 4, shuffle=shuffle), DataLoader(DATA, 4))
    return trainer


def column(run, key):
    return [row.get(key) for row in run.history]


def test_all_that_is_logged_arrives_under_its_name():
    fit(run := trialwatch.Run())
    assert column(run, "step") == [3, 6, 9]  # and the sanity check is no epoch
    assert column(run, "train/x") == pytest.approx([0.45] * 3)
    assert column(run, "largest") == pytest.approx([0.9] * 3)
    assert column(run, "count") == [6] * 3
    assert column(run, "sometimes") == [5, 6, 7]
    assert column(run, "at_the_end") == [None, 3, None]
    assert column(run, "val/auc") == pytest.approx([0.6] * 3)
    assert column(run, "lr") == [0.5, 0.25, 0.125]
    assert not [key for key in run.history[0] if key.endswith(("_step", "_epoch"))]


@pytest.mark.parametrize(
    ("options", "validations", "steps"),
    [
        ({"check_val_every_n_epoch": 2}, [None, 1, None], [3, 6, 9]),
        ({"val_check_interval": 1, "max_epochs": 2}, [1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6]),
        ({"val_check_interval": 2, "max_epochs": 2}, [1, None, 2, None], [2, 3, 5, 6]),
        ({"val_check_interval": 1, "max_steps": 2}, [1, 2], [1, 2]),
    ],
)
def test_validation_more_or_less_often(options, validations, steps):
    runs = []
    trial = one_trial(
        lambda run: runs.append(run) or (fit(run, **options) and 0), metric="train_loss"
    )
    assert (column(runs[0], "validations"), column(runs[0], "step")) == (validations, steps)
    assert trial.system_attrs["trialwatch:last_step"] == len(steps) - 1


def test_pruning_bests_and_a_test_set():
    def train(run):
        module = Module()
        trainer = fit(run, module)
        run.load_best()
        trainer.test(module, DataLoader(DATA, 4), verbose=False)

    attrs = one_trial(train, metric="validations").user_attrs
    assert (attrs["best/validations"], attrs["final/test/x"]) == (1, pytest.approx(0.45))
    pruned = one_trial(
        train, metric="validations", pruner=optuna.pruners.ThresholdPruner(upper=1.5)
    )
    assert (pruned.state.name, pruned.intermediate_values) == ("PRUNED", {0: 1, 1: 2})


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 1}])
def test_stop(options):
    run = trialwatch.Run()
    trainer = fit(run, Module(lambda module: run.stop()), **options)
    assert len(run.history) == 1 and trainer.global_step == run.step


@pytest.mark.parametrize("kinds", [[], [lightning.pytorch.callbacks.EMAWeightAveraging]])
def test_it_resumes_bit_for_bit(tmp_path, kinds):
    def train(run, interrupt):
        module = Module(lambda module: module.global_step == 7 and interrupt())
        callbacks = [kind(decay=0.8) for kind in kinds]
        assert fit(run, module, True, callbacks, max_epochs=4).global_step == 12

    calm, resumed = interrupted_once(train, tmp_path)
    assert resumed.began_at == 2
    for key in ("train_loss", "val_loss", "lr", "step", "sometimes"):
        assert column(resumed, key) == column(calm, key)


def test_validations_stay_rows_while_min_epochs_overrules_a_stop():
    stopping = lightning.pytorch.callbacks.EarlyStopping("validations", patience=1)
    fit(run := trialwatch.Run(), callbacks=[stopping], min_epochs=2, val_check_interval=1)
    assert column(run, "validations") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("kinds", [[], [lightning.pytorch.callbacks.EMAWeightAveraging]])
def test_the_winners_weights_give_its_value(tmp_path, kinds):
    def train(run):
        lightning.seed_everything(0, verbose=False)
        fit(run, callbacks=[kind(decay=0.8) for kind in kinds], max_epochs=5)

    trial = one_trial(train, "maximize", metric="val_loss", directory=tmp_path)
    assert trial.user_attrs["best_epoch/val_loss"] < 4
    module = Module()
    module.load_state_dict(torch.load(tmp_path / trial.user_attrs["uid"] / "best.pt")["model"])
    trainer = lightning.Trainer(logger=False, enable_progress_bar=False)
    assert trainer.validate(module, DataLoader(DATA, 4))[0]["val_loss"] == trial.value


def test_counters_of_the_module_and_of_callbacks_resume(tmp_path):
    class Anneal(lightning.Callback):
        rate = 0.5

        def on_train_epoch_start(self, trainer, module):
            module.network[0].p = self.rate = self.rate / 2

    def train(run, interrupt):
        module = Module(lambda module: module.global_step == 7 and interrupt())
        fit(run, module, True, [Anneal()], max_epochs=4)

    calm, resumed = interrupted_once(train, tmp_path)
    assert resumed.began_at == 2
    for key in ("train_loss", "validations"):
        assert column(resumed, key) == column(calm, key)


def test_a_second_test_set_does_not_replace_the_first():
    def train(run):
        trainer = fit(run, module := Module())
        for data in (DATA, TensorDataset(*DATA[:4])):
            trainer.test(module, DataLoader(data, 4), verbose=False)

    with pytest.raises(trialwatch.SearchError, match="another name"):
        one_trial(train, metric="final/test/x")
