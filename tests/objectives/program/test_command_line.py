import argparse
import ast
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from trialwatch._config import study_file
from trialwatch._objectives.program.arguments import as_arguments
from trialwatch._objectives.program.checks import checked_command_line
from trialwatch._objectives.program.command_line import CommandLine, TrialIdentity

TEXTS = st.text("ab -'\"\\$(){}[],=:#1e.é", max_size=8) | st.sampled_from(
    ["null", "1", "${a}", "no"]
)
NUMBERS = st.floats(allow_nan=False) | st.integers()
VALUES = st.recursive(
    TEXTS | NUMBERS | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=3,
)


@given(VALUES)
def test_hydra_gets_the_value_back(value):
    (override,) = OverridesParser.create().parse_overrides(as_arguments("x", value, "hydra"))
    got = OmegaConf.to_container(OmegaConf.create({"x": override.value()}), resolve=True)["x"]
    assert repr(got) == repr(value)


@given(TEXTS | st.floats(-1e30, 1e30), st.sampled_from(["equals", "spaced"]))
def test_argparse_gets_the_value_back(value, style):
    parser = argparse.ArgumentParser()
    parser.add_argument("--x", type=type(value))
    assert value == "--" or parser.parse_args(as_arguments("x", value, style)).x == value


def test_a_command_line_needs_no_study():
    line = CommandLine(["train.sh", "--out", "{directory}", "--clip", "{clip}"], ["lr", "clip"])
    words = line.words({"lr": 0.1, "clip": None}, TrialIdentity(Path("out"), 0, "u"))
    assert words == ["train.sh", "--out", "out", "--lr=0.1"]


SPACE = {"a": "$(x) y", "n": None, "on": True, "off": False, "g": {"l": {"value": [1, 2]}}}


@pytest.mark.parametrize(
    ("command", "settings", "words"),
    [
        ("echo", {}, ["--a=$(x) y", "--on=True", "--off=False", "--g.l=[1, 2]"]),
        (
            "echo {args} 'z {{z}}'",
            {"arguments": "spaced", "switches": ["on", "off"]},
            ["--a", "$(x) y", "--on", "--g.l", "1", "2", "z {z}"],
        ),
        (
            "echo {a} --n {n} {on} {off} {g} {directory}/{uid}.{seed}",
            {"switches": ["on", "off"]},
            ["$(x) y", "--on", '{"l": [1, 2]}', "/d, e/u.7"],
        ),
        (
            "echo +b={a} dir={directory}/x m=[{seed},{n}]",
            {"arguments": "hydra"},
            ["+b='$(x) y'", "dir='/d, e/x'", "m=[7,null]", "on=true", "off=false", "g.l=[1,2]"],
        ),
        (
            "echo a=1e-{seed} b={a}:{on} {n} {off} {g}",
            {"arguments": "hydra"},
            ["a=1e-7", "b='$(x) y:True'", "False", '{"l": [1, 2]}'],
        ),
        (["echo", 3, {"config": None}], {}, ["3", "/d, e/given-config.json"]),
    ],
)
def test_the_words(project, command, settings, words):
    project.write_script("", command=command, space=SPACE, **settings)
    study = study_file.load(project.folder / "study.yaml")
    params = {name: kind.value for name, kind in study.space.parameters.items()}
    assert (
        checked_command_line(study).words(params, TrialIdentity(Path("/d, e"), 7, "u"))[1:] == words
    )


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"command": "no-such-program"}, "not a program"),
        ({"command": "./train.py"}, "chmod"),
        ({"command": "python trian.py"}, "Did you mean 'train.py'"),
        ({"command": "A=1 python train.py"}, "env A="),
        ({"command": "python train.py | tee log"}, "no shell"),
        ({"command": "python 'train.py"}, "closing quotation"),
        ({"command": "python train.py {dir}"}, "Did you mean 'directory'"),
        ({"command": "python train.py x{args}"}, "stands alone"),
        ({"resume": "{y}"}, "not known"),
        ({"read": "loss {val/los}"}, "cannot give 'val/loss'"),
        ({"read": "loss"}, "needs a {key}"),
        ({"read": {"regex": "("}}, "not a regular"),
        ({"read": {"csv": "../x"}}, "inside the trial's"),
        ({"read": {"cvs": "x"}}, "Did you mean 'csv'"),
        ({"read": {"csv": "x", "where": {"a": [1]}}}, "one value for each"),
        ({"read": {"regex": "(?P<val__loss>.)", "where": {"a": 1}}}, "records of a file"),
        ({"length": "epochs"}, "not in the space"),
        ({"length": "x"}, "whole number"),
        ({"length": 0}, "number of rows"),
        ({"words": {"y": {"a": "b"}}}, "not in the space"),
        ({"words": {"x": {"a": "b"}}}, "never has the value"),
        ({"words": {"x": ["a"]}}, "the words for each value"),
        ({"switches": ["x"]}, "true and false"),
        ({"config": "study.yaml"}, "Put {config}"),
        ({"config": "gone.yaml", "command": "echo {config}"}, "cannot be read"),
        ({"ranks": 2}, "torchrun"),
        ({"report_every": 2}, "whenever it gives"),
        ({"metric": None}, "needs a `metric`"),
        ({"objective": "train.py:f"}, "Keep one"),
        ({"objective": "train.py:f", "command": None, "read": "{x}"}, "goes with `command`"),
    ],
)
def test_check_refuses(project, settings, said):
    assert said in project.write_script("", **settings).run("check", "study.yaml", status=2).stderr


@pytest.mark.processes
def test_check_shows_a_command_line_and_no_secret_is_stored(project):
    command = "python train.py --hub-token hunter2 --api_key=hunter2"
    project.write_script("print('val/loss=1')", command=command, trials=1)
    said = project.run("check", "study.yaml").stdout
    assert said.endswith(" --x=0.0\n") and "hunter2" not in said + project.run().stderr
    files = [path for path in (project.folder / "runs").rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]


def words_of(project, lines, **params):
    (project.folder / "train.py").touch()
    text = "metric: m\ndirection: min\ntrials: 1\n" + "\n".join(lines)
    (project.folder / "study.yaml").write_text(text)
    line = checked_command_line(study_file.load(project.folder / "study.yaml"))
    return line.words(params, TrialIdentity(Path("/d"), 7, "u"))[1:]


WORDS = 'words: {x: {true: --on, false: [], null: --x=None, 3: "off", "[1, 2]": [-a, "{seed}"]}}'


@pytest.mark.parametrize(
    ("value", "appended", "behind_its_option", "within_a_word"),
    [
        (True, ["--on"], ["--on"], ["--on"]),
        (False, [], [], []),
        (None, ["--x=None"], ["--x=None"], ["--x=None"]),
        (3, ["off"], ["--x", "off"], ["--x=off"]),
        ([1, 2], ["-a", "7"], ["-a", "7"], ["-a", "7"]),
        (1, ["--x=1"], ["--x", "1"], ["--x=1"]),
    ],
)
def test_exact_words_wherever_a_value_is_passed(
    project, value, appended, behind_its_option, within_a_word
):
    space = "space: {x: [true, false, null, 3, 1, [1, 2]]}"
    expected = {"": appended, "--x {x}": behind_its_option, "--x={x}": within_a_word}
    for written, words in expected.items():
        assert words_of(project, [f"command: echo {written}", space, WORDS], x=value) == words


@given(VALUES)
def test_a_reader_of_literals_gets_the_value_back(value):
    (word,) = as_arguments("x", value, "python")
    text = word.removeprefix("--x=")
    try:
        got = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        got = text
    assert got == value or "inf" in text


@pytest.mark.parametrize(
    ("lines", "params", "words"),
    [
        (["command: echo A.NAME {a} OPT.MOMENTUM {b}"], {"a": "x"}, ["A.NAME", "x"]),
        (["command: echo a {a} opt.b {b}"], {"a": "x"}, ["a", "x"]),
        (["command: python train.py {b} {a}"], {"a": "x"}, ["train.py", "x"]),
        (
            ["command: echo --sizes {a}", "arguments: spaced"],
            {"a": [64, 32]},
            ["--sizes", "64", "32"],
        ),
        (
            ["command: echo --a {a} --c={b}", "arguments: python"],
            {"a": None, "b": "1"},
            ["--a", "None", "--c='1'"],
        ),
        (["command: echo --name run_{b} -v --c={b} {a}"], {"a": "x"}, ["-v", "x"]),
        (["command: echo --cuda {a}"], {"a": "--amp"}, ["--cuda", "--amp"]),
        (["command: echo --a {a}"], {"a": "--amp"}, ["--a=--amp"]),
        (
            ["command: echo"],
            {"a": ["{directory}/x", "{seed}", "${seed} {b}"], "b": "{uid}-{repeat}"},
            ['--a=["/d/x", 7, "${seed} {b}"]', "--b=u-0"],
        ),
        (
            ["command: torchrun --standalone train.py"],
            {"a": 1},
            ["--standalone", "--", "train.py", "--a=1"],
        ),
    ],
)
def test_words_that_a_script_would_refuse(project, lines, params, words):
    assert words_of(project, [*lines, "space: {a: [1, 2], b: [1, 2]}"], **params) == words


@pytest.mark.slow
def test_under_torchrun_a_parameter_may_begin_like_one_of_its_options(project):
    code = "import sys; assert sys.argv[1:] == ['--r=1', '--n=2', '--log=3']; print('val/loss=1')"
    command = "torchrun --nproc-per-node=1 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 train.py"
    project.write_script(code, command=command, space={"r": 1, "n": 2, "log": 3}, trials=1).launch()
    assert project.states() == {"COMPLETE": 1}


@pytest.mark.processes
def test_other_words_for_a_value_that_was_tried_are_a_change(project):
    settings = {"space": {"x": ["a"]}, "trials": 1, "words": {"x": {"a": "--one"}}}
    project.write_script("print('val/loss=1')", **settings).run()
    project.run("study.yaml", "space.x=[a, b]", "words.x.b=--two")
    assert (
        "the `words` of x have changed"
        in project.run("study.yaml", "words.x.a=-z", status=2).stderr
    )
