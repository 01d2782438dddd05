"""Builds the sampler, the pruner and the observers that a study file names."""

import importlib.util
import inspect
import warnings
from functools import partial
from typing import Any, cast

from optuna import pruners, samplers
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler

from trialwatch._config import imports
from trialwatch._config.study_file import StudyFile
from trialwatch._run.dispatch import ObserverLike
from trialwatch._run.observer import SETTINGS, Observer
from trialwatch._scheduling.samplers import Samplers
from trialwatch._space.parameters import own_copy
from trialwatch.pruning import OutlookPruner

_SAMPLERS: dict[str, type[BaseSampler]] = {
    "tpe": samplers.TPESampler,
    "random": samplers.RandomSampler,
    "grid": samplers.RandomSampler,  # for what a function draws beyond the grid
    "qmc": samplers.QMCSampler,
    "cmaes": samplers.CmaEsSampler,
    "gp": samplers.GPSampler,
    "nsga2": samplers.NSGAIISampler,
}
_PACKAGES = {"qmc": ["scipy"], "cmaes": ["cmaes"], "gp": ["scipy", "torch"]}
PRUNERS: dict[str, type[BasePruner]] = {
    "auto": OutlookPruner,
    "none": pruners.NopPruner,
    "median": pruners.MedianPruner,
    "percentile": pruners.PercentilePruner,
    "asha": pruners.SuccessiveHalvingPruner,
    "hyperband": pruners.HyperbandPruner,
    "threshold": pruners.ThresholdPruner,
}


def default_options(name: Any, report_every: int | None) -> dict[str, Any]:
    if name in ("asha", "hyperband"):  # left to itself, each worker would guess its own
        return {"min_resource": report_every or 1}
    return {"percentile": 25.0} if name == "percentile" else {}


def build_pruner(study: StudyFile) -> BasePruner:
    name, options = study.settings.pruner
    kind = PRUNERS.get(name) if isinstance(name, str) else None
    options = default_options(name, study.settings.report_every) | options
    named = kind or imports.resolve(name, study, ("pruner",))
    return cast(BasePruner, imports.instance(named, options, BasePruner, study, ("pruner",)))


def build_samplers(study: StudyFile) -> Samplers:
    name, options = study.settings.sampler
    word = name if isinstance(name, str) else ""
    for package in _PACKAGES.get(word, ()):
        if importlib.util.find_spec(package) is None:
            study.document.refuse(("sampler",), f"{word} needs: pip install {package}")
    kind = _SAMPLERS.get(word) or imports.resolve(name, study, ("sampler",))
    with warnings.catch_warnings(action="ignore"):  # Optuna's, of what is experimental
        first = imports.instance(kind, options, BaseSampler, study, ("sampler",))
    return Samplers(kind, options, first, for_auto=study.settings.pruner.name == "auto")


def build_observers(study: StudyFile) -> list[ObserverLike]:
    found: list[ObserverLike] = []
    for position, (name, options) in enumerate(study.settings.observers):
        keys = ("observers", position)
        named = imports.resolve(name, study, keys)
        if isinstance(named, Observer) and not options:
            found.append(named)
            continue
        # The four common settings work whether or not the class's __init__ takes them.
        accepted = inspect.signature(named).parameters if callable(named) else {}
        later = {k: v for k, v in options.items() if k in SETTINGS and k not in accepted}
        own = {k: v for k, v in options.items() if k not in later}
        for key in options.keys() & SETTINGS:
            kinds = (int, float) if key == "priority" else (int,)
            if type(options[key]) not in kinds or (key != "priority" and options[key] < 0):
                study.document.refuse((*keys, key), "it must be a number, such as 2.")
        imports.instance(named, own, Observer, study, keys)
        found.append(partial(_fresh_observer, named, own, later))
    return found


def _fresh_observer(kind: Any, options: dict[str, Any], settings: dict[str, Any]) -> Observer:
    observer: Observer = kind(**{key: own_copy(value) for key, value in options.items()})
    vars(observer).update(settings)
    return observer
