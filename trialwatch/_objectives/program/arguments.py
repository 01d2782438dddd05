"""A value as a program's argument, in each style of `arguments`."""

import ast
import json
import os
import re
import shlex
import shutil
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

_HYDRA_WORD = re.compile(r"(?!(true|false|null|nan|inf)$)[a-z_/][\w./-]*", re.I | re.A)


def as_word(value: Any) -> str:
    if isinstance(value, (list, tuple, dict)):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def as_arguments(name: str, value: Any, style: str) -> list[str]:
    """The words that pass a parameter by its name."""
    if style == "hydra":
        return [f"{name}={for_hydra(value)}"]
    if style == "python":
        return [f"--{name}={for_python(value)}"]
    if value is None:
        return []
    if style == "spaced" and isinstance(value, (list, tuple)):
        return [f"--{name}", *map(apart, value)]
    if style == "spaced" and not (isinstance(value, str) and value.startswith("-")):
        return [f"--{name}", apart(value)]
    return [f"--{name}={as_word(value)}"]


def as_own_words(value: Any, style: str) -> list[str]:
    """The words that stand for a placeholder which is a word by itself."""
    if style == "spaced" and isinstance(value, (list, tuple)):
        return list(map(apart, value))
    if style == "python" and type(value) is not float:
        return [for_python(value)]
    return [apart(value)]


def for_python(value: Any) -> str:
    """Its literal. Text stays bare, unless it would be taken for another literal."""
    if not isinstance(value, str):
        return repr(value) if isinstance(value, (list, tuple, dict)) else str(value)
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return repr(value) if re.search(r"[\[\](){},#]", value) else value
    return repr(value)


def apart(value: Any) -> str:
    """As a word of its own, where argparse would take -1e-05 for an option."""
    if type(value) is float and value < 0 and "e" in repr(value):
        return f"{Decimal(repr(value)):f}" + ".0" * (value < -1)
    return as_word(value)


def for_hydra(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, (int, float)):
        return repr(value)
    if isinstance(value, (list, tuple)):
        return f"[{','.join(map(for_hydra, value))}]"
    if isinstance(value, dict):
        names = [re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", str(key)) for key in value]
        pairs = zip(names, map(for_hydra, value.values()), strict=True)
        return f"{{{','.join(map(':'.join, pairs))}}}"
    if _HYDRA_WORD.fullmatch(text := str(value)):
        return text
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # or OmegaConf would interpolate it
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + (m[2] and r"\'"), text) + "'"


# `{name}` in a command's words, in a constant and in a pattern. `{{` and `}}` are braces.

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


def names_in(word: str) -> list[str]:
    return [match[1] for match in PLACEHOLDER.finditer(word) if match[1] is not None]


def filled(word: str, text_of: Callable[[str], str]) -> str:
    return PLACEHOLDER.sub(
        lambda match: match[0][0] if match[1] is None else text_of(match[1]), word
    )


# Finds the Python script in a command, behind its interpreter or a launcher such as torchrun.

_PYTHON = re.compile(r"python[\d.]*")
_TAKES_A_VALUE = ("-W", "-X")  # of Python's own options
_WRAPPERS = (
    "env",
    "stdbuf",
    "nice",
    "nohup",
    "taskset",
    "time",
    "timeout",
    "srun",
)  # of any program
_LAUNCHERS = ("torchrun", "deepspeed", "accelerate")
_LAUNCHER_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
}


@dataclass(frozen=True)
class Script:
    position: int  # of the word that names it; its own arguments follow
    interpreter: str
    is_module: bool = False
    launcher: str | None = None
    file: str | None = None  # where the word is a program on the PATH
    environment: dict[str, str] = field(default_factory=dict)  # that `env` sets


def script_in(words: list[str], folder: Path, path: str) -> Script | None:
    """None if the command runs no Python script that can be found."""
    start, environment = 0, {}
    if os.path.basename(words[0]) in _WRAPPERS:
        start = next((at for at, word in enumerate(words) if _runs_python(word)), 0)
        environment = dict(w.split("=", 1) for w in words[:start] if re.match(r"\w+=", w))
    name = os.path.basename(words[start])
    if name in _LAUNCHERS:
        return _behind_a_launcher(words, start + 1, name, environment)
    if not _PYTHON.fullmatch(name):
        return _executable(words[0], folder, path)
    interpreter = sys.executable if words[:1] == ["python"] else words[start]
    for at in range(start + 1, len(words)):
        word, before = words[at], words[at - 1]
        if before == "-m" and word in _LAUNCHER_MODULES:
            return _behind_a_launcher(words, at + 1, _LAUNCHER_MODULES[word], environment)
        if before == "-c":
            return None
        if not word.startswith("-") and before not in _TAKES_A_VALUE:
            return Script(at, interpreter, before == "-m", environment=environment)
    return None


def with_its_arguments_apart(words: list[str], script: Script | None) -> list[str]:
    """With `--` before the script, or torchrun would take `--r=8` for an option of its own."""
    if script is None or script.launcher not in ("torchrun", "deepspeed"):
        return words
    if "--" in words[: script.position]:
        return words
    return [*words[: script.position], "--", *words[script.position :]]


def _runs_python(word: str) -> bool:
    name = os.path.basename(word)
    return name in _LAUNCHERS or _PYTHON.fullmatch(name) is not None


def _behind_a_launcher(
    words: list[str], start: int, launcher: str, environment: dict[str, str]
) -> Script | None:
    for at in range(start, len(words)):
        word = words[at]
        is_module = words[at - 1] in ("-m", "--module")
        if not word.startswith("-") and (is_module or word.endswith(".py")):
            return Script(at, sys.executable, is_module, launcher, environment=environment)
    return None


def _executable(program: str, folder: Path, path: str) -> Script | None:
    """A script that names Python in its first line, as those that pip installs do."""
    file = shutil.which(os.fspath(folder / program) if "/" in program else program, path=path)
    if file is None or not os.access(file, os.R_OK):
        return None
    with open(file, "rb") as opened:
        first_line = opened.readline(500).decode(errors="replace")
    words = shlex.split(first_line[2:]) if re.match(r"#![^'\"\\]*$", first_line) else []
    interpreter = next((w for w in words if _PYTHON.fullmatch(os.path.basename(w))), None)
    return Script(0, interpreter, file=file) if interpreter else None
