"""Sharded states, on two real ranks. A rank takes seconds to start, so one launch serves all."""

import pytest
import torch

from tests.support import ForkedProject
from trialwatch._run.stateful.sharded import shard_state

pytestmark = pytest.mark.processes

CODE = """
import os, torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

def network():
    return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))

def sharded(kind):
    if kind == "fsdp":
        model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
        return model, torch.optim.Adam(model.parameters(), 0.1)
    model = torch.nn.parallel.DistributedDataParallel(network())
    return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)

def train(run, kinds, kill, least_loss):
    if kinds == "stages":
        return list(run.epochs(1, model=network()[: 1 + 2 * run.rank]))
    torch.manual_seed(0)
    kinds, named = kinds.split(), {}
    for kind in kinds:
        named[kind], named[f"{kind}_optimizer"] = sharded(kind)
    for epoch in run.epochs(6, **named):
        if kill and (epoch, run.rank) == (4, 1) and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), 9)
        for kind in kinds:
            named[f"{kind}_optimizer"].zero_grad()
            named[kind](torch.randn(4, 3) + run.rank).square().mean().backward()
            named[f"{kind}_optimizer"].step()
        run.log(**{kind: named[kind](torch.ones(3)).item() for kind in kinds})
        run.log("val", loss=least_loss + abs(epoch - 2))
        if kill:
            print(epoch, file=open(f"epochs-{run.rank}", "a"))
    run.load_best()
    run.log(**{kind: named[kind](torch.ones(3)).item() for kind in kinds})
"""
# A kill costs two new ranks, so the trial that is killed trains both kinds.
POINTS = {
    "pruned": {"kinds": "fsdp", "kill": False, "least_loss": 99},
    "fsdp": {"kinds": "fsdp", "kill": False, "least_loss": 0},
    "zero": {"kinds": "zero", "kill": False, "least_loss": 0},
    "calm": {"kinds": "fsdp zero", "kill": False, "least_loss": 0},
    "killed": {"kinds": "fsdp zero", "kill": True, "least_loss": 0},
    "refused": {"kinds": "stages", "kill": False, "least_loss": 0},
}


@pytest.fixture(scope="module")
def launched(tmp_path_factory, fork_server):
    """The project, its trials by their points' names, and the launch's stderr."""
    project = ForkedProject(tmp_path_factory.mktemp("sharded"), fork_server)
    kinds = ["fsdp", "zero", "fsdp zero", "stages"]
    space = {"kinds": kinds, "kill": [False, True], "least_loss": [0, 99]}
    settings = {"trials": len(POINTS), "ranks": 2, "checkpoint_every": 1, "max_failures": 1}
    settings |= {"pruner": {"name": "threshold", "upper": 50.0}, "keep_best": len(POINTS)}
    project.write(CODE, space=space, enqueue=list(POINTS.values()), **settings)
    try:
        stderr = project.launch(status=1).stderr
    finally:
        project.stop_all()
    return project, dict(zip(POINTS, project.trials(), strict=True)), stderr


def outputs(project, trial, kind):
    return [row[kind] for row in project.history(trial)]


@pytest.mark.parametrize("kind", ["fsdp", "zero"])
def test_sharded_states_resume_exactly(launched, kind):
    project, trials, _ = launched
    assert (project.folder / "killed").exists()
    assert outputs(project, trials["killed"], kind) == outputs(project, trials["calm"], kind)
    assert len(project.lines("epochs-1")) in (6, 7)


@pytest.mark.parametrize(
    ("point", "kind"), [("fsdp", "fsdp"), ("zero", "zero"), ("killed", "fsdp"), ("killed", "zero")]
)
def test_the_best_epoch_loads_and_best_pt_is_whole(launched, point, kind):
    project, trials, _ = launched
    at_best = outputs(project, trials[point], kind)[2]
    assert trials[point].user_attrs[f"final/{kind}"] == at_best
    best = torch.load(project.directory(trials[point]) / "best.pt", weights_only=True)
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
    model.load_state_dict(best[kind])
    optimizer = best[f"{kind}_optimizer"]
    torch.optim.Adam(model.parameters()).load_state_dict(optimizer)
    assert model(torch.ones(3)).item() == pytest.approx(at_best)
    assert [each["exp_avg"].numel() for each in optimizer["state"].values()] == [15, 5, 5, 1]


def test_the_ranks_stay_in_step_after_a_sharded_trial_is_pruned(launched):
    _, trials, _ = launched
    assert (trials["pruned"].state.name, trials["fsdp"].state.name) == ("PRUNED", "COMPLETE")


def test_a_kind_that_cannot_be_saved_is_refused(launched):
    _, trials, stderr = launched
    assert trials["refused"].state.name == "FAIL"
    assert "other parameters on other ranks" in stderr


def test_an_optimizers_entry_that_is_no_parameters_is_left_whole():
    optimizer = torch.optim.Adam(torch.nn.Linear(2, 1).parameters())
    optimizer.state["shared"]["step"] = 3
    assert shard_state(optimizer, optimizer.state_dict())["state"] == {"shared": {"step": 3}}
