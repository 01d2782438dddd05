"""A value as a program's argument, in each style of `arguments`."""

import ast
import json
import re
import warnings
from decimal import Decimal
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
