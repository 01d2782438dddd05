"""A launch records the versions of the packages that its training imports."""

import platform
import sys
import venv
from importlib import metadata

import pytest

from tests.study.code.test_fingerprint import in_a_notebook
from trialwatch._config import study_file
from trialwatch._study.code.fingerprint import fingerprint
from trialwatch._study.code.packages import versions_for

OURS = {"python", "trialwatch", "optuna"}


@pytest.fixture
def versions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("import os, data, missing\ndef train(run):\n  import yaml")
    (tmp_path / "data.py").write_text("from ruamel.yaml import YAML")

    def of(**settings):
        study = study_file.load({"name": "s", "metric": "loss", "direction": "min"} | settings)
        return versions_for(study, fingerprint(study).imported)

    return of


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "train.py:train"},
        {"command": "python train.py --out tqdm.csv"},
        {"command": f"env A=1 nice -n 5 {sys.executable} -m train"},
    ],
)
def test_packages_go_by_their_distributions_names(versions, settings):
    found = versions(**settings)
    assert found.keys() == OURS | {"PyYAML", "ruamel.yaml"}
    assert found["PyYAML"] == metadata.version("PyYAML")


def test_a_notebooks_packages_and_the_numpy_beneath_them(versions):
    cell = "import tqdm, psutil\nfrom scipy.special import comb\ndef train(run): tqdm, comb"
    assert versions(objective=in_a_notebook(cell)).keys() == OURS | {"tqdm", "scipy", "numpy"}


def test_another_interpreter_has_its_own_packages(versions, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (packages,) = tmp_path.glob("other/lib/*/site-packages")
    (packages / "PyYAML-1.2.dist-info").mkdir()
    (packages / "PyYAML-1.2.dist-info/METADATA").write_text("Name: PyYAML\nVersion: 1.2\n")
    (packages / "PyYAML-1.2.dist-info/RECORD").write_text("yaml/__init__.py,,\n")
    found = versions(command="other/bin/python train.py")
    assert found.keys() == OURS | {"PyYAML"} and found["PyYAML"] == "1.2"


@pytest.mark.parametrize(
    "settings",
    [
        {"command": "sh -c 'python train.py'"},
        {"command": "env PATH=/elsewhere python train.py"},
        {"objective": "train.py:train", "cluster": "tcp://127.0.0.1:8786"},
    ],
)
def test_nothing_is_claimed_for_an_unknown_interpreter(versions, settings):
    assert versions(**settings).keys() == {"trialwatch's python", "trialwatch", "optuna"}


def test_a_launch_stores_them(project):
    project.write("import yaml\ndef train(run, x): return x", metric=None, trials=1).run()
    stored = project.study().user_attrs["trialwatch:launch:0"]["versions"]
    assert stored["python"] == platform.python_version() and "PyYAML" in stored
