"""Reads YAML 1.2 into plain data, with line numbers and within limits. It builds no objects."""

import codecs
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from trialwatch._config.document import Document, Keys
from trialwatch._errors import InputError
from trialwatch._text import did_you_mean, printable, without_passwords

MOST_BYTES = 256 * 1024
MOST_DEPTH = 32
MOST_VALUES = 50_000  # with every alias written out
MOST_CHARACTERS = 4_000_000  # likewise

_CORE = "tag:yaml.org,2002:"
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INT = re.compile(rf"[-+]?{_DIGITS}")
_RADIX = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(rf"[-+]?(?:\.{_DIGITS}|{_DIGITS}(?:\.(?:{_DIGITS})?)?)(?:[eE][-+]?[0-9]+)?")
_SPECIAL = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")


def read_file(path: Path) -> Document:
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
    return parse(_decode(raw, path), str(path))


def parse(text: str, source: str, numbered: bool = True) -> Document:
    builder = _Builder(text, source, numbered)
    try:
        with warnings.catch_warnings(action="ignore"):
            return builder.document()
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
        builder.refuse(line, f"this is not valid YAML: {problem}.{hint}")
    except (ValueError, AssertionError, OverflowError) as error:  # ruamel, on odd escapes and such
        builder.refuse(builder.line, f"this is not valid YAML: {error}.")


def _decode(raw: bytes, path: Path) -> str:
    encoding = "utf-8-sig"
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        return re.sub(r"\r\n?", "\n", raw.decode(encoding))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save it as UTF-8.") from None


class _Builder:
    def __init__(self, text: str, source: str, numbered: bool) -> None:
        self._events: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        self._source, self._numbered = source, numbered
        self._places: dict[Keys, str] = {}
        self._anchors: dict[str, tuple[Any, int, int, int]] = {}
        self._values = self._characters = self._deepest = self.line = 0

    def document(self) -> Document:
        data, found = None, False
        for event in self._events:
            if isinstance(event, events.NodeEvent):
                if found and getattr(event, "value", None) != "":
                    self.refuse(event.start_mark.line, "a study file holds one YAML document.")
                if not found:
                    self._places[()] = self._place(event.start_mark.line)
                    data, found = self._node(event, ()), True
        return Document(data, self._source, self._places)

    def refuse(self, line: int, message: str) -> NoReturn:
        text = printable(without_passwords(f"{self._place(line)}: {message}"))
        raise InputError(text) from None

    def _place(self, line: int) -> str:
        return f"{self._source}:{line + 1}" if self._numbered else self._source

    def _node(self, event: Any, keys: Keys) -> Any:
        self.line = event.start_mark.line
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                self.refuse(self.line, f"*{event.anchor} names no anchor that ends before it.")
            value, values, characters, depth = self._anchors[event.anchor]
            self._spend(values, characters, len(keys) + depth)
            return value
        before, deepest, self._deepest = (self._values, self._characters), self._deepest, 0
        self._spend(1, len(getattr(event, "value", "")), len(keys))
        tag = str(event.tag or "").removeprefix(_CORE)
        if tag not in ("", "!", "str", "int", "float", "bool", "null", "seq", "map"):
            self.refuse(self.line, f"the tag '{tag}' is not allowed: a study file is plain data.")
        if isinstance(event, events.ScalarEvent):
            value = self._scalar(event, tag)
        elif isinstance(event, events.SequenceStartEvent):
            value = self._sequence(keys)
        else:
            value = self._mapping(keys)
        if event.anchor:
            size = (self._values - before[0], self._characters - before[1])
            self._anchors[event.anchor] = (value, *size, self._deepest - len(keys))
        self._deepest = max(self._deepest, deepest)
        return value

    def _spend(self, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MOST_DEPTH:
            self.refuse(self.line, f"this is nested more than {MOST_DEPTH} levels deep.")
        if self._values > MOST_VALUES or self._characters > MOST_CHARACTERS:
            self.refuse(
                self.line,
                f"with its aliases written out, the file is over the limit of {MOST_VALUES:,} "
                f"values and {MOST_CHARACTERS:,} characters.",
            )

    def _scalar(self, event: Any, tag: str) -> Any:
        # JSON writes a character beyond 16 bits as two escapes.
        text = event.value.encode("utf-16", "surrogatepass").decode("utf-16")
        if tag in ("str", "!") or (event.style and not tag):
            return text
        value = _resolve(text)
        if tag == "float" and type(value) is int:
            return float(value)
        if tag and tag != ("null" if value is None else type(value).__name__):
            self.refuse(self.line, f"{text!r} is not a valid !!{tag}.")
        return value

    def _sequence(self, keys: Keys) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self._events), events.SequenceEndEvent):
            self._places[(*keys, len(items))] = self._place(event.start_mark.line)
            items.append(self._node(event, (*keys, len(items))))
        return items

    def _mapping(self, keys: Keys) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
        while not isinstance(event := next(self._events), events.MappingEndEvent):
            line, key = event.start_mark.line, self._node(event, (*keys, None))
            if isinstance(key, (list, dict)):
                self.refuse(line, "a key must be a plain name, not a list or a mapping.")
            if key in own:
                first = self._places[(*keys, key)].rpartition(":")[2]
                self.refuse(line, f"'{key}' is given twice (first on line {first}). Keep one.")
            self._places[(*keys, key)] = self._place(line)
            value = self._node(next(self._events), (*keys, key))
            if key != "<<" or getattr(event, "style", None):
                own[key] = value
                continue
            for other in value if isinstance(value, list) else [value]:
                if not isinstance(other, dict):
                    self.refuse(line, "<< merges a mapping, or a list of mappings.")
                merged = other | merged
        return merged | own


def _resolve(text: str) -> Any:
    if text.lower() in _WORDS and text in (text.lower(), text.upper(), text.capitalize()):
        return _WORDS[text.lower()]
    if _INT.fullmatch(text):
        return int(text)
    if _RADIX.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    return float(text.replace(".", "")) if _SPECIAL.fullmatch(text) else text
