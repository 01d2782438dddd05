import argparse
import json
from pathlib import Path

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from trialwatch._config import study_file
from trialwatch._objectives.program.command_line import CommandLine
from trialwatch._objectives.program.spelling import as_arguments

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
    assert CommandLine(study).words(params, Path("/d, e"), 7, "u")[1:] == words


@pytest.mark.parametrize("name", ["base.yaml", "base.json"])
def test_a_config_is_copied_with_the_parameters_set(project, name):
    text = "base: &b {lr: 1.0e-3, old: yes, deep: {k: 1, j: 2}}\nown: {<<: *b}\nl: [1, 2]\na.b: 0\n"
    text += "new: {x: 1}\n"
    expected = json.loads(json.dumps(yaml.safe_load(text)))
    (project.folder / name).write_text(
        text if "yaml" in name else json.dumps(expected, indent="\t")
    )
    space = {"own": {"lr": 1e-5, "deep.k": "no"}, "l.1": "1e3", "a.b": 5, "new": {"x": None}}
    code = "print('val/loss=1')"
    project.write_script(
        code, command="python train.py {config}", config=name, space=space, trials=1
    )
    project.run()
    (copy,) = project.directory(project.trials()[0]).glob("given-config.*")
    expected["own"] |= {"lr": 1e-5, "deep": {"k": "no", "j": 2}}
    got = (yaml.safe_load if "yaml" in name else json.loads)(copy.read_text())
    assert got == expected | {"l": [1, "1e3"], "a.b": 5, "new": {"x": None}}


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


def test_check_shows_a_command_line_and_no_secret_is_stored(project):
    command = "python train.py --hub-token hunter2 --api_key=hunter2"
    project.write_script("print('val/loss=1')", command=command, trials=1)
    said = project.run("check", "study.yaml").stdout
    assert said.endswith(" --x=0.0\n") and "hunter2" not in said + project.run().stderr
    files = [path for path in (project.folder / "runs").rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]


def test_a_key_that_the_config_lacks_is_refused_with_the_nearest(project):
    (project.folder / "config.json").write_text('{"optimizer": {"x": 0.5}}')
    settings = {"command": "python train.py {config}", "config": "config.json", "trials": 1}
    said = project.write_script("print('val/loss=1')", **settings).run(status=2).stderr
    assert "Did you mean 'optimizer.x'?" in said and not (project.folder / "runs").exists()
    project.run("study.yaml", "command=python train.py {config} {args}")  # then it does arrive


def test_a_float_in_the_config_makes_a_range_of_floats(project):
    (project.folder / "config.json").write_text('{"x": 0.5, "n": 2}')
    space = dict.fromkeys("xn", {"low": 0, "high": 3})
    settings = {"command": "python train.py {config}", "config": "config.json", "space": space}
    project.write_script("print('val/loss=1')", trials=1, **settings).run()
    (trial,) = project.trials()
    assert trial.params["x"] % 1 and type(trial.params["n"]) is int


def test_aliases_follow_a_tuned_anchor_and_words_stay_as_written(project):
    (project.folder / "c.yaml").write_text("m: &m {a: &a 1, b: 1}\nl: [*a]\no: {<<: *m}\np: *m\n")
    code = "import sys; assert sys.argv[2:] == ['1.10', '007']; print('val/loss=1')"
    project.write_script(code, config="c.yaml", space={"m.a": 2, "m.b": 3, "p.b": 4}, trials=1)
    project.run("study.yaml", "command=[python, train.py, {config}, 1.10, 007]")
    got = yaml.safe_load((project.directory(project.trials()[0]) / "given-config.yaml").read_text())
    assert got == {"m": {"a": 2, "b": 3}, "l": [2], "o": {"a": 2, "b": 3}, "p": {"a": 2, "b": 4}}
