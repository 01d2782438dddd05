"""A trial's repeats: what each is given, what the trial stores, and how it ends and resumes."""

import json
import os
import signal
from statistics import fmean

import numpy as np
import pytest
import torch
from optuna.trial import TrialState

from benchmarks import repeats as benchmark
from tests.support import Project, wait_for

FOLDS = """
import os
from trialwatch._core.errors import Interrupted

def train(run, x):
    for epoch in run.epochs(3):
        print(run.trial.number, run.repeat, run.seed, epoch, file=open("epochs", "a"))
        loss = x + run.repeat + run.seed % 7 * x / 1000 + 1 / (epoch + 1)
        {more}
        run.log("val", loss=loss, acc=run.repeat)
    run.log(test=10 * run.repeat)
"""
SCRIPT = """
import argparse, os
parser = argparse.ArgumentParser()
for name, kind in {"x": float, "fold": int, "out": str}.items():
    parser.add_argument(f"--{name}", type=kind)
args = parser.parse_args()
assert os.environ["TRIALWATCH_REPEAT"] == str(args.fold)
for epoch in range(3):
    open(f"{args.out}/model-epoch-{epoch}.pt", "w").write(str(args.fold))
    print(f"fold {args.fold} epoch {epoch} val_loss={args.x + args.fold + abs(epoch - 1)}")
"""
COMMAND = {"command": "python train.py --fold {repeat} --out {directory}", "metric": "val_loss"}


def folds(project, more="pass", **settings):
    return project.write(FOLDS.format(more=more), **{"repeats": 3} | settings)


def points(*values):
    return {"enqueue": [{"x": x} for x in values], "trials": len(values)}


def seeds_by_trial(project):
    seeds = {}
    for number, repeat, seed, _ in map(str.split, project.lines("epochs")):
        seeds.setdefault(int(number), {})[int(repeat)] = seed
    return [list(each.values()) for each in seeds.values()]


def test_a_trial_has_the_mean_of_its_repeats_and_the_curve_of_the_first(project):
    folds(project, **points(0.0)).run()
    (trial,) = project.trials()
    attrs = trial.user_attrs
    assert attrs["repeats"] == pytest.approx([1 / 3, 4 / 3, 7 / 3])
    assert trial.value == attrs["best/val/loss"] == pytest.approx(4 / 3)
    assert trial.intermediate_values == {0: 1, 1: 1 / 2, 2: 1 / 3}
    assert (attrs["epochs"], attrs["at_best/val/acc"], attrs["final/test"]) == (9, 1, 10)
    folder = project.directory(trial)
    assert sorted(os.listdir(folder)) == ["output.log", "repeat-0", "repeat-1", "repeat-2"]
    assert sorted(os.listdir(folder / "repeat-2")) == ["history.csv", "params.json"]


def test_trials_share_their_seeds_and_reruns_get_others(project):
    folds(project, trials=2).run()
    project.run("study.yaml", "trials=3", "seed=5")
    first, second, third = seeds_by_trial(project)
    assert first == second == third and len(set(first)) == 3

    (project.folder / "epochs").unlink()
    project.run("rerun", "study.yaml", "0", "1", "--seeds", "2")
    reruns = seeds_by_trial(project)
    assert reruns[0] == reruns[1] and reruns[2] == reruns[3]
    assert len({*first, *reruns[0], *reruns[2]}) == 9
    for rerun in project.trials("study.rerun"):
        assert rerun.value == pytest.approx(fmean(rerun.user_attrs["repeats"]))


def test_without_repeats_the_name_is_the_users(project):
    more = 'run.trial.set_user_attr("repeats", "mine")'
    folds(project, more, repeats=None, trials=1).run()
    assert project.trials()[0].user_attrs["repeats"] == "mine"
    assert project.lines("epochs")[0].startswith("0 0 ")
    assert "repeats" not in json.loads(project.run("best", "study.yaml", "--json").stdout)[0]

    result = project.run("study.yaml", "repeats=2", "changed=fresh")
    attrs = project.trials()[0].user_attrs
    assert (attrs["user/repeats"], len(attrs["repeats"])) == ("mine", 2)
    assert "stored as 'user/repeats'" in result.stderr


def test_a_change_of_repeats_is_refused(project):
    folds(project, trials=1).run()
    for command in (["study.yaml"], ["check", "study.yaml"], ["rerun", "study.yaml"]):
        assert "the stored study's is 3" in project.run(*command, "repeats=5", status=2).stderr


@pytest.mark.parametrize(
    ("settings", "n_repeats"),
    [
        ({}, 1),
        ({"pruner": "none"}, 3),
        ({"prune_after": 4}, 2),
        ({"baseline": {"x": 50.0}, **points(0.0, 0.01), "trials": 3}, 3),
    ],
)
def test_a_trial_that_is_behind_is_stopped_between_repeats(project, settings, n_repeats):
    lenient = {"name": "threshold", "upper": 1000}
    space = {"x": {"low": 0.0, "high": 50.0}}
    folds(
        project, **{"pruner": lenient, "space": space, **points(0.0, 0.01, 50.0)} | settings
    ).run()
    (trial,) = [trial for trial in project.trials() if trial.params["x"] == 50]
    assert len(trial.user_attrs["repeats"]) == n_repeats
    assert trial.user_attrs["epochs"] == 3 * n_repeats
    assert trial.value == pytest.approx(fmean(trial.user_attrs["repeats"]))
    if n_repeats < 3:
        assert trial.state == TrialState.PRUNED
        assert f"after {n_repeats} of 3 repeats" in trial.user_attrs["detail"]
    status = json.loads(project.run("status", "study.yaml", "--json").stdout)
    assert status["epochs_spent"] == len(project.lines("epochs"))
    assert status["epochs_spent"] + status["epochs_saved"] == 27


def test_the_pruner_judges_only_the_first_repeat(project):
    folds(project, pruner={"name": "threshold", "upper": 1.5}, **points(0.0, 0.9)).run()
    passed, pruned = project.trials()
    assert passed.state == TrialState.COMPLETE  # though its later repeats are above the threshold
    assert (pruned.user_attrs["epochs"], pruned.user_attrs["repeats"]) == (1, [])
    assert pruned.user_attrs["detail"].startswith("in repeat 0, at epoch 0, ")
    assert "pruning saved 8 " in project.run("status", "study.yaml").stdout


def test_status_says_which_repeat_a_best_is_of(project):
    interrupt = "if (run.repeat, epoch) == (1, 2): raise Interrupted"
    folds(project, interrupt, **points(0.0)).run(status=130)
    project.study().ask()  # takes the waiting trial, which so is running
    assert "1.5 in repeat 1" in project.run("status", "study.yaml").stdout


def test_the_budget_counts_every_epoch(project):
    folds(project, trials=None, budget="20 epochs").run()
    assert project.states() == {"COMPLETE": 3}
    assert "Budget: 27 of 20 epochs" in project.run("status", "study.yaml").stdout


def test_a_repeat_that_fails_or_diverges_ends_its_trial(project):
    more = "loss = loss if run.repeat < 1 else float('nan') if x else 1 / 0"
    folds(project, more, **points(0.0, 0.5) | {"trials": 1}).run(status=1)
    failed, diverged = project.trials()
    assert (failed.state, failed.user_attrs["detail"]) == (TrialState.FAIL, "in repeat 1")
    assert "ZeroDivisionError" in (project.directory(failed) / "output.log").read_text()
    assert (diverged.state, diverged.value) == (TrialState.PRUNED, None)
    assert diverged.user_attrs["detail"] == "in repeat 1, at epoch 0, val/loss is nan"
    assert len(failed.user_attrs["repeats"]) == len(diverged.user_attrs["repeats"]) == 1


def test_every_repeat_must_meet_the_constraints(project):
    settings = {"constraints": {"size": {"max": 1}}, "baseline": {"x": 0.9}, **points(0.8, 0.1)}
    folds(project, "run.log(size=2 * x * (run.repeat == 1))", **settings | {"trials": 3}).run()
    baseline, broken, winner = project.trials()
    assert (baseline.state, baseline.user_attrs["feasible"]) == (TrialState.COMPLETE, False)
    assert baseline.user_attrs["detail"] == "size is 1.8, and its max is 1"
    assert (broken.user_attrs["reason"], broken.user_attrs["epochs"]) == ("infeasible", 6)
    assert project.study().best_trial.number == winner.number


def test_value_and_patience_hold_within_each_repeat(project):
    settings = {"value": "last", "patience": 1, **points(0.0)}
    folds(project, "loss += epoch * (run.repeat == 0)", **settings).run()
    attrs = project.trials()[0].user_attrs
    assert attrs["repeats"] == pytest.approx([1.5, 4 / 3, 7 / 3])
    assert (attrs["epochs"], attrs["reason"]) == (8, "patience")


def test_several_objectives_have_a_mean_each(project):
    both = {"metric": ["val/loss", "val/acc"], "direction": ["min", "max"], "pruner": "auto"}
    folds(project, **both | points(0.0)).run()
    (trial,) = project.trials()
    assert trial.values == pytest.approx([4 / 3, 1])
    assert [accuracy for _, accuracy in trial.user_attrs["repeats"]] == [0, 1, 2]
    assert trial.system_attrs["trialwatch:curve:0"] == [1, 0]


def test_a_plain_optuna_objective_is_repeated_under_each_seed(project):
    code = """
    import random
    def train(trial):
        x = trial.suggest_float("x", 0, 1)
        for step in range(2):
            trial.report(noise := random.random(), step)
        return x + noise
    """
    project.write(code, repeats=3, trials=2, metric=None, space=None).run()
    first, second = project.trials()
    noise = [[value - t.params["x"] for value in t.user_attrs["repeats"]] for t in (first, second)]
    assert noise[0] == pytest.approx(noise[1]) and len(set(noise[0])) == 3
    assert first.intermediate_values[1] == pytest.approx(noise[0][0])


def test_repeats_that_change_nothing_are_pointed_out(project):
    assert "only cost time" in project.write(repeats=2).run().stderr
    script = "import sys; print('val_loss=1')"
    project.write_script(script, repeats=2, metric="val_loss")
    assert "they would all be the same" in project.run("check", "study.yaml", status=2).stderr


def test_repeats_that_differ_in_one_objective_are_not_pointed_out(project):
    both = {"metric": ["size", "val/loss"], "direction": ["min", "min"], "pruner": "auto"}
    result = folds(project, "run.log(size=x)", **both | points(0.1, 0.2)).run()
    assert "only cost time" not in result.stderr


def test_a_command_whose_repeats_would_share_a_name_is_refused(project):
    script = "import sys; print('val_loss=1')"
    command = "python train.py --seed {seed} --out runs/{uid}"
    project.write_script(script, repeats=2, command=command, metric="val_loss")
    assert "Write {uid}-{repeat}" in project.run("check", "study.yaml", status=2).stderr
    project.write_script(script, repeats=2, command=command + "-{repeat}", metric="val_loss")
    project.run("check", "study.yaml")


@pytest.mark.parametrize("diverging", [0, 2])
def test_a_figure_that_a_repeat_lacks_has_no_mean(project, diverging):
    code = f"""
    def train(run, x):
        figure = float("inf") if run.repeat == {diverging} else 1
        for epoch in run.epochs(1):
            run.log("val", loss=x + run.repeat, error=figure)
        run.log(test=figure)
    """
    project.write(code, repeats=3, trials=1).run()
    attrs = project.trials()[0].user_attrs
    assert "best/val/loss" in attrs
    assert not {"final/test", "at_best/val/error"} & attrs.keys()
    (best,) = json.loads(project.run("best", "study.yaml", "--json").stdout)
    assert [run["final"] for run in best["runs"]].count({"test": 1}) == 2


def test_try_ends_as_the_search_does(project):
    settings = {"constraints": {"size": {"max": 1}}, "baseline": {"x": 0.5}, "patience": 1}
    more = "loss += epoch; run.log(size=2 + run.repeat)"
    folds(project, more, trials=1, **settings).run(status=1)
    attrs = project.trials()[0].user_attrs
    ending = project.run("try", "study.yaml", "--trial", "0").stdout.splitlines()[-1]
    assert f"{attrs['reason']}; infeasible: {attrs['detail']};" in ending


def test_the_repeats_of_a_try_get_the_same_suggestions(project):
    code = """
    def train(run, x):
        names = ["y", "z"][:: -1 if run.repeat else 1]
        drawn = {name: run.trial.suggest_float(name, 0, 1) for name in names}
        print(x, drawn["y"], drawn["z"], file=open("points", "a"))
        run.log("val", loss=run.repeat)
    """
    project.write(code, repeats=2, trials=1).run()
    project.run("try", "study.yaml", "--trial", "0")
    project.run("try", "study.yaml")
    lines = project.lines("points")
    assert len(set(lines[:4])) == len(set(lines[4:])) == 1


def test_a_trial_is_stopped_by_hand_between_repeats(project):
    code = """
    from trialwatch._commands.main import main
    import trialwatch
    class Stop(trialwatch.Observer):
        def on_end_trial(self, task, state, value):
            main(["stop", "study.yaml", "0"])
    def train(run, x):
        run.log("val", loss=x)
    """
    project.write(code, repeats=3, trials=1, observers=["train.py:Stop"]).run(status=1)
    attrs = project.trials()[0].user_attrs
    assert (attrs["reason"], attrs["epochs"]) == ("stopped by hand", 1)


# Programs


@pytest.mark.processes
def test_a_command_gets_the_repeat_and_a_folder_for_it(project):
    project.write_script(SCRIPT, repeats=2, **COMMAND | points(0.5)).run()
    (trial,) = project.trials()
    assert (trial.value, trial.user_attrs["repeats"]) == (1, [0.5, 1.5])
    folder = project.directory(trial)
    assert (folder / "repeat-1/model-epoch-1.pt").read_text() == "1"
    assert "fold 1 epoch 2" in (folder / "output.log").read_text()


@pytest.mark.processes
def test_no_repeat_of_a_command_begins_on_edited_code(project):
    edit = "if not args.fold: open('train.py', 'a').write('edited = True')\n"
    project.write_script(SCRIPT + edit, repeats=2, **COMMAND | points(0.5))
    assert "train.py has changed" in project.run(status=2).stderr
    (trial,) = project.trials()
    assert (trial.state, trial.user_attrs["repeats"]) == (TrialState.WAITING, [0.5])
    project.run("study.yaml", "changed=same")
    assert project.trials()[0].user_attrs["repeats"] == [0.5, 1.5]


# Resuming

TRAINING = """
import os, time, torch, trialwatch
from trialwatch._core.errors import Interrupted

def disturb(*place):
    place = " ".join(map(str, place))
    print(place, file=open("places", "a"))
    if os.path.exists(place):
        os.remove(place)
        if not os.path.exists("pause"):
            raise Interrupted
        time.sleep(0.7)
        print(os.getpid(), file=open("paused", "a"))
        time.sleep(999)

class Hooks(trialwatch.Observer):
    def on_new_trial(self, task, *_): print(task.repeat, file=open("hooks", "a"))

def train(run, x):
    disturb(run.repeat, "start")
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in run.epochs(4, model=model, optimizer=optimizer):
        disturb(run.repeat, epoch)
        loss = model(torch.randn(8, 3)).square().mean()
        optimizer.zero_grad(); loss.backward(); optimizer.step()
        run.log("val", loss=loss)
    disturb(run.repeat, "end")
"""
SETTINGS = {"repeats": 3, "trials": 1, "checkpoint_every": 2, "observers": ["train.py:Hooks"]}


def outcome(project):
    (trial,) = project.trials()
    attrs = {key: value for key, value in trial.user_attrs.items() if key != "uid"}
    folder = project.directory(trial)
    files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
    weights = [torch.load(folder / name)["model"]["bias"] for name in files if ".pt" in name]
    return trial.value, trial.intermediate_values, attrs, files, weights, project.lines("hooks")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("undisturbed")).write(TRAINING, **SETTINGS)
    project.run()
    return project


@pytest.mark.parametrize(
    ("place", "again"),
    [("0 3", "0 2"), ("1 start", "1 0"), ("1 1", "1 0"), ("1 3", "1 2"), ("2 end", "2 2")],
)
def test_an_interrupted_trial_goes_on_within_its_repeat(project, undisturbed, place, again):
    project.write(TRAINING, **SETTINGS)
    (project.folder / place).touch()
    project.run(status=130)
    (project.folder / "places").unlink()
    project.run()
    assert project.lines("places")[1] == again
    assert outcome(project) == outcome(undisturbed)


@pytest.mark.parametrize("n_ended", [1, 3])
def test_a_trial_that_is_interrupted_between_repeats_goes_on(
    project, undisturbed, monkeypatch, n_ended
):
    def interrupt(folder):
        if folder.name == f"repeat-{n_ended - 1}":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("trialwatch._launch.repeats.remove_resume_files", interrupt)
        project.write(TRAINING, **SETTINGS).run(status=130)
    project.run()
    assert project.lines("places") == undisturbed.lines("places")
    assert outcome(project) == outcome(undisturbed)


def test_a_killed_trial_ends_as_an_undisturbed_one(forked, undisturbed):
    forked.write(TRAINING, **SETTINGS)
    for name in ("pause", "1 3"):
        (forked.folder / name).touch()
    process = forked.start()
    os.kill(int(wait_for(lambda: forked.lines("paused"))[0]), signal.SIGKILL)
    forked.finish(process)
    assert outcome(forked) == outcome(undisturbed)


def test_after_a_change_of_the_code_all_repeats_start_over(project, undisturbed):
    project.write(TRAINING.replace("lr=0.1", "lr=0.2"), **SETTINGS)
    (project.folder / "1 3").touch()
    project.run(status=130)
    (project.folder / "hooks").unlink()
    result = project.write(TRAINING, **SETTINGS).run()
    assert "starts over: the code or a constant has changed" in result.stderr
    assert outcome(project) == outcome(undisturbed)
    assert list(project.folder.glob("runs/study/set-aside/*/1/repeat-0/best.pt"))


def test_only_the_best_trials_keep_their_repeats_weights(project):
    code = TRAINING.replace("loss=loss", "loss=loss + x")
    project.write(code, **SETTINGS | points(0.5, 0.1, 0.9), keep_best=1).run()
    kept = [len(list(project.directory(trial).rglob("*.pt"))) for trial in project.trials()]
    assert kept == [0, 3, 0]


def test_each_rank_knows_the_repeat(forked):
    code = """
    def train(run, x):
        for epoch in run.epochs(2):
            run.log("val", loss=run.repeat * (1 + run.rank) + x)
    """
    forked.write(code, repeats=2, ranks=2, **points(0.0)).launch()
    assert forked.trials()[0].user_attrs["repeats"] == [0, 1.5]


def test_a_killed_program_resumes_within_its_repeat(forked):
    script = """
    import os, signal, sys
    fold, resumes = int(sys.argv[1]), "--resume" in sys.argv
    for epoch in range(2 * resumes, 3):
        if (fold, epoch, resumes) == (1, 2, False):
            os.kill(os.getpid(), signal.SIGKILL)
        print(f"epoch {epoch} val_loss={fold + epoch}", flush=True)
        print(fold, epoch, file=open("epochs", "a"))
    """
    settings = COMMAND | {"command": "python train.py {repeat}", "resume": "--resume"}
    forked.write_script(script, repeats=3, trials=1, **settings).launch()
    (trial,) = forked.trials()
    assert (trial.user_attrs["repeats"], trial.user_attrs["epochs"]) == ([0, 1, 2], 9)
    assert trial.intermediate_values == {0: 0, 1: 1, 2: 2}
    assert len(forked.lines("epochs")) == 9


@pytest.mark.slow
def test_trial_timeout_holds_for_a_later_repeat(forked):
    more = "run.repeat and __import__('time').sleep(99)"
    folds(forked, more, trials=1, trial_timeout=3).launch(status=1)
    attrs = forked.trials()[0].user_attrs
    assert (attrs["reason"], len(attrs["repeats"])) == ("timeout", 1)


def test_reports_by_step_are_those_of_the_first_repeat(project):
    code = """
    def train(run, x):
        for epoch in run.epochs(2):
            for _ in range(4):
                run.batch("train", 1, loss=x + run.repeat)
    """
    pruner = {"name": "threshold", "upper": 0.5}
    settings = {"metric": "train/loss", "report_every": 2, "pruner": pruner, **points(0.0, 1.0)}
    project.write(code, repeats=2, **settings | {"budget": "9 epochs"}).run()
    assert project.trials()[0].intermediate_values == {2: 0, 4: 0, 6: 0, 8: 0}
    assert "pruning saved 4 " in project.run("status", "study.yaml").stdout  # of 3.5, rounded


def test_the_benchmark_spends_less_than_every_repeat():
    random = np.random.default_rng(0)
    true_values = np.arange(6.0)
    curves = true_values[:, None, None] + random.normal(0, 0.1, (6, benchmark.REPEATS, 2))
    space = {"x": {"low": 0.0, "high": 5.0}}
    points = [{"x": float(x)} for x in true_values]
    candidates = benchmark.Candidates(space, points, curves, true_values)
    in_full, *others = [method(candidates) for method in benchmark.METHODS.values()]
    assert in_full == (0, 60)
    assert all(choice.winner == 0 and choice.epochs < 60 for choice in others)


def test_the_benchmarks_search_is_judged_on_other_seeds(monkeypatch):
    monkeypatch.setattr(benchmark, "N_CANDIDATES", 2)
    space = {"x": {"low": 0.0, "high": 1.0}}
    task = benchmark.RepeatedTask(space, lambda point, seed, repeat: [9.0, 1.0 + (seed != 7)])
    assert benchmark.search(task, seed=7, pruner="none") == (2.0, 20)
