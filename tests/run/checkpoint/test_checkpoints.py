import errno
import os
import threading
import weakref

import pytest
import torch

from tests.support import interrupted_once
from trialwatch._run.checkpoint import checkpoints
from trialwatch._run.stateful.snapshot import Snapshot, load_file, save_file

SIZE = 4 << 20
BIG = """
import torch
def train(run, x):
    state = {"w": torch.zeros(1 << 20)}
    for epoch in run.epochs(3, state=state):
        state["w"] += 1
        run.log("val", loss=-epoch)
"""


@pytest.mark.lengthy
def test_training_goes_on_beside_a_write_which_has_its_own_epochs_state(tmp_path, monkeypatch):
    trained, write, sizes, states = threading.Semaphore(0), save_file, [], []

    def late_write(content, path, guard):
        if path.name == "checkpoint.pt":
            assert trained.acquire(timeout=30)
        write(content, path, guard)
        sizes.append(round(path.stat().st_size / SIZE, 1))

    def train(run, interrupt):
        state = {"w": torch.zeros(SIZE // 8), "frozen": torch.ones(SIZE // 8)}
        state["tied"] = state["w"]
        for epoch in run.epochs(5, state=state):
            state["w"] += 1
            if epoch:
                trained.release()
            if (child := os.fork()) == 0:  # as a DataLoader does
                os._exit(0)
            os.waitpid(child, 0)
            if epoch == 3:
                interrupt()
                trained.acquire(timeout=0.2)
            run.log("val", loss=[2, 1, 3, 4, 5][epoch])
        last = state["w"][0].item()
        run.load_best()
        states.append((last, state["tied"][0].item()))

    monkeypatch.setattr(checkpoints, "save_file", late_write)
    _, resumed = interrupted_once(train, tmp_path, metric="val/loss")
    assert resumed.began_at == 3 and states == [(5, 2), (5, 2)]
    assert sizes[:3] == [1.0, 1.0, 1.5]


def test_a_restored_checkpoint_is_let_go(tmp_path, monkeypatch):
    load, loaded, alive = load_file, [], []

    def watched_load(path):
        found = load(path)
        loaded.extend(weakref.ref(s["state"]["w"]) for s in (found["stateful"], found["best"][1]))
        return found

    def train(run, interrupt):
        state = {"w": torch.zeros(3)}
        for epoch in run.epochs(4, state=state):
            alive.append([each() is not None for each in loaded])
            state["w"] += 1
            if epoch == 2:
                interrupt()
            run.log("val", loss=epoch)

    monkeypatch.setattr(checkpoints, "load_file", watched_load)
    interrupted_once(train, tmp_path, metric="val/loss")
    assert alive[-2] == [False, True]


@pytest.mark.parametrize(
    ("failing", "status", "said"), [(1, 1, "disk is full"), (2, 0, "not saved")]
)
def test_a_write_that_fails_in_the_background_is_reported(
    project, monkeypatch, failing, status, said
):
    save, calls = torch.save, []

    def full(content, file):
        if "format" in content:
            calls.append(threading.current_thread())
            if len(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
        save(content, file)

    monkeypatch.setattr(torch, "save", full)
    assert said in project.write(BIG, trials=1, checkpoint_every=1).run(status=status).stderr
    assert threading.current_thread() not in calls
    assert not list(project.folder.rglob("*.partial"))


def test_only_the_same_bits_are_shared_and_an_untied_pair_gets_two_buffers():
    zero, nan = torch.zeros(2), torch.full((2,), torch.nan)
    assert Snapshot().take(-zero, zero) is not zero and Snapshot().take(nan.clone(), nan) is nan
    first, second = Snapshot(overwrite=True).take([torch.ones(2), torch.arange(2.0)], [zero, zero])
    assert first is zero and (first.tolist(), second.tolist()) == ([1, 1], [0, 1])


def test_a_module_that_keeps_what_it_loads_does_not_train_in_the_best(tmp_path):
    class Averaged(torch.nn.Module):
        def get_extra_state(self):
            return self.mean

        def set_extra_state(self, state):
            self.mean = state

    def train(run, interrupt):
        (model := Averaged()).mean = torch.zeros(1)
        for epoch in run.epochs(5, model=model):
            if epoch == 2:
                interrupt()
            model.mean += 1
            run.log("val", loss=abs(epoch - 1))
        run.load_best()
        run.mean = model.mean.item()

    assert [run.mean for run in interrupted_once(train, tmp_path, metric="val/loss")] == [2, 2]
