"""What a study's code is today: a digest of each file, function and value that trains it."""

import inspect
import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trialwatch._config.parameters import Range, values_of
from trialwatch._config.study_file import StudyFile
from trialwatch._study.code.local_files import LocalFiles
from trialwatch._study.code.objects import Referents
from trialwatch._study.code.source_file import SourceFile
from trialwatch._study.code.syntax import digest_of

OBJECTIVE = "the objective"  # the label of its function's name


@dataclass(frozen=True)
class Fingerprint:
    digests: dict[str, str]  # by a file's name, or a label such as "the function train"
    entry: str | None  # the digest of the objective's own file
    ranges: str  # a digest of the ranges that the code gives to suggest_*
    files: tuple[SourceFile, ...]


def fingerprint(study: StudyFile) -> Fingerprint:
    """Read the study's code. Nothing of it is imported."""
    settings = study.settings
    values = list(_parameter_values(study))
    texts = [value for value in values if isinstance(value, str)]
    folders = [study.folder] if settings.command else [study.folder, Path.cwd()]
    files = LocalFiles(study.folder, folders, texts)
    referents = Referents(files, study.folder)
    digests, entry = {}, None
    if settings.command:
        _add_command(study, files)
    else:
        entry = _add_named(settings.objective, "objective", study, files, referents)
        digests[OBJECTIVE] = _function_name(settings.objective)
    for observer in settings.observers:
        named = observer.name
        kind = named if isinstance(named, (str, type)) else type(named)
        _add_named(kind, "", study, files, referents)
    files.add_named_in(_as_options(study))
    for value in filter(callable, values):
        referents.add(value)
    digests |= referents.digests()
    gathered = files.gathered()
    return Fingerprint(
        digests | {file.name: file.digest for file in gathered},
        next((file.digest for file in gathered if file.path == entry), None),
        digest_of(repr([files.ranges, referents.ranges])),
        tuple(gathered),
    )


def _add_command(study: StudyFile, files: LocalFiles) -> None:
    words = study.settings.command
    if "/" in words[0] and not os.path.isabs(words[0]):  # a script, whatever its name ends in
        script = study.source_path(words[0])
        if _starts_with(script, rb"#!.*python"):
            files.add_python(script, is_script=True)
        elif _starts_with(script, rb"#!"):
            files.add_config(script)
    elif program := shutil.which(words[0], path=_search_path()):
        for module in _imports_of_entry_point(Path(program)):
            files.add_module(module)
    files.add_named_in([part for word in words for part in word.split()])  # as after `sh -c`
    files.add_named_in(words)
    if study.settings.config:
        files.add_config(study.source_path(study.settings.config))


def _search_path() -> str:
    return os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])


def _starts_with(path: Path, pattern: bytes) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return re.match(pattern, file.readline(500)) is not None


def _imports_of_entry_point(program: Path) -> list[str]:
    """A program that pip has installed only imports its module, which may be a local one."""
    if not _starts_with(program, rb"#!.*python"):
        return []
    return re.findall(r"^from ([\w.]+) import", program.read_text(errors="replace"), re.MULTILINE)


def _add_named(
    named: Any, label: str, study: StudyFile, files: LocalFiles, referents: Referents
) -> Path | None:
    """Add an object, or what `file.py:name` or `module:name` names. Return the file it is in."""
    if not isinstance(named, str):
        referents.add(named, label)
        code = getattr(_unwrapped(named), "__code__", None)
        return Path(code.co_filename).resolve() if code else None
    where = named.rpartition(":")[0].strip()
    if not where.endswith(".py"):
        return files.add_module(where)
    path = study.source_path(where)
    files.add_python(path, is_script=False)
    return path


def _function_name(objective: Any) -> str:
    if isinstance(objective, str):
        return re.split("[:.]", objective)[-1].strip()
    function = _unwrapped(objective)
    return str(getattr(function, "__name__", type(function).__name__))


def _unwrapped(function: Any) -> Any:
    return inspect.unwrap(getattr(function, "func", function))


def _parameter_values(study: StudyFile) -> Iterator[Any]:
    for parameter in study.space.parameters.values():
        if not isinstance(parameter, Range):
            yield from values_of(parameter)


def _as_options(study: StudyFile) -> list[str]:
    """The parameters that are text, as `name=value`. One may name a config file or a class."""
    return [
        f"{name}={value}"
        for name, parameter in study.space.parameters.items()
        if not isinstance(parameter, Range)
        for value in values_of(parameter)
        if isinstance(value, str)
    ]
