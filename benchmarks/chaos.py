"""Kills a search at random moments, and checks that it ends as if nothing had happened.

python -m benchmarks.chaos --kills 200 --database sqlite
"""

import argparse
import json
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import optuna
import psutil

import trialwatch
from benchmarks.postgres import Postgres
from trialwatch._storage.database import sqlalchemy_url

EPOCHS = 12
FAILS_BY_DESIGN = "killed by SIGKILL 3 times"
OBJECTIVE = f"""
import os, random, time
import torch  # here, so that a worker is ready to save checkpoints before it takes a trial

class Walk:
    position = 0.0
    def state_dict(self): return {{"position": self.position}}
    def load_state_dict(self, state): self.position = state["position"]

def train(run, x):
    open(f"busy/{{os.getpid()}}", "w").close()
    walk = Walk()
    ballast = [torch.zeros(1 << 19)]  # enough to be written in the background
    for epoch in run.epochs({EPOCHS}, walk=walk, ballast=ballast):
        time.sleep(0.06)
        walk.position += random.random() - 0.5
        ballast[0] += 1
        assert (ballast[0] == epoch + 1).all()
        run.log("val", loss=x + walk.position)
"""
SCRIPT = f"""
import os, pickle, random, sys, time

open(f"busy/{{os.getpid()}}", "w").close()
x, file = float(sys.argv[1]), os.environ["TRIALWATCH_DIRECTORY"] + "/saved"
first, position, dice = 0, 0.0, random.Random(int(os.environ["TRIALWATCH_SEED"]))
if "--resume" in sys.argv:
    first, position, dice = pickle.load(open(file, "rb"))
for epoch in range(first, {EPOCHS}):
    time.sleep(0.06)
    position += dice.random() - 0.5
    print(f"epoch={{epoch}} val/loss={{x + position}}")
    if epoch % 3 == 1:
        time.sleep(0.05)  # saving takes a while
        with open(file + ".new", "wb") as new:
            pickle.dump((epoch + 1, position, dice), new)
        os.replace(file + ".new", file)
"""
COMMAND = {"objective": None, "command": "python train.py {x}", "resume": "--resume"}


def chaos(
    folder: Path,
    location: Path | str,
    kills: int,
    seed: int,
    command: bool = False,
    workers: int = 4,
) -> dict[str, Any]:
    (folder / "busy").mkdir()
    (folder / "train.py").write_text(SCRIPT if command else OBJECTIVE)
    settings = {
        "objective": "train.py:train",
        "metric": "val/loss",
        "direction": "minimize",
        "space": {"x": {"low": 0.0, "high": 1.0}},
        "pruner": "median",
        "workers": workers,
        "seed": seed,
        "storage": str(location),
    }
    (folder / "study.yaml").write_text(json.dumps(settings | (COMMAND if command else {})))
    dice, dealt = random.Random(seed), Counter[str]()
    seen: dict[int, tuple[Any, ...]] = {}

    def launch(trials: int) -> psutil.Popen:
        words = [sys.executable, "-m", "trialwatch", "study.yaml", f"trials={trials}"]
        with (folder / "launches.log").open("a") as log:
            return psutil.Popen(words, cwd=folder, stdout=log, stderr=subprocess.STDOUT)

    supervisor, study = launch(10**6), None
    try:
        while dealt.total() < kills:
            _busy_workers(supervisor, folder)
            study = study or _load(location)
            time.sleep(dice.uniform(0, 0.8))
            seen |= _finished(study)
            blow = dice.choices(["worker", "SIGKILL", "SIGTERM", "SIGINT"], [88, 6, 3, 3])[0]
            if blow == "worker":
                victim = dice.choice(_busy_workers(supervisor, folder))
                (folder / "busy" / str(victim.pid)).unlink()  # it takes a moment to die
                with suppress(psutil.NoSuchProcess):  # a program may just have ended
                    parents = [w for w in supervisor.children() if w.pid == victim.ppid()]
                    dice.choice([victim, *parents]).kill()
            else:
                supervisor.send_signal(getattr(signal, blow))
                supervisor.wait(60)
                supervisor = launch(10**6)
            dealt[blow] += 1
    finally:
        supervisor.kill()
        supervisor.wait()
    study = study or _load(location)
    total = sum(trial.state.name != "FAIL" for trial in study.trials) + 2 * workers
    assert launch(total).wait(600) == 0, (folder / "launches.log").read_text()[-2000:]
    return {"kills": dict(dealt), "total": total, **_audit(study, seen, folder)}


def _busy_workers(supervisor: psutil.Popen, folder: Path) -> list[psutil.Process]:
    """Wait until a worker has begun a trial: most kills would otherwise only hit an import."""
    for _ in range(6000):
        assert supervisor.poll() is None, (folder / "launches.log").read_text()[-2000:]
        with suppress(psutil.Error):
            alive = [
                c for c in supervisor.children(recursive=True) if c.status() != psutil.STATUS_ZOMBIE
            ]
            if busy := [c for c in alive if (folder / "busy" / str(c.pid)).exists()]:
                return busy
        time.sleep(0.05)
    raise TimeoutError("no worker began a trial")


def _load(location: Path | str) -> optuna.Study:
    url = sqlalchemy_url(location).render_as_string(hide_password=False)
    return optuna.load_study(study_name="study", storage=url)


def _finished(study: optuna.Study) -> dict[int, tuple[Any, ...]]:
    return {
        trial.number: (trial.state, trial.params, trial.value, trial.user_attrs)
        for trial in study.get_trials(deepcopy=False)
        if trial.state.is_finished()
    }


def _audit(study: optuna.Study, seen: dict[int, tuple[Any, ...]], folder: Path) -> dict[str, Any]:
    trials, final = study.trials, _finished(study)
    faults = Counter(lost=sum(final.get(number) != was for number, was in seen.items()))
    faults["unfinished"] = len(trials) - len(final)
    faults["repeated draws"] = len(trials) - len({trial.params.get("x") for trial in trials})
    for trial in trials:
        if trial.state.name == "FAIL":
            faults["failed otherwise"] += FAILS_BY_DESIGN not in trial.user_attrs["reason"]
            continue
        directory = folder / "runs/study/trials" / trial.user_attrs["uid"]
        curve = [(row["epoch"], row["val/loss"]) for row in trialwatch.read_history(directory)]
        has_the_curve = sorted(trial.intermediate_values.items()) == curve
        has_the_best = trial.user_attrs["best/val/loss"] == min(loss for _, loss in curve)
        faults["database and CSV disagree"] += not (has_the_curve and has_the_best)
        most_epochs = _epochs_trained(trial, directory, len(curve))
        faults["epochs miscounted"] += not len(curve) <= trial.user_attrs["epochs"] <= most_epochs
        dice = random.Random(json.loads((directory / "params.json").read_text())["seed"])
        position, undisturbed = 0.0, []
        for epoch in range(EPOCHS if trial.state.name == "COMPLETE" else len(curve)):
            position += dice.random() - 0.5
            undisturbed.append((epoch, trial.params["x"] + position))
        faults["curve is not the undisturbed one"] += curve != undisturbed
    resumed = sum(trial.system_attrs["trialwatch:lease"]["attempt"] > 1 for trial in trials)
    states = Counter(trial.state.name for trial in trials)
    failures = Counter(t.user_attrs["reason"] for t in trials if t.state.name == "FAIL")
    return {
        "states": dict(states),
        "resumed": resumed,
        "failures": dict(failures),
        "faults": dict(faults),
    }


def _epochs_trained(trial: optuna.trial.FrozenTrial, directory: Path, n_rows: int) -> int:
    """The epochs that a trial has trained, of which `n_rows` are in its history.

    A program trains on while the pruner decides, so a pruned one may have printed more.
    """
    if trial.state.name != "PRUNED":
        return n_rows
    printed = re.findall(r"^epoch=(\d+) ", (directory / "output.log").read_text(), re.MULTILINE)
    return int(printed[-1]) + 1 if printed else n_rows


def passed(result: dict[str, Any]) -> bool:
    finished = result["states"].get("COMPLETE", 0) + result["states"].get("PRUNED", 0)
    return finished == result["total"] and not any(result["faults"].values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--database", choices=["sqlite", "postgres"], default="sqlite")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--command", action="store_true", help="a script, and not a function")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        location: Path | str = folder / "study.db"
        if arguments.database == "postgres":
            location = stack.enter_context(Postgres()).url()
        result = chaos(
            folder, location, arguments.kills, arguments.seed, arguments.command, arguments.workers
        )
    print(json.dumps(result, indent=2))
    return 0 if passed(result) else 1


if __name__ == "__main__":
    sys.exit(main())
