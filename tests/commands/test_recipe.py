import json
import os
import shlex
import shutil
import sqlite3
import subprocess
import sys

import pytest

from tests.support import ROOT, Project
from trialwatch._commands.recipe import training_command, trialwatch_command
from trialwatch._commands.shell import shell_line
from trialwatch._study.locate import locate
from trialwatch._study.results import Results

pytestmark = pytest.mark.processes

# Its value depends on every word that it gets, but for its folder, where it saves a model.
WORDS = """
import sys, zlib
out = sys.argv[sys.argv.index("--out") + 1]
open(f"{out}/model.pt", "x").close()
print("val/loss =", zlib.crc32(repr([w.replace(out, "") for w in sys.argv[1:]]).encode()))
"""
CONFIG = """
import json, os, sys
config = json.load(open(sys.argv[1]))
open(config["model"], "x").close()
print("val/loss =", config["x"] + config["fixed"] + int(os.environ["TRIALWATCH_SEED"]))
"""
FUNCTION = """
def train(run, x, wd=0.0, **others):
    return x + wd + len(others)
def other(run, x, wd=0.0, **others):
    return x + wd + 100
"""
X = {"low": 0.0, "high": 1.0}


def pasted(line, folder):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-c", line], cwd=folder, env=os.environ | {"PATH": path}, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return float(done.stdout.split()[-1])


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_line_is_plain_and_gives_the_value_in_a_new_folder(project, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    command = "python train.py --out {directory} --seed {seed}"
    project.write_script(WORDS, command=command, trials=1, resume="--resume").run()
    (trial,) = project.trials()
    seed = trial.system_attrs["trialwatch:seed"]
    said = project.run("show", "study.yaml", "0", "--command")
    assert said.stderr == "" and said.stdout == (
        f"mkdir trial-0 && python train.py --out trial-0 --seed {seed} --x={trial.params['x']}\n"
    )
    assert pasted(said.stdout, project.folder) == trial.value
    assert "mkdir trial-0-2 " in project.run("show", "study.yaml", "0", "--command").stdout


def test_the_line_is_the_trials_after_overrides_edits_and_a_move(tmp_path):
    project = Project(tmp_path / "it's here")
    space = {"x": X, "amp": True, "clip": None, "log": "{directory}/log", "note": "a\n$b 'c' \\"}
    settings = {"switches": "amp", "words": {"clip": {"null": "--no-clip"}}, "trials": 1}
    project.write_script(
        WORDS, command="python train.py --out {directory}", space=space, **settings
    )
    text = (project.folder / "study.yaml").read_text().replace('"null"', "null")
    (project.folder / "study.yaml").write_text(text)
    project.run("study.yaml", "space.wd=0.5", "arguments=spaced")
    (trial,) = project.trials()
    project.write_script(WORDS, command="python train.py --other")
    project.folder.rename(tmp_path / "moved $here")

    outside = Project(tmp_path)
    before = files_in(tmp_path / "moved $here/runs/study/trials")
    for study in ("moved $here/study.yaml", "moved $here/runs/study"):
        line = outside.run("show", study, "best", "--command").stdout
        assert line.count("\n") == 1 and pasted(line, tmp_path) == trial.value
    assert files_in(tmp_path / "moved $here/runs/study/trials") == before


def test_a_config_is_copied_with_the_new_folder_in_it(tmp_path):
    project = Project(tmp_path / "é & [a|b]")
    space = {"x": X, "model": "{directory}/model.pt"}
    settings = {"command": "python train.py {config}", "config": "base.json", "trials": 1}
    project.write_script(CONFIG, space=space, **settings)
    base = {"x": 0, "fixed": 10, "model": "", "api_key": "not-a-real-key-7"}
    (project.folder / "base.json").write_text(json.dumps(base))
    project.run()
    project.run("rerun", "study.yaml", "--seeds", "1")
    (project.folder / "base.json").write_text("{}")

    for name in ("study", "study.rerun"):
        said = project.run("show", f"runs/{name}", "0", "--command")
        assert pasted(said.stdout, project.folder) == project.trials(name)[0].value
        assert "Secrets are not stored" in said.stderr
    assert (project.folder / "trial-0/model.pt").exists()

    said = project.run("show", "study.yaml", "0", "--config")
    config = json.loads(said.stdout)
    assert (config["fixed"], config["api_key"]) == (10, "***") and "own folder" in said.stderr
    shutil.rmtree(project.folder / "runs/study/trials")
    assert training_command(*best_of(project)) is None
    for option in ("--command", "--config"):
        assert "folder" in project.run("show", "study.yaml", "0", option, status=2).stderr


def best_of(project):
    results = Results(locate(project.folder / "study.yaml"))
    return results, results.find_trial("best")


def test_hydra_gets_an_absolute_folder_in_its_own_quotes(tmp_path):
    project = Project(tmp_path / "a, b")
    settings = {"command": "python train.py out={directory}/m", "arguments": "hydra", "trials": 1}
    project.write_script("print('val/loss = 1')", **settings).run()
    words = shlex.split(project.run("show", "study.yaml", "0", "--command").stdout)
    assert f"out='{project.folder}/trial-0/m'" in words


def test_a_secret_is_masked_and_that_is_said(project):
    command = "python train.py --api-key not-a-real-key-8"
    project.write_script("print('val/loss = 1')", command=command, trials=1).run()
    said = project.run("show", "study.yaml", "0", "--command")
    assert "--api-key '***'" in said.stdout and "Secrets are not stored" in said.stderr
    assert b"not-a-real-key-8" not in project.location.read_bytes()


def test_a_trial_of_an_earlier_release(tmp_path):
    shutil.copytree(ROOT / "tests/stored/format1_command", tmp_path, dirs_exist_ok=True)
    with sqlite3.connect(tmp_path / "stored/study.db") as database:
        database.executescript((tmp_path / "study.sql").read_text())
    line = Project(tmp_path).run("show", "stored", "0", "--command").stdout
    assert pasted(f"{line.strip()} | tr = ' '", tmp_path) == 1.0625
    assert (tmp_path / "trial-0/model.pt").exists()


@pytest.mark.parametrize(
    "overrides, space_since",
    [
        ([], None),
        (["space.wd=0.25"], None),
        (["space.sizes={value: [1, 2]}", "space.optim.beta={low: 0.0, high: 1.0}"], None),
        (["objective=train.py:other"], None),
        ([], {"x": X, "wd": 7.0}),
        ([], {"wd": X}),
    ],
)
def test_the_try_line_brings_the_overrides_that_the_trial_had(project, overrides, space_since):
    project.write(FUNCTION, trials=1, metric=None).run("study.yaml", *overrides)
    if space_since:
        project.write(FUNCTION, metric=None, space=space_since)
    (trial,) = project.trials()
    line = trialwatch_command(*best_of(project), [str(project.folder / "study.yaml")])
    words = shlex.split(line)
    assert (len(words) == 5) == (not overrides and not space_since)
    said = project.run(*words[1:])
    assert (
        said.stdout.splitlines()[-1]
        == f"complete: {trial.value}; in the search it had {trial.value}"
    )


def test_a_function_has_no_line_without_trialwatch(project):
    project.write(trials=1, space={"x": 0.5}).run()
    assert training_command(*best_of(project)) is None
    said = project.run("show", "study.yaml", "0", "--command")
    assert said.stdout == "trialwatch try study.yaml --trial 0 --keep trial-0\n"
    assert json.loads(project.run("show", "study.yaml", "0", "--config").stdout) == {"x": 0.5}
    said = project.run("show", "study.yaml", "0", "--json", "--config", status=2)
    assert "--json and --config" in said.stderr


def test_any_word_survives_the_shell():
    words = ["", "a b", "it's", "$HOME `x`", "a\nb\x1b[2J\\'", "é\u202e"]
    line = shell_line([sys.executable, "-c", "import sys; print(ascii(sys.argv[1:]))", *words])
    assert line.isprintable()
    done = subprocess.run(["bash", "-c", line], capture_output=True, text=True)
    assert done.stdout == ascii(words) + "\n"


def test_a_program_that_leaves_its_folder_or_names_files_by_the_uid(project):
    code = """
    import os, sys
    open(f"{sys.argv[1]}.pt", "x").close()
    os.chdir("/")
    open(os.environ["TRIALWATCH_DIRECTORY"] + "/model.pt", "x").close()
    print("val/loss = 1")
    """
    project.write_script(code, command="python train.py {uid}", trials=1).run()
    line = project.run("show", "study.yaml", "0", "--command").stdout
    assert pasted(line, project.folder) == 1 and (project.folder / "trial-0/model.pt").exists()


def test_after_an_edit_the_code_that_it_ran_is_named_and_can_be_tried(project):
    project.write(FUNCTION, trials=1, metric=None, space={"x": 0.5}).run("study.yaml", "space.wd=2")
    project.write(FUNCTION.replace("x + wd", "x - wd"), metric=None, space={"x": 0.5})
    said = project.run("show", "study.yaml", "0", "--command")
    assert "train.py has changed" in said.stderr and "runs/study/kept-code/1" in said.stderr
    said = project.run("try", "study.yaml", "--trial", "0")
    exactly = shlex.split(said.stderr.split("To train it exactly as it was: ")[1].splitlines()[0])
    assert project.run(*exactly[1:]).stdout.endswith("complete: 2.5; in the search it had 2.5\n")


def test_a_folder_that_was_handed_on_trains_its_kept_code(tmp_path):
    project = Project(tmp_path / "project")
    project.write_script(WORDS, command="python train.py --out {directory}", trials=1).run()
    value = project.trials()[0].value
    shutil.move(project.folder / "runs/study", tmp_path / "received")
    shutil.rmtree(project.folder)

    receiver = Project(tmp_path)
    said = receiver.run("show", "received", "0", "--command")
    assert pasted(said.stdout, tmp_path) == value and said.stderr == ""
    said = receiver.run("try", "received", "--trial", "0")
    assert said.stdout.endswith(f"complete: {value}; in the search it had {value}\n")


def test_a_masked_parameter_is_said_and_is_not_trained(project):
    code = "def train(run, x, api_key=''): return len(api_key)"
    project.write(code, trials=1, metric=None).run("study.yaml", "space.api_key=abcd1234efgh")
    said = project.run("show", "study.yaml", "0", "--command")
    assert "Secrets are not stored" in said.stderr
    kept = ["try", "runs/study/kept-code/1/study.yaml", "--trial", "0"]
    for words in (shlex.split(said.stdout)[1:], kept):
        assert "space.api_key=…" in project.run(*words, status=2).stderr
        said = project.run(*words[:2], *words[2:][:-4], "space.api_key=abcd1234efgh", *kept[2:])
        assert said.stdout.endswith("complete: 12.0; in the search it had 12.0\n")


def test_try_names_what_is_masked_in_a_kept_copy(project):
    code = "import banner\nAPI_KEY = 'abcd1234efgh'\nprint('val/loss =', len(API_KEY))"
    command = "python train.py {config} --password not-real-9"
    project.write_script(code, command=command, config="base.yaml", trials=1)
    (project.folder / "base.yaml").write_text("x: 0\napi_key: not-a-real-key-7")
    (project.folder / "banner.py").write_text("print('*** Evaluate ***', '*****')")
    project.run()
    assert "masked" not in project.run("try", "study.yaml", "--trial", "0").stderr
    said = project.run("try", "runs/study/kept-code/1/study.yaml", "--trial", "0")
    for part in ("command", "train.py", "base.yaml"):
        assert f"{part} has ***" in said.stderr and f"{part} has ***" in said.stdout
    assert "banner.py" not in said.stderr
