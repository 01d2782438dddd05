"""The verdict's statistics, against SciPy and by the seeded simulation of benchmarks/verdict.py."""

import math

import pytest
from scipy import stats

from benchmarks import verdict as simulation
from trialwatch._study.significance import LookSize, confidence_of_next, has_collapsed, paired_test


def margin(share, n_studies):
    """Three standard errors of a simulated share."""
    return 3 * math.sqrt(share * (1 - share) / n_studies)


@pytest.mark.parametrize("n_seeds", [2, 5, 9, 121])
@pytest.mark.parametrize("confidence", [0.95, 0.99])
def test_the_interval_is_that_of_a_paired_t_test(n_seeds, confidence):
    finalist = [math.sin(seed) for seed in range(n_seeds)]
    rival = [math.cos(seed) for seed in range(n_seeds)]
    expected = stats.ttest_rel(rival, finalist).confidence_interval(confidence)
    assert paired_test(finalist, rival, confidence).interval == pytest.approx(tuple(expected))


def test_rounding_is_no_gain():
    rival = [0.3, 0.4, 0.5]
    assert paired_test([loss - 1e-12 for loss in rival], rival, 0.95).verdict == "unclear"


def test_one_step_of_a_coarse_metric_under_each_seed_is_no_certain_gain():
    assert paired_test([5.90, 5.91, 5.90], [5.91, 5.92, 5.91], 0.95).verdict == "unclear"
    assert paired_test([5.80, 5.81, 5.80], [5.91, 5.92, 5.91], 0.95).verdict == "better"
    assert simulation.share_better_when_rounded(2000) <= 0.025


def test_later_looks_are_at_99_percent_until_one_in_twenty_is_nearly_spent():
    def confidences(looks):
        return [confidence_of_next(looks[:index], look) for index, look in enumerate(looks)]

    assert confidences(simulation.one_by_one(0, 20)) == [0.95] + [0.99] * 17
    new_finalists = [LookSize(finalist, 3) for finalist in range(7)]
    assert confidences(new_finalists) == [0.95] + [0.99] * 4 + [0.999] * 2


def test_one_look_is_falsely_better_once_in_forty():
    share = simulation.share_ever_better([LookSize(0, 3)], 4000)
    assert share == pytest.approx(0.025, abs=margin(0.025, 4000))


@pytest.mark.slow
@pytest.mark.parametrize("way", list(simulation.WAYS_TO_ASK)[2:])
def test_at_most_one_study_in_twenty_is_falsely_better_however_it_got_there(way):
    assert 0.025 < simulation.share_ever_better(simulation.WAYS_TO_ASK[way], 4000) <= 0.05


@pytest.mark.parametrize("n_seeds", [3, 5])
def test_the_interval_holds_the_true_gain(n_seeds):
    assert simulation.coverage(n_seeds, 2000) == pytest.approx(0.95, abs=margin(0.95, 2000))


@pytest.mark.parametrize("n_seeds", [3, 5])
@pytest.mark.parametrize("gain", [1, 2])
def test_a_gain_is_found_as_often_as_theory_says(n_seeds, gain):
    critical_value = stats.t.ppf(0.975, n_seeds - 1)
    power = stats.nct.sf(critical_value, n_seeds - 1, gain * math.sqrt(n_seeds / 2))
    found = simulation.share_ever_better([LookSize(0, n_seeds)], 1000, gain)
    assert found == pytest.approx(power, abs=margin(power, 1000))


def test_noise_is_seldom_a_collapse_and_a_collapse_is_seldom_missed():
    assert simulation.share_unstable(3, 2000) < 0.02
    assert simulation.share_unstable(3, 2000, drop=30) > 0.9


@pytest.mark.parametrize(
    ("accuracies", "of_rival", "collapses"),
    [
        ([0.93, 0.5, 0.92, 0.51], [0.9, 0.92, 0.88], True),
        ([0.93, 0.5, 0.7, 0.92], [0.9, 0.91, 0.89], True),  # each seed in its own way
        ([0.93, 0.92, 0.93, 0.1], [0.8, 0.8, 0.8], True),
        ([0.93, 0.5, 0.92, 0.51], [0.9, 0.5, 0.91], True),  # and so does its rival
        ([0.975, 0.975, 0.978, 0.975], [0.97, 0.97, 0.97], False),  # one sample more
        ([0.9, 0.8, 0.85, 0.88], [0.1, 0.1001, 0.1], False),  # its rival never learns
        ([0.9, 0.9, 0.5, 0.5], [0.8, 0.8, 0.8], True),
        ([0.8, 0.8, 0.74, 0.8], [0.76, 0.76, 0.78], False),  # a metric in steps of 0.02
        ([0.424, 0.4252, 0.39], [], False),  # two seeds say little of the noise
        ([16, 9, 11, 7], [8, 10, 6], False),  # luck in the search
    ],
)
def test_what_is_a_collapse(accuracies, of_rival, collapses):
    losses = [-accuracy for accuracy in accuracies]
    assert has_collapsed(losses, [[-accuracy for accuracy in of_rival]]) == collapses
