"""The search's benchmarks: their measures, and a small run of each kind to keep them working."""

import math
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from optuna.trial import TrialState

from benchmarks import forecast_ranges, groups, lora, own_time, peers, problems, search, searches
from benchmarks.arena import baseline
from benchmarks.arena.tasks import TASKS, UNSEEN_TASKS
from benchmarks.problems import Problem
from benchmarks.rows import Result, Row
from benchmarks.summary import Summary, trainings_to_reach
from tests.support import needed
from trialwatch._core import keys
from trialwatch._storage.records import StoredTrial


def noisy_curve(point, seed):
    luck = np.random.default_rng(seed).normal(0, 0.05)
    return (1 + point["x"] + luck + 1 / epoch for epoch in range(1, 5))


NOISY = Problem(space={"x": {"low": 0.0, "high": 1.0}}, curve=noisy_curve, epochs=4, worst=9.0)

# The lowest rate starts slowly and wins. One point of the grid has no row.
LORA_TABLE = """\
lr,rank,e0,e1,e2,e3
2e-05,2,9,7,3,1
2e-05,8,9,7,4,2
0.0001,2,5,4,,
0.0001,8,4,3,,
0.0002,2,6,5,5.5,
"""


@pytest.fixture
def lora_folder(tmp_path):
    (tmp_path / "small.csv").write_text(LORA_TABLE)
    return tmp_path


def printed_rows(capsys):
    """The cells of each row of the printed table, by the row's name and the column's title."""
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    titles, *rows = [line.strip("| ").split(" | ") for line in lines]
    return {cells[0]: dict(zip(titles, cells, strict=False)) for cells in rows}


@pytest.mark.processes  # the compiler
@pytest.mark.parametrize("method", ["auto", "workers", "warm"])
def test_a_search_spends_its_budget_and_trains_the_network(method):
    needed(shutil.which("cc"), "A C compiler")
    task = TASKS["digits_constant"]
    result = searches.search(problems.of_task(task), Row(method, 4.5), 0, task=task)
    assert 4.5 <= result.trainings <= 8.5  # each worker may pass the budget by one training
    assert baseline.load()["digits_constant"]["floor"] / 2 < result.true < math.log(10) / 4


def test_every_task_has_a_fixed_scale_of_regret():
    assert baseline.load().keys() == TASKS.keys() | UNSEEN_TASKS.keys()
    for name, scale in baseline.load().items():
        assert scale["floor"] < scale["optuna"]
        assert baseline.regret(name, [scale["floor"]]) == pytest.approx(0, abs=1e-9)
        assert baseline.regret(name, [scale["optuna"]]) == pytest.approx(1)


def test_the_true_value_is_the_median_under_five_seeds_and_at_most_the_worst():
    values = iter([3.0, 1.0, math.nan, 2.0, 8.0])
    problem = replace(NOISY, curve=lambda point, seed: iter([next(values)]))
    assert problem.true_value({"x": 0}, seed=0) == 3
    diverging = replace(NOISY, curve=lambda point, seed: iter([math.nan, 0.0]))
    assert diverging.true_value({"x": 0}, seed=0) == NOISY.worst


def test_a_peers_long_search_gives_the_results_of_its_shorter_ones():
    rows = [Row("tpe", 2.5), Row("tpe", 8), Row("tpe", trials=7)]
    together = peers.search(NOISY, rows, seed=0)
    assert together == {row: peers.search(NOISY, [row], seed=0)[row] for row in rows}
    short = together[rows[0]]
    assert short.trainings == 3  # the budget cuts off no trial
    assert short.true == NOISY.true_value(short.winner, seed=0) != short.seen


@pytest.mark.parametrize("method", ["auto", "tpe"])
def test_a_search_trains_its_baseline_first(method):
    start = NOISY.baseline("fair", seed=0)
    row = Row(method, 1)
    if method == "auto":
        result = searches.search(NOISY, row, 0, start)
    else:
        result = peers.search(NOISY, [row], 0, start)[row]
    assert result.winner == start
    assert start["x"] < NOISY.baseline("poor", seed=0)["x"]


@pytest.mark.slow
@pytest.mark.parametrize(("method", "module"), peers.MULTI_FIDELITY_MODULES.items())
def test_a_multi_fidelity_peer_pays_for_each_epoch_once(method, module):
    pytest.importorskip(module)  # the `peers` extra
    trained = []

    def curve(point, seed):
        for value in noisy_curve(point, seed):
            if isinstance(seed, int):  # and not one of the true value's
                trained.append(value)
            yield value

    row = Row(method, 4)
    result = peers.search(replace(NOISY, curve=curve), [row], 0, {"x": 0.5})[row]
    assert result.trainings * NOISY.epochs == len(trained)
    assert result.seen == min(trained)


def test_a_fine_tunings_length_is_not_announced(lora_folder):
    problem = lora.load(lora_folder / "small.csv")
    assert problem.epochs == 3
    trials = searches.trials_of_a_search(problem, Row("auto"), seed=0)
    assert len(trials) == 6
    assert not any(keys.LAST_STEP in trial.system_attrs for trial in trials)
    assert [trial.params for trial in trials if not trial.epochs] == [{"lr": 0.0002, "rank": 8}]


def test_a_random_order_trains_each_row_once_and_finds_the_best(lora_folder, capsys):
    search.main(["lora", "random:all", "--tables", str(lora_folder), "--seeds=3", "--jobs=1"])
    row = printed_rows(capsys)["random:all"]
    assert (row["Trainings spent"], row["Best row found"], row["small"]) == ("5.0", "100%", "0")


def test_the_cache_keeps_the_peers_results_and_not_ours(lora_folder, capsys, monkeypatch):
    cache = lora_folder / "cache"
    words = ["lora", "tpe:2", "auto:2", f"--tables={lora_folder}", f"--cache={cache}"]
    words += ["--seeds=1", "--jobs=1"]
    search.main(words)
    first = printed_rows(capsys)
    assert [file.name for file in cache.glob("*/*")] == ["tpe:2.none.1000.json"]
    monkeypatch.delattr(peers, "search")
    search.main(words)
    assert printed_rows(capsys) == first


def test_tables_keep_their_names_and_the_misleading_ones_have_their_own_mean(tmp_path, capsys):
    frame = pd.DataFrame({"lr": [1e-3, 1e-2, 1.0], "e0": [3, 2, None], "e1": [1, 2, None]})
    for name in ("opda_a", "taskset_b"):
        frame.to_csv(tmp_path / f"{name}.csv.gz", index=False)
    assert groups.load("tables", tmp_path)["opda_a"].problem.space.keys() == {"lr"}
    search.main(["tables", "tpe:3", f"--tables={tmp_path}", "--seeds=1", "--jobs=1"])
    row = printed_rows(capsys)["tpe:3"]
    assert (row["Misleading"], row["Others"]) == (row["opda_a"], row["taskset_b"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("arena auto", "needs a limit"),
        ("arena auto:0", "needs a limit"),
        ("arena best:10", "no method 'best'"),
        ("arena auto:all", "would never end"),
        ("digits warm:5", "needs the group arena or unseen"),
        ("lora auto:10", "needs --tables FOLDER"),
    ],
)
def test_a_row_that_cannot_be_measured_is_refused(words, message, capsys):
    with pytest.raises(SystemExit):
        search.main(words.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("target", "trainings"), [(0.9, 0), (0.8, 5), (0.6, 10), (0.4, 20), (0.3, math.inf)]
)
def test_the_trainings_to_reach_a_regret_are_interpolated(target, trainings):
    assert trainings_to_reach(target, [(5, 0.8), (20, 0.4)]) == pytest.approx(trainings)


def test_the_summary_says_when_a_method_reaches_optunas_30():
    summary = Summary({"noisy": groups.Member(NOISY, np.mean)}, n_seeds=1)
    for text, regret in {"tpe:30": 0.6, "auto:20": 0.4, "auto:5": 0.8}.items():
        row = Row.parse(text)
        summary.add(row, {"noisy": [Result({}, 0, regret, 1.1 * row.trainings)]})
    assert summary.savings() == [
        "Trainings for auto to reach the regret of tpe:30: a budget of 10.0 (90%: 10.0 to 10.0), "
        "under which it spends 11.0."
    ]


def test_a_pruned_trial_is_trained_on_under_its_own_seed():
    problem = forecast_ranges.MADE_UP["parallel"]
    for trial in searches.trials_of_a_search(problem, Row("auto", 2), seed=0):
        again = list(problem.curve(trial.params, trial.system_attrs[keys.RUN_SEED]))
        assert min(again[: trial.epochs]) == trial.user_attrs["best/val/loss"]


def test_pruned_trials_are_counted_by_where_their_values_would_have_ended():
    value = NOISY.value({"x": 0.5}, seed=7)

    def pruned(system_attrs):
        system_attrs |= {keys.PARAMS: {"x": 0.5}, keys.RUN_SEED: 7}
        return StoredTrial(0, 0, TrialState.PRUNED, None, None, system_attrs=system_attrs)

    ranges = [[value - 0.001, value + 0.001], [0, 0.1], [0, 0.2], [8, 9]]
    trials = [pruned({}), *(pruned({keys.FORECAST_RANGE: each}) for each in ranges)]
    counts = forecast_ranges.count_places(NOISY, trials)
    assert counts == {"Within": 1, "Worse": 2, "Better": 1, forecast_ranges.NO_RANGE: 1}


@pytest.mark.slow
def test_each_search_has_a_time_of_its_own():
    seconds = own_time.seconds_per_trial(NOISY, n_trials=12, n_timed=1)
    assert len(seconds) == 3
    assert min(seconds.values()) > 0
