"""The search's benchmark reaches into the package, so a small run of each kind keeps it working."""

import math
import shutil

import pytest

from benchmarks import search
from benchmarks.arena import baseline
from benchmarks.arena.tasks import TASKS
from tests.support import needed

pytestmark = pytest.mark.processes  # the compiler


@pytest.mark.parametrize("row", ["auto:5", "workers:5", "warm:5", "asha:5"])
def test_a_search_spends_its_budget_and_trains_the_network(row, tmp_path):
    needed(shutil.which("cc"), "A C compiler")
    result = search.search(row, TASKS["digits_constant"], 0, tmp_path)[row]
    assert 5 <= result.trainings <= 9  # each worker may pass the budget by one training
    assert baseline.load()["digits_constant"]["floor"] / 2 < result.value < math.log(10) / 4
