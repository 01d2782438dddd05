"""The settings of a kept study file, as plain data.

They are the launch's, with its overrides. Three kinds have to differ:

- `name`, `output`, `storage` and `warm_start` must lead to the same studies from the copy's folder.
- A path of a source file must lead to that file's copy.
- A study file holds no objects. One that Python gave becomes a reference: into the script that
  defines it, or else into a module that `ObjectSource` writes.
"""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trialwatch._config.document import COMMAND_KEYS, parse_yaml
from trialwatch._config.settings import Component
from trialwatch._config.study_file import StudyFile
from trialwatch._core.libraries import is_library
from trialwatch._core.serialization import as_stored
from trialwatch._study.copying.definitions import is_the_same_when_imported
from trialwatch._study.copying.layout import Layout
from trialwatch._study.copying.object_source import ObjectSource

CODE_MODULE = "study_code"  # the module that `ObjectSource` writes
DATA_MODULE = "study_data"  # the one that its reader writes, if there is data

_SEARCH_COMPONENTS = ("sampler", "pruner", "cluster")


class StudyData:
    """Turns a study's objects into references. `for_copy` then gives the settings."""

    def __init__(self, study: StudyFile) -> None:
        self.module: ObjectSource | None = None  # if any object has needed it
        self.remarks: list[str] = []  # on what could not be kept
        self.is_exact = True  # whether the copy trains as the study does, given the data
        self._study = study
        self._data = dict(study.document.data)
        self._forget_change_override()
        self._refer_to_objective_and_space()
        for key in _SEARCH_COMPONENTS:
            if not _is_plain(self._data.get(key)):
                self._data[key] = self._search_component(key, getattr(study.settings, key))
        if not _is_plain(self._data.get("observers")):
            self._data["observers"] = list(map(self._observer, study.settings.observers))
        if self.module and not self.module.is_exact:
            self.is_exact = False
            self.remarks.append(f"In {CODE_MODULE}.py, one name stands for two of the objects.")

    def for_copy(self, layout: Layout, copy: Path) -> dict[str, Any]:
        """The settings for a study file in a copy that has this layout and this folder."""
        study = self._study
        settings = study.settings
        folder = copy / layout.study_folder
        data = {key: _as_plain(value) for key, value in self._data.items()}
        for key in ("objective", "observers", *_SEARCH_COMPONENTS):
            if key in data:
                data[key] = self._with_paths_of_copies(data[key], layout)
        for key in COMMAND_KEYS:
            words = getattr(settings, key) or []
            moved = [_with_relative_path(word, layout) for word in words]
            if moved != words:
                data[key] = moved
        if settings.config:
            data["config"] = self._path_of_copy(settings.config, layout)

        data["name"] = study.name
        data["output"] = os.path.relpath(study.output, folder)
        if settings.storage and isinstance(study.location, Path):
            data["storage"] = os.path.relpath(study.location, folder)
        earlier = [os.path.relpath(study.source_path(path), folder) for path in settings.warm_start]
        if earlier:
            data["warm_start"] = earlier
        return data

    def _forget_change_override(self) -> None:
        """Leave out a `changed=…` of this launch, which answered about one edit only."""
        document = self._study.document
        self._data.pop("changed", None)
        if document.text is not None:
            written = parse_yaml(document.text, document.source).data
            if "changed" in written:
                self._data["changed"] = written["changed"]

    # Objects

    def _refer_to_objective_and_space(self) -> None:
        objective = self._study.settings.objective
        space = self._in_long_form(self._data.get("space") or {})
        if space:
            self._data["space"] = space
        if objective is None:  # a program gets each value as text
            return
        if not _is_plain(space) and (name := self._objective_with_space(objective, space)):
            self._data["objective"] = f"{CODE_MODULE}.py:{name}"
            del self._data["space"]
            self.remarks.append(f"The space holds objects, so it is in {CODE_MODULE}.py.")
            return
        self._data["objective"] = self._reference_to(objective, "objective")
        if not _is_plain(space, allows_tuples=True):
            self.is_exact = False
            self.remarks.append("The space held objects, of which only the text is kept.")

    def _in_long_form(self, space: Mapping[Any, Any]) -> dict[Any, Any]:
        """A space with plain entries in place of Optuna's distributions, arrays and the like."""
        entries = dict(space)
        for name, entry in space.items():
            parameter = self._study.space.parameters.get(name)
            if parameter and not _is_plain(entry) and name not in self._study.space.conditions:
                written = parameter.written()
                if _is_plain(written) or not isinstance(entry, (list, dict)):
                    entries[name] = written
        return entries

    def _objective_with_space(self, objective: Any, space: Mapping[str, Any]) -> str | None:
        """The name in our module of the objective with a space of objects, if that can be had."""
        if type(objective).__name__ == "Watched":  # it cannot be watched again
            return None
        module = ObjectSource()
        if isinstance(objective, str):
            where, _, attribute = (part.strip() for part in objective.rpartition(":"))
            imported = Path(where).stem if where.endswith(".py") else where
            name = module.imported_name(imported, attribute)
        else:
            name = module.name_for(objective, "function")
        name_with_space = module.name_with_space(name, space)
        if name_with_space:
            self.module = module
        return name_with_space

    def _reference_to(self, thing: Any, name_if_it_has_none: str) -> str:
        """A text by which a study file names an object."""
        if isinstance(thing, str):
            return thing
        if reference := _reference_into_its_file(thing):
            return reference
        self.module = self.module or ObjectSource()
        return f"{CODE_MODULE}.py:{self.module.name_for(thing, name_if_it_has_none)}"

    def _observer(self, observer: Component) -> Any:
        if not _is_plain(observer.options, allows_tuples=True):
            self.remarks.append("Of an observer's options that are objects, only the text is kept.")
        return _with_options(self._reference_to(observer.name, "observer"), observer.options)

    def _search_component(self, key: str, component: Component) -> Any:
        """A sampler, a pruner or a cluster. An instance becomes its class, as no rerun needs it."""
        thing = component.name
        if not isinstance(thing, str) and not hasattr(thing, "__name__"):
            thing = type(thing)
            self.remarks.append(f"The {key} was given as an object, whose options are not kept.")
        return _with_options(self._reference_to(thing, key), component.options)

    # Paths

    def _with_paths_of_copies(self, value: Any, layout: Layout) -> Any:
        """A setting in which each `file.py:name` names the file's copy."""
        if isinstance(value, dict):
            return {key: self._with_paths_of_copies(item, layout) for key, item in value.items()}
        if isinstance(value, list):
            return [self._with_paths_of_copies(item, layout) for item in value]
        file = value.rpartition(":")[0].strip() if isinstance(value, str) else ""
        if not file.endswith(".py") or (self.module and file == f"{CODE_MODULE}.py"):
            return value
        return value.replace(file, self._path_of_copy(file, layout), 1)

    def _path_of_copy(self, written: str, layout: Layout) -> str:
        moved = layout.from_study_folder(self._study.source_path(written))
        return written if moved in (None, os.path.normpath(written)) else str(moved)


def _reference_into_its_file(thing: Any) -> str | None:
    """`package.module:name` or `file.py:name`, if importing that gives the same object."""
    module = sys.modules.get(getattr(thing, "__module__", None) or "")
    file = getattr(module, "__file__", None)
    if module is None or not file or not os.path.isfile(file):
        return None
    names = [name for name, value in vars(module).items() if value is thing]
    if not names:
        return None
    own_name = getattr(thing, "__name__", "")
    name = own_name if own_name in names else names[0]
    is_script = module.__name__ == "__main__"
    if not is_script and (module.__package__ or is_library(file)):
        return f"{module.__name__}:{name}"
    if not file.endswith(".py") or (
        is_script and not is_the_same_when_imported(vars(module), name)
    ):
        return None
    return f"{os.path.realpath(file)}:{name}"


def _with_options(reference: str, options: Mapping[str, Any]) -> Any:
    return {"name": reference, **options} if options else reference


def _with_relative_path(word: str, layout: Layout) -> str:
    """A command's word. If it names a copied file by an absolute path, it names the copy."""
    option, equals_sign, value = word.rpartition("=")
    moved = layout.from_study_folder(Path(value)) if os.path.isabs(value) else None
    return word if moved is None else f"{option}{equals_sign}./{moved}"


def _is_plain(value: Any, allows_tuples: bool = False) -> bool:
    """Whether YAML gives a value back as it is."""
    if type(value) is dict:
        return all(_is_plain(part, allows_tuples) for part in (*value, *value.values()))
    if type(value) is list or (allows_tuples and type(value) is tuple):
        return all(_is_plain(item, allows_tuples) for item in value)
    return value is None or type(value) in (bool, int, float, str)


def _as_plain(value: Any) -> Any:
    """The nearest plain data. An object becomes the text by which it is stored."""
    if isinstance(value, Mapping):
        return {key if _is_plain(key) else str(key): _as_plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_as_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if _is_plain(value) else as_stored(value)
