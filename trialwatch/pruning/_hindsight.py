"""Shows a sampler what Optuna hides from it: that failures are bad, and how good stops were."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseGASampler, BaseSampler, GPSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys, optuna_private
from trialwatch._core.ranking import as_losses, is_feasible
from trialwatch.pruning._curves import Curve, maximized

_CANNOT_COMPLETE = ("diverged", "timeout")
_KNOW_CONSTRAINTS = (TPESampler, GPSampler, BaseGASampler)

Reframe = Callable[[list[FrozenTrial]], list[FrozenTrial]]


class Hindsight:
    """Recasts finished trials. The database keeps their true states."""

    def __init__(self, pruned_by_best: bool) -> None:
        self._pruned_by_best = pruned_by_best
        self._start_on(None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_study": None}

    def _start_on(self, study: object) -> None:
        self._study = study
        self._known: dict[int, FrozenTrial | None] = {}  # by number; None for a failure
        self._same_scale = True  # whether trials return what they report
        self.saw_pruning = False

    def recast(
        self, study: Study, trials: list[FrozenTrial], sampler: BaseSampler
    ) -> list[FrozenTrial]:
        if self._study != (identity := optuna_private.study_identity(study)):
            self._start_on(identity)
        maximize, known = maximized(study), self._known
        for trial in trials:
            if trial.number not in known and trial.state.is_finished():
                known[trial.number] = self._judged(trial, maximize)
        seen = [known.get(trial.number, trial) for trial in trials]
        if not self._same_scale:
            seen = [new and old for new, old in zip(seen, trials, strict=True)]
        if not isinstance(sampler, _KNOW_CONSTRAINTS):
            seen = [
                t if t and (is_feasible(t) or not t.state.is_finished()) else None for t in seen
            ]
        # TPE puts a pruned trial with no reports last of all; other samplers need a value.
        ranks_pruned = isinstance(sampler, TPESampler)
        worst = None if ranks_pruned or all(seen) else _worst(seen, maximize)
        bad = TrialState.COMPLETE if worst else TrialState.PRUNED
        recast = [new or _as(old, bad, worst) for new, old in zip(seen, trials, strict=True)]
        return recast if ranks_pruned else _with_every_constraint(recast)

    def is_failure(self, trial: FrozenTrial) -> bool:
        return self._known.get(trial.number, trial) is None

    def _judged(self, trial: FrozenTrial, maximize: Sequence[bool]) -> FrozenTrial | None:
        if trial.state == TrialState.FAIL or trial.user_attrs.get("reason") == "infeasible":
            return None if trial.params else trial
        if not self._pruned_by_best:
            return trial
        curve = Curve(trial, maximize)
        if trial.state == TrialState.COMPLETE:
            for loss, *reported in zip(
                as_losses(trial.values, maximize), *curve.values, strict=True
            ):
                slack = max(reported) - min(reported) if len(reported) > 1 else math.inf
                if reported and not min(reported) - slack <= loss <= max(reported) + slack:
                    self._same_scale = False
            return trial
        if not curve.steps or curve.diverged or trial.user_attrs.get("reason") in _CANNOT_COMPLETE:
            return None if trial.params else trial
        self.saw_pruning = True
        return _as(trial, TrialState.COMPLETE, list(as_losses(curve.point, maximize)))


class InformedSampler(BaseSampler):
    """Any sampler, reading the study through `Hindsight`."""

    def __init__(self, sampler: BaseSampler, hindsight: Hindsight, reframe: Reframe = list) -> None:
        self.inner, self.hindsight, self._reframe = sampler, hindsight, reframe
        self._view: tuple[object, Study] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_view": None}

    def _seen(self, study: Study, trial: FrozenTrial) -> Study:
        def recast(trials: list[FrozenTrial]) -> list[FrozenTrial]:
            return self._reframe(self.hindsight.recast(study, trials, self.inner))

        whose = (optuna_private.study_identity(study), trial.number)
        if (view := self._view) is None or view[0] != whose:
            view = self._view = (whose, optuna_private.study_view(study, recast))
        return view[1]

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self.inner.infer_relative_search_space(self._seen(study, trial), trial)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return self.inner.sample_relative(self._seen(study, trial), trial, search_space)

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        seen = self._seen(study, trial)
        return self.inner.sample_independent(seen, trial, param_name, param_distribution)

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        self._view = None
        self.inner.before_trial(study, trial)

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        self._view = None
        self.inner.after_trial(study, trial, state, values)

    def reseed_rng(self) -> None:
        self.inner.reseed_rng()


def _as(trial: FrozenTrial, state: TrialState, values: list[float] | None) -> FrozenTrial:
    twin = copy.copy(trial)
    twin.state, twin.values, twin.intermediate_values = state, values, {}
    return twin


def _with_every_constraint(trials: list[FrozenTrial]) -> list[FrozenTrial]:
    """GPSampler fails on a trial that ended before it set one."""
    names = {name for trial in trials for name in trial.constraints}
    for position, trial in enumerate(trials):
        if missing := names - trial.constraints.keys():
            twin = trials[position] = copy.copy(trial)
            twin.system_attrs = trial.system_attrs | {
                f"{keys.CONSTRAINTS}:{n}": 0.0 for n in missing
            }
    return trials


def _worst(trials: list[FrozenTrial | None], maximize: Sequence[bool]) -> list[float] | None:
    """A little worse than any complete trial."""
    rows = [t.values for t in trials if t and t.state == TrialState.COMPLETE]
    rows = [row for row in rows if all(map(math.isfinite, row))]
    if not rows:
        return None
    worst = []
    for column, up in zip(zip(*rows, strict=True), maximize, strict=True):
        margin = 0.1 * (max(column) - min(column)) or 0.1 * abs(column[0]) or 1.0
        worst.append(min(column) - margin if up else max(column) + margin)
    return worst
