"""One file of a study's code: a Python module, a config, or a script in another language."""

import ast
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.events import AliasEvent, ScalarEvent
from ruamel.yaml.nodes import ScalarNode

from trialwatch._core.secrets import without_secrets
from trialwatch._study.code.syntax import (
    Tree,
    digest_of,
    is_incidental,
    parsed,
    without_incidentals,
)

YAML_SUFFIXES = (".yaml", ".yml")
_JSON_TEXT = re.compile(r'(?:"([^"\s]+)": \[?)?"([^"\s]+)"')  # with its key, if it has one
_COMMENT_LINE = re.compile(r"\s*(#(?!!)|//|$)")
_COMMENT_AT_THE_END = re.compile(r"""\s+# [^'"]*$""")


@dataclass
class Content:
    """What a file holds, as far as it matters."""

    digest: str
    ranges: str = ""  # a digest of the ranges that it gives to suggest_*
    tree: ast.AST | None = None  # of a Python file
    words: list[str] = field(default_factory=list)  # of any other. They may name more files.


@dataclass(frozen=True)
class SourceFile:
    """A file as it was when the launch began."""

    path: Path
    name: str  # the same wherever the checkout is
    is_script: bool  # it is run, and not imported
    raw_digest: str  # of its bytes
    digest: str  # of its `Content`


class Edits:
    """Tells which files have been edited. A file is read again only once it has been touched."""

    def __init__(self, files: Iterable[SourceFile]) -> None:
        self._files = list(files)
        self._unedited: dict[Path, tuple[int, ...]] = {}  # the state in which each was last seen

    def files(self) -> list[SourceFile]:
        return list(filter(self._is_edited, self._files))

    def _is_edited(self, file: SourceFile) -> bool:
        with suppress(OSError):  # a file that is missing trains no trial with other code
            about = os.stat(file.path)
            state = (about.st_ino, about.st_size, about.st_mtime_ns, about.st_ctime_ns)
            if self._unedited.get(file.path) != state:
                raw = file.path.read_bytes()
                is_same = digest_of(raw) == file.raw_digest
                if not is_same and content_of(file.path, raw, file.is_script).digest != file.digest:
                    return True
                self._unedited[file.path] = state
        return False


def content_of(path: Path, raw: bytes, is_script: bool) -> Content:
    """A file that cannot be parsed counts byte for byte."""
    suffix = path.suffix.lower()
    is_python = suffix == ".py" or re.match(rb"#!.*python", raw)
    with suppress(ValueError, YAMLError, RecursionError):
        if is_python and (module := parsed(raw)):
            tree = Tree(module, is_script)
            return Content(tree.digest, tree.ranges, tree.root)
        if suffix == ".json":
            text = json.dumps(without_incidentals(json.loads(raw)))
            texts = _JSON_TEXT.findall(text)
            words = [f"{key}={value}" if key else value for key, value in texts]
            return Content(digest_of(text), words=words)
        if suffix in YAML_SUFFIXES:
            return _of_yaml(raw)
        if not is_python:
            return _of_lines(raw.decode())
    return Content(digest_of(raw))


def _of_yaml(raw: bytes) -> Content:
    """By the parser's events, in which no alias is written out and no object is built."""
    yaml = YAML(typ="safe", pure=True)
    parts: list[object] = []
    words, before = [], ""
    for event in yaml.parse(raw):
        if isinstance(event, ScalarEvent):
            tag = event.tag or yaml.resolver.resolve(ScalarNode, event.value, event.implicit)
            if not is_incidental(before, event.value):
                parts.append((str(tag), without_secrets(event.value), event.anchor))
                words.append(f"{before}={event.value}")
            before = event.value
        else:
            is_alias = isinstance(event, AliasEvent)
            tag = None if is_alias else getattr(event, "tag", None)
            parts.append((type(event).__name__, str(tag), getattr(event, "anchor", None)))
            before = ""
    return Content(digest_of(repr(parts)), words=words)


def _of_lines(text: str) -> Content:
    lines = [
        without_secrets(_COMMENT_AT_THE_END.sub("", line).rstrip())
        for line in text.splitlines()
        if not _COMMENT_LINE.match(line)
    ]
    words = [word.strip("'\";") for line in lines for word in line.split()]
    return Content(digest_of("\n".join(lines)), words=words)
