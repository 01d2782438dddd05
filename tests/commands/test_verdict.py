"""A baseline, `confirm` and `rerun`, as far as the verdict that the views give."""

import json
import re
import shlex
import signal
import statistics

import pytest
from scipy import stats

import trialwatch
from tests.support import in_process, wait_for
from trialwatch._launch import launch

# table.json has each x's value in the search, and then under each new seed.
FROM_A_TABLE = """
import json, os, time
from trialwatch._core.seeds import derive_seed
COLUMNS = {derive_seed(0, ("rerun", index)): 1 + index for index in range(9)}
def train(run, x=0):
    rerun = run.seed in COLUMNS
    value = json.load(open("table.json"))[str(x)][COLUMNS.get(run.seed, 0)]
    open("trained", "a").write(f"{x}\\n")
    for epoch in run.epochs(2, state={}):
        if rerun and epoch and os.path.exists("slow"):
            open("began", "w").close()
            time.sleep(1000)
        run.log("val", acc=float(value))
"""
BASELINE = [0.80, 0.80, 0.81, 0.79, 0.80, 0.82, 0.78, 0.81, 0.80, 0.79]
BETTER = [0.95, 0.90, 0.92, 0.88, 0.91, 0.92, 0.89, 0.90, 0.91, 0.90]
ALIKE = [0.90, 0.82, 0.79, 0.81, 0.80, 0.83, 0.77, 0.82, 0.80, 0.80]
WORSE = [0.90, 0.70, 0.72, 0.69]


def write(project, *rows, **settings):
    """A study whose trial n has x = n, and scores the nth row."""
    usual = {
        "space": {"x": list(range(len(rows)))},
        "sampler": "grid",
        "trials": None,
        "metric": "val/acc",
        "direction": "maximize",
        "baseline": "defaults",
    }
    project.write(FROM_A_TABLE, **usual | settings)
    (project.folder / "table.json").write_text(json.dumps(dict(enumerate(rows))))
    return project


def status(project):
    return json.loads(project.run("status", "study.yaml", "--json").stdout)


def paste(project, text, label):
    """Run the command that follows a label."""
    return project.run(*shlex.split(re.search(f"{label}.*: trialwatch (.*)", text)[1])).stdout


def test_a_search_ends_with_the_verdict_the_differences_and_the_weights(project):
    lines = write(project, BASELINE, BETTER, confirm=3).run().stdout.splitlines()
    uid = project.trials()[1].user_attrs["uid"]
    assert lines[-4:] == [
        "Trial 1 beats your baseline: val/acc 0.9 against 0.8 over 3 new seeds "
        "(+0.1; 95%: 0.075 to 0.12).",
        "  By seed: 0.9, 0.92, 0.88 against 0.8, 0.81, 0.79 (in the search, 0.95 against 0.8)",
        "  x 0 → 1",
        f"  Its weights: runs/study/trials/{uid}/best.pt",
    ]
    interval = stats.ttest_rel(BETTER[1:4], BASELINE[1:4]).confidence_interval()
    assert status(project)["baseline"] == {
        "number": 0,
        "value": 0.8,
        "gain": pytest.approx(0.1),
        "verdict": "better",
        "interval": pytest.approx(list(interval)),
    }
    for command in ("status", "best", "run"):
        shown = project.run(command, "study.yaml").stdout
        assert shown.splitlines()[-4:] == lines[-4:]
    assert "(baseline)" in project.run("best", "study.yaml", "-n", 1).stdout
    assert len(project.lines("trained")) == 2 + 6


def test_a_gain_is_positive_when_a_loss_is_lower(project):
    write(project, BETTER, BASELINE, confirm=3, direction="minimize").run()
    baseline = status(project)["baseline"]
    assert (baseline["verdict"], baseline["gain"]) == ("better", pytest.approx(0.1))


def test_a_gain_is_unconfirmed_until_the_suggested_command_has_run(project):
    shown = write(project, BASELINE, BETTER).run().stdout
    assert "val/acc 0.95 against 0.8 (+0.15; unconfirmed)" in shown
    unconfirmed = {"gain": pytest.approx(0.15), "verdict": None, "interval": None}
    assert status(project)["baseline"] == {"number": 0, "value": 0.8} | unconfirmed
    assert "Trial 1 beats your baseline" in paste(project, shown, "To confirm")
    assert status(project)["baseline"]["verdict"] == "better"


def test_an_unclear_verdict_says_what_is_possible_and_later_looks_are_stricter(project):
    shown = write(project, BASELINE, ALIKE, confirm=3).run().stdout
    assert "It is unclear whether trial 1 beats your baseline" in shown
    assert "It may gain as much as 0.064, or lose 0.051." in shown
    assert "over 6 new seeds (+0.0033; 99%:" in paste(project, shown, "To add 3 seeds")
    assert len(project.lines("trained")) == 2 + 12
    interval = stats.ttest_rel(ALIKE[1:7], BASELINE[1:7]).confidence_interval(0.99)
    # Neither the launch's own three seeds nor a request for fewer brings back an earlier look.
    project.run()
    assert "over 6 new seeds" in project.run("rerun", "study.yaml", "--seeds", 2).stdout
    assert status(project)["baseline"]["interval"] == pytest.approx(list(interval))


def test_a_winner_that_proves_worse_hands_over_the_baseline(project):
    shown = write(project, BASELINE, WORSE, confirm=3).run().stdout
    assert "Trial 1 is worse than your baseline, though it was ahead in the search" in shown
    assert "Trial 1 tried x 0 → 1\n  So keep your baseline." in shown
    assert project.trials()[0].user_attrs["uid"] in shown.splitlines()[-1]
    assert (status(project)["baseline"]["verdict"], status(project)["contradicted_by"]) == (
        "worse",
        0,
    )


@pytest.mark.parametrize("other", [0.5, 0.8])
def test_nothing_is_trained_if_the_baseline_wins_or_ties(project, other):
    shown = write(project, BASELINE, [other], confirm=3).run().stdout
    assert "No trial beats your baseline" in shown
    assert len(project.lines("trained")) == 2
    assert status(project)["baseline"]["gain"] == 0


def test_an_extended_study_is_confirmed_again_only_if_its_winner_has_changed(project):
    write(project, BASELINE, ALIKE, WORSE, BETTER, confirm=3, trials=2).run()
    project.run("study.yaml", "trials=3")
    assert project.lines("trained")[8:] == ["2"]
    project.run("study.yaml", "trials=4", "confirm=0")
    assert status(project)["baseline"]["verdict"] is None
    assert "Trial 3 beats" in project.run("study.yaml", "trials=4").stdout
    assert project.lines("trained")[9:] == ["3"] * 4
    assert status(project)["confirmation"]["confidence"] == 0.99


def test_without_a_baseline_the_winner_meets_the_second_and_a_new_second_trains_nothing(project):
    rows = (BASELINE, BETTER, ALIKE)
    shown = write(project, *rows, baseline=None, confirm=3, trials=2).run().stdout
    assert "Trial 1 beats trial 0 by more than the noise" in shown
    assert "Trial 1 beats trial 0" in project.run("study.yaml", "trials=3").stdout
    assert project.lines("trained")[8:] == ["2"]
    assert (status(project)["baseline"], status(project)["confirmation"]["rival"]) == (None, 0)


def test_a_finalist_that_reruns_have_picked_gets_new_seeds(project):
    lucky = [0.99, *ALIKE[1:]]
    write(project, BASELINE, lucky, BETTER).run()
    shown = project.run("rerun", "study.yaml", "--seeds", 3).stdout
    assert "unclear whether trial 1 beats" in shown
    for command in ("status", "best"):
        contradiction = "Reruns contradict the ranking: trial 2 does better"
        assert contradiction in project.run(command, "study.yaml").stdout

    assert "Trial 2 beats your baseline" in paste(project, shown, "To test that")
    confirmation = status(project)["confirmation"]
    assert (confirmation["finalist"], confirmation["confidence"]) == (2, 0.99)
    assert confirmation["finalist_values"] == BETTER[4:7]
    assert confirmation["rival_values"] == BASELINE[4:7]


def test_an_exclusion_after_reruns_is_a_pick_too(project):
    write(project, BASELINE, [0.99, *ALIKE[1:]], BETTER).run()
    project.run("rerun", "study.yaml", "--seeds", 3)
    project.run("exclude", "study.yaml", 1)
    assert status(project)["baseline"]["verdict"] is None
    project.run("study.yaml", "confirm=3")
    assert status(project)["confirmation"]["finalist_values"] == BETTER[4:7]


def test_a_collapse_is_called_unstable_and_never_noise(project):
    collapsing = [0.93, 0.5, 0.92, 0.51]
    write(project, BETTER, collapsing, baseline=None).run()
    shown = project.run("rerun", "study.yaml", "--seeds", 3).stdout
    assert "Trial 1 is unstable" in shown and "within the noise" not in shown
    assert "Trial 0 is unstable" not in shown
    assert status(project)["confirmation"]["unstable"] == [1]


def test_a_finalist_that_diverges_is_unstable_and_gets_no_verdict(project):
    shown = write(project, BASELINE, [0.95, 0.9, "nan", 0.9], confirm=3).run().stdout
    assert "There is no verdict on trial 1" in shown and "Trial 1 is unstable" in shown
    assert "By seed: 0.9, diverged, 0.9 against" in shown
    assert status(project)["baseline"]["verdict"] is None
    project.run()
    assert len(project.lines("trained")) == 2 + 6


def test_a_failed_rerun_gives_no_verdict_until_it_has_been_tried_again(project):
    shown = write(project, BASELINE, [0.95, 0.9, "broken", 0.88], confirm=3).run().stdout
    assert "a rerun of trial 1 has no value (failed: ValueError" in shown
    assert status(project)["baseline"]["interval"] is None
    write(project, BASELINE, BETTER, confirm=3).run()
    assert len(project.lines("trained")) == 2 + 6 + 1
    assert status(project)["confirmation"]["confidence"] == 0.95
    assert status(project)["baseline"]["verdict"] == "better"


def test_seeds_that_change_nothing_give_no_verdict(project):
    assert "changed nothing" in write(project, [0.8] * 4, [0.9] * 4, confirm=3).run().stdout
    assert status(project)["baseline"]["verdict"] is None


def test_reruns_under_other_constants_are_not_the_studys_verdict(project):
    write(project, BASELINE, BETTER).run()
    shown = project.run("rerun", "study.yaml", "time_per_trial=1h", "--seeds", 3).stdout
    assert "Trial 1 beats your baseline" in shown
    assert status(project)["baseline"]["verdict"] is None


def test_a_baseline_that_breaks_a_constraint_is_still_compared(project):
    code = """
    def train(run, x=9):
        run.log(size=x)
        for epoch in run.epochs(2):
            run.log("val", loss=1 / x + run.seed % 97 / 1e4 * x)
    """
    limits = {"space": {"x": [1, 2]}, "constraints": {"size": {"max": 5}}}
    project.write(code, baseline="defaults", confirm=3, **limits).run()
    assert status(project)["baseline"]["verdict"] == "worse"
    shown = project.run("best", "study.yaml").stdout
    assert "(baseline), infeasible" in shown and "So keep" not in shown


def test_with_several_objectives_the_gain_is_a_list(project):
    code = "def train(run, x=2):\n  return {1: (1, 9), 2: (5, 5), 3: (4, 5)}[x]"
    several = {"metric": None, "direction": ["min", "min"], "space": {"x": [1, 2, 3]}}
    shown = project.write(code, baseline="defaults", sampler="grid", **several).run().stdout
    assert "Trial 2 leads your baseline" in shown
    baseline = status(project)["baseline"]
    assert (baseline["value"], baseline["gain"]) == ([5, 5], [1, 0])


def test_confirm_resumes_after_a_kill_on_the_studys_workers(forked):
    write(forked, BASELINE, BETTER, confirm=3, workers=2)
    (forked.folder / "slow").touch()
    killed = forked.start()
    wait_for(lambda: len(forked.lines("trained")) == 4 and (forked.folder / "began").exists())
    assert status(forked)["baseline"]["verdict"] is None
    assert "Reruns: 6 running or waiting" in forked.run("status", "study.yaml").stdout
    killed.send_signal(signal.SIGKILL)
    forked.finish(killed, -signal.SIGKILL)
    (forked.folder / "slow").unlink()

    assert "95%: 0.075 to 0.12" in forked.launch().stdout
    reruns = forked.trials("study.rerun")
    assert [(trial.state.name, trial.user_attrs["epochs"]) for trial in reruns] == [
        ("COMPLETE", 2)
    ] * 6


def test_rerun_takes_named_trials_and_gives_their_folders(project):
    write(project, BASELINE, ALIKE, BETTER).run()
    words = ("rerun", "study.yaml", 1, "baseline", 1, "--seeds", 2, "--json")
    entries = json.loads(project.run(*words).stdout)
    assert sorted(project.lines("trained")[3:]) == ["0", "0", "1", "1"]
    for entry in entries:
        histories = map(trialwatch.read_history, entry["directories"])
        assert [rows[-1]["val/acc"] for rows in histories] == entry["values"]
        assert entry["mean"] == statistics.fmean(entry["values"])
    assert "no trial '9'" in project.run("rerun", "study.yaml", 9, status=2).stderr
    assert "not both" in project.run("rerun", "study.yaml", 1, "-n", 2, status=2).stderr


def test_a_function_from_python_gets_its_verdict(forked):
    script = """
import random, trialwatch
def train(run, x=0.9):
    return x + random.random() / 100
study = dict(name="study", objective=train, direction="min", space={"x": [0.1, 0.5]}, trials=3)
searched = trialwatch.search(study, baseline="defaults", time_per_trial="1h")
first, second = trialwatch.rerun(searched, "best", "baseline", seeds=3)
assert trialwatch.results(study).baseline["verdict"] == "better"
assert trialwatch.rerun(study, "best", seeds=3, time_per_trial="1h") == [first]
assert (first["params"], len(second["directories"])) == ({"x": 0.1}, 3)
"""
    shown = forked.finish(forked.start_python(script)).stdout
    assert re.search(r"To confirm .*: trialwatch.rerun\(study, \d, 'baseline', seeds=3\)", shown)
    assert "beats your baseline" in shown


def test_a_command_with_a_fixed_seed_is_refused_before_anything_is_trained(project):
    code = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--x", type=float, default=0.5)
    parser.add_argument("--seed", type=int, default=1)
    print("val/loss", parser.parse_args().x)
    """
    project.write_script(code, read="val/loss {val/loss}", confirm=3, trials=2)
    assert "--seed {seed}" in project.run(status=2).stderr
    assert not project.location.exists()
    project.run("study.yaml", "confirm=0")
    assert "--seed {seed}" in project.run("rerun", "study.yaml", status=2).stderr
    assert not (project.folder / "runs/study/reruns").exists()
    project.run("rerun", "study.yaml", "-n", 1, "--seeds", 1)


@pytest.mark.parametrize("study", ["study.yaml", "runs/study"])
def test_the_suggested_command_brings_the_overrides_of_the_launch(project, study):
    code = "def train(run, x=2, offset=0):\n  return x + offset + run.seed % 97 / 1e6 * x"
    space = {"x": [1, 2], "offset": 10}
    project.write(code, space=space, metric=None, baseline="defaults")
    project.run("study.yaml", "space.offset=20", "time_per_trial=1h")
    assert "value 21 against 22" in paste(
        project, project.run("status", study).stdout, "To confirm"
    )
    assert status(project)["baseline"]["verdict"] == "better"


def test_the_hint_to_widen_a_range_and_that_for_a_waiting_trial_train_when_pasted(project):
    code = "def train(run, x):\n  return x"
    shown = project.write(code, metric=None, enqueue=[{"x": 1.0}, {"x": 0.5}], trials=1)
    shown = shown.run("study.yaml", "direction=max", "space.x.high=1.01").stdout
    project.run(
        "study.yaml", "direction=max", *shlex.split(re.search("To go on, add (.*)", shown)[1])
    )
    assert project.states() == {"COMPLETE": 2}
    project.run("study.yaml", "direction=max", *shlex.split(re.search("widen it: (.*)", shown)[1]))
    assert project.states() == {"COMPLETE": 6}


def test_a_winner_without_weights_hands_over_those_of_a_rerun(project):
    write(project, BASELINE, BETTER, confirm=3).run()
    (project.directory(project.trials()[1]) / "best.pt").unlink()
    last_line = project.run("status", "study.yaml").stdout.splitlines()[-1]
    assert last_line.startswith("  The weights of a rerun, with val/acc 0.9: runs/study/reruns/")
    assert (project.folder / last_line.split()[-1]).is_file()


@pytest.mark.parametrize(
    "other",
    [[0.7, 0.81, 0.8, 0.81], [0.9, 0.81, 0.78, 0.78], [0.95, 0.94, 0.6, 0.95]],
    ids=["lost the search", "trails", "unstable"],
)
def test_an_unclear_verdict_does_not_hand_over_a_doubtful_trial(project, other):
    write(project, BASELINE, other).run()
    lines = project.run("rerun", "study.yaml", "--seeds", 3).stdout.splitlines()
    assert status(project)["baseline"]["verdict"] == "unclear"
    assert lines[-2] == "  So keep your baseline for now."
    assert project.trials()[0].user_attrs["uid"] in lines[-1]


def test_a_parameter_that_the_search_has_since_pinned_stays_each_trials_own(project):
    code = "def train(run, x=5, y=1):\n  return (x + y) * (1 + run.seed % 97 / 1e5)"
    settings = {"metric": None, "baseline": {"x": 5}, "sampler": "grid", "trials": None}
    project.write(code, space={"x": [1, 2], "y": [1]}, **settings).run()
    project.write(code, space={"x": 3, "y": [1, 2]}, confirm=3, **settings).run()
    confirmation = status(project)["confirmation"]
    assert confirmation["finalist_values"] == pytest.approx([2] * 3, rel=1e-2)
    assert confirmation["rival_values"] == pytest.approx([6] * 3, rel=1e-2)


def test_an_edited_baseline_gets_no_new_first_look(project):
    write(project, BASELINE, BETTER, [0.7, *ALIKE[1:]], confirm=3).run()
    project.run("study.yaml", "baseline={x: 2}")
    assert status(project)["confirmation"]["confidence"] == 0.99


def test_a_narrow_interval_is_not_rounded_away(project):
    shown = write(project, [100, 100, 100, 100], [125, 124.5, 124.6, 124.4], confirm=3).run().stdout
    assert "(+24.5; 95%: 24.3 to 24.7)" in shown


def test_choices_that_are_stored_alike_are_two_configs(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(launch, "backend_for", in_process)
    worse, better = (lambda: 2), (lambda: 1)
    study = {"name": "study", "direction": "min", "trials": 2, "space": {"g": [worse, better]}}
    study["objective"] = lambda run, g: g() * (1 + run.seed % 97 / 1e4)
    trialwatch.search(study, baseline={"g": worse}, confirm=3)
    assert trialwatch.results(study).baseline["verdict"] == "better"
