from trialwatch._config import study_file


def test_a_files_name_does_not_make_its_values_overrides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "the override.yaml").write_text("objective: a.py:f\ndirection: min\ntrials: 2")
    document = study_file.load("the override.yaml", ["seed=1"]).document
    assert document.is_overridden(("seed",))
    assert not document.is_overridden(("trials",))
