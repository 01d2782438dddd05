"""Where each of a study's files goes in its copy.

The copy mirrors the nearest folder that holds the study file and all that is named by a path, so
relative paths lead to the copies:

    project/studies/lr.yaml        studies/lr.yaml
    project/src/train.py           src/train.py
    /elsewhere/mylib/model.py      studies/mylib/model.py

A module that only this host's `sys.path` finds, as after `pip install -e`, goes where any host
imports it: beside the study file, or beside a command's script.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from trialwatch._config.study_file import StudyFile
from trialwatch._study.code.source_file import SourceFile


class Layout:
    """The place of each file, as a path from the top of the copy.

    With `gathers_modules`, every imported module goes beside the study file.
    """

    def __init__(
        self, study: StudyFile, files: Sequence[SourceFile], gathers_modules: bool = False
    ) -> None:
        self._study_folder = Path(os.path.abspath(study.folder))
        self._real_study_folder = Path(os.path.realpath(study.folder))
        import_folder = self._study_folder
        scripts = [file.path for file in files if _is_run_by_its_path(file)]
        if study.settings.command and scripts:
            import_folder = self._as_named(scripts[0]).parent

        paths = {}
        for file in files:
            is_gathered = gathers_modules and not file.is_script
            is_moved = (file.is_on_sys_path or is_gathered) and ".." not in Path(file.name).parts
            paths[file.path] = import_folder / file.name if is_moved else self._as_named(file.path)
        top = os.path.commonpath([self._study_folder, *(path.parent for path in paths.values())])
        self.study_folder = self._study_folder.relative_to(top)
        self.places = {original: path.relative_to(top) for original, path in paths.items()}

    def from_study_folder(self, original: Path) -> str | None:
        """The relative path by which the copy's study file names a file, if that is copied."""
        place = self.places.get(original)
        return None if place is None else os.path.relpath("/" / place, "/" / self.study_folder)

    def free_place(self, name: str) -> Path:
        """A place beside the study file for one more file, with underscores if `name` is taken."""
        place = self.study_folder / name
        while place in self.places.values():
            place = place.with_stem(f"{place.stem}_")
        return place

    def _as_named(self, path: Path) -> Path:
        """An absolute path, which goes through any link that the study's folder is named by."""
        path = Path(os.path.abspath(path))
        if path.is_relative_to(self._real_study_folder):
            return self._study_folder / path.relative_to(self._real_study_folder)
        return path


def _is_run_by_its_path(file: SourceFile) -> bool:
    is_python_script = file.is_script and file.path.suffix == ".py"
    return is_python_script and not file.is_run_as_a_module
