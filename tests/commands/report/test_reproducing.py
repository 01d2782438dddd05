"""The report's lines give the winner's value when they are pasted."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.commands.report.reading import appendix_markup, facts, page_markup, section, texts
from tests.support import Project

PROGRAM = """
import argparse, pathlib
parser = argparse.ArgumentParser()
for name in ("--x", "--wd", "--seed"):
    parser.add_argument(name, type=float, default=0.0)
parser.add_argument("--out", type=pathlib.Path)
parser.add_argument("--tag")
given = parser.parse_args()
(given.out / "model.pt").touch()
print("val/loss =", given.x + given.wd + given.seed % 7 + len(given.tag))
"""
FUNCTIONS = """
def train(run, x, wd=0.0):
    return x + wd
def other(run, x, wd=0.0):
    return x + wd + 100 + run.seed % 7
"""


def lines_in(markup):
    return texts(section(markup, "Reproducing"), "pre")[:-1]  # the last has the parameters


def assert_it_repeats_the_winner(project, line):
    program, *words = shlex.split(line)
    assert program == "trialwatch"
    last_line = project.run(*words).stdout.splitlines()[-1]
    assert last_line.startswith(f"complete: {project.study().best_value};")


def test_a_programs_line_is_whole(project):
    project.write_script(
        PROGRAM,
        command="python train.py --out {directory} --seed {seed}",
        space={"x": {"low": 0.0, "high": 1.0}, "tag": "it's <b> & `c` $d"},
        trials=2,
    ).run("study.yaml", "space.wd={low: 1.0, high: 2.0}")
    own, ours = lines_in(page_markup(project, "runs/study"))
    assert [own, ours] == lines_in(appendix_markup(project))
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    printed = subprocess.check_output(
        ["bash", "-c", own], cwd=project.folder, env=os.environ | {"PATH": path}
    )
    assert float(printed.split()[-1]) == project.study().best_value
    assert_it_repeats_the_winner(project, ours)
    weights = facts(page_markup(project))["Weights"].partition(",")[0]
    assert (project.folder / "runs/study" / weights).exists()


@pytest.mark.parametrize("given", ["study.yaml", "runs/study", "runs/study/study.db"])
def test_a_functions_line_has_the_overrides_that_it_ran_with(project, given):
    project.write(FUNCTIONS, metric=None, trials=2)
    project.run("study.yaml", "space.wd={low: 1.0, high: 2.0}", "objective=train.py:other")
    (line,) = lines_in(appendix_markup(project, given))
    assert_it_repeats_the_winner(project, line)


def test_it_says_when_the_code_is_no_longer_the_winners(project):
    project.write(FUNCTIONS, metric=None, trials=1).run()
    assert "may differ" not in appendix_markup(project)
    (project.folder / "train.py").write_text(FUNCTIONS.replace("x + wd", "x"))
    markup = appendix_markup(project)
    assert "train.py has changed. So its value may differ" in markup
    assert_it_repeats_the_winner(project, lines_in(markup)[-1])


def test_a_folder_that_was_handed_on_has_a_line_for_its_own_copy(tmp_path):
    project = Project(tmp_path / "project").write(FUNCTIONS, metric=None, trials=1)
    project.run("study.yaml", "objective=train.py:other")
    colleague = Project(tmp_path / "colleague")
    shutil.copytree(project.folder / "runs", colleague.folder / "runs")
    shutil.rmtree(project.folder)
    markup = appendix_markup(colleague, "runs/study")
    copy = colleague.folder / "runs/study" / facts(markup)["Its code"].partition(",")[0]
    assert (copy / "train.py").exists()
    assert_it_repeats_the_winner(colleague, *lines_in(markup))


def test_from_a_folder_the_line_finds_the_file_and_names_the_study(tmp_path):
    project = Project(tmp_path / "project").write(FUNCTIONS, metric=None, trials=1)
    project.run("study.yaml", f"output={tmp_path / 'elsewhere'}")
    outside = Project(tmp_path)
    outside.location = tmp_path / "elsewhere/study.db"
    (line,) = lines_in(appendix_markup(outside, "elsewhere"))
    assert line.startswith("trialwatch try project/study.yaml output=")
    assert_it_repeats_the_winner(outside, line)
