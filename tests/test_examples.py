import pandas
import psutil
import pytest
from ruamel.yaml import YAML

from tests.support import ROOT, wait_for

pytestmark = pytest.mark.lengthy


@pytest.fixture
def example(project):
    def run(name, *overrides, command=project.run):
        file = ROOT / "studies" / f"{name}.yaml"
        command(file, f"output={project.location.parent}", *overrides)
        return project.study(name)

    return run


def test_digits(example):
    study = example("digits", "trials=8")
    assert study.best_trial.user_attrs["best/val/acc"] > 0.96
    assert any(trial.state.name == "PRUNED" for trial in study.trials)
    lines = (ROOT / "examples/digits.py").read_text().splitlines()
    assert sum("trialwatch" in line or "run." in line for line in lines) <= 5


def test_retrieval(example):
    attrs = example("retrieval", "trials=1").best_trial.user_attrs
    assert attrs["best/val/at5/i2t_recall"] > 0.25  # chance is 0.025
    assert attrs["best/val/at5/t2i_recall"] > 0.25


def test_a_custom_observer(example):
    attrs = example("overfitting", "trials=1").best_trial.user_attrs
    assert attrs["reason"] == "stopped"
    assert attrs["at_best/gap"] == attrs["at_best/val/loss"] - attrs["at_best/train/loss"]


def test_ddp(example, forked):
    study = example("ddp", "trials=1", command=forked.launch)
    assert study.best_trial.user_attrs["best/val/acc"] > 0.9


def test_lightning(example):
    assert example("lightning", "trials=1").best_trial.user_attrs["best/val/acc"] > 0.9


def test_k_fold(example):
    best = example("kfold", "trials=3").best_trial
    assert best.value == pytest.approx(sum(best.intermediate_values.values()) / 5)
    assert best.value > 0.9


def test_accuracy_against_latency(example):
    sizes = "enqueue=[{lr: 0.01, width: 4}, {lr: 0.01, width: 1024}]"
    small, large = example("latency", "trials=2", sizes).trials
    assert small.values[0] < large.values[0]
    assert large.values[1] == large.user_attrs["at_best/latency_ms"] > 0


def test_the_best_model_under_a_size(example):
    sizes = "enqueue=[{lr: 0.01, width: 1024}, {lr: 0.01, width: 26}]"
    study = example("small_model", "trials=2", sizes)
    assert study.best_trial.user_attrs["at_best/parameters"] == 1960
    assert study.trials[0].user_attrs["reason"] == "infeasible"


@pytest.mark.slow
def test_a_script_that_is_killed_has_each_epoch_once(project):
    words = (ROOT / "studies/script.yaml", f"output={project.location.parent}", "space.epochs=20")
    launch, folder = project.start(*words, "trials=1"), project.location.parent / "trials"
    wait_for(lambda: [log for log in folder.glob("*/output.log") if "epoch   5" in log.read_text()])
    for child in psutil.Process(launch.pid).children(recursive=True):
        if "--save" in child.cmdline():
            child.kill()
    assert "goes on" in project.finish(launch).stderr
    (trial,) = project.trials("script")
    assert "--resume" in (project.directory(trial) / "output.log").read_text()
    project.run(*words, "trials=1", "name=calm")
    assert trial.intermediate_values == project.trials("calm")[0].intermediate_values
    assert [row["epoch"] for row in project.history(trial)] == list(range(20))
    assert trial.user_attrs["best/val/acc"] > 90


@pytest.mark.slow
def test_hydra(example, project):
    trial = example("hydra", "trials=1").best_trial
    given = YAML().load(project.directory(trial) / ".hydra/config.yaml")
    assert given["optimizer"]["lr"] == trial.params["optimizer.lr"]
    assert trial.user_attrs["epochs"] == 20 and trial.user_attrs["at_best/val/acc"] > 0.9


@pytest.mark.slow
def test_lightning_cli(example, project):
    trial = example("lightning_cli", "trials=1").best_trial
    logged = pandas.read_csv(*project.directory(trial).rglob("metrics.csv"))["val/loss"].dropna()
    assert list(trial.intermediate_values.values()) == pytest.approx(list(logged))
    assert len(logged) == 8 and "train/loss" in project.history(trial)[0]
