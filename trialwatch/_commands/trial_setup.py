"""Finds how a stored trial was trained, and the overrides that make a study file say the same.

The file may have been edited since, or the trial's launch may have had overrides of its own.
"""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trialwatch._config.settings import Settings
from trialwatch._config.study_file import StudyFile
from trialwatch._core import keys
from trialwatch._core.errors import InputError
from trialwatch._core.names import nested
from trialwatch._core.serialization import normalize_stored
from trialwatch._storage.records import LaunchRecord, StoredTrial
from trialwatch._study.locate import load
from trialwatch._study.results import Results

# The settings that decide what a trial trains, and which value it gets.
TRAINING_SETTINGS = (
    *("objective", "command", "config", "arguments", "switches", "words", "read", "length"),
    *("metric", "direction", "value", "constraints", "nan", "observers"),
    *("report_every", "patience", "time_per_trial"),
)


def launch_of(results: Results, trial: StoredTrial) -> LaunchRecord:
    """The last launch that started before a trial ended. Empty, if trialwatch has launched none."""
    launches = results.stored.launches
    if not launches and results.stored.name.endswith(keys.RERUNS_SUFFIX):
        search = results.stored.name.removesuffix(keys.RERUNS_SUFFIX)
        launches = Results(results.study, name=search).stored.launches
    if not launches:
        return {}
    # A launch that joined while the trial ran did not train it, unless the trial was resumed.
    was_resumed = trial.system_attrs.get(keys.LEASE, {}).get("attempt", 1) > 1
    moment = trial.ended if was_resumed else trial.started
    if moment is None:
        return launches[-1]
    earlier = [launch for launch in launches if launch["started"] <= str(moment)]
    return earlier[-1] if earlier else launches[0]


def folder_of_code(results: Results, trial: StoredTrial) -> Path:
    """The folder of the study file, in which a trial's program ran. It may have been moved."""
    if isinstance(results.study, StudyFile):
        return Path(os.path.abspath(results.study.folder))
    launch = launch_of(results, trial)
    old_folder = Path(launch.get("folder", "."))
    old_output = Path(launch["settings"]["output"])
    if old_output.is_relative_to(old_folder):
        within = old_output.relative_to(old_folder).parts
        output = results.study.output.parts
        n_above = len(output) - len(within)
        if output[n_above:] == within:  # the whole project is there, as it was laid out
            return Path(*output[:n_above])
    return Path(os.path.abspath(old_folder))


def overrides_for(results: Results, trial: StoredTrial, words: Sequence[str]) -> list[str]:
    """The overrides with which the study that `words` name trains as it did for a trial."""
    launch = launch_of(results, trial)
    if not launch:
        return []
    path, *moving = map(str, words)
    settings = normalize_stored(launch["settings"])
    try:
        study = load(path, moving)
    except InputError:  # the file is complete only with overrides, so the line brings them all
        written = [
            key for key in TRAINING_SETTINGS if settings.get(key) not in (None, _default(key))
        ]
        return [*(_override(key, settings[key]) for key in written), _whole_space(trial)]
    changed = changed_settings(settings, study)
    overrides = [_override(key, settings.get(key)) for key in changed]
    overrides += _space_overrides(trial, launch, study)
    return overrides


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
        return f"words={_with_bare_keys(value)}"
    return f"{key}={_as_yaml(value)}"


def _with_bare_keys(words: Mapping[str, Mapping[str, Any]]) -> str:
    """`words` as YAML. Storing has turned each true, null and number among its keys into text."""

    def as_key(text: str) -> str:
        try:
            is_scalar = not isinstance(json.loads(text), (list, dict, str))
        except ValueError:
            is_scalar = False
        return text if is_scalar else _as_yaml(text)

    entries = []
    for name, by_value in words.items():
        pairs = ", ".join(f"{as_key(value)}: {_as_yaml(each)}" for value, each in by_value.items())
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
    return [f"space.{name}={_as_yaml(_as_constant(params[name]))}" for name in missing]


def _whole_space(trial: StoredTrial) -> str:
    constants = {name: _as_constant(value) for name, value in trial.params.items()}
    return f"space={_as_yaml(nested(constants, trial.system_attrs.get(keys.GROUPS, {})))}"


def _as_constant(value: Any) -> Any:
    """A value as `space` must have it: a bare list would be choices, and a mapping a group."""
    return {"value": value} if isinstance(value, (list, dict)) else value
