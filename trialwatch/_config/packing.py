"""The user's source files, packed for hosts that lack them."""

import ast
import json
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from trialwatch._config.study_file import StudyFile

VARIABLE = "TRIALWATCH_SOURCES"
_SCRIPTS = (
    ".py",
    ".sh",
    ".bash",
    ".r",
    ".jl",
    ".pl",
    ".rb",
    ".js",
    ".yaml",
    ".yml",
    ".toml",
    ".gin",
)
LARGEST_NAMED_CONFIG = 256 * 1024  # bytes: a larger JSON file is data
_CONFIG_NAME = re.compile(r"(?<![\w./-])[\w.][\w./-]{0,200}\.(?:ya?ml|json)\b")
_HYDRA_FOLDERS = ("conf", "config", "configs")
_root = Path("/")  # in a worker: where the files are, each under its whole path


@dataclass
class Sources:
    files: dict[Path, bytes]
    folders: list[Path]  # those that imports start from
    cwd: Path

    def unpack(self, scratch: Path) -> dict[str, str]:
        """Return the environment that lets a worker `adopt` them."""
        in_place = all(f.is_file() and f.read_bytes() == text for f, text in self.files.items())
        for file, text in () if in_place else self.files.items():
            copy = scratch / file.relative_to("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(text)
        places = ["/" if in_place else scratch, self.cwd, *self.folders]
        return {VARIABLE: json.dumps(list(map(str, places)))}


def adopt() -> None:
    global _root
    if VARIABLE in os.environ:
        _root, cwd, *folders = map(Path, json.loads(os.environ.pop(VARIABLE)))
        sys.path[:0] = [str(here(folder)) for folder in folders]
        with suppress(OSError):
            os.chdir(cwd)


def here(path: Path) -> Path:
    """Where a source file or folder of the launching host is on this one."""
    copy = _root / path.relative_to("/")
    return copy if copy.exists() else path


def folder_here(path: Path) -> Path:
    """A folder from which relative paths lead to the files that travelled."""
    (copy := _root / path.relative_to("/")).mkdir(parents=True, exist_ok=True)
    return copy


def of_command(study: StudyFile) -> list[Path]:
    """The scripts and configs that it names. Other files may be data, or what it writes."""
    words, config = study.settings.command or [], study.settings.config
    named = [word.rpartition("=")[2] for word in words if word.lower().endswith(_SCRIPTS)]
    named += [word for word in words[:1] if "/" in word and not word.startswith("/")]
    for module in [after.replace(".", "/") for word, after in pairwise(words) if word == "-m"]:
        named += [f"{module}.py", f"{module}/__main__.py"]
    paths = map(study.source_path, [*named, *filter(None, [config])])
    return [path for path in paths if os.path.isfile(here(path))]


def pack(study: StudyFile) -> Sources:
    """The files that the study names, and the local modules that they import."""
    settings = study.settings
    folders, waiting = [study.folder, Path.cwd()], list[Path]()
    parts = [settings.sampler, settings.pruner, *settings.observers]
    for named in _within([settings.objective, *parts]):
        where = named.rpartition(":")[0].strip() if isinstance(named, str) else ""
        if where.endswith(".py"):
            waiting.append(file := study.source_path(where))
            folders.insert(0, file.parent)
        elif where:
            waiting += _local(where, folders)
        elif not isinstance(named, str) and (found := _home_of(named)):
            waiting.append(found[0])
            folders.insert(0, found[1])
    for file in of_command(study):
        waiting.append(file)
        if file.suffix == ".py":
            folders.insert(0, file.parent)
            waiting += [f for name in _HYDRA_FOLDERS for f in file.parent.glob(f"{name}/**/*.yaml")]
    return Sources(with_local_imports(waiting, folders), list(dict.fromkeys(folders)), Path.cwd())


def configs_named_by(study: StudyFile) -> dict[Path, bytes]:
    """Its `config` may inherit from another, which it names by a path from its own folder."""
    config = study.settings.config
    found: dict[Path, bytes] = {}
    waiting = [study.source_path(config)] if config else []
    while waiting:
        file = waiting.pop()
        if file in found or not os.path.isfile(file) or file.stat().st_size > LARGEST_NAMED_CONFIG:
            continue
        found[file] = file.read_bytes()
        names = _CONFIG_NAME.findall(found[file].decode(errors="replace"))
        waiting += [Path(os.path.realpath(file.parent / name)) for name in names]
    return found


def with_local_imports(start: list[Path], folders: list[Path]) -> dict[Path, bytes]:
    """The contents of these files, and of the modules that they import from those folders."""
    files: dict[Path, bytes] = {}
    waiting = list(start)
    while waiting:
        if (file := waiting.pop()) not in files and file.is_file():
            files[file] = file.read_bytes()
            for module in _imported(files[file]):
                waiting += _local(module, folders)
    return files


def _within(named: Any) -> Iterator[Any]:
    """Each name, and each option, which may name an object too."""
    if isinstance(named, (list, tuple, dict)):
        for inner in named.values() if isinstance(named, dict) else named:
            yield from _within(inner)
    else:
        yield named


def _home_of(thing: Any) -> tuple[Path, Path] | None:
    """The file that defines it, unless that is installed, and the folder it is imported from."""
    name = getattr(thing, "__module__", "")
    if not (file := getattr(sys.modules.get(name), "__file__", None)):
        return None
    path = Path(file).resolve()
    if name.startswith("trialwatch") or path.is_relative_to(sysconfig.get_path("purelib")):
        return None
    return path, path.parents[name.count(".") + (path.name == "__init__.py")]


def _local(module: str, folders: list[Path]) -> list[Path]:
    """A package travels whole, so its relative and dynamic imports work too."""
    top = module.partition(".")[0]
    for folder in folders if top not in ("", "trialwatch") else ():
        if (file := folder / f"{top}.py").is_file():
            return [file]
        if (folder / top).is_dir() and (package := list((folder / top).rglob("*.py"))):
            return package
    return []


def _imported(source: bytes) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # the worker reports it, with its line
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module
