import pytest

from trialwatch._commands.report.importances import importances
from trialwatch._config import study_file
from trialwatch._study.results import Results

RANGE = {"low": 0.0, "high": 1.0}


def shares(project, loss, trials=100, **settings):
    code = f"""
    import random
    def train(run, a, b, kind):
        loss = {loss}
        for epoch in run.epochs(6):
            run.log("val", loss=loss + 1 / (epoch + 1), other=b)
    """
    space = {"a": RANGE, "b": RANGE, "kind": ["p", "q", "r"]}
    project.write(code, space=space, trials=trials, pruner="auto", **settings).run()
    results = Results(study_file.load(project.folder / "study.yaml"))
    return importances(results, results.complete_and_pruned)


@pytest.mark.lengthy
def test_a_loss_that_hangs_on_one_choice(project):
    assert shares(project, "'pqr'.index(kind)")[0]["kind"] > 0.9


@pytest.mark.lengthy
def test_a_concentrated_and_mostly_pruned_search(project):
    (found,) = shares(project, "3 * (a - 0.3) ** 2 + (b - 0.3) ** 2")
    assert project.states()["PRUNED"] > 50
    assert found == pytest.approx({"a": 0.9, "b": 0.1, "kind": 0}, abs=0.05)


@pytest.mark.lengthy
def test_each_objective_has_its_own(project):
    several = {"metric": ["val/loss", "val/other"], "direction": ["min", "max"]}
    first, second = shares(project, "a", 40, **several)
    assert first["a"] > 0.9 and second["b"] > 0.9


@pytest.mark.parametrize(("loss", "trials"), [("random.random()", 60), ("a", 5), ("1", 20)])
@pytest.mark.lengthy
def test_it_says_when_it_cannot_tell(project, loss, trials):
    assert shares(project, loss, trials) == [None]
