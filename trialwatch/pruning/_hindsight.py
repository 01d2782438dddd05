"""Shows a sampler what Optuna hides from it: that failures are bad, and how good stops were."""

import copy
import math
from collections.abc import Sequence
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from trialwatch._storage import optuna_private


class Hindsight:
    """Recasts finished trials. The database keeps their true states."""

    def __init__(self, pruned_by_best: bool) -> None:
        self._pruned_by_best = pruned_by_best

    def recast(
        self, study: Study, trials: list[FrozenTrial], ranks_pruned: bool
    ) -> list[FrozenTrial]:
        failed = [i for i, t in enumerate(trials) if t.state == TrialState.FAIL and t.params]
        worst = None if ranks_pruned or not failed else _worst(study, trials)
        seen = list(trials)
        for position in failed:
            if ranks_pruned:  # TPE puts a pruned trial with no reports last of all
                seen[position] = _as(trials[position], TrialState.PRUNED, None)
            elif worst:
                seen[position] = _as(trials[position], TrialState.COMPLETE, worst)
        return seen


class InformedSampler(BaseSampler):
    """Any sampler, reading the study through `Hindsight`."""

    def __init__(self, sampler: BaseSampler, hindsight: Hindsight) -> None:
        self._sampler, self._hindsight = sampler, hindsight
        self._view: tuple[int, Study] | None = None

    def _seen(self, study: Study, trial: FrozenTrial) -> Study:
        if (view := self._view) is None or view[0] != trial.number:
            is_tpe = isinstance(self._sampler, TPESampler)
            seen = optuna_private.seen_as(study, lambda t: self._hindsight.recast(study, t, is_tpe))
            view = self._view = (trial.number, seen)
        return view[1]

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self._sampler.infer_relative_search_space(self._seen(study, trial), trial)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return self._sampler.sample_relative(self._seen(study, trial), trial, search_space)

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        seen = self._seen(study, trial)
        return self._sampler.sample_independent(seen, trial, param_name, param_distribution)

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        self._view = None
        self._sampler.before_trial(study, trial)

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        self._view = None
        self._sampler.after_trial(study, trial, state, values)

    def reseed_rng(self) -> None:
        self._sampler.reseed_rng()


def _as(trial: FrozenTrial, state: TrialState, values: list[float] | None) -> FrozenTrial:
    twin = copy.copy(trial)
    twin.state, twin.values, twin.intermediate_values = state, values, {}
    return twin


def _worst(study: Study, trials: list[FrozenTrial]) -> list[float] | None:
    """A little worse than any complete trial."""
    rows = [t.values for t in trials if t.state == TrialState.COMPLETE]
    rows = [row for row in rows if all(map(math.isfinite, row))]
    if not rows:
        return None
    worst = []
    for column, direction in zip(zip(*rows, strict=True), study.directions, strict=True):
        margin = 0.1 * (max(column) - min(column)) or 0.1 * abs(column[0]) or 1.0
        up = direction == StudyDirection.MAXIMIZE
        worst.append(min(column) - margin if up else max(column) + margin)
    return worst
