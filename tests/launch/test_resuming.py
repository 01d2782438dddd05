import os
import signal

import pytest
import torch

from tests.support import Project, wait_for

pytestmark = pytest.mark.processes

TRAINING = """
import os, random, time
import numpy as np, torch, trialwatch
from torch.utils.data import DataLoader, TensorDataset

class Sum(trialwatch.Observer):
    total = np.zeros(1)
    def on_new_trial(self, *_): print("new_trial", file=open("hooks", "a"))
    def on_start_train(self, *_): print("start_train", file=open("hooks", "a"))
    def on_new_epoch(self, task, epoch, context): self.total = self.total + context["val/loss"]
    def value(self): return {"sum": self.total}
    def state_dict(self): return {"total": self.total}
    def load_state_dict(self, state): self.total = state["total"]

def train(run, x):
    data = TensorDataset(torch.randn(20, 3), torch.randn(20))
    generator = torch.Generator().manual_seed(run.seed)
    loader = DataLoader(data, 8, shuffle=True, generator=generator, num_workers=1)
    width = int(os.environ.get("WIDTH", 1))
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, width))
    optimizer = torch.optim.Adam(model.parameters(), lr=x)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    for epoch in run.epochs(6, model=model, optimizer=optimizer, rate=scheduler, order=generator):
        print(run.trial.number, epoch, file=open("epochs", "a"))
        if (run.trial.number, epoch) == (1, 3) and os.path.exists("pause"):
            os.remove("pause")
            time.sleep(0.7)
            print(os.getpid(), file=open("paused", "a"))
            time.sleep(999)
        for inputs, targets in loader:
            noise = random.random() + np.random.rand()
            loss = (model(inputs)[:, 0] - targets).square().mean() * noise
            optimizer.zero_grad(); loss.backward(); optimizer.step()
            run.batch("train", inputs, loss=loss)
        scheduler.step()
        run.log("val", loss=loss + abs(epoch - 1))
    run.load_best()
    run.log(bias=model[1].bias)
"""
SETTINGS = {"observers": ["train.py:Sum"], "checkpoint_every": 2, "keep_best": 2}


def outcome(project):
    found = []
    for trial in project.trials():
        attrs = {key: value for key, value in trial.user_attrs.items() if key != "uid"}
        rows = [
            {key: value for key, value in row.items() if not key.startswith(("time", "samples"))}
            for row in project.history(trial)
        ]
        files = sorted(path.name for path in project.directory(trial).iterdir())
        found.append(
            (trial.state, trial.params, trial.value, trial.intermediate_values, attrs, rows, files)
        )
    return found


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """In new interpreters, so the forked launches are compared with an ordinary one."""
    project = Project(tmp_path_factory.mktemp("undisturbed")).write(TRAINING, **SETTINGS)
    project.launch()
    return project


def paused(project, **settings):
    project.write(TRAINING, **SETTINGS | settings)
    (project.folder / "pause").touch()
    process = project.start()
    return process, int(wait_for(lambda: project.lines("paused"))[0])


@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "SIGKILL", "worker"])
def test_an_interrupted_search_ends_bit_for_bit_the_same(forked, undisturbed, how):
    process, worker = paused(forked)
    uid = forked.trials()[1].user_attrs["uid"]
    if how == "worker":
        os.kill(worker, signal.SIGKILL)
        assert "goes on" in forked.finish(process).stderr
    else:
        process.send_signal(getattr(signal, how))
        forked.finish(process, {"SIGINT": 130, "SIGTERM": 143, "SIGKILL": -9}[how])
        assert forked.trials()[1].state.name == ("RUNNING" if how == "SIGKILL" else "WAITING")
        assert torch.load(forked.directory(forked.trials()[1]) / "checkpoint.pt", weights_only=True)
        forked.launch()
    assert outcome(forked) == outcome(undisturbed)
    assert forked.trials()[1].user_attrs["uid"] == uid
    assert [line[2] for line in forked.lines("epochs") if line[0] == "1"] == list("01232345")
    assert forked.lines("hooks") == ["new_trial", "start_train"] * 3


def test_only_the_best_trials_keep_their_weights(undisturbed):
    ranked = sorted(undisturbed.trials(), key=lambda trial: trial.value)
    files = [undisturbed.directory(trial) / "best.pt" for trial in ranked]
    assert [file.exists() for file in files] == [True, True, False]
    weights = torch.load(files[0], weights_only=True)
    assert weights["model"]["1.bias"].item() == ranked[0].user_attrs["final/bias"]
    assert not list(undisturbed.folder.rglob("checkpoint.pt"))


def test_a_damaged_checkpoint_restarts_the_trial(forked, undisturbed):
    process, _ = paused(forked)
    process.kill()
    file = forked.directory(forked.trials()[1]) / "checkpoint.pt"
    content = bytearray(file.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 200] = b"\xff" * 200
    file.write_bytes(content)
    assert "checkpoint is damaged" in forked.launch().stderr
    assert outcome(forked) == outcome(undisturbed)


def test_a_checkpoint_that_no_longer_fits_restarts_the_trial(forked):
    paused(forked, trials=2)[0].kill()
    assert "does not fit" in forked.launch(env={"WIDTH": "2"}).stderr
    assert [row["epoch"] for row in forked.history(forked.trials()[1])] == list(range(6))


def test_the_timeout_leaves_a_trial_ready_to_go_on(forked):
    code = """
    import os, time
    def train(run, x):
        for epoch in run.epochs(999 if run.trial.number and not os.path.exists("quick") else 2):
            run.log("val", loss=-epoch)
            time.sleep(0.05)
    """
    assert "timeout" in forked.write(code, trials=2, timeout=3).launch().stderr
    assert forked.states() == {"COMPLETE": 1, "WAITING": 1}
    (forked.folder / "quick").touch()
    forked.launch()
    trial = forked.trials()[1]  # with nothing stateful it starts over, and leaves no trace
    assert (trial.intermediate_values, trial.user_attrs["best/val/loss"]) == ({0: 0, 1: -1}, -1)
    assert len(forked.history(trial)) == 2


def test_without_a_shared_folder_a_trial_starts_over_and_says_so(forked):
    code = """
    import os, time
    def train(run, x):
        for epoch in run.epochs(4):
            if epoch == 2 and "first" in str(run.directory):
                time.sleep(1)
                open("reached", "w").close()
                time.sleep(1000)
            run.log("val", loss=epoch)
    """
    forked.write(code, trials=1, storage=forked.folder / "study.db")
    first = forked.start("study.yaml", "output=first")
    wait_for((forked.folder / "reached").exists)
    first.kill()
    first.wait()
    assert "starts over" in forked.launch().stderr
    assert forked.trials()[0].intermediate_values == {0: 0, 1: 1, 2: 2, 3: 3}
