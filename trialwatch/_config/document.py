"""A study's settings as plain data, with the place that each came from."""

import copy
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.resolver import VersionedResolver

from trialwatch._core.errors import InputError
from trialwatch._core.text import did_you_mean, printable

Keys = tuple[Any, ...]


@dataclass
class Document:
    data: Any
    source: str
    places: dict[Keys, str] = field(default_factory=dict)  # such as "study.yaml:12"

    def refuse(self, keys: Keys, message: str) -> NoReturn:
        raise InputError(self.describe(keys, message))

    def describe(self, keys: Keys, message: str) -> str:
        known = (keys[:length] for length in range(len(keys), -1, -1))
        place = next((self.places[path] for path in known if path in self.places), self.source)
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
        parts = (place, path.removeprefix("."), message.strip())
        return printable(": ".join(part for part in parts if part))

    def is_overridden(self, keys: Keys) -> bool:
        """Whether an override has set it, a part of it, or what it is in."""
        inside = [at for path, at in self.places.items() if path[: len(keys)] == keys]
        return any(at.startswith("the override") for at in [self.describe(keys, ""), *inside])

    def override(self, dotted: str, value: Any, place: str) -> None:
        """Set `space.lr.high`, say. What the path goes through is copied, as aliases share it."""
        keys: Keys = ()
        parts = dotted.split(".")
        node = self.data = dict(self.data)
        while True:
            key = _next_key(node, parts, place)
            keys += (key,)
            if not parts:
                break
            child = node[key] if isinstance(node, list) else node.get(key)
            if len(keys) == 1 and key in ("sampler", "pruner", "cluster"):
                child = child or (None if key == "cluster" else "auto")
                child = {"name": child} if isinstance(child, str) else child
            if not isinstance(child, (Mapping, list, type(None))):
                path = ".".join(map(str, keys))
                raise InputError(f"{place}: {path} is a single value, so it has no '{parts[0]}'.")
            self.places.setdefault(keys, place)
            node[key] = dict(child or {}) if not isinstance(child, list) else copy.copy(child)
            node = node[key]
        node[key] = value
        self.places = {path: at for path, at in self.places.items() if path[: len(keys)] != keys}
        self.places[keys] = place


def _next_key(node: Any, parts: list[str], place: str) -> Any:
    """Take the next key off `parts`. One that is already there may have dots of its own."""
    if isinstance(node, list):
        if not parts[0].isdecimal() or int(parts[0]) >= len(node):
            raise InputError(f"{place}: '{parts[0]}' is not a position in a list of {len(node)}.")
        return int(parts.pop(0))
    length = next((n for n in range(len(parts), 1, -1) if ".".join(parts[:n]) in node), 1)
    key = ".".join(parts[:length])
    del parts[:length]
    return key


# Reads YAML 1.2 into plain data, with line numbers and within limits. It builds no objects.

MOST_BYTES = 256 * 1024
MOST_DEPTH = 32
MOST_VALUES = 50_000  # with every alias written out
MOST_CHARACTERS = 4_000_000  # likewise
COMMAND_KEYS = ("command", "resume")  # the keys that hold a command line

_TOO_DEEP = f"this is nested more than {MOST_DEPTH} levels deep."
_CORE = "tag:yaml.org,2002:"
_PLAIN = ("str", "int", "float", "bool", "null", "seq", "map", "merge")


def read_yaml_file(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except FileNotFoundError:
        beside = [p.name for p in path.parent.glob("*") if p.suffix in (".yaml", ".yml", ".json")]
        hint = did_you_mean(path.name, beside)
        raise InputError(f"{path}: there is no such file. {hint}".rstrip()) from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(raw) > MOST_BYTES:
        raise InputError(f"{path}: a study file may have at most {MOST_BYTES // 1024} KiB.")
    try:
        text = raw.decode(json.detect_encoding(raw))  # YAML 1.2 has JSON's encodings
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save it as UTF-8.") from None
    return parse_yaml(re.sub(r"\r\n?", "\n", text), str(path))


def parse_yaml(text: str, source: str, numbered: bool = True) -> Document:
    yaml, survey = YAML(typ="safe", pure=True), _Survey(source, numbered)
    yaml.Resolver, yaml.max_depth = _Resolver, MOST_DEPTH + 1
    try:
        with warnings.catch_warnings(action="ignore"):
            root, *others = list(yaml.compose_all(text)) or [None]
            for other in [other for other in others if other.value != ""]:
                survey.refuse(other.start_mark.line, "a study file holds one YAML document.")
            if root is None:
                return Document(None, source)
            survey.visit(root, (), root)
            return Document(yaml.constructor.construct_document(root), source, survey.places)
    except MaxDepthExceededError as error:
        survey.refuse(error.problem_mark.line, _TOO_DEEP)
    except InputError:
        raise
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
        problem = getattr(error, "problem", None) or "it has a character that YAML does not allow"
        if (context := getattr(error, "context_mark", None)) and context.line != line:
            problem += f" ({getattr(error, 'context', '')} that starts on line {context.line + 1})"
        hint = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        if "\xa0" in "".join(text.split("\n")[max(0, line - 1) : line + 1]):
            hint = " There is a no-break space on or just above this line: type a plain one."
        survey.refuse(line, f"this is not valid YAML: {problem}.{hint}")
    except (ValueError, LookupError, AssertionError, OverflowError) as error:  # odd escapes or tags
        survey.refuse(survey.line or yaml.reader.line, f"this is not valid YAML: {error}.")


class _Resolver(VersionedResolver):
    """YAML 1.2's core schema, whatever the file's %YAML says: it has no dates, `=` or 0b11."""

    processing_version = (1, 2)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        extra = str(tag).endswith(("timestamp", "value")) or re.match("[-+]?0b", value or "")
        return self.DEFAULT_SCALAR_TAG if extra else tag


class _Survey:
    """Notes each value's line, and holds the file to its limits before anything is built."""

    def __init__(self, source: str, numbered: bool) -> None:
        self._source, self._numbered = source, numbered
        self.places: dict[Keys, str] = {}
        self._inside: list[Node] = []
        self._values = self._characters = self.line = 0

    def refuse(self, line: int, message: str) -> NoReturn:
        raise InputError(printable(f"{self._place(line)}: {message}")) from None

    def visit(self, node: Any, keys: Keys, written_at: Any) -> None:
        self.line = written_at.start_mark.line
        self.places[keys] = self._place(self.line)
        self._check(node, len(keys))
        if len(keys) == 2 and keys[0] in COMMAND_KEYS and isinstance(node, ScalarNode):
            node.tag = f"{_CORE}str"  # 1.10 and 007 stay as they are written
        self._inside.append(node)
        if isinstance(node, MappingNode):
            self._visit_mapping(node, keys)
        for position, item in enumerate(node.value) if node.id == "sequence" else ():
            self.visit(item, (*keys, position), item)
        self._inside.pop()

    def _visit_mapping(self, node: Any, keys: Keys) -> None:
        lines: dict[tuple[Any, str], int] = {}
        for key, value in node.value:
            line = self.line = key.start_mark.line
            if not isinstance(key, ScalarNode):
                self.refuse(line, "a key must be a plain name, not a list or a mapping.")
            self._check(key, len(keys))
            if first := lines.get((key.tag, key.value)):
                self.refuse(
                    line, f"'{key.value}' is given twice (first on line {first}). Keep one."
                )
            lines[key.tag, key.value] = line + 1
            self.visit(value, (*keys, key.value), key)

    def _check(self, node: Any, depth: int) -> None:
        if isinstance(node, ScalarNode):  # JSON writes a character beyond 16 bits as two escapes
            node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            self._characters += len(node.value)
        self._values += 1
        if (tag := str(node.tag).removeprefix(_CORE)) not in _PLAIN:
            self.refuse(self.line, f"the tag '{tag}' is not allowed: a study file is plain data.")
        if node in self._inside:
            self.refuse(self.line, f"*{node.anchor} names no anchor that ends before it.")
        if depth > MOST_DEPTH:
            self.refuse(self.line, _TOO_DEEP)
        if self._values > MOST_VALUES or self._characters > MOST_CHARACTERS:
            self.refuse(
                self.line,
                f"with its aliases written out, the file is over the limit of {MOST_VALUES:,} "
                f"values and {MOST_CHARACTERS:,} characters.",
            )

    def _place(self, line: int) -> str:
        return f"{self._source}:{line + 1}" if self._numbered else self._source
