"""Builds the sampler, the pruner and the observers that a study file names.

Each is written as a known word or a reference to a class, with options for its constructor:

    sampler: tpe
    pruner: {name: "optuna.pruners:PatientPruner", wrapped_pruner: median, patience: 2}
    observers: [{name: "hooks.py:Plot", transform: "hooks.py:smooth"}]

YAML holds only plain data, so an option that must be an object, like `wrapped_pruner` and
`transform` here, is written in the same way. The constructor's annotations tell which those are.

Throughout, `keys` is the place in the study file that an error message will name.
"""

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
from trialwatch._run.observer import OBSERVER_SETTINGS, Observer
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
PRUNERS: dict[str, type[BasePruner]] = {
    "auto": ForecastPruner,
    "none": pruners.NopPruner,
    "median": pruners.MedianPruner,
    "percentile": pruners.PercentilePruner,
    "asha": pruners.SuccessiveHalvingPruner,
    "hyperband": pruners.HyperbandPruner,
    "threshold": pruners.ThresholdPruner,
}
# Optuna's PercentilePruner has no default. This one keeps the best quarter, as in its docs.
DEFAULT_PERCENTILE = 25.0

# An option that allows one of these types gets its text or mapping as it was written.
_PLAIN_TYPES = {"str", "Literal", "Path", "PathLike", "dict", "Dict", "Mapping"}
# An option that allows one of these gets a class itself, and not an instance of it.
_TYPES_OF_A_CLASS = {"Callable", "type", "Type"}
_REFERENCE = re.compile(r"(.+\.py|[\w.]+):[\w.]+")  # file.py:name or module:name


def default_options(name: Any, report_every: int | None) -> dict[str, Any]:
    """The options that a known pruner gets unless the study file sets them."""
    if name in ("asha", "hyperband"):  # left to itself, each worker would guess its own
        return {"min_resource": report_every or 1}
    if name == "percentile":
        return {"percentile": DEFAULT_PERCENTILE}
    return {}


def build_pruner(study: StudyFile, component: Component, keys: Keys = ("pruner",)) -> BasePruner:
    name = component.name
    if isinstance(name, str) and name in PRUNERS:
        factory = PRUNERS[name]
    else:
        factory = imports.resolve(name, study, keys)
    options = default_options(name, study.settings.report_every) | component.options
    options = _resolve_options(factory, options, study, keys)
    return cast(BasePruner, imports.instance(factory, options, BasePruner, study, keys))


def build_samplers(study: StudyFile, component: Component, keys: Keys = ("sampler",)) -> Samplers:
    """Build the sampler once, to check its options, and return it with the means to build more."""
    word = component.name if isinstance(component.name, str) else ""
    if word == "cmaes" and importlib.util.find_spec("cmaes") is None:
        study.document.refuse(keys, "cmaes needs: pip install cmaes")
    if word == "auto":
        for option in sorted(component.options.keys() - {"seed"}):
            study.document.refuse(
                (*keys, option),
                "the sampler is auto, which has no such option. Name one that has it, such as tpe.",
            )
    factory = _SAMPLERS[word] if word in _SAMPLERS else imports.resolve(component.name, study, keys)
    with warnings.catch_warnings(action="ignore"):  # Optuna's, of what is experimental
        options = _resolve_options(factory, component.options, study, keys)
        prototype = imports.instance(factory, options, BaseSampler, study, keys)
    return Samplers(
        factory, options, prototype, pruner_is_auto=study.settings.pruner.name == "auto"
    )


def build_observers(study: StudyFile) -> list[ObserverLike]:
    """The study's observers, each as an instance or as a function that builds a new one."""
    return [
        _build_observer(study, component, ("observers", position))
        for position, component in enumerate(study.settings.observers)
    ]


def _build_observer(study: StudyFile, component: Component, keys: Keys) -> ObserverLike:
    factory = imports.resolve(component.name, study, keys)
    if isinstance(factory, Observer) and not component.options:
        return factory
    options = _resolve_options(factory, component.options, study, keys)
    _check_common_settings(options, study, keys)

    # The four common settings work whether or not the class's __init__ takes them.
    accepted = inspect.signature(factory).parameters if callable(factory) else {}
    attributes = {
        name: value
        for name, value in options.items()
        if name in OBSERVER_SETTINGS and name not in accepted
    }
    arguments = {name: value for name, value in options.items() if name not in attributes}
    imports.instance(factory, arguments, Observer, study, keys)  # to fail before the first trial
    return partial(_new_observer, factory, arguments, attributes)


def _check_common_settings(options: dict[str, Any], study: StudyFile, keys: Keys) -> None:
    """Refuse a priority that is no number, and a frequency that is no whole number from 0 up."""
    for name in options.keys() & OBSERVER_SETTINGS:
        value = options[name]
        if name == "priority":
            is_valid = type(value) in (int, float)
        else:
            is_valid = type(value) is int and value >= 0
        if not is_valid:
            study.document.refuse((*keys, name), "it must be a number, such as 2.")


def _new_observer(factory: Any, arguments: dict[str, Any], attributes: dict[str, Any]) -> Observer:
    """Build the observer of one trial, with its own copy of each argument."""
    observer: Observer = factory(**{name: own_copy(value) for name, value in arguments.items()})
    vars(observer).update(attributes)
    return observer


def _resolve_options(
    factory: Any, options: dict[str, Any], study: StudyFile, keys: Keys
) -> dict[str, Any]:
    """A constructor's options, with each one that names an object replaced by that object."""
    accepted = imports.options_of(factory) if callable(factory) else {}
    resolved = dict(options)
    for name, written in options.items():
        if name in accepted and isinstance(written, (str, dict)):
            annotation = accepted[name].annotation
            resolved[name] = _resolve_option(written, annotation, study, (*keys, name))
    return resolved


def _resolve_option(
    written: str | dict[str, Any], annotation: Any, study: StudyFile, keys: Keys
) -> Any:
    """The object that an option names, or `written` itself if the option takes plain data."""
    types = imports.type_names_in(annotation)
    if not types or types & {"Any", "object"}:  # only the value can tell
        return imports.resolve(written, study, keys) if _names_a_file(written, study) else written
    if types & _PLAIN_TYPES:
        return written
    if any(name.endswith("Pruner") for name in types):
        return build_pruner(study, _read_option(written, list(PRUNERS), study, keys), keys)
    if any(name.endswith("Sampler") for name in types):
        component = _read_option(written, list(_SAMPLERS), study, keys)
        return build_samplers(study, component, keys).prototype
    if "Callable" not in types and not _is_a_reference(written):
        return written

    component = _read_option(written, [], study, keys)
    found = imports.resolve(component.name, study, keys)
    wants_an_instance = isinstance(found, type) and not types & _TYPES_OF_A_CLASS
    if component.options or wants_an_instance:
        return imports.construct(found, component.options, study, keys)
    return found


def _read_option(
    written: str | dict[str, Any], known_words: list[str], study: StudyFile, keys: Keys
) -> Component:
    """Read an option as a name with options of its own."""
    try:
        return read_component(written, known_words)
    except ValueError as error:  # its hint is file.py:Class, but an option may name a function
        study.document.refuse(keys, str(error).replace("Class", "name"))


def _names_a_file(written: str | dict[str, Any], study: StudyFile) -> bool:
    """Whether it has the form `file.py:name`, and that file exists."""
    if not isinstance(written, str):
        return False
    file = written.rpartition(":")[0]
    return file.endswith(".py") and packing.local_path(study.source_path(file)).is_file()


def _is_a_reference(written: str | dict[str, Any]) -> bool:
    name = written.get("name") if isinstance(written, dict) else written
    return isinstance(name, str) and _REFERENCE.fullmatch(name) is not None
