"""A program's baseline: today's values, and whether those outside the space arrive."""

import pytest

from tests.objectives.program.test_argument_checks import (
    ARGPARSE,
    refusal,
    study,
    with_the_suggested_words,
)
from trialwatch._config.study_file import load
from trialwatch._objectives.prepare import prepare

pytestmark = pytest.mark.processes

RANGE = "{low: 0.1, high: 0.5, step: 0.4}"
UNKNOWN = object()


def baseline_of(project):
    return prepare(load(project.folder / "study.yaml")).strategy.baseline


def todays_x(project):
    objective = prepare(load(project.folder / "study.yaml", ["baseline=null"])).objective
    return objective.todays_values().get("x", UNKNOWN)


def is_same(found, expected):
    return found == expected and type(found) is type(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "values", "words", "lines", "today"),
    [
        ("'--x', type=float, default=0.3", RANGE, "", [], 0.3),
        ("'--x', type=float, default=0.3", RANGE, "--x 3e-4", [], 3e-4),
        ("'--x', type=float, default='1e-3'", RANGE, "", [], 1e-3),
        ("'--x', default='1e-3'", RANGE, "", [], 1e-3),
        ("'--x', type=float", RANGE, "", [], None),
        ("'--x', type=float, required=True", RANGE, "", [], UNKNOWN),
        ("'--x', type=lambda text: 10 ** float(text), default=1", RANGE, "", [], UNKNOWN),
        ("'-r', '--rate', dest='y', type=float, default=0.3", RANGE, "-r {x}", [], 0.3),
        ("'--x', default='sgd'", "[adam, lion]", "", [], "sgd"),
        ("'--x', default=print", "[adam, lion]", "", [], UNKNOWN),
        (
            "'--x', type=int, nargs='+', default=[3]",
            "[[1, 2], [4]]",
            "",
            ["arguments: spaced"],
            [3],
        ),
        ("'--x', dest='y', action='store_false'", "[true, false]", "", ["switches: x"], False),
        (
            "'--x', action=argparse.BooleanOptionalAction, default=True",
            "[true, false]",
            "",
            ["words: {x: {true: --x, false: --no-x}}"],
            True,
        ),
        (
            "'--size', type=int, default=9",
            "[small, big]",
            "",
            ["words: {x: {small: --size=1, big: --size=9}}"],
            "big",
        ),
    ],
)
def test_the_parser_tells_todays_value(project, option, values, words, lines, today):
    command = f"python train.py {words}"
    study(project, ARGPARSE.format(option), f"{{x: {values}}}", *lines, command=command)
    assert is_same(todays_x(project), today)


@pytest.mark.parametrize(
    ("words", "values", "lines", "today"),
    [
        ("--x 3e-4 --other 1", RANGE, [], 3e-4),
        ("--x=1 --x=0", RANGE, [], 0),
        ("x=-.5", RANGE, [], -0.5),
        ("--xx 3", RANGE, [], UNKNOWN),
        ("--x 1 2", RANGE, [], UNKNOWN),
        ("--x 1 {args}", "['1', '2']", [], "1"),
        ("", "[true, false]", ["switches: x"], False),
        ("--fast", "[a, b]", ["words: {x: {a: --slow, b: --fast}}"], "b"),
    ],
)
def test_the_words_tell_where_the_script_cannot_be_asked(project, words, values, lines, today):
    study(project, "", f"{{x: {values}}}", *lines, command=f"python train.py {words}")
    assert is_same(todays_x(project), today)


@pytest.mark.parametrize(
    ("text", "values", "today"),
    [
        ("x: 3e-4", RANGE, 3e-4),
        ("x: [64, 32]", "[[1], [2]]", [64, 32]),
        ("x: null", RANGE, None),
        ("x: ${other}", "[a, b]", UNKNOWN),
        ("x: !ref other", "[a, b]", UNKNOWN),
        ("x: no", "[true, false]", UNKNOWN),
    ],
)
def test_the_config_tells(project, text, values, today):
    (project.folder / "base.yaml").write_text(text)
    command = "python train.py {config}"
    study(project, "", f"{{x: {values}}}", "config: base.yaml", command=command)
    assert is_same(todays_x(project), today)


READS_ITS_CONFIG_FIRST = """
import argparse, json
first = argparse.ArgumentParser(add_help=False)
first.add_argument("--config", default="own.json")
known, rest = first.parse_known_args()
parser = argparse.ArgumentParser()
parser.add_argument("--x", type=float, default=0.3)
parser.set_defaults(**json.load(open(known.config)))
parser.parse_args(rest)
"""
READS_ITS_CONFIG_LATER = """
import argparse, json
parser = argparse.ArgumentParser()
parser.add_argument("--config", default="own.json")
parser.add_argument("--x", type=float, default=0.3)
parser.set_defaults(**json.load(open(parser.parse_args().config)))
parser.parse_args()
"""
HF_PARSE = "transformers.HfArgumentParser(Arguments).parse_args_into_dataclasses()"
DATACLASS = """
import dataclasses, {}
@dataclasses.dataclass
class Arguments:
    x: float = 0.25
{}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "today"),
    [
        (READS_ITS_CONFIG_FIRST, 0.7),
        (READS_ITS_CONFIG_LATER, UNKNOWN),
        (DATACLASS.format("tyro", "tyro.cli(Arguments)"), 0.25),
        (DATACLASS.format("jsonargparse", "jsonargparse.auto_cli(Arguments)"), 0.25),
        (DATACLASS.format("transformers", HF_PARSE), 0.25),
    ],
    ids=["config first", "config later", "tyro", "jsonargparse", "HfArgumentParser"],
)
def test_each_kind_of_script(project, code, today):
    (project.folder / "own.json").write_text('{"x": 0.7}')
    assert is_same(todays_x(study(project, code, f"{{x: {RANGE}}}")), today)


@pytest.mark.slow
def test_hydra_composes_todays_config_and_trains_nothing(project):
    code = """
    import hydra
    @hydra.main(config_path="conf", config_name="config", version_base=None)
    def main(config):
        raise SystemExit("it trains")
    main()
    """
    (project.folder / "conf/optim").mkdir(parents=True)
    (project.folder / "conf/config.yaml").write_text("defaults: [{optim: sgd}, _self_]\nwd: 1")
    (project.folder / "conf/optim/sgd.yaml").write_text("lr: 0.03\nkind: s")
    (project.folder / "conf/optim/adam.yaml").write_text("lr: 0.001\nkind: a")
    space = f"{{optim: [adam, sgd], optim.lr: {RANGE}, wd: {RANGE}}}"
    lines = ("arguments: hydra", "baseline: defaults")
    study(project, code, space, *lines, command="python train.py wd=0.2")
    assert baseline_of(project) == {"optim": "sgd", "optim.lr": 0.03, "wd": 0.2}
    assert not (project.folder / "outputs").exists()


def test_a_written_value_is_passed_while_the_others_are_asked_for(project):
    code = ARGPARSE.format("'--x', required=True); parser.add_argument('--y', type=int, default=3")
    study(project, code, f"{{x: {RANGE}, y: [1, 2]}}", "baseline: {x: 0}")
    assert baseline_of(project) == {"x": 0, "y": 3}
    assert "no default was found for x" in refusal(
        study(project, code, f"{{x: {RANGE}}}", "baseline: defaults")
    )


@pytest.mark.parametrize(
    ("option", "values", "value", "lines", "seen"),
    [
        ("type=ast.literal_eval, default=1.0", RANGE, "null", [], "None"),
        ("action=argparse.BooleanOptionalAction, default=True", "true", "false", [], "False"),
        ("type=int, nargs='+'", "[1, 2]", "[3, 4]", [], "[3, 4]"),
        ("choices='ab', default='c'", "[a, b]", "c", [], "'c'"),
    ],
)
def test_a_value_outside_the_space_arrives_by_the_words_that_the_refusal_gives(
    project, option, values, value, lines, seen
):
    if values == "true":
        lines = ["switches: x"]
    code = ARGPARSE.format(f"'--x', {option}")
    study(project, code, f"{{x: {values}}}", *lines, f"baseline: {{x: {value}}}")
    assert "baseline.x" in refusal(project)
    with_the_suggested_words(project).run()
    assert project.lines("seen")[0] == seen


def test_a_default_of_none_is_left_out_and_the_flag_before_it_stays(project):
    code = ARGPARSE.format("'--x', action='store_true'); parser.add_argument('w', nargs='?'")
    command = "python train.py --x {w}"
    study(project, code, f"{{w: {RANGE}}}", "baseline: defaults", command=command).run()
    assert project.lines("seen")[0] == "True" and baseline_of(project) == {"w": None}


def test_words_and_switches_must_still_fit_some_value(project):
    study(project, "", f"{{x: {RANGE}}}", "baseline: {x: 0}", "words: {x: {0: [], 7: --y}}")
    assert "never has the value 7" in refusal(project)
    study(project, "", "{x: [true, false]}", "baseline: {x: 2}", "switches: x")
    assert "it is a switch" in refusal(project)


@pytest.mark.parametrize(
    ("then", "words", "today"),
    [
        ("", "--cfg big.py", UNKNOWN),
        ("open(f'presets/{args.cfg}.json')", "", UNKNOWN),
        ("path = Path('presets') / (args.cfg + '.json')", "", UNKNOWN),
        ("parser.set_defaults(x=0.7); args = parser.parse_args()", "", UNKNOWN),
        ("args.x = table.get('x', args.x)", "", UNKNOWN),
        ("for key in table: setattr(args, key, table[key])", "", UNKNOWN),
        ("vars(args).update(table)", "", UNKNOWN),
        ("args.x = float(args.x / n); args.cfg = 1; self.x = 2; setattr(model, key, 1)", "", 0.3),
        ("open(f'{args.cfg}/big.json', 'w'); parser.parse_args([])", "", 0.3),
    ],
)
def test_a_default_that_the_script_may_replace_is_not_taken(project, then, words, today):
    (project.folder / "big.py").write_text("x = 0.7")
    (project.folder / "presets").mkdir()
    (project.folder / "presets/big.json").write_text('{"x": 0.7}')
    code = f"""
    import argparse, sys
    parser = argparse.ArgumentParser()
    parser.add_argument("--cfg")
    parser.add_argument("--x", type=float, default=0.3)
    if __name__ == "__main__":
        args = parser.parse_args()
    else:
        args = parser.parse_args(sys.argv[2:])
    {then}
    """
    study(project, code, f"{{x: {RANGE}}}", command=f"python train.py {words}")
    assert is_same(todays_x(project), today)
