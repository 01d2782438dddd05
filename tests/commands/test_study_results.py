import csv
import io
import json
import math
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import optuna
import pandas as pd
import psutil
import pytest

import trialwatch
from tests.support import NASTY, plain_storage
from trialwatch._commands.study_results import results


def exported(project, *options):
    return list(csv.DictReader(io.StringIO(project.run("export", "study.yaml", *options).stdout)))


def as_xml(found):
    return ElementTree.fromstring(found._repr_html_())


def test_best_is_that_of_the_json(finished):
    found = results(finished.folder / "study.yaml")
    assert found.best == json.loads(finished.run("best", "study.yaml", "--json").stdout)
    assert found.baseline is None


def test_the_frames_are_exports_tables_with_text_as_it_was(finished):
    found = results(finished.folder / "runs/study")
    trials, epochs = found.trials(), found.epochs()
    for frame, rows in ((trials, exported(finished)), (epochs, exported(finished, "--epochs"))):
        assert list(frame.number) == [int(row["number"]) for row in rows]
        assert len(frame.columns) == len(rows[0])
        assert [name for name in frame if NASTY not in name] == [
            name for name in rows[0] if "hacked" not in name
        ]
        assert frame["params/kind"][0] == NASTY and [1, 2] in list(frame["params/kind"])
    stored = finished.trials()
    assert list(trials.value.dropna()) == [t.value for t in stored if t.value is not None]
    assert list(epochs["val/loss"]) == [v for t in stored for v in t.intermediate_values.values()]
    assert list(epochs[NASTY][:3]) == [0, 1, 2]


def test_each_column_has_its_true_dtype(project):
    code = """
    def train(run, x, flag, word):
        if x:
            run.trial.set_user_attr("count", 2**53 + 1)
            run.trial.set_user_attr("huge", 2**70)
            run.trial.set_user_attr("ok", True)
        run.trial.set_user_attr("mixed", 0.5 if x else 2**53 + 1)
        for epoch in run.epochs(2):
            run.log("val", loss=x + 0.1 + 0.2)
            if x and epoch:
                run.log(number=7)
    """
    space = {"x": [0, 1], "flag": [True], "word": ["007"]}
    project.write(code, space=space, trials=2, enqueue=[{"x": 0}, {"x": 1}]).run()
    found = results(project.location)
    trials = found.trials()
    wanted = {"number": "int64", "params/x": "int64", "params/flag": "bool", "value": "float64"}
    wanted |= {"count": "Int64", "ok": "boolean", "huge": "object", "mixed": "object"}
    assert {name: str(trials[name].dtype) for name in wanted} == wanted
    assert list(trials["count"]) == [pd.NA, 2**53 + 1]
    assert list(trials["params/word"]) == ["007", "007"] and trials.reason.isna().all()
    assert str(trials.started.dt.tz) == "UTC"
    epochs = found.epochs()
    assert list(epochs.epoch) == [0, 1, 0, 1] and epochs.epoch.dtype == "int64"
    assert list(epochs["row/number"].fillna(-1)) == [-1, -1, -1, 7]
    assert epochs["val/loss"][0] == 0.1 + 0.2


def test_it_takes_what_search_took_and_what_load_gave(project, monkeypatch):
    project.write().run("study.yaml", "name=other", "storage=elsewhere.db")
    monkeypatch.chdir(project.folder)
    settings = {"name": "other", "direction": "min", "storage": "elsewhere.db"}
    best = results("elsewhere.db").best
    assert len(best) == 3
    assert results(settings).best == results(settings, objective=len).best == best
    assert results(settings | {"name": "a"}, name="other").best == best
    assert results(trialwatch.load("elsewhere.db")).best == best
    with pytest.raises(trialwatch.InputError, match="Did you mean 'name'"):
        results(settings, nmae="other")
    with pytest.raises(trialwatch.InputError, match="Run it first"):
        results(settings, name="third")
    with pytest.raises(trialwatch.InputError, match="URL of its database, and name='plain'"):
        results(optuna.create_study(study_name="plain"))
    with pytest.raises(trialwatch.InputError, match="got a list"):
        results(best)


def test_plain_optunas_trials_and_no_folders_and_no_database_left_open(project):
    project.write().run()
    shutil.rmtree(project.folder / "runs/study/trials")
    storage = plain_storage(project.location, skip_compatibility_check=True)
    study = optuna.load_study(study_name="study", storage=storage)
    study.optimize(lambda t: t.report(math.inf, 0) or t.suggest_float("x", 0, 1), n_trials=2)
    copy = shutil.copytree(project.folder / "runs/study", project.folder / "copy")

    found = results(copy)
    for use in (repr, as_xml, type(found).trials, type(found).epochs):
        use(found)
        assert not [file for file in psutil.Process().open_files() if str(copy) in file.path]
    assert len(found.epochs()) == 11 and list(found.epochs()["val/loss"])[-1] == math.inf


def test_a_study_in_which_nothing_has_completed(project):
    project.write("def train(run, x): 1 / 0", max_failures=1).run(status=1)
    found = results(project.location)
    assert found.best == [] and "No trial is complete" in repr(found)
    assert "No trial is complete" in "".join(as_xml(found).itertext())
    assert list(found.trials().state) == ["FAIL"] and found.trials().value.dtype == "float64"
    assert found.epochs().empty and {"number", "epoch"} <= set(found.epochs())


def test_several_objectives_have_a_chart_each(project):
    code = """
    def train(run, x):
        for epoch in run.epochs(2):
            run.log(a=x, b=1 - x)
    """
    project.write(code, metric=["a", "b"], direction=["min", "min"], trials=12).run()
    found = results(project.location)
    assert len(found.best) == 12 and "first 10 of the 12 trials" in repr(found)
    assert {"value/a", "value/b"} <= set(found.trials())
    charts = as_xml(found).findall("*[@role='img']")
    assert [chart.get("aria-label").split()[0] for chart in charts] == ["a", "b"]


def test_what_is_shown_has_the_leaders_and_users_text_as_text(finished):
    found = results(finished.location)
    page = as_xml(found)
    tags = {element.tag.rpartition("}")[2] for element in page.iter()}
    assert "polyline" in tags and not {"img", "script", "style", "a"} & tags
    for text in (repr(found), "".join(page.itertext())):
        assert all(entry["uid"] in text for entry in found.best)
        assert "<img src=x" in text and "\x1b" not in text


def test_without_pandas_only_the_frames_are_missing(finished, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    found = results(finished.location)
    assert found.best[0]["uid"] in found._repr_html_()
    for frame in (found.trials, found.epochs):
        with pytest.raises(ImportError, match="pip install pandas"):
            frame()


def test_it_imports_neither_torch_nor_the_launcher(finished):
    code = """
import sys
from trialwatch._commands.study_results import results
found = results("study.yaml")
assert repr(found) and found._repr_html_()
assert not {"torch", "pandas", "train", "trialwatch._launch"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], cwd=finished.folder, check=True)
