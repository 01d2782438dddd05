"""Stops a trial when even a hopeful outlook would not beat the best so far."""

import threading
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from optuna import Study
from optuna.pruners import BasePruner
from optuna.trial import FrozenTrial

from trialwatch._core import keys, optuna_private
from trialwatch._core.ranking import Losses, Ranking, covers, losses
from trialwatch._core.text import short
from trialwatch.pruning._curves import Curve
from trialwatch.pruning._outlook_rivals import Rivals

EARLIEST = 0.03  # of a trial's steps, and two reports, before it is judged
OF_ITS_SLOPE = 0.22
OF_THE_LEADERS_GAIN = 1.02  # over 1, so that a flat start, as in a warm-up, decides nothing
OF_ITS_JITTER = 0.5
OF_THE_LEADERS_SPIKES = 4.5  # on noisy curves, each step that is left may be a lucky one


class OutlookPruner(BasePruner):
    """Stops a trial whose outlook cannot beat the study's leader. It has no settings."""

    def __init__(self) -> None:
        self._rivals: WeakKeyDictionary[Study, tuple[object, Rivals]] = WeakKeyDictionary()
        self._lock = threading.Lock()  # for study.optimize(n_jobs=…)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rivals": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        OutlookPruner.__init__(self)

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        return self.explain(study, trial) is not None

    def explain(self, study: Study, trial: FrozenTrial) -> str | None:
        """Why the trial should stop, in one line; `None` if it should go on."""
        with self._lock:
            trials, identity = study.get_trials(deepcopy=False), optuna_private.identity(study)
            if study not in self._rivals or self._rivals[study][0] != identity:
                self._rivals[study] = identity, Rivals(Ranking.of(study.directions))
            rivals = self._rivals[study][1]
            curve = rivals.update(trials, trial)
            # A poor first fold says little of the mean, and no later fold improves on it.
            are_folds = rivals.reports_are_folds or keys.FOLDS in trial.system_attrs
            return None if are_folds and not curve.diverged else _verdict(curve, rivals)


def _verdict(curve: Curve, rivals: Rivals) -> str | None:
    def shown(point: Losses) -> str:
        return ", ".join(map(short, losses(point, rivals.maximize)))

    if curve.diverged:
        return "its latest report is not finite"
    if len(curve.steps) < 2:
        return None
    step = curve.steps[-1]
    for rival, guide in _to_beat(curve, rivals):
        end = max(curve.planned or rivals.longest, guide.end)
        if step == end or step + 1 < EARLIEST * (end + 1):
            continue
        hope = _outlook(curve, guide, end if step < end else 2 * step)
        if covers(rival.point, hope):
            return (
                f"its best is {shown(curve.bests[-1])} and its outlook {shown(hope)}, which does "
                f"not beat trial {rival.number}'s {shown(rival.point)}"
            )
    return None


def _to_beat(curve: Curve, rivals: Rivals) -> Iterator[tuple[Curve, Curve]]:
    """Each rival, with the curve that shows how much may yet be gained."""
    if len(rivals.maximize) > 1 or not rivals.scored_by_best:
        yield from ((rival, rival) for rival in rivals.front)
        return
    running = [other for other in rivals.running.values() if other.steps and not other.diverged]
    running = [curve] if rivals.constrained else running  # another may yet prove infeasible
    leader = min(rivals.front + sorted(running, key=lambda c: c.number), key=lambda c: c.point)
    if leader is curve:
        return
    if rivals.front:
        yield leader, rivals.front[0]
    elif leader.planned and leader.steps[-1] >= leader.planned / 3:  # else it shows too little
        yield leader, leader


def _outlook(curve: Curve, guide: Curve, end: int) -> Losses:
    step = curve.steps[-1]
    same_point = (step + 1) * min(1, (guide.end + 1) / (end + 1)) - 1  # in a shorter training
    return tuple(
        best
        - max(
            OF_ITS_SLOPE * curve.slope(objective) * (end - step),
            OF_THE_LEADERS_GAIN * guide.gain_after(same_point, objective),
        )
        - OF_ITS_JITTER * curve.jitter(objective)
        - OF_THE_LEADERS_SPIKES * guide.spikes(objective) * (end - step) / (end + 1)
        for objective, best in enumerate(curve.bests[-1])
    )
