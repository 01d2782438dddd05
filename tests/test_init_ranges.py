"""The benchmark of `init`'s ranges reaches into the package, so a small run keeps it working."""

import shutil

import pytest

from benchmarks import init_ranges, problems
from benchmarks.arena.tasks import TASKS
from tests.support import needed

pytestmark = [pytest.mark.slow, pytest.mark.processes]  # the compiler


def test_the_proposed_space_moves_only_what_is_searched():
    needed(shutil.which("cc"), "A C compiler")
    task = TASKS["friedman_sgd"]
    problem = problems.of_task(task)
    today = problem.baseline("fair", seed=0)
    winner = init_ranges.winner(task, today, "proposed", seed=0)
    moved = {name for name, value in winner.items() if value != today.get(name)}
    assert moved == {"lr", "weight_decay", "momentum"}
    assert 0 < problem.true_value(winner, 0) < 1


def test_the_proposed_space_improves_on_the_baseline_over_several_seeds():
    needed(shutil.which("cc"), "A C compiler")
    task = TASKS["friedman_sgd"]
    problem = problems.of_task(task)
    gains = []
    for seed in range(6):  # one seed's winner may trail its baseline
        today = problem.baseline("fair", seed)
        winner = init_ranges.winner(task, today, "proposed", seed)
        before, after = (problem.true_value(point, seed) for point in (today, winner))
        gains.append(before - after)
    assert sum(gain > 0 for gain in gains) >= 4, gains
