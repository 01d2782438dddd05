import json
from pathlib import Path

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


LOAD_DIGITS = """
import json, sys, torch, trialwatch
sys.path.insert(0, sys.argv[1])
import digits
best = json.loads(sys.argv[2])
model = digits.make_model(best["params"]["width"], best["params"]["dropout"])
model.load_state_dict(torch.load(best["weights"], weights_only=True)["model"])
with torch.no_grad():
    logits = model.eval()(digits.x_val)
loss = torch.nn.functional.cross_entropy(logits, digits.y_val)
print(loss.item(), (logits.argmax(1) == digits.y_val).double().mean().item())
"""


def test_digits_from_a_baseline_to_a_verdict_and_a_loaded_model(forked):
    words = (ROOT / "studies/digits.yaml", f"output={forked.location.parent}")
    closing_lines = forked.run(*words, "trials=8").stdout.splitlines()[-4:]
    assert any(trial.state.name == "PRUNED" for trial in forked.trials("digits"))
    best = json.loads(forked.run("best", *words, "--json").stdout)[0]
    baseline = json.loads(forked.run("status", *words, "--json").stdout)["baseline"]
    assert closing_lines[0].startswith(f"Trial {best['number']} beats your baseline: val/loss")
    assert (baseline["number"], baseline["verdict"]) == (0, "better")
    assert forked.folder / closing_lines[-1].split()[-1] == Path(best["weights"])

    loading = forked.start_python(LOAD_DIGITS, ROOT / "examples", json.dumps(best))
    loss, accuracy = map(float, forked.finish(loading).stdout.split())
    assert (loss, accuracy) == pytest.approx((best["value"], best["scored"]["val/acc"]), rel=1e-5)
    assert accuracy > 0.96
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
    assert best.value == pytest.approx(sum(best.user_attrs["repeats"]) / 5)
    assert best.value > 0.9


def test_accuracy_against_latency(example):
    sizes = "enqueue=[{lr: 0.01, width: 4}, {lr: 0.01, width: 1024}]"
    small, large = example("latency", "trials=2", "baseline=null", sizes).trials
    assert small.values[0] < large.values[0]
    assert large.values[1] == large.user_attrs["at_best/latency_ms"] > 0


def test_the_best_model_under_a_size(example):
    sizes = "enqueue=[{lr: 0.01, width: 1024}, {lr: 0.01, width: 26}]"
    study = example("small_model", "trials=2", "baseline=null", sizes)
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
