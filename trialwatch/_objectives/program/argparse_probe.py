"""Asks a script what its parser makes of some command lines, once for each version of its code."""

import fcntl
import hashlib
import json
import os
import re
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from trialwatch._config import packing
from trialwatch._core.masking import masked
from trialwatch._core.process_tree import ProcessTree
from trialwatch._objectives.program import argparse_probe_script
from trialwatch._objectives.program.arguments import Script
from trialwatch._objectives.program.command_line import CommandLine, TrialIdentity, last_word

TIME_LIMIT = 120.0  # seconds, for a script's imports from a slow disk
KEEP_A_FAILURE = 600.0  # seconds: long enough for the launch's other workers

_CALLS_A_PARSER = re.compile(
    rb"\bparse_(known_|intermixed_)?args|tyro\.cli\(|from tyro import|CLI\(|auto_cli\("
)
_RUN_BY_ITSELF = re.compile(rb"^if __name__ == .__main__.:.*", re.MULTILINE | re.DOTALL)
_ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


@dataclass(frozen=True)
class Parsed:
    """What the parser made of one command line."""

    values: dict[str, Any]  # by their dotted names
    left: list[str]  # the words that it did not know, and did not refuse
    error: str


@dataclass(frozen=True)
class Answer:
    problem: str = ""  # why the script could not be asked
    options: dict[str, dict[str, Any]] = field(default_factory=dict)  # each one's dest and is_flag
    results: list[Parsed] = field(default_factory=list)
    was_hindered: bool = False  # the parser tried what is not allowed, so its errors prove nothing

    @property
    def flags(self) -> frozenset[str] | None:
        """The options that take no value, if the parser has listed its options."""
        flags = frozenset(option for option, about in self.options.items() if about["is_flag"])
        return flags if self.options else None


def ask(line: CommandLine, lines_for: Callable[[TrialIdentity], list[list[str]]]) -> Answer:
    """`lines_for` gives the whole commands to try, for a trial in a scratch folder."""
    script = line.script
    if script is None or "{" in line.script_word:
        return Answer("no Python script was found in the command")
    with tempfile.TemporaryDirectory(prefix="trialwatch-") as name:
        scratch = Path(name)
        trial = TrialIdentity(scratch / "trial", 0, "0000-00000000")
        commands = lines_for(trial)
        target = script.file or line.script_word
        lines = list(map(line.arguments_of_the_script, commands))
        question = {"script": target, "is_module": script.is_module, "lines": lines}
        asked = [script.interpreter, script.environment, line.folder, line.config_path, question]
        with _kept(json.dumps(asked, default=str).replace(name, "")) as kept:
            if "answer" not in kept:
                trial.directory.mkdir()
                line.write_config(line.first_point(), trial)
                found = _run(script, question | {"scratch": name}, line, trial)
                files = [*found.pop("files", []), line.folder / target, line.config_path]
                kept["files"] = _versions([str(file) for file in files if file], scratch)
                kept["answer"] = masked(_only_what_is_tried(found, line))
            answer = kept["answer"]
    results = [Parsed(**result) for result in answer.get("results", ())]
    return Answer(
        answer["problem"], answer.get("options", {}), results, answer.get("was_hindered", False)
    )


def _only_what_is_tried(answer: dict[str, Any], line: CommandLine) -> dict[str, Any]:
    """Without the script's other values, which may be secrets that it has read from a file."""
    parsed = [result["values"] for result in answer.get("results", ()) if not result["error"]]
    options = [option for name in line.passed for option in line.options_before(name)]
    dests = [about["dest"] for name, about in answer.get("options", {}).items() if name in options]
    names = {last_word(name) for name in (*line.passed, *options, *dests)}
    varying = {key for values in parsed for key in values if values[key] != parsed[0].get(key)}
    for values in parsed:
        for key in [key for key in values if key not in varying and last_word(key) not in names]:
            del values[key]
    return answer


def _run(
    script: Script, question: dict[str, Any], line: CommandLine, trial: TrialIdentity
) -> dict[str, Any]:
    paths = script.environment.get("PYTHONPATH", "").split(os.pathsep)
    folders = [line.folder / path for path in ("", *paths)]
    main = _files_of(script, question["script"], folders)
    files = packing.with_local_imports(main, [*(file.parent for file in main[:1]), *folders])
    # What a helper does when it is run by itself is not done here.
    texts = [text if f in main else _RUN_BY_ITSELF.sub(b"", text) for f, text in files.items()]
    if not any(map(_CALLS_A_PARSER.search, texts)):
        problem = "it does not parse with argparse, jsonargparse or tyro"
        return {"problem": problem, "files": list(map(str, files))}
    scratch = trial.directory.parent
    (scratch / "question.json").write_text(json.dumps(question))
    environment = line.environment(trial) | script.environment | {"TMPDIR": str(scratch)}
    environment |= dict.fromkeys(argparse_probe_script.GPU_VARIABLES, "")
    environment |= _ONE_RANK if script.launcher else {}
    words = [
        script.interpreter,
        "-B",
        argparse_probe_script.__file__,
        str(scratch / "question.json"),
    ]
    tree, started = ProcessTree(), []
    try:
        process = subprocess.Popen(
            words,
            cwd=line.folder,
            env=environment | tree.mark,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=tree.group,
        )
        started.append(process)
        process.wait(TIME_LIMIT)
        answer: dict[str, Any] = json.loads((scratch / "answer.json").read_text())
        return answer | {"files": [*answer["files"], *map(str, files)]}
    except subprocess.TimeoutExpired:
        return {"problem": f"it had not reached its parse after {TIME_LIMIT:g} seconds"}
    except (OSError, ValueError):
        return {"problem": "it ended before its parse"}
    finally:
        tree.kill(started)


def _files_of(script: Script, target: str, folders: list[Path]) -> list[Path]:
    """The script's own file; for one that pip has installed, its module's too."""
    files = _files_of_module(target, folders) if script.is_module else [folders[0] / target]
    if script.file:
        text = Path(script.file).read_text(errors="replace")
        for module in re.findall(r"^from ([\w.]+) import", text, re.MULTILINE):
            files += _files_of_module(module, folders)
    return files


def _files_of_module(name: str, folders: list[Path]) -> list[Path]:
    """Found without importing its packages."""
    top, *inner = name.split(".")
    spec = PathFinder.find_spec(top, list(map(str, folders))) or PathFinder.find_spec(top)
    if spec is None or not spec.submodule_search_locations:
        return [Path(spec.origin)] if spec and spec.origin else []
    path = Path(next(iter(spec.submodule_search_locations)), *inner)
    return [path.with_suffix(".py"), path / "__main__.py", path / "__init__.py"]


def _versions(files: list[str], scratch: Path) -> dict[str, list[int] | None]:
    """Of each file that the script has read. The packages' folder stands for all that is in it."""
    installed = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
    passing = (*installed, str(scratch), "/proc/", "/sys/", "/dev/")
    own = [_source_of(file) for file in files if not file.startswith(passing)]
    return {path: _version(path) for path in [*own, *installed, argparse_probe_script.__file__]}


def _source_of(file: str) -> str:
    """Python reads only the compiled copy of a module that has not changed."""
    return re.sub(r"__pycache__/([^/.]+)\.[^/]+\.pyc$", r"\1.py", file)


def _version(path: str) -> list[int] | None:
    with suppress(OSError):
        status = os.stat(path)
        return [status.st_mtime_ns, status.st_size]
    return None


@contextmanager
def _kept(question: str) -> Iterator[dict[str, Any]]:
    """The user's cache entry for a question. It is locked, so that other workers wait for it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trialwatch")
    path = cache / f"{hashlib.sha256(question.encode()).hexdigest()[:32]}.json"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError:  # with no home to write to, each worker asks for itself
        yield {}
        return
    with open(descriptor, "r+", encoding="utf-8") as file:
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(file, fcntl.LOCK_EX)
        entry = _still_true(file.read())
        is_new = not entry
        yield entry
        if is_new:
            with suppress(OSError):
                file.seek(0)
                file.truncate()
                json.dump(entry | {"asked": time.time()}, file)
                file.flush()


def _still_true(text: str) -> dict[str, Any]:
    with suppress(ValueError, KeyError, TypeError):
        entry: dict[str, Any] = json.loads(text)
        has_expired = entry["answer"]["problem"] and time.time() > entry["asked"] + KEEP_A_FAILURE
        if not has_expired and all(_version(f) == then for f, then in entry["files"].items()):
            return entry
    return {}
