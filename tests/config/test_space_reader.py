import json

import pytest

CODE = """
def train(run, optim, net=None, **flat):
    assert run.params == {"optim": optim, **flat} | ({"net": net} if net else {})
    assert ("momentum" in optim) == (optim["name"] == "sgd") == bool(net)
    assert flat == {"a.b": 1}
    return optim["lr"]
"""
SPACE = {
    "optim": {
        "name": ["adam", "sgd"],
        "lr": {"low": 1e-4, "high": 0.1, "log": True},
        "momentum": {"low": 0.0, "high": 0.99, "when": {"optim.name": "sgd"}},
    },
    "net": {"head": {"type": "mlp", "step": 2}, "when": {"optim.name": "sgd"}},
    "a.b": 1,
}


def test_people_get_a_group_nested_and_optuna_gets_it_flat(project):
    first = [{"optim": {"name": "sgd", "lr": 1e-4, "momentum": 0.5}}, {"optim.name": "adam"}]
    project.write(CODE, space=SPACE, metric=None, enqueue=first)
    project.run("study.yaml", "space.optim.lr.high=0.01")
    winner = project.trials()[0]
    assert winner.params == {"optim.name": "sgd", "optim.lr": 1e-4, "optim.momentum": 0.5}
    assert winner.distributions["optim.lr"].high == 0.01 and project.states() == {"COMPLETE": 3}
    nested = first[0] | {"net": {"head": {"type": "mlp", "step": 2}}, "a.b": 1}
    assert json.loads((project.directory(winner) / "params.json").read_text())["params"] == nested
    for words in (["best"], ["rerun", "-n", 1, "--seeds", 1]):
        assert json.loads(project.run(*words, "study.yaml", "--json").stdout)[0]["params"] == nested
    assert "params/optim.lr" in project.run("export", "study.yaml").stdout


@pytest.mark.parametrize(
    "form",
    [
        "{lo: 1, hi: 2}",
        "{min: 1, max: 2, distribution: uniform}",
        "{Low: 1, High: 2}",
        "{lwo: 1, hgih: 2}",
        "{low:1, high:2}",
        "{values: [1, 2]}",
        "{choice: [1, 2]}",
        "{type: int, range: [1, 2]}",
        "{type: loguniform, range: [1, 2]}",
        "{range: [1, 2], log_scale: true}",
        "{start: 1, end: 4, log: true}",
        "{distribution: normal, mu: 0}",
        "{step: 2, log: true}",
        "{inner: {lo: 1, hi: 2}}",
        "{}",
    ],
)
def test_a_misspelt_range_is_no_group(project, form):
    project.write("def train(run): pass")
    assert "space.x" in project.run("check", "study.yaml", f"space.x={form}", status=2).stderr


@pytest.mark.parametrize(
    "form", ["{height: 2, width: 2}", "{name: cos, min: 0}", "{min: [1, 2]}", "{scale: [1, 2]}"]
)
def test_constants_may_form_a_group(project, form):
    project.write("def train(run): pass")
    assert "  x." in project.run("check", "study.yaml", f"space.x={form}").stdout


def test_a_name_is_given_once(project):
    project.write("def train(run): pass", space={"a.b": 1, "a": {"b": 2}})
    assert "with dots" in project.run(status=2).stderr


def test_a_member_that_is_an_anagram_of_a_bound_is_no_typo(project):
    code = "def train(run, norm): return float(norm['post'])"
    project.write(code, space={"norm": {"post": True}}, metric=None, trials=1).run()
    assert project.study().best_value == 1


@pytest.mark.parametrize("sampler", ["grid", "auto", "random"])
@pytest.mark.parametrize(
    ("low", "high", "step", "size"),
    [
        (-0.7853981633974483, 11.780972450961723, 1.5707963267948966, 9),
        (0.0, 1.0, 0.33333333333333337, 4),
        (0.0, 1.0, 0.3333333333333333, 4),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_an_end_that_misses_its_step_by_rounding_is_tried(project, sampler, low, high, step, size):
    space = {"x": {"low": low, "high": high, "step": step}}
    code = "def train(run, x): return x"
    project.write(code, metric=None, space=space, sampler=sampler, trials=20).run()
    tried = sorted(trial.params["x"] for trial in project.trials())
    assert (len(tried), tried[0], tried[-1]) == (size, low, high)
