"""Writes `{config}`. It edits YAML's nodes, so that all else keeps its text, quotes and tags."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from trialwatch._errors import InputError


class ConfigFile:
    def __init__(self, path: Path) -> None:
        self.suffix = path.suffix
        try:
            raw = path.read_bytes()
            text = raw.decode(json.detect_encoding(raw))
            text = _as_yaml(json.loads(text)) if self._is_json else text
            self._root = _yaml().compose(text) or _node({})
        except (OSError, ValueError, YAMLError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"it cannot be read as YAML or JSON: {cause}") from None
        if not isinstance(self._root, MappingNode):
            raise InputError("it must hold a mapping, in YAML or JSON.")

    def has(self, name: str) -> bool:
        node, parts = self._root, name.split(".")
        while parts and node is not None:
            _, node, parts = _step(node, parts)
        return node is not None

    def with_params(self, params: dict[str, Any]) -> str:
        root = self._root
        for name, value in params.items():
            root = _set(root, name.split("."), _node(value))
        _yaml().serialize(root, text := io.StringIO())
        if self._is_json:
            return json.dumps(_yaml().load(text.getvalue()), indent=2) + "\n"
        return text.getvalue()

    @property
    def _is_json(self) -> bool:
        return self.suffix.lower() == ".json"


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.width = 1 << 20
    return yaml


def _node(value: Any) -> Any:
    return _yaml().compose(_as_yaml(value))


def _as_yaml(value: Any) -> str:
    """The same in YAML 1.1, where 1e-05 is text and a bare `no` is false."""
    if isinstance(value, float):
        return (
            re.sub(r"^(-?\d)e", r"\1.0e", repr(value)).replace("inf", ".inf").replace("nan", ".nan")
        )
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_as_yaml, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_yaml(k)}: {_as_yaml(v)}" for k, v in value.items()) + "}"
    text = json.dumps(value, ensure_ascii=False, default=str)
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda m: f"\\u{ord(m[0]):04x}", text)


def _entries(node: Any) -> Iterator[tuple[str, Node]]:
    """A mapping's own come before those that it merges in."""
    if isinstance(node, SequenceNode):
        yield from ((str(index), item) for index, item in enumerate(node.value))
    elif isinstance(node, MappingNode):
        yield from ((key.value, inner) for key, inner in node.value)
        for merged in [inner for key, inner in node.value if key.value == "<<"]:
            for source in merged.value if isinstance(merged, SequenceNode) else [merged]:
                yield from _entries(source)


def _step(node: Any, parts: list[str]) -> tuple[str, Node | None, list[str]]:
    """The next key, which may have dots of its own; what it holds; and the rest of the path."""
    for length in range(len(parts), 0, -1):
        for key, inner in _entries(node):
            if key == ".".join(parts[:length]):
                return key, inner, parts[length:]
    return parts[0], None, parts[1:]


def _set(node: Any, parts: list[str], value: Node) -> Any:
    """What the path goes through is copied, as aliases share it."""
    if not parts:
        return value
    key, inner, rest = _step(node, parts)
    new = _set(inner, rest, value)
    if isinstance(node, SequenceNode) and inner is not None:
        items = [new if str(index) == key else item for index, item in enumerate(node.value)]
        return SequenceNode(node.tag, items, flow_style=node.flow_style)
    node = node if isinstance(node, MappingNode) else _node({})
    pairs = [(name, new if name.value == key else old) for name, old in node.value]
    pairs += [] if any(name.value == key for name, _ in pairs) else [(_node(key), new)]
    return MappingNode(node.tag, pairs, flow_style=node.flow_style)
