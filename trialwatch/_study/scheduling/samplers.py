"""Seeds the study's sampler afresh for each trial, by the trial's number alone."""

import inspect
import random
import warnings
from typing import Any

import numpy as np
from optuna import samplers
from optuna.samplers import BaseSampler, QMCSampler, RandomSampler, TPESampler

from trialwatch._core import optuna_private
from trialwatch._core.seeds import derive_seed
from trialwatch.pruning import ForecastSampler, OutlookSampler
from trialwatch.pruning._context import Circumstances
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
        self, study_seed: int, number: int, circumstances: Circumstances, reframe: Reframe
    ) -> BaseSampler:
        sampler = self.first
        if self._seeded:
            base = study_seed if self._options.get("seed") is None else self._options["seed"]
            seed = derive_seed(base, "sampler", number, circumstances.attempt)
            options = self._options | {"seed": seed}
            with warnings.catch_warnings(action="ignore"):
                if isinstance(sampler, ForecastSampler):
                    sampler.brief(base, circumstances, self._tpe({"seed": seed}, self._for_auto))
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
