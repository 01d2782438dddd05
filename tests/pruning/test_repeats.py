"""The rule that stops a trial between its repeats."""

import numpy as np
import optuna
import pytest
from optuna.trial import TrialState

from trialwatch._core import keys
from trialwatch._core.ranking import Ranking
from trialwatch.pruning._repeats import LEAST_CHANCE, chance_to_lead, why_behind

MINIMIZE = Ranking((False,))
DIFFICULTY = np.array([0, 5, -3, 2, -4])
LEADER = DIFFICULTY + np.array([0.0, 0.1, -0.1, 0.1, -0.1])
RIVAL = DIFFICULTY + np.array([0.2, 0.1, 0.3, 0.1, 0.2])


def trial_of(number, values, **system_attrs):
    ended = [{"values": [float(value)]} for value in values]
    is_complete = len(values) == 5
    trial = optuna.create_trial(
        state=TrialState.COMPLETE if is_complete else TrialState.RUNNING,
        value=np.mean(values) if is_complete else None,
        system_attrs={keys.REPEATS_RECORD: {"count": 5, "ended": ended}, **system_attrs},
    )
    trial.number = number
    return trial


def why(values, *earlier, ranking=MINIMIZE):
    trials = [trial_of(number, each) for number, each in enumerate([*earlier, values])]
    return why_behind(trials[-1], trials, ranking)


def test_one_repeat_is_enough_once_other_trials_have_shown_the_noise():
    assert why([1.0], LEADER) is None  # the leader's spread may all be noise
    assert why([1.0], LEADER, RIVAL) == (
        "after 1 of 5 repeats, it has 1 where trial 0 had 0 on the same, and its chance to end "
        "ahead is under 1%"
    )
    assert why([0.05], LEADER, RIVAL) is None


def test_a_hard_fold_stops_no_trial():
    assert why([0.0, 5.1], LEADER, RIVAL) is None


def test_a_trial_that_is_ahead_so_far_goes_on_even_if_the_leader_was_unlucky():
    unlucky = [3.0, -1, -1, -1, -1]
    assert why([2.9], unlucky, *[[0, 0.01, 0, 0, 0]] * 6) is None


def test_a_trial_that_is_noisy_itself_gets_more_repeats():
    assert why([0.5, 5.6], LEADER, RIVAL)
    assert why([-1.5, 7.6], LEADER, RIVAL) is None


def test_wild_poor_trials_do_not_hide_how_steady_the_good_ones_are():
    wild = DIFFICULTY + np.array([50, 10, 90, 20, 70])
    assert why([1.0], LEADER, *[RIVAL] * 4, *[wild] * 4)


def test_ties_are_not_taken_for_an_absence_of_noise():
    assert why([0.01], DIFFICULTY, DIFFICULTY) is None


def test_higher_may_be_better():
    assert why([-1.0], -LEADER, -RIVAL, ranking=Ranking((True,)))
    assert why([1.0], -LEADER, -RIVAL, ranking=Ranking((True,))) is None


@pytest.mark.parametrize("mark", [{keys.EXCLUDED: True}, {"constraints:size": 1.0}])
def test_only_a_trial_that_can_win_is_the_leader(mark):
    trials = [trial_of(0, LEADER, **mark), trial_of(1, RIVAL[:3]), trial_of(2, [100.0])]
    assert why_behind(trials[2], trials, MINIMIZE) is None


def test_few_of_the_trials_that_it_would_stop_would_have_won():
    random = np.random.default_rng(0)
    would_have_won = []
    for _ in range(500):
        means = random.normal(size=(6, 1))
        own, *earlier = (means + 10 * DIFFICULTY + random.normal(size=(6, 5))).tolist()
        earlier.sort(key=sum)
        if chance_to_lead(own[:1], earlier[:4], earlier[1:]) < LEAST_CHANCE:
            would_have_won.append(sum(own) < sum(earlier[0]))
    assert len(would_have_won) > 100
    assert np.mean(would_have_won) < LEAST_CHANCE
