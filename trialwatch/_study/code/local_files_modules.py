"""Finds the files of a local module by its name, as an import would, but without importing it."""

import importlib.util
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trialwatch._core.libraries import is_library


def root_of(top: str, folders: Sequence[Path], unsure: Sequence[Path] = ()) -> Path | None:
    """The folder from which a top-level module is imported, or None if it is not a local one.

    `folders` come before the installed packages, and the `unsure` ones after them. As in Python, a
    folder with no `__init__.py` loses to an installed package: it may be the logs in `wandb/`.
    """
    if not top.isidentifier() or top == "trialwatch":
        return None
    for folder in folders:
        if _file_of(folder / top):
            return folder
    spec = None
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(top)
    if spec is not None and spec.origin is not None:
        file = Path(spec.origin)
        if not spec.has_location or is_library(file):
            return None
        return file.parents[1] if file.stem == "__init__" else file.parent
    places = [Path(place).parent for place in (spec and spec.submodule_search_locations) or ()]
    for folder in [*folders, *unsure, *places]:
        if not is_library(folder / top) and (_file_of(folder / top) or os.path.isdir(folder / top)):
            return folder
    return None


def files_of(module: str, root: Path) -> list[Path]:
    """The files that importing `a.b.c` runs. Its last parts may be names within a module."""
    parts = module.split(".")
    places = (root.joinpath(*parts[: depth + 1]) for depth in range(len(parts)))
    return [file for place in places if (file := _file_of(place))]


def _file_of(place: Path) -> Path | None:
    candidates = (place / "__init__.py", place.parent / f"{place.name}.py")
    return next((file for file in candidates if os.path.isfile(file)), None)
