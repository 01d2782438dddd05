import pytest

from trialwatch import InputError
from trialwatch._config import study_file


def test_a_files_name_does_not_make_its_values_overrides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "the override.yaml").write_text("objective: a.py:f\ndirection: min\ntrials: 2")
    document = study_file.load("the override.yaml", ["seed=1"]).document
    assert document.is_overridden(("seed",))
    assert not document.is_overridden(("trials",))


def test_an_override_of_a_study_given_as_a_mapping_leaves_its_siblings_alone():
    study = {"objective": "a.py:f", "direction": "min", "name": "study"}
    document = study_file.load(study | {"space": {"a": 1, "b": 2}}, {"space.a": 3}).document
    assert document.is_overridden(("space", "a"))
    assert not document.is_overridden(("space", "b"))
    with pytest.raises(InputError, match=r"^the study: space\.b"):
        study_file.load(study | {"space": {"a": 1, "b": []}}, {"space.a": 3})
    with pytest.raises(InputError, match=r"^the override space\.a\.low: space\.a: a range needs"):
        study_file.load(study, {"space.a.low": 3})
