import warnings

import optuna
import pytest
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import trialwatch
from tests.support import interrupted_once, one_trial
from trialwatch._core.errors import SearchError
from trialwatch.integrations.transformers import WatchCallback

pytestmark = pytest.mark.filterwarnings("ignore")
DATA = [{"input_ids": [i, i + 1, 3], "labels": i % 2} for i in range(12)]


def trainer_for(run, folder, evaluated=DATA, **options):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 16}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    usual = {"num_train_epochs": 3, "eval_strategy": "epoch", "save_strategy": "no"}
    usual |= {"per_device_train_batch_size": 4, "learning_rate": 0.01, "use_cpu": True}
    watch = WatchCallback(run)
    trainer = transformers.Trainer(
        transformers.BertForSequenceClassification(config),
        transformers.TrainingArguments(folder, report_to=[], disable_tqdm=True, **usual | options),
        train_dataset=DATA,
        eval_dataset=evaluated,
        callbacks=[watch],
    )
    return trainer, watch


def column(run, key):
    return [row.get(key) for row in run.history]


@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, [3, 6, 9]), ({"eval_strategy": "steps", "eval_steps": 4, "logging_steps": 3}, [4, 8, 9])],
)
def test_each_evaluation_closes_an_epoch(tmp_path, options, steps):
    def train(run):
        trainer, _ = trainer_for(run, tmp_path, **options)
        mean_loss = trainer.train().training_loss
        theirs = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
        assert (column(run, "val/loss"), column(run, "step")) == (theirs, steps)
        spans = zip([0, *steps], steps, column(run, "train/loss"), strict=False)
        assert sum((end - start) * loss for start, end, loss in spans) / 9 == pytest.approx(
            mean_loss
        )
        trainer.evaluate(metric_key_prefix="test")

    trial = one_trial(train, metric="val/loss")
    assert trial.user_attrs["final/test/loss"] == trial.intermediate_values[2]
    assert trial.system_attrs["trialwatch:last_step"] == 2


def test_pruning_and_stopping(tmp_path):
    pruner = optuna.pruners.ThresholdPruner(upper=0)
    trial = one_trial(
        lambda run: trainer_for(run, tmp_path)[0].train(), pruner=pruner, metric="val/loss"
    )
    assert (trial.state.name, trial.user_attrs["epochs"]) == ("PRUNED", 1)

    class Stop(trialwatch.Observer):
        def on_new_epoch(self, task, epoch, context):
            task.stop()

    trainer, _ = trainer_for(trialwatch.Run(observers=[Stop]), tmp_path)
    assert trainer.train().global_step == 3


def test_a_diverged_loss_is_not_hidden(tmp_path):
    def train(run):
        trainer_for(run, tmp_path, learning_rate=1e30, max_grad_norm=0)[0].train()

    assert one_trial(train, metric="train/loss").user_attrs["reason"] == "diverged"


def test_several_data_sets_share_an_epoch(tmp_path):
    trainer_for(run := trialwatch.Run(), tmp_path, {"a": DATA, "b": DATA[:4]})[0].train()
    assert len(run.history) == 3 and None not in column(run, "val/a_loss") + column(
        run, "val/b_loss"
    )


def test_with_one_evaluation_after_training(tmp_path):
    def train(run):
        trainer, _ = trainer_for(run, tmp_path, eval_strategy="no")
        trainer.train()
        trainer.predict(DATA)
        loss = trainer.evaluate()["eval_loss"]
        assert "test/loss" not in run.history[-1]
        assert column(run, "val/loss") == [None, None, loss]
        assert None not in column(run, "train/loss")

    assert list(one_trial(train, metric="val/loss").intermediate_values) == [2]


@pytest.mark.parametrize("told_to_resume", [True, False])
def test_it_resumes_from_the_trainers_checkpoint(tmp_path, told_to_resume):
    def train(run, interrupt):
        class Interrupt(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **parts):
                if state.global_step == 8:
                    interrupt()

        options = {"save_strategy": "epoch", "eval_on_start": True}
        trainer, watch = trainer_for(run, run.directory / "trainer", **options)
        trainer.add_callback(Interrupt)
        trainer.train(resume_from_checkpoint=watch.checkpoint if told_to_resume else None)

    calm, resumed = interrupted_once(train, tmp_path)
    assert resumed.history[-1]["lr"] == pytest.approx(0.01 / 9)
    assert resumed.began_at == 3 * told_to_resume
    for key in ("train/loss", "val/loss", "step", "lr"):
        assert column(resumed, key) == column(calm, key)


@pytest.mark.parametrize("killed_at", [4, 7])
def test_a_checkpoint_on_an_epochs_last_step_loses_no_row(tmp_path, killed_at):
    def train(run, interrupt):
        class Interrupt(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **parts):
                if state.global_step == killed_at:
                    interrupt()

        trainer, watch = trainer_for(run, run.directory, save_strategy="steps", save_steps=3)
        trainer.add_callback(Interrupt)
        trainer.train(resume_from_checkpoint=watch.checkpoint)

    calm, resumed = interrupted_once(train, tmp_path)
    assert resumed.began_at == killed_at // 3
    assert column(resumed, "step") == [3, 6, 9]
    assert column(resumed, "val/loss") == column(calm, "val/loss")


def test_a_restart_with_smaller_batches_replaces_its_rows(tmp_path):
    class Overflow(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **parts):
            if state.global_step == 5 and state.train_batch_size == 4:
                raise RuntimeError("CUDA out of memory.")

    def train(run):
        trainer, _ = trainer_for(run, tmp_path, auto_find_batch_size=True)
        trainer.add_callback(Overflow)
        trainer.train()
        assert column(run, "step") == [4, 8, 12]

    trial = one_trial(train, metric="val/loss", directory=tmp_path)
    assert len(trialwatch.read_history(tmp_path / trial.user_attrs["uid"])) == 3


def test_the_winners_weights_give_its_value(tmp_path):
    """The Trainer keeps only its last checkpoint, by which the model has overfitted."""
    noisy = [row | {"labels": row["labels"] ^ (index < 4)} for index, row in enumerate(DATA)]

    def train(run, interrupt):
        class Interrupt(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **parts):
                if state.global_step == 34:
                    interrupt()

        options = {"save_strategy": "epoch", "save_total_limit": 1, "num_train_epochs": 13}
        options["learning_rate"] = 0.05
        run.trainer, watch = trainer_for(run, run.directory / "trainer", noisy, **options)
        run.trainer.add_callback(Interrupt)
        run.trainer.train(resume_from_checkpoint=watch.checkpoint)

    calm, resumed = interrupted_once(train, tmp_path, metric="val/loss", returns=None)
    for run, began_at in [(calm, 0), (resumed, 11)]:
        losses = column(run, "val/loss")
        assert losses.index(min(losses)) < 11 and run.began_at == began_at
        run.trainer.model.load_state_dict(torch.load(run.directory / "best.pt")["model"])
        run.trainer.remove_callback(WatchCallback)
        assert run.trainer.evaluate()["eval_loss"] == min(losses)


def test_of_an_adapter_only_what_trains_is_kept(tmp_path):
    run = trialwatch.Run(directory=tmp_path)
    trainer, _ = trainer_for(run, tmp_path / "trainer")
    trainer.model.bert.requires_grad_(False)
    trainer.model.peft_config = {}
    trainer.train()
    assert list(torch.load(tmp_path / "best.pt")["model"]) == [
        "classifier.weight",
        "classifier.bias",
    ]


def test_early_stopping_resumes_with_its_count(tmp_path):
    def train(run, interrupt):
        class Interrupt(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **parts):
                if state.global_step == 10:
                    interrupt()

        options = {"save_strategy": "epoch", "metric_for_best_model": "loss", "learning_rate": 0}
        trainer, watch = trainer_for(run, run.directory, num_train_epochs=9, **options)
        trainer.add_callback(transformers.EarlyStoppingCallback(4))
        trainer.add_callback(Interrupt)
        trainer.train(resume_from_checkpoint=watch.checkpoint)

    calm, resumed = interrupted_once(train, tmp_path)
    assert (len(calm.history), len(resumed.history), resumed.began_at) == (5, 5, 3)


def test_a_checkpoint_that_another_trial_replaced_is_not_resumed(tmp_path):
    def train(run, interrupt):
        class Interrupt(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **parts):
                if state.global_step == 8:
                    interrupt()

        rate = 0.5 if "calm" in str(run.directory) else 0.01
        options = {"save_strategy": "epoch", "learning_rate": rate}
        trainer, watch = trainer_for(run, tmp_path / "shared", **options)
        trainer.add_callback(Interrupt)
        trainer.train(resume_from_checkpoint=watch.checkpoint)

    assert interrupted_once(train, tmp_path)[1].began_at == 0


def test_a_checkpoint_that_another_trial_saved_is_refused(tmp_path):
    def train(run):
        trainer, _ = trainer_for(run, tmp_path, save_strategy="epoch", num_train_epochs=1)
        trainer.train(resume_from_checkpoint=get_last_checkpoint(tmp_path))

    assert one_trial(train, metric="val/loss").user_attrs["epochs"] == 1
    with pytest.raises(SearchError, match="which another trial or repeat saved"):
        one_trial(train, metric="val/loss")


@pytest.mark.parametrize("more", [{"repeats": 2}, {"confirm": 2, "baseline": {"x": 0.5}}])
@pytest.mark.parametrize(("seed", "is_said"), [("42", True), ("run.seed", False)])
def test_the_trainers_default_seed_is_named_where_seeds_should_differ(project, more, seed, is_said):
    code = f"""
    from tests.integrations.test_transformers import trainer_for
    def train(run, x):
        trainer_for(run, run.directory, seed={seed}, num_train_epochs=1)[0].train()
        return x
    """
    with warnings.catch_warnings(action="default"):
        said = project.write(code, trials=2, enqueue=[{"x": 0.1}], **more).run().stderr
    assert ("Give TrainingArguments seed=run.seed" in said) == is_said


def test_a_second_prediction_replaces_the_first(tmp_path):
    losses = []

    def train(run):
        trainer, _ = trainer_for(run, tmp_path, num_train_epochs=1)
        trainer.train()
        losses.extend(trainer.predict(data).metrics["test_loss"] for data in (DATA[:1], DATA))

    attrs = one_trial(train, metric="val/loss").user_attrs
    assert attrs["final/test/loss"] == losses[1] != losses[0]


def test_a_test_set_under_the_validation_sets_name_is_refused(tmp_path):
    def train(run):
        trainer, _ = trainer_for(run, tmp_path)

        class AlsoTheTestSet(transformers.TrainerCallback):
            def on_epoch_end(self, args, state, control, **parts):
                trainer.evaluate(DATA[:1])
                control.should_evaluate = True

        trainer.add_callback(AlsoTheTestSet)
        trainer.train()

    with pytest.raises(trialwatch.SearchError, match="metric_key_prefix"):
        one_trial(train, metric="val/loss")
