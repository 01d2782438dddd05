"""Builds the sampler, the pruner and the observers that a study file names."""

import importlib.util
import inspect
import re
import warnings
from functools import partial
from typing import Any, cast

from optuna import pruners, samplers
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler

from trialwatch._config import imports, packing
from trialwatch._config.document import Keys
from trialwatch._config.parameters import own_copy
from trialwatch._config.settings import Component, read_component
from trialwatch._config.study_file import StudyFile
from trialwatch._run.dispatch import ObserverLike
from trialwatch._run.observer import SETTINGS, Observer
from trialwatch._study.scheduling.samplers import Samplers
from trialwatch.pruning import ForecastPruner, ForecastSampler

_SAMPLERS: dict[str, type[BaseSampler]] = {
    "auto": ForecastSampler,
    "tpe": samplers.TPESampler,
    "random": samplers.RandomSampler,
    "grid": samplers.RandomSampler,  # for what a function draws beyond the grid
    "qmc": samplers.QMCSampler,
    "cmaes": samplers.CmaEsSampler,
    "gp": samplers.GPSampler,
    "nsga2": samplers.NSGAIISampler,
}
_PLAIN_KINDS = {"str", "Literal", "Path", "PathLike", "dict", "Dict", "Mapping"}
PRUNERS: dict[str, type[BasePruner]] = {
    "auto": ForecastPruner,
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


def build_pruner(study: StudyFile, part: Component, keys: Keys = ("pruner",)) -> BasePruner:
    name, options = part
    kind = PRUNERS.get(name) if isinstance(name, str) else None
    kind = kind or imports.resolve(name, study, keys)
    options = default_options(name, study.settings.report_every) | options
    options = _with_objects(kind, options, study, keys)
    return cast(BasePruner, imports.instance(kind, options, BasePruner, study, keys))


def build_samplers(study: StudyFile, part: Component, keys: Keys = ("sampler",)) -> Samplers:
    name, options = part
    word = name if isinstance(name, str) else ""
    if word == "cmaes" and importlib.util.find_spec(word) is None:
        study.document.refuse(keys, "cmaes needs: pip install cmaes")
    kind = _SAMPLERS.get(word) or imports.resolve(name, study, keys)
    for option in sorted(options.keys() - {"seed"}) if word == "auto" else ():
        said = "the sampler is auto, which has no such option. Name one that has it, such as tpe."
        study.document.refuse((*keys, option), said)
    with warnings.catch_warnings(action="ignore"):  # Optuna's, of what is experimental
        options = _with_objects(kind, options, study, keys)
        first = imports.instance(kind, options, BaseSampler, study, keys)
    return Samplers(kind, options, first, for_auto=study.settings.pruner.name == "auto")


def _with_objects(
    kind: Any, options: dict[str, Any], study: StudyFile, keys: Keys
) -> dict[str, Any]:
    """An option that cannot be text names an object, as the study's own keys do."""
    accepted = imports.options_of(kind) if callable(kind) else {}
    return options | {
        name: _object(value, accepted[name].annotation, study, (*keys, name))
        for name, value in options.items()
        if name in accepted and isinstance(value, (str, dict))
    }


def _object(written: str | dict[str, Any], annotation: Any, study: StudyFile, keys: Keys) -> Any:
    wanted = imports.kinds_in(annotation)
    if not wanted or wanted & {"Any", "object"}:  # only the value can tell
        file = written.rpartition(":")[0] if isinstance(written, str) else ""
        is_file = file.endswith(".py") and packing.here(study.source_path(file)).is_file()
        return imports.resolve(written, study, keys) if is_file else written
    is_part = any(kind.endswith(("Pruner", "Sampler")) for kind in wanted)
    words = PRUNERS if any(kind.endswith("Pruner") for kind in wanted) else _SAMPLERS
    named = written.get("name") if isinstance(written, dict) else written
    is_reference = isinstance(named, str) and re.fullmatch(r"(.+\.py|[\w.]+):[\w.]+", named)
    if wanted & _PLAIN_KINDS or not (is_part or is_reference or "Callable" in wanted):
        return written
    try:
        part = read_component(written, list(words) if is_part else ())
    except ValueError as error:
        study.document.refuse(keys, str(error).replace("Class", "name"))
    if is_part and words is PRUNERS:
        return build_pruner(study, part, keys)
    if is_part:
        return build_samplers(study, part, keys).first
    found = imports.resolve(part.name, study, keys)
    builds = part.options or (isinstance(found, type) and not wanted & {"Callable", "type", "Type"})
    return imports.construct(found, part.options, study, keys) if builds else found


def build_observers(study: StudyFile) -> list[ObserverLike]:
    found: list[ObserverLike] = []
    for position, (name, options) in enumerate(study.settings.observers):
        keys = ("observers", position)
        named = imports.resolve(name, study, keys)
        if isinstance(named, Observer) and not options:
            found.append(named)
            continue
        options = _with_objects(named, options, study, keys)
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
