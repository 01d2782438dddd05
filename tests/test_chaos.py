import pytest

from benchmarks.chaos import chaos, passed

pytestmark = [pytest.mark.processes, pytest.mark.slow]


def test_a_short_chaos_run(tmp_path, location):
    result = chaos(tmp_path, location, kills=4, seed=0)
    assert passed(result), result
    assert result["resumed"] > 0


def test_and_with_a_command(tmp_path):
    result = chaos(tmp_path, tmp_path / "study.db", kills=8, seed=0, command=True)
    assert passed(result) and result["resumed"] > 0, result
