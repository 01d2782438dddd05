"""Tells a trial that is slow from one that is behind. Both pruners ask before they stop a trial.

Trailing early is a fault only if there is no time to catch up. In a training from scratch the
leader usually improves until its last epoch, so speed counts. In a fine-tuning it usually peaks
early and then overfits. A lower rate then has time to reach the same level, and often passes it.

So the leader's own curve says how far to trust the early epochs of the others.
"""

from trialwatch._core.known_parameters import (
    WARMUP_EPOCHS,
    WARMUP_RATIO,
    WARMUP_STEPS,
    known_parameter,
)
from trialwatch.pruning._curves import Curve

# A leader whose best report came within this fraction of its length had time to spare.
EARLY_PEAK_FRACTION = 0.6

# A trial has stalled after two reports without a new best, and this fraction of its length.
STALLED_FRACTION = 0.08
# A training of so few reports cannot wait for two of them.
MOST_REPORTS_OF_A_SHORT_TRAINING = 5

# A trial may catch up if it would at this many times its recent pace. It is above 1 because a run
# that stops by itself, on a plateau, lasts longer when it is slow.
HOPEFUL_PACE = 2.0
# A trial whose gain grows by this factor is still warming up, so its pace is not known yet.
GATHERING_PACE = 1.2

# Two trials are level if their gap is under this share of what the leader has yet to gain.
LEVEL_SHARE = 0.05


def may_be_a_slow_starter(curve: Curve, leader: Curve, length: int, objective: int = 0) -> bool:
    """Whether a trial that trails the complete `leader` may yet pass it, for all that is known.

    `length` is the number of steps that the trial would train.
    """
    if not _had_time_to_spare(leader, objective):
        return False
    planned_reports = _planned_reports(curve, length)
    if _has_stalled(curve, planned_reports, objective):
        return False
    if _is_gathering_pace(curve, planned_reports, objective):
        return True

    window = min(max(2, len(curve.steps) // 3), len(curve.steps) - 1)
    pace = curve.gain_over(window, objective) / window
    hoped_gain = HOPEFUL_PACE * pace * (planned_reports - len(curve.steps))
    return curve.best_so_far[-1][objective] - hoped_gain < leader.best_so_far[-1][objective]


def is_past_its_peak(curve: Curve, leader: Curve, length: int, objective: int) -> bool:
    """Whether a trial has improved and then stalled, in a study whose `leader` did the same early.

    It may instead be on a plateau that it will leave, as before a drop in the rate. So it must have
    come most of the way, and be past the step of the leader's own best.
    """
    if not _had_time_to_spare(leader, objective):
        return False
    if leader.gain_after(curve.steps[-1], objective) > 0:
        return False
    own_gain = curve.gain_after(step=-1, objective=objective)
    gap = curve.best_so_far[-1][objective] - leader.best_so_far[-1][objective]
    return gap < own_gain and _has_stalled(curve, _planned_reports(curve, length), objective)


def _had_time_to_spare(leader: Curve, objective: int) -> bool:
    """Whether a complete trial reached its best well before its end. A constant shows nothing."""
    if not leader.steps or leader.is_constant(objective):
        return False
    step_of_best = leader.steps[leader.index_of_best[objective]]
    return step_of_best + 1 <= EARLY_PEAK_FRACTION * (leader.last_step + 1)


def is_held_back_by_warmup(curve: Curve, leader: Curve, length: int) -> bool:
    """Whether a trial has a longer warm-up than the leader, which may be all that it trails by.

    That is so while it gathers pace, and while it is within one report of the leader's curve.
    """
    is_longer = any(
        _is_warmup(name) and _is_greater(value, leader.params.get(name))
        for name, value in curve.params.items()
    )
    if not is_longer or not leader.steps:
        return False
    if _is_gathering_pace(curve, _planned_reports(curve, length), objective=0):
        return True
    return curve.best_so_far[-1][0] < leader.best_at(curve.steps[-2], objective=0)


def keeps_up_with(curve: Curve, leader: Curve, length: int) -> bool:
    """Whether a trial is ahead of the leader's curve, or level with it, as before any training.

    The two are compared at the same fraction of their lengths.
    """
    if not leader.steps:
        return False
    step = curve.steps[-1]
    leaders_step = (step + 1) * (leader.last_step + 1) / length - 1
    gap = curve.loss_at(step) - leader.loss_at(leaders_step)
    return gap < LEVEL_SHARE * leader.gain_after(leaders_step, objective=0)


def _planned_reports(curve: Curve, length: int) -> int:
    """How many reports a whole training makes. Under `report_every`, that is not its steps."""
    return round(length * len(curve.steps) / (curve.steps[-1] + 1))


def _has_stalled(curve: Curve, planned_reports: int, objective: int) -> bool:
    least = 1 if planned_reports <= MOST_REPORTS_OF_A_SHORT_TRAINING else 2
    reports_since_best = len(curve.steps) - 1 - curve.index_of_best[objective]
    return reports_since_best >= max(least, round(STALLED_FRACTION * planned_reports))


def _is_gathering_pace(curve: Curve, planned_reports: int, objective: int) -> bool:
    """Whether a trial is too young to have a pace, or gains faster than it did."""
    n_reports = len(curve.steps)
    if n_reports == 1:
        return True
    if 2 * n_reports >= planned_reports:
        return False  # no warm-up takes half of a training
    if n_reports == 2:
        return True
    window = n_reports // 3
    latest_gain = curve.gain_over(window, objective)
    gain_before = curve.gain_over(2 * window, objective) - latest_gain
    return latest_gain > GATHERING_PACE * gain_before


def _is_warmup(name: str) -> bool:
    return known_parameter(name) in (WARMUP_RATIO, WARMUP_STEPS, WARMUP_EPOCHS)


def _is_greater(one: object, other: object) -> bool:
    return isinstance(one, (int, float)) and isinstance(other, (int, float)) and one > other
