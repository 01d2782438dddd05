"""A user's folder, with a study file and a training script, and the command run in it."""

import json
import os
import subprocess
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path

import optuna
import pytest

import trialwatch
from trialwatch._errors import Interrupted, StartOver
from trialwatch._run import life
from trialwatch._run.checkpoint.checkpoints import Checkpoints
from trialwatch._run.checkpoint.randomness import seed_everything
from trialwatch._storage.database import sqlalchemy_url

ROOT = Path(__file__).parent.parent
NASTY = '=1+1,"[bold]\x1b[2J<img src=x onerror=window.hacked=1></script>'
SIMPLE = """
def train(run, x):
    for epoch in run.epochs(3):
        run.log("val", loss=(x - 0.3) ** 2 + 1 / (epoch + 1))
"""


def needed(found, name):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found


def wait_for(condition, seconds=90):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(0.02)
    return found


def plain_storage(location):
    """Optuna's own storage on one of our databases."""
    url = sqlalchemy_url(location).render_as_string(hide_password=False)
    return optuna.storages.RDBStorage(url.replace("{", "{{").replace("}", "}}"))


def one_trial(function, direction="minimize", pruner=None, catch=(), **options):
    """Run `function` through `watch` on Optuna's memory storage."""
    several = {"directions": direction} if isinstance(direction, list) else {"direction": direction}
    study = optuna.create_study(**several, pruner=pruner or optuna.pruners.NopPruner())
    study.optimize(trialwatch.watch(function, **options), n_trials=1, catch=catch)
    return study.trials[0]


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.location = folder / "runs/study/study.db"
        self.started = []

    def write(self, code=SIMPLE, **settings):
        """Write train.py and study.yaml. A setting of None is left out."""
        usual = {
            "objective": "train.py:train",
            "metric": "val/loss",
            "direction": "minimize",
            "trials": 3,
            "pruner": "none",
            "seed": 0,
            "space": {"x": {"low": 0.0, "high": 1.0}},
        }
        if "storage" in settings:
            self.location, settings["storage"] = settings["storage"], str(settings["storage"])
        lines = [f"{k}: {json.dumps(v)}\n" for k, v in (usual | settings).items() if v is not None]
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "study.yaml").write_text("".join(lines))
        (self.folder / "train.py").write_text(textwrap.dedent(code))
        return self

    def start(self, *words, env=None, prefix=(), launcher=(), **options):
        process = subprocess.Popen(
            [
                *prefix,
                sys.executable,
                *launcher,
                "-m",
                "trialwatch",
                *map(str, words or ["study.yaml"]),
            ],
            cwd=self.folder,
            env=os.environ | (env or {}),
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )
        self.started.append(process)
        return process

    def run(self, *words, status=0, **options):
        return self.finish(self.start(*words, **options), status)

    def finish(self, process, status=0):
        out, err = process.communicate(timeout=240)
        assert process.returncode == status, f"{out}\n{err}"
        return subprocess.CompletedProcess(process.args, status, out, err)

    def stop_all(self):
        for process in self.started:
            process.kill()
            process.wait()

    def study(self, name="study"):
        """As plain Optuna reads it."""
        return optuna.load_study(study_name=name, storage=plain_storage(self.location))

    def trials(self, name="study"):
        return self.study(name).trials

    def states(self):
        return dict(Counter(trial.state.name for trial in self.trials()))

    def directory(self, trial, name="study"):
        return self.folder / "runs" / name / "trials" / trial.user_attrs["uid"]

    def history(self, trial, name="study"):
        return trialwatch.read_history(self.directory(trial, name))

    def lines(self, file):
        path = self.folder / file
        return path.read_text().splitlines() if path.exists() else []


def interrupted_once(train, folder, observers=()):
    """Run `train(run, interrupt)` calmly, and again with one interruption, in this process."""

    def interrupt():
        raise Interrupted

    class Start(trialwatch.Observer):
        def on_new_epoch(self, task, epoch, context):
            vars(task).setdefault("began_at", epoch)

        def state_dict(self):
            return {}

    def attempt(name, interrupt):
        seed_everything(0)
        run = trialwatch.Run(directory=folder / name, observers=[Start, *observers])
        run._checkpoints = Checkpoints(run.directory, every=1)
        run._checkpoints.look({}, 0)
        try:
            life.conduct(run, lambda: train(run, interrupt))
        except StartOver:
            return attempt(name, interrupt)
        return run

    with pytest.raises(Interrupted):
        attempt("disturbed", interrupt)
    return attempt("calm", lambda: None), attempt("disturbed", lambda: None)
