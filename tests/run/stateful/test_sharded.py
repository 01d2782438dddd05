import pytest
import torch

CODE = """
import os, torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

def train(run, kind):
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
    if kind == "stages":
        return list(run.epochs(1, model=model[: 1 + 2 * run.rank]))
    if kind == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
    for epoch in run.epochs(6, model=model, optimizer=optimizer):
        mark = f"killed-{kind}"
        if os.path.exists("kill") and (epoch, run.rank) == (4, 1) and not os.path.exists(mark):
            open(mark, "w").close()
            os.kill(os.getpid(), 9)
        optimizer.zero_grad()
        model(torch.randn(4, 3) + run.rank).square().mean().backward()
        optimizer.step()
        run.log(out=model(torch.ones(3)).item(), **{"val/loss": abs(epoch - 2)})
        print(epoch, file=open(f"epochs-{kind}-{run.rank}", "a"))
    run.load_best()
    run.log(out=model(torch.ones(3)).item())
"""


def test_sharded_states_resume_exactly_and_best_pt_is_whole(project):
    space = {"kind": ["fsdp", "zero"]}
    project.write(CODE, space=space, sampler="grid", ranks=2, checkpoint_every=1)
    project.launch("study.yaml", "name=calm", "output=runs/study")
    (project.folder / "kill").touch()
    project.launch()
    for calm, killed in zip(project.trials("calm"), project.trials(), strict=True):
        outs = [row["out"] for row in project.history(killed)]
        assert outs == [row["out"] for row in project.history(calm)]
        assert len(project.lines(f"epochs-{killed.params['kind']}-1")) <= 13
        assert killed.user_attrs["final/out"] == outs[2]
        best = torch.load(project.directory(killed) / "best.pt", weights_only=True)
        model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
        model.load_state_dict(best["model"])
        torch.optim.Adam(model.parameters()).load_state_dict(best["optimizer"])
        assert model(torch.ones(3)).item() == pytest.approx(outs[2])
        assert [s["exp_avg"].numel() for s in best["optimizer"]["state"].values()] == [15, 5, 5, 1]


def test_a_kind_that_cannot_be_saved_is_refused(project):
    project.write(CODE, space={"kind": "stages"}, ranks=2, max_failures=1)
    assert "other parameters on other ranks" in project.launch(status=1).stderr
