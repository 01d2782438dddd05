"""Builds the study's sampler afresh for each trial, seeded by the trial's number alone."""

import importlib.util
import inspect
import warnings
from typing import Any, cast

from optuna import samplers
from optuna.samplers import BaseSampler

from trialwatch._config import imports
from trialwatch._config.study_file import StudyFile
from trialwatch._run.checkpoint.randomness import derive_seed
from trialwatch._storage import optuna_private
from trialwatch.pruning import OutlookSampler
from trialwatch.pruning._hindsight import Hindsight, InformedSampler

_KNOWN: dict[str, type[BaseSampler]] = {
    "tpe": samplers.TPESampler,
    "random": samplers.RandomSampler,
    "grid": samplers.RandomSampler,  # for what a function draws beyond the grid
    "qmc": samplers.QMCSampler,
    "cmaes": samplers.CmaEsSampler,
    "gp": samplers.GPSampler,
    "nsga2": samplers.NSGAIISampler,
}
_PACKAGES = {"qmc": ["scipy"], "cmaes": ["cmaes"], "gp": ["scipy", "torch"]}


class Samplers:
    def __init__(self, study: StudyFile) -> None:
        name, options = study.settings.sampler
        word = name if isinstance(name, str) else ""
        for package in _PACKAGES.get(word, ()):
            if importlib.util.find_spec(package) is None:
                study.document.refuse(("sampler",), f"{word} needs: pip install {package}")
        self._kind: Any = _KNOWN.get(word) or imports.resolve(name, study, ("sampler",))
        self._options = dict(options)
        with warnings.catch_warnings(action="ignore"):  # Optuna's, of what is experimental
            self._first = imports.instance(self._kind, options, BaseSampler, study, ("sampler",))
        # One that cannot be seeded is kept, with whatever state it has.
        self._seeded = callable(self._kind) and "seed" in inspect.signature(self._kind).parameters
        self._for_auto = study.settings.pruner.name == "auto"
        self._hindsight = Hindsight(pruned_by_best=self._for_auto)

    def for_trial(self, study_seed: int, number: int, attempt: int = 0) -> BaseSampler:
        sampler = self._first
        if self._seeded:
            base = study_seed if self._options.get("seed") is None else self._options["seed"]
            options = self._options | {"seed": derive_seed(base, "sampler", number, attempt)}
            with warnings.catch_warnings(action="ignore"):
                if self._kind is samplers.TPESampler:
                    return self._tpe(options)
                sampler = self._kind(**options)
            if isinstance(sampler, samplers.QMCSampler):
                optuna_private.pin_qmc(sampler, derive_seed(base, "qmc"), number)
        if type(sampler) is samplers.RandomSampler:
            return sampler  # it reads no trials
        if isinstance(sampler, InformedSampler):
            return sampler
        return InformedSampler(sampler, self._hindsight)

    def _tpe(self, options: dict[str, Any]) -> BaseSampler:
        """What the earlier trials' samplers learnt of the study is handed on."""
        informed: Any
        if self._for_auto:
            informed = OutlookSampler(**options)
            informed._hindsight = self._hindsight
        else:
            informed = InformedSampler(samplers.TPESampler(**options), self._hindsight)
        optuna_private.share_search_space(informed._sampler, self._first)
        return cast(BaseSampler, informed)
