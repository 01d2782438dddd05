import os

import pytest

from trialwatch import InputError
from trialwatch._config import study_file
from trialwatch._launch.resources import environment_of_slot, worker_environments


def study(**settings):
    return study_file.load({"name": "s", "objective": "a.py:f", "direction": "min"} | settings)


def shares(workers, **settings):
    return [env["CUDA_VISIBLE_DEVICES"] for env in worker_environments(study(**settings), workers)]


@pytest.mark.parametrize(
    ("visible", "workers", "settings", "expected"),
    [
        ("4,5,6,7", 2, {}, ["4,5", "6,7"]),
        ("4,5", 3, {}, ["4", "5", "4"]),
        ("GPU-a,GPU-b", 4, {"gpus_per_trial": 0.5}, ["GPU-a", "GPU-b"] * 2),
        ("0,1,2,3", 1, {"gpus_per_trial": 2}, ["0,1"]),
        ("0,1,2,3", 2, {"ranks": 2}, ["0,1", "2,3"]),
        ("0,1", 2, {"gpus_per_trial": 0}, ["", ""]),
    ],
)
def test_shares(monkeypatch, visible, workers, settings, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert shares(workers, **settings) == expected


@pytest.mark.parametrize(("visible", "wanted"), [("0,1", 1), ("0", 0.5), ("-1", 0.1), ("", 1)])
def test_more_than_there_are(monkeypatch, visible, wanted):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(InputError, match="Lower workers or gpus_per_trial"):
        shares(3, gpus_per_trial=wanted)


def test_what_the_driver_reports(monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert shares(2) == ["GPU-a", "GPU-b"]
    on_a_cluster = [environment_of_slot(study(), slot)["CUDA_VISIBLE_DEVICES"] for slot in range(3)]
    assert on_a_cluster == ["GPU-a", "GPU-b", "GPU-a"]


def test_the_share_is_set_before_the_import_and_a_spoilt_context_costs_only_the_worker(project):
    """No GPU is needed: a stand-in for torch.cuda fails as a spoilt context does."""
    code = """
    import os, sys, types
    SHARE = os.environ["CUDA_VISIBLE_DEVICES"]
    def spoilt():
        raise RuntimeError("CUDA error: device-side assert triggered")
    def train(run, x):
        print(SHARE, os.getpid(), file=open("seen", "a"))
        if run.trial.number < 2:
            cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=lambda: None)
            cuda.empty_cache = lambda: open("freed", "w").close()
            sys.modules["torch"] = types.SimpleNamespace(cuda=cuda, manual_seed=lambda seed: None)
            if run.trial.number == 0:
                raise RuntimeError("shapes do not match")
            cuda.synchronize = spoilt
            spoilt()
        return x
    """
    project.write(code, trials=1, gpus_per_trial=1).launch(env={"CUDA_VISIBLE_DEVICES": "3,4"})
    harmless, spoilt, after = project.lines("seen")
    assert harmless == spoilt != after and after.startswith("3 ")
    assert (project.folder / "freed").exists()
    assert project.states() == {"FAIL": 2, "COMPLETE": 1}


def test_mig_slices_stand_in_for_their_gpu(monkeypatch, tmp_path):
    listing = """GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-5d5b-a0d6)
      MIG 3g.20gb     Device  0: (UUID: MIG-c6d4-f1ef)
      MIG 3g.20gb     Device  1: (UUID: MIG-cba6-63e8)
    GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-1b2c-77aa)"""
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert shares(3) == ["MIG-c6d4-f1ef", "MIG-cba6-63e8", "GPU-1b2c-77aa"]
