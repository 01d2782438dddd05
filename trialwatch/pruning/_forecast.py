"""`sampler: auto` and `pruner: auto`, as Optuna's classes."""

import math
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys, optuna_private
from trialwatch._core.ranking import Ranking
from trialwatch._core.seeds import derive_seed
from trialwatch._core.unit_cube import Axis
from trialwatch.pruning._context import SearchContext
from trialwatch.pruning._curves import LOOKS, step_of
from trialwatch.pruning._forecaster import FIRST_POINTS, Forecaster
from trialwatch.pruning._outlook import OutlookPruner, OutlookSampler

Space = dict[str, BaseDistribution]


class ForecastSampler(BaseSampler):
    """Proposes points by a model of the study's curves. `OutlookSampler` stands in for it."""

    def __init__(self, *, seed: int | None = None) -> None:
        self._seed = secrets.randbits(31) if seed is None else seed
        self._context = SearchContext()
        self._stand_in: BaseSampler = OutlookSampler(seed=self._seed % 2**32)
        self._known: tuple[object, Forecaster] | None = None
        self._lock = threading.Lock()  # for study.optimize(n_jobs=…)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def brief(self, seed: int, context: SearchContext, stand_in: BaseSampler) -> None:
        """For a launch, before each trial."""
        self._seed, self._context, self._stand_in = seed, context, stand_in

    @contextmanager
    def forecaster(self, study: Study, trial: FrozenTrial) -> Iterator[Forecaster | None]:
        """Up to date; or None, where the model does not suit."""
        if len(study.directions) > 1:
            yield None
            return
        with self._lock:
            trials = optuna_private.whole_study(study).get_trials(deepcopy=False)
            identity = optuna_private.study_identity(study)
            if self._known is None or self._known[0] != identity:
                self._known = (
                    identity,
                    Forecaster(Ranking.of(study.directions), self._context),
                )
            found = self._known[1]
            found.context = self._context
            found.evidence.update(trials, trial.number)
            yield found if found.suits else None

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> Space:
        with self.forecaster(study, trial) as forecaster:
            if forecaster is not None:
                return forecaster.coordinates.kinds
        return self._stand_in.infer_relative_search_space(study, trial)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: Space
    ) -> dict[str, Any]:
        with self.forecaster(study, trial) as forecaster:
            if forecaster is not None:
                params, note = forecaster.propose(trial.number, self._random(trial.number))
                optuna_private.set_system_attr_from_sampler(study, trial, keys.FORECAST, note)
                return {name: value for name, value in params.items() if name in search_space}
        return self._stand_in.sample_relative(study, trial, search_space)

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        with self.forecaster(study, trial) as forecaster:
            if forecaster is None:
                return self._stand_in.sample_independent(
                    study, trial, param_name, param_distribution
                )
        axis, place = Axis(param_distribution), self._random(trial.number, param_name).random()
        if trial.number < FIRST_POINTS and not self._context.attempt:
            # Near the middle; and then once in each part of the range, short of its ends.
            parts = self._random(param_name).permutation(FIRST_POINTS - 1)
            place = (parts[trial.number - 1] + place) / len(parts) if trial.number else place
            reach = 0.7 if trial.number else 0.1
            few = axis.places is not None and len(axis.places) < FIRST_POINTS and trial.number
            place = place if axis.is_choice or few else 0.5 + reach * (place - 0.5)
        return axis.value(place)

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        self._stand_in.before_trial(study, trial)

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        self._stand_in.after_trial(study, trial, state, values)

    def reseed_rng(self) -> None:
        self._stand_in.reseed_rng()

    def _random(self, *about: object) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self._seed, self._context.attempt, *about))


class ForecastPruner(OutlookPruner):
    """Judges the trials of a `ForecastSampler` by its model, and others by their outlook."""

    def explain(self, study: Study, trial: FrozenTrial) -> str | None:
        sampler, reports = study.sampler, trial.intermediate_values
        is_modelled = keys.FORECAST in trial.system_attrs and keys.FOLDS not in trial.system_attrs
        if isinstance(sampler, ForecastSampler) and is_modelled and reports:
            step, before = [*islice(reversed(reports), 2), -1][:2]
            with sampler.forecaster(study, trial) as forecaster:
                if forecaster and math.isfinite(reports[step]) and not forecaster.has_few_points():
                    planned = trial.system_attrs.get(keys.LAST_STEP)
                    length = forecaster.evidence.usual_length if planned is None else planned + 1
                    looks = [step_of(look, length) for look in (*LOOKS, 1.5, 3, 6)]
                    is_due = length and any(before < look <= step for look in looks)
                    return forecaster.objection(trial) if is_due else None
        return super().explain(study, trial)
