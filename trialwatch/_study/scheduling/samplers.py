"""Seeds the study's sampler afresh for each trial, by the trial's number alone."""

import copy
import inspect
import random
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from optuna import samplers
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, QMCSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from trialwatch._config.space import Space
from trialwatch._core import optuna_private
from trialwatch._core.seeds import derive_seed
from trialwatch._core.unit_cube import from_unit
from trialwatch.pruning import ForecastSampler, OutlookSampler
from trialwatch.pruning._context import SearchContext
from trialwatch.pruning._hindsight import Hindsight, InformedSampler, Reframe

# All that these remember is in the study, so each trial can have its own.
_FORGETFUL = (
    *(RandomSampler, QMCSampler, OutlookSampler, samplers.CmaEsSampler, samplers.GPSampler),
    *(samplers.NSGAIISampler, samplers.NSGAIIISampler, samplers.BruteForceSampler),
)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, BaseSampler)


class Samplers:
    def __init__(self, kind: Any, options: dict[str, Any], first: Any, for_auto: bool) -> None:
        self._kind, self._options, self._for_auto = kind, options, for_auto
        self.first: BaseSampler = first
        self.sets_constraints = options.get("constraints_func") is not None
        # One that cannot be seeded is kept, with whatever state it has.
        self._seeded = callable(kind) and "seed" in inspect.signature(kind).parameters
        self._lasting: BaseSampler | None = None
        self._first_tpe = first if isinstance(first, TPESampler) else TPESampler()
        self._hindsight = Hindsight(pruned_by_best=for_auto and kind is not TPESampler)

    def for_trial(
        self, study_seed: int, number: int, context: SearchContext, reframe: Reframe
    ) -> BaseSampler:
        sampler = self.first
        if self._seeded:
            base = study_seed if self._options.get("seed") is None else self._options["seed"]
            seed = derive_seed(base, "sampler", number, context.attempt)
            options = self._options | {"seed": seed}
            with warnings.catch_warnings(action="ignore"):
                if isinstance(sampler, ForecastSampler):
                    sampler.brief(base, context, self._tpe({"seed": seed}, self._for_auto))
                    return sampler
                if self._kind is TPESampler:
                    return self._tpe(options, outlook=False)
                sampler = self._kind(**options)
                if not isinstance(sampler, (*_FORGETFUL, TPESampler)):
                    sampler = self._lasting_with_generators_of(sampler, base)
            if isinstance(sampler, QMCSampler):
                optuna_private.pin_qmc(sampler, derive_seed(base, "qmc"), number)
        if type(sampler) is RandomSampler or isinstance(sampler, InformedSampler):
            return sampler  # it reads no trials, or with hindsight already
        return InformedSampler(sampler, self._hindsight, reframe)

    def _lasting_with_generators_of(self, fresh: BaseSampler, seed: int) -> BaseSampler:
        """A sampler may fix an order when it is built, as GridSampler does. All must share it."""
        lasting = self._lasting = self._lasting or self._kind(**self._options | {"seed": seed})
        for name, part in vars(fresh).items():
            if isinstance(part, (*_GENERATORS, optuna_private.LazyRandomState)):
                setattr(lasting, name, part)
        return lasting

    def _tpe(self, options: dict[str, Any], outlook: bool) -> BaseSampler:
        """What the earlier trials' samplers learnt of the study is handed on."""
        informed: Any = (
            OutlookSampler(**options)
            if outlook
            else InformedSampler(TPESampler(**options), self._hindsight)
        )
        informed.hindsight = self._hindsight
        optuna_private.share_search_space(informed.inner, self._first_tpe)
        return informed  # type: ignore[no-any-return]


# Shows a sampler the trials of an earlier space as if they were of today's.

_CMA_STATE = ("cma:", "sepcma:", "cmawm:")  # it is in the coordinates of its own space


@dataclass(frozen=True)
class Reframing:
    """Most samplers search only what all trials share, or what the first one had."""

    space: Space
    since: int  # the first trial of today's space and code

    def __call__(self, trials: list[FrozenTrial]) -> list[FrozenTrial]:
        if not self.since:
            return trials
        complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
        # Only the latest trials show what the function draws by itself.
        today = {name: kind for trial in complete for name, kind in trial.distributions.items()}
        today |= {name: kind.distribution() for name, kind in self.space.searched.items()}
        earlier = {name for trial in trials if trial.number < self.since for name in trial.params}
        recent = [trial.params for trial in complete if trial.number >= self.since]
        always = {n for n in today.keys() - earlier if all(n in params for params in recent)}
        always = (always | self.space.searched.keys()) - self.space.conditions.keys()
        return [_reframed(t, today, always) if t.number < self.since else t for t in trials]


def _reframed(
    trial: FrozenTrial, today: dict[str, BaseDistribution], always: set[str]
) -> FrozenTrial:
    kinds = {name: today.get(name, kind) for name, kind in trial.distributions.items()}
    kinds |= {name: kind for name, kind in today.items() if name in always}
    if kinds == trial.distributions or not trial.state.is_finished():
        return trial
    kept = {n: v for n, v in trial.params.items() if n in kinds and _holds(kinds[n], v)}
    twin = copy.copy(trial)
    twin.distributions = kinds
    twin.params = {name: from_unit(0.5, kind) for name, kind in kinds.items()} | kept
    twin.system_attrs = {k: v for k, v in twin.system_attrs.items() if not k.startswith(_CMA_STATE)}
    if len(kept) < len(kinds):  # it has no place in today's space
        twin.state = TrialState.FAIL
    return twin


def _holds(kind: Any, value: Any) -> bool:
    if isinstance(kind, CategoricalDistribution):
        return value in kind.choices
    return isinstance(value, (int, float)) and kind.low <= value <= kind.high
