import pytest

from trialwatch._config.study_file import load
from trialwatch._core.errors import InputError

DURATION_KEYS = ["timeout", "time_per_trial", "trial_timeout"]


@pytest.mark.parametrize("key", [*DURATION_KEYS, "budget"])
@pytest.mark.parametrize("written", ["1h30", "1 30m", "1h 30", "1.2.3s"])
def test_a_number_among_others_needs_its_unit(project, key, written):
    with pytest.raises(InputError, match=key):
        load(project.write(**{key: written}).folder / "study.yaml")


@pytest.mark.parametrize("key", DURATION_KEYS)
@pytest.mark.parametrize("written", ["1h30m", "1h 30 min", "1.5h", "5400", 5400])
def test_a_duration_is_read_as_seconds(project, key, written):
    study = load(project.write(**{key: written}).folder / "study.yaml")
    assert getattr(study.settings, key) == 5400
