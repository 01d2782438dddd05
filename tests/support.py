"""A user's folder, with a study file and a training script, and the command run in it."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import optuna
import pytest

import trialwatch
from tests import forking
from trialwatch._commands.main import main
from trialwatch._commands.progress import LineProgress
from trialwatch._config import study_file
from trialwatch._core.errors import Interrupted
from trialwatch._launch import launch
from trialwatch._launch.in_process import InProcess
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


def plain_storage(location, **options):
    """Optuna's own storage on one of our databases."""
    url = sqlalchemy_url(location).render_as_string(hide_password=False)
    return optuna.storages.RDBStorage(url.replace("{", "{{").replace("}", "}}"), **options)


def one_trial(function, direction="minimize", pruner=None, catch=(), **options):
    """Run `function` through `watch` on Optuna's memory storage."""
    several = {"directions": direction} if isinstance(direction, list) else {"direction": direction}
    study = optuna.create_study(**several, pruner=pruner or optuna.pruners.NopPruner())
    study.optimize(trialwatch.watch(function, **options), n_trials=1, catch=catch)
    return study.trials[0]


def in_process(study, monitor):
    settings = study.settings
    apart = settings.cluster or settings.trial_timeout or settings.timeout
    assert settings.workers == settings.ranks == 1 and not apart, "this needs Project.launch"
    return InProcess(study, monitor)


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

    def write_script(self, code, **settings):
        """As `write`, with train.py as the command."""
        return self.write(code, **{"objective": None, "command": "python train.py"} | settings)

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

    def run(self, *words, status=0):
        """The command in this process, with its one worker in here too."""
        out, err, modules = io.StringIO(), io.StringIO(), set(sys.modules)
        with (
            contextlib.chdir(self.folder),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            mock.patch.object(sys, "path", list(sys.path)),
            mock.patch.object(launch, "backend_for", in_process),
        ):
            try:
                code = main(list(map(str, words or ["study.yaml"])))
            except SystemExit as leaving:
                code = leaving.code
        for name in sys.modules.keys() - modules:  # the next command imports them afresh
            if str(vars(sys.modules[name]).get("__file__")).startswith(str(self.folder)):
                del sys.modules[name]
        assert code == status, f"{out.getvalue()}\n{err.getvalue()}"
        return subprocess.CompletedProcess(words, status, out.getvalue(), err.getvalue())

    def launch(self, *words, status=0, **options):
        """The command as a process of its own, with real workers."""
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
        """As plain Optuna reads it. Its check of the schema is slow, and has its own tests."""
        storage = plain_storage(
            self.location, skip_compatibility_check=True, skip_table_creation=True
        )
        return optuna.load_study(study_name=name, storage=storage)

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


class ForkedProject(Project):
    """Its launches and their workers are forked, which saves their imports. See forking.py."""

    def __init__(self, folder, address):
        super().__init__(folder)
        self._address = address

    def start(self, *words, env=None):
        return self.start_python(forking.LAUNCH, *(words or ["study.yaml"]), env=env)

    def start_python(self, code, *words, env=None):
        environment = os.environ | (env or {})
        process = forking.Captured(self._address, code, words, environment, self.folder)
        self.started.append(process)
        return process


def interrupted_once(train, folder, returns=0, **settings):
    """The runs of `train(run, interrupt)` in two studies: a calm one, and one launched twice."""
    runs = []

    def interrupt():
        if len(runs) == 1:
            raise Interrupted

    class Start(trialwatch.Observer):
        def on_new_epoch(self, task, epoch, context):
            vars(task).setdefault("began_at", epoch)

        def state_dict(self):
            return {}

    def launched(name):
        def objective(run):
            runs.append(run)
            train(run, interrupt)
            return returns

        usual = {"direction": "min", "trials": 1, "seed": 0, "checkpoint_every": 1, "name": name}
        observers = [Start, *settings.get("observers", ())]
        own = {"objective": objective, "output": folder / name, "observers": observers}
        study = study_file.load(usual | settings | own)
        result = launch.launch_on(InProcess, study, LineProgress(study))
        assert result.error is None, result.error
        return result.signal, runs[-1]

    assert launched("disturbed")[0] == signal.SIGINT
    return launched("calm")[1], launched("disturbed")[1]
