"""Compares a study file with how a stored trial was trained, and writes the overrides that undo it.

The file may have been edited since, or the trial's launch may have had overrides of its own.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from trialwatch._commands.trial_setup import launch_of, load_if_possible, value_of_stored_key
from trialwatch._config.settings import Settings
from trialwatch._config.study_file import StudyFile
from trialwatch._core import keys
from trialwatch._core.names import nested
from trialwatch._core.serialization import as_text, normalize_stored
from trialwatch._storage.records import LaunchRecord, StoredTrial
from trialwatch._study.results import Results

MAX_VALUE_LENGTH = 100  # characters of a setting or a parameter, in a sentence
_NOT_SET = object()

# The settings that decide what a trial trains, and which value it gets.
TRAINING_SETTINGS = (
    *("objective", "command", "config", "arguments", "switches", "words", "read", "length"),
    *("metric", "direction", "value", "constraints", "nan", "observers"),
    *("report_every", "patience", "time_per_trial", "repeats"),
)


def overrides_for(results: Results, trial: StoredTrial, words: Sequence[str]) -> list[str]:
    """The overrides with which the study that `words` name trains as it did for a trial."""
    launch = launch_of(results, trial)
    if not launch:
        return []
    path, *moving = words
    settings = normalize_stored(launch["settings"])
    study = load_if_possible(path, moving)
    if study is None:  # it may be complete only with overrides, so the line brings them all
        written = [
            key for key in TRAINING_SETTINGS if settings.get(key) not in (None, _default(key))
        ]
        return [*(_override(key, settings[key]) for key in written), _whole_space(trial)]
    overrides = setting_overrides(settings, study) + _space_overrides(trial, launch, study)
    replaces_the_space = any(word.partition("=")[0] == "space" for word in overrides)
    if replaces_the_space and study.settings.baseline:  # it would no longer fit
        overrides.append("baseline=null")
    return overrides


def setting_overrides(settings: Mapping[str, Any], study: StudyFile) -> list[str]:
    """The overrides that give a study the TRAINING_SETTINGS of a launch's stored settings."""
    return [_override(key, settings.get(key)) for key in changed_settings(settings, study)]


def constant_override(name: str, value: Any) -> str:
    """The override that sets a parameter to one value."""
    return f"space.{name}={_as_yaml(_as_constant(value))}"


def changed_settings(settings: Mapping[str, Any], study: StudyFile) -> list[str]:
    """The keys of TRAINING_SETTINGS in which a study differs from a launch's stored settings."""
    understood = study.as_understood()
    return [
        key
        for key in TRAINING_SETTINGS
        if settings.get(key, _default(key)) != understood.get(key, _default(key))
    ]


def _default(key: str) -> Any:
    return Settings.model_fields[key].default or None


def _override(key: str, value: Any) -> str:
    if key in ("objective", "command", "config") and not isinstance(value, (list, type(None))):
        return f"{key}={value}"
    if key == "words" and value:
        return f"words={_words_as_yaml(value)}"
    return f"{key}={_as_yaml(value)}"


def _words_as_yaml(words: Mapping[str, Mapping[str, Any]]) -> str:
    """A launch's `words`. JSON would put quotes around a key that is true, null or a number."""
    entries = []
    for name, by_key in words.items():
        pairs = ", ".join(
            f"{_as_yaml(value_of_stored_key(key))}: {_as_yaml(each)}"
            for key, each in by_key.items()
        )
        entries.append(f"{_as_yaml(name)}: {{{pairs}}}")
    return "{" + ", ".join(entries) + "}"


def _as_yaml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _space_overrides(trial: StoredTrial, launch: LaunchRecord, study: StudyFile) -> list[str]:
    """The overrides that give a study's space the names that the trial's had.

    `try --trial` takes the values from the trial itself.
    """
    params = trial.params
    now = study.space.parameters
    if any(name not in launch["space"] and name not in params for name in now):
        return [_whole_space(trial)]
    missing = [name for name in params if name in launch["space"] and name not in now]
    groups = trial.system_attrs.get(keys.GROUPS, {})
    if any("." in name and name not in groups for name in missing):  # a path would make a group
        return [_whole_space(trial)]
    return [constant_override(name, params[name]) for name in missing]


def _whole_space(trial: StoredTrial) -> str:
    constants = {name: _as_constant(value) for name, value in trial.params.items()}
    return f"space={_as_yaml(nested(constants, trial.system_attrs.get(keys.GROUPS, {})))}"


def _as_constant(value: Any) -> Any:
    """A value as `space` must have it: a bare list would be choices, and a mapping a group."""
    return {"value": value} if isinstance(value, (list, dict)) else value


def differences_of(
    trial: StoredTrial, launch: LaunchRecord, study: StudyFile, params: Mapping[str, Any]
) -> list[str]:
    """A sentence for each setting and parameter in which a training differs from a trial's."""
    pairs = {}
    if launch:
        settings = normalize_stored(launch["settings"])
        understood = study.as_understood()
        for key in changed_settings(settings, study):
            pairs[key] = (settings.get(key, _NOT_SET), understood.get(key, _NOT_SET))
    had = normalize_stored(trial.params)
    # What the function draws by itself is not among `params`, and it gets that again.
    names = [*params, *(name for name in had if name in launch.get("space", ()))]
    for name in names:
        before = had.get(name, _NOT_SET)
        now = params.get(name, _NOT_SET)
        if _described(before, name) != _described(now, name):
            pairs[name] = (before, now)
    return [
        f"{name} was {_described(before, name)[:MAX_VALUE_LENGTH]}, "
        f"and is {_described(now, name)[:MAX_VALUE_LENGTH]}"
        for name, (before, now) in pairs.items()
    ]


def _described(value: Any, name: str) -> str:
    return "not set" if value is _NOT_SET else as_text(value, name)
