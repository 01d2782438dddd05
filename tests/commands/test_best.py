import pytest
from optuna.trial import TrialState

from trialwatch._commands.best import edge_hints
from trialwatch._config.document import Document
from trialwatch._config.space_reader import read_space
from trialwatch._core import keys
from trialwatch._storage.records import StoredTrial


@pytest.mark.parametrize(
    ("form", "value", "override"),
    [
        ({"low": 1e-4, "high": 0.1, "log": True}, 0.09, "high=1.0"),
        ({"low": 1e-4, "high": 0.1, "log": True}, 1.1e-4, "low=1e-05"),
        ({"low": 1e-4, "high": 0.1, "log": True}, 1e-3, None),
        ({"low": 16, "high": 256, "step": 16}, 256, "high=368"),
        ({"low": 64, "high": 256, "step": 16}, 64, "low=16"),
        ({"low": 1, "high": 4}, 1, None),
        ({"low": 1, "high": 4}, 4, "high=5"),
        ({"low": 0.0, "high": 0.5}, 0.0, None),
        ({"low": 0.0, "high": 0.5}, 0.5, "high=0.75"),
        ({"low": 0.0, "high": 0.99}, 0.99, "high=0.995"),
        ({"low": -2.0, "high": 2.0}, -2.0, "low=-4.0"),
        ([1, 2, 3], 3, None),
    ],
)
def test_the_override_that_widens_a_range(form, value, override):
    winner = StoredTrial(
        1, 0, TrialState.COMPLETE, None, None, system_attrs={keys.PARAMS: {"x": value}}
    )
    hints = edge_hints(read_space({"x": form}, Document({}, "test")), winner)
    assert [hint.split()[-1] for hint in hints] == ([f"space.x.{override}"] if override else [])


def test_no_hint_for_a_parameter_that_did_as_well_far_from_its_edge(project):
    code = "def train(run, x, idle): return 1 - x"
    points = [(9.0, 9.0), (8.9, 4.0), (5.0, 5.0), (2.0, 8.0), (1.0, 2.0)]
    space = {name: {"low": 1.0, "high": 9.0} for name in ("x", "idle")}
    enqueue = [{"x": x, "idle": idle} for x, idle in points]
    printed = project.write(code, space=space, enqueue=enqueue, trials=5).run().stdout
    assert "space.x.high" in printed and "space.idle" not in printed


def test_the_early_values_of_pruned_trials_make_no_near_tie(project):
    code = """
    def train(run, x, slow):
        for epoch in run.epochs(3):
            run.log("val", loss=9 if slow else (11 - x) / 100)
    """
    space = {"x": {"low": 1.0, "high": 9.0}, "slow": [False, True]}
    enqueue = [{"x": x, "slow": x < 5} for x in (9.0, 5.0, 4.0, 3.0, 2.0)]
    pruner = {"name": "threshold", "upper": 1}
    project.write(code, space=space, enqueue=enqueue, trials=5, pruner=pruner)
    assert "space.x.high" in project.run().stdout
