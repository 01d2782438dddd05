from dataclasses import dataclass, field

import optuna
import pytest
import torch
from optuna.pruners import ThresholdPruner

import trialwatch
from tests.support import one_trial
from trialwatch import Observer, Run

HOOKS = ["new_trial", "start_train", "new_batch", "new_epoch", "end_train", "end_trial"]


class Spy(Observer):
    def __init__(self, calls=None):  # never calls super()
        self.calls = [] if calls is None else calls

    def on_new_trial(self, task, step, parameters, uid):
        self.calls.append(("new_trial", parameters))

    def on_start_train(self, task, step):
        self.calls.append(("start_train", step))

    def on_new_batch(self, task, step, input, context):
        self.calls.append(("new_batch", step, input.shape[0], dict(context)))

    def on_new_epoch(self, task, epoch, context):
        self.calls.append(("new_epoch", epoch, context["train/loss"]))

    def on_end_train(self, task, step):
        self.calls.append(("end_train", step))

    def on_end_trial(self, task, state, value):
        self.calls.append(("end_trial", state.name, value))

    def of(self, hook):
        return [call[1] for call in self.calls if call[0] == hook]


def train(run, epochs=2):
    for epoch in run.epochs(epochs):
        run.batch("train", torch.zeros(3), loss=torch.tensor(2.0 - epoch))
        run.batch("val", 3, loss=9)


def test_the_hooks_come_in_order():
    spy = Spy()
    one_trial(train, metric="train/loss", space={"epochs": 2}, observers=[spy])
    assert spy.calls == [
        ("new_trial", {"epochs": 2}),
        ("start_train", 0),
        ("new_batch", 1, 3, {"train/loss": 2.0}),
        ("new_epoch", 0, 2.0),
        ("new_batch", 2, 3, {"train/loss": 1.0}),
        ("new_epoch", 1, 1.0),
        ("end_train", 2),
        ("end_trial", "COMPLETE", 1.0),
    ]


def test_a_run_without_a_study_ends_with_its_block():
    spy = Spy()
    with Run(observers=[spy]) as run:
        train(run, 1)
    assert [call[0] for call in spy.calls] == HOOKS


def test_without_a_space_new_trial_waits_for_the_draws():
    def draws(run):
        run.trial.suggest_int("n", 3, 3)
        raise KeyError("early")

    spy = Spy()
    one_trial(draws, catch=KeyError, observers=[spy])
    assert spy.calls == [("new_trial", {"n": 3}), ("end_trial", "FAIL", None)]


def test_a_pruned_trial_gets_its_end_hooks():
    spy = Spy()
    one_trial(train, pruner=ThresholdPruner(upper=1), metric="train/loss", observers=[spy])
    assert spy.calls[-2:] == [("end_train", 1), ("end_trial", "PRUNED", 2.0)]


def test_frequencies():
    spy = Spy().every(epoch=2, batch=3, trial=2)
    study = optuna.create_study(pruner=optuna.pruners.NopPruner())
    objective = trialwatch.watch(train, metric="train/loss", space={"epochs": 6}, observers=[spy])
    study.optimize(objective, n_trials=3)
    assert (spy.of("new_epoch"), spy.of("new_batch")) == ([1, 3, 5] * 3, [3, 6] * 3)
    assert len(spy.of("new_trial")) == 2
    never = Spy().every(epoch=0, batch=0, trial=0)
    train(Run(observers=[never]))
    assert [call[0] for call in never.calls] == ["start_train", "end_train"]
    with pytest.raises(ValueError, match="frequency_new_epoch"):
        Observer(frequency_new_epoch=-1)


def test_priority_and_dataclasses():
    order = []

    @dataclass
    class Named(trialwatch.Metric):
        name: str
        seen: list = field(default_factory=list)
        priority = 1

        def on_new_epoch(self, task, epoch, context):
            order.append(self.name)

    train(
        Run(
            observers=[Named("low", priority=-1), Named("a"), Named("b"), Named("top", priority=2)]
        ),
        1,
    )
    assert order == ["top", "a", "b", "low"]


def test_a_study_can_optimise_an_observers_value_and_classes_are_fresh():
    class Gap(Observer):
        total = 0

        def on_new_epoch(self, task, epoch, context):
            self.total += context["val/loss"] - context["train/loss"]

        def value(self):
            return {"gap": self.total}

    for observer, values in ((Gap, [15, 15]), (Gap(), [15, 30])):
        study = optuna.create_study(direction="maximize")
        study.optimize(trialwatch.watch(train, metric="gap", observers=[observer]), n_trials=2)
        assert [trial.value for trial in study.trials] == values


@pytest.mark.parametrize("hook", [*(f"on_{hook}" for hook in HOOKS), "value"])
def test_an_observers_error_fails_the_trial_and_names_it(hook):
    broken = type("Broken", (Observer,), {hook: lambda *_: 1 / 0, "priority": 1})
    spy = Spy()
    trial = one_trial(train, catch=ZeroDivisionError, metric="train/loss", observers=[broken, spy])
    assert trial.state.name == "FAIL"
    assert f"Broken.{hook}" in trial.user_attrs["reason"]
    assert spy.calls[-1][0] == "end_trial"
    assert len(spy.of("end_train")) == len(spy.of("start_train"))


def test_states_are_kept_by_name_not_position():
    class Counts(Observer):
        n = 0

        def state_dict(self):
            return {"n": self.n}

        def load_state_dict(self, state):
            self.n = state["n"]

    first, later = Counts(), Counts()
    first.n = 7
    saved = Run(observers=[first, Spy])._loop.observers.state_dict()
    Run(observers=[Spy, Observer, later])._loop.observers.load_state_dict(saved)
    assert later.n == 7
