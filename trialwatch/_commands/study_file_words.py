"""Finds a study file for a study that was given as a folder or a database.

The commands that train, such as `try` and `rerun`, need one. So does a line that suggests them:

    trialwatch report runs/digits   suggests   trialwatch try digits.yaml --trial 7
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trialwatch._commands.shell import short_path
from trialwatch._commands.trial_setup import folder_of_code
from trialwatch._config.study_file import StudyFile, StudyLocation
from trialwatch._core.errors import InputError
from trialwatch._core.masking import masked
from trialwatch._study.kept import kept_study_file
from trialwatch._study.locate import load
from trialwatch._study.results import Results


def study_file_words(results: Results, words: Sequence[str]) -> list[str]:
    """A study file and the overrides that name this study. Empty, if no file is found.

    `words` are those by which the user named it. The user's own file is preferred to the copy in
    the study's folder, because the training's data may lie beside it.
    """
    study = results.study
    if isinstance(study, StudyFile):
        return list(words)
    if not results.stored.launches or not results.trials:
        return []
    folder = folder_of_code(results, results.trials[-1])
    if kept := kept_study_file(study):
        files = [folder / kept.name, kept]
    else:
        files = [folder / f"{study.name}.yaml", folder / f"{study.name}.yml", folder / "study.yaml"]
    for file in files:
        with suppress(InputError):  # it is not there, or is complete only with overrides
            return [short_path(file, Path.cwd()), *_overrides_that_locate(study, file)]
    return []


def _overrides_that_locate(study: StudyLocation, file: Path) -> list[str]:
    """The overrides that make a study file stand for a stored study."""
    overrides = []
    if load(file).name != study.name:
        overrides.append(f"name={study.name}")
    if load(file, overrides).output.resolve() != study.output.resolve():
        overrides.append(f"output={study.output}")
    if str(load(file, overrides).location) != str(study.location):
        overrides.append(masked(f"storage={study.location}"))
    return overrides
