"""What a format of config files must offer, and the limits that hold for each."""

import copy
import io
import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Protocol

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from trialwatch._config.document import MOST_DEPTH
from trialwatch._core.errors import InputError
from trialwatch._core.masking import masked, name_of_word, name_within, remember_secrets

MOST_VALUES = 500_000  # with every alias written out
TOO_DEEP = f"it is nested more than {MOST_DEPTH} levels deep."
TOO_MANY = f"with its aliases written out, it is over the limit of {MOST_VALUES:,} values."

# Is given a text and the dotted path at which it stands, and returns what to write in its place.
Relocate = Callable[[str, str], str]


class ConfigFormat(Protocol):
    """A parsed file. Its constructor raises `InputError` if the text is wrong or past a limit."""

    MOST_BYTES: int
    has_secrets: bool

    def __init__(self, text: str, relocate: Relocate) -> None: ...

    def has(self, name: str) -> bool: ...

    def single_values(self, names: list[str]) -> dict[str, Any]:
        """Those of these dotted names under which it has neither a list nor a mapping."""

    def paths(self) -> Iterator[str]:
        """The dotted path of each single value."""

    def with_params(self, params: dict[str, Any], masking: bool) -> str:
        """Its text with the parameters set. With `masking`, its own secrets are masked."""


# A config in JSON.

_MISSING = object()


class JsonConfig:
    MOST_BYTES = 16 << 20

    def __init__(self, text: str, relocate: Relocate) -> None:
        try:
            data = json.loads(text)
        except RecursionError:
            raise InputError(TOO_DEEP) from None
        except ValueError as error:
            raise InputError(f"it cannot be read as JSON: {error}") from None
        if not isinstance(data, dict):
            raise InputError("it must hold a mapping, in YAML or JSON.")
        for number, (path, holder, key) in enumerate(_single_values(data, "", 1)):
            if number >= MOST_VALUES:
                raise InputError(TOO_MANY)
            if isinstance(holder[key], str):
                holder[key] = relocate(holder[key], path)
        remember_secrets(data)
        self._data, self._masked = data, masked(data)
        self.has_secrets = json.dumps(self._masked) != json.dumps(data)

    def has(self, name: str) -> bool:
        return self._find(name) is not _MISSING

    def single_values(self, names: list[str]) -> dict[str, Any]:
        found = {name: self._find(name) for name in names if self.has(name)}
        return {name: value for name, value in found.items() if not isinstance(value, list | dict)}

    def paths(self) -> Iterator[str]:
        return (path for path, _, _ in _single_values(self._data, "", 1))

    def with_params(self, params: dict[str, Any], masking: bool) -> str:
        data = self._masked if masking else self._data
        for name, value in params.items():
            data = _with_value(data, name.split("."), value)
        return json.dumps(data, indent=2, default=str) + "\n"

    def _find(self, name: str) -> Any:
        value, parts = self._data, name.split(".")
        while parts and value is not _MISSING:
            _, value, parts = _json_step(value, parts)
        return value


def _single_values(holder: Any, prefix: str, depth: int) -> Iterator[tuple[str, Any, Any]]:
    """The path of each, with the list or dict that holds it and its key there."""
    if depth > MOST_DEPTH:
        raise InputError(TOO_DEEP)
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        if isinstance(holder[key], list | dict):
            yield from _single_values(holder[key], f"{prefix}{key}.", depth + 1)
        else:
            yield f"{prefix}{key}", holder, key


def _json_step(holder: Any, parts: list[str]) -> tuple[Any, Any, list[str]]:
    """The next key, which may have dots of its own; its value; and the rest of the path."""
    if isinstance(holder, list) and parts[0].isdecimal() and int(parts[0]) < len(holder):
        return int(parts[0]), holder[int(parts[0])], parts[1:]
    for length in range(len(parts), 0, -1) if isinstance(holder, dict) else ():
        if (key := ".".join(parts[:length])) in holder:
            return key, holder[key], parts[length:]
    return parts[0], _MISSING, parts[1:]


def _with_value(holder: Any, parts: list[str], value: Any) -> Any:
    """A copy in which the path leads to the value."""
    key, inner, rest = _json_step(holder, parts)
    if isinstance(holder, list) and inner is _MISSING:
        raise InputError(f"'{key}' is not a position in its list of {len(holder)}.")
    changed = copy.copy(holder) if isinstance(holder, list | dict) else {}
    changed[key] = _with_value(inner, rest, value) if rest else value
    return changed


# A config in YAML. Its nodes are edited, so that all else keeps its text, quotes and tags.

_CORE = "tag:yaml.org,2002:"


class YamlConfig:
    MOST_BYTES = 1 << 20

    def __init__(self, text: str, relocate: Relocate) -> None:
        self._text, self._relocate = text, relocate
        try:
            self._root = self._composed()
        except MaxDepthExceededError:
            raise InputError(TOO_DEEP) from None
        except (ValueError, YAMLError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"it cannot be read as YAML: {cause}") from None
        if not isinstance(self._root, MappingNode):
            raise InputError("it must hold a mapping, in YAML or JSON.")
        _measured(self._root, {}, [])
        self.has_secrets = False
        for name, _, scalar in _scalars(self._root):
            remember_secrets(_plain(scalar), name)
            self.has_secrets |= masked(_plain(scalar), name) != _plain(scalar)

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def single_values(self, names: list[str]) -> dict[str, Any]:
        found = {name: self._find(name) for name in names}
        return {name: _plain(node) for name, node in found.items() if isinstance(node, ScalarNode)}

    def paths(self) -> Iterator[str]:
        return (path for _, path, _ in _scalars(self._root))

    def with_params(self, params: dict[str, Any], masking: bool) -> str:
        root = self._composed()
        for name, path, scalar in _scalars(root):
            at = path if str(scalar.tag).startswith(_CORE) else f"{path}{scalar.tag}"  # !include
            scalar.value = self._relocate(scalar.value, at)
            if masking and self.has_secrets:
                _mask(scalar, name)
        for name, value in params.items():
            anchors: dict[int, Node] = {}
            root = _set(root, name.split("."), _node(value), anchors)
            _follow(root, anchors)
        text = io.StringIO()
        _yaml().serialize(root, text)
        return text.getvalue()

    def _composed(self) -> Any:
        yaml = _yaml()
        yaml.max_depth = MOST_DEPTH + 1
        return yaml.compose(self._text) or _node({})

    def _find(self, name: str) -> Node | None:
        node: Node | None = self._root
        parts = name.split(".")
        while parts and node is not None:
            _, node, parts, _ = _yaml_step(node, parts)
        return node


def _measured(node: Node, known: dict[int, tuple[int, int]], inside: list[Node]) -> tuple[int, int]:
    """Its values and its depth, with the aliases written out. Raise if either is past its limit."""
    if any(node is outer for outer in inside):
        raise InputError("it has an alias inside its own anchor.")
    if id(node) not in known:
        sizes = [_measured(inner, known, [*inside, node]) for inner in _children(node)]
        values = 1 + sum(values for values, _ in sizes)
        depth = 1 + max((depth for _, depth in sizes), default=-1)
        if values > MOST_VALUES or depth > MOST_DEPTH:
            raise InputError(TOO_MANY if values > MOST_VALUES else TOO_DEEP)
        known[id(node)] = (values, depth)
    return known[id(node)]


def _mask(scalar: Any, name: str) -> None:
    shown = masked(_plain(scalar), name)
    if shown != _plain(scalar):
        scalar.value, scalar.tag, scalar.style = shown, _CORE + "str", '"'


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


def _children(node: Any) -> list[Any]:
    if isinstance(node, MappingNode):
        return [inner for _, inner in node.value]
    return list(node.value) if isinstance(node, SequenceNode) else []


def _containers(root: Node) -> list[Any]:
    found, waiting = dict[int, Node](), [root]
    while waiting:
        if id(node := waiting.pop()) not in found and (children := _children(node)):
            found[id(node)] = node
            waiting += children
    return list(found.values())


def _scalars(root: Node) -> Iterator[tuple[str, str, Any]]:
    """Each single value, after the name that it stands under and its dotted path."""
    waiting, seen = deque([("", "", root)]), set()
    while waiting:
        name, path, node = waiting.popleft()
        if isinstance(node, ScalarNode):
            yield name, path.removeprefix("."), node
        elif id(node) not in seen and isinstance(node, MappingNode):
            entries = {str(key.value): inner for key, inner in node.value}
            if entries.keys() == {"name", "value"}:
                name = str(entries["name"].value)
            for key, inner in node.value:
                waiting.append((name_within(name, str(key.value)), f"{path}.{key.value}", inner))
        elif id(node) not in seen:
            before = None
            for index, item in enumerate(node.value):
                word = item.value if isinstance(item, ScalarNode) else ""
                waiting.append((name_of_word(name, before, word), f"{path}.{index}", item))
                before = word
        seen.add(id(node))


def _plain(scalar: Any) -> Any:
    """A scalar's value, if it is of a plain kind, and else its text."""
    kinds: dict[str, Callable[[str], Any]] = {
        "int": int,
        "float": float,
        "bool": lambda text: text.lower() == "true",
        "null": lambda text: None,
    }
    with suppress(ValueError):
        if not str(scalar.value).lower().endswith("nan"):
            return kinds.get(str(scalar.tag).removeprefix(_CORE), str)(scalar.value)
    return scalar.value


def _entries(node: Any) -> Iterator[tuple[str, Node, bool]]:
    """Each key, its value, and whether that is written here. Merged ones come last."""
    if isinstance(node, SequenceNode):
        for index, item in enumerate(node.value):
            yield str(index), item, _follows(item, node) and item not in node.value[:index]
    elif isinstance(node, MappingNode):
        yield from ((key.value, inner, _follows(inner, key)) for key, inner in node.value)
        for merged in [inner for key, inner in node.value if key.value == "<<"]:
            for source in merged.value if isinstance(merged, SequenceNode) else [merged]:
                yield from ((key, inner, False) for key, inner, _ in _entries(source))


def _follows(node: Any, other: Any) -> bool:
    return bool(node.start_mark.index > other.start_mark.index)


def _yaml_step(node: Any, parts: list[str]) -> tuple[str, Node | None, list[str], bool]:
    """The next entry, whose key may have dots of its own, and the rest of the path."""
    for length in range(len(parts), 0, -1):
        for key, inner, is_here in _entries(node):
            if key == ".".join(parts[:length]):
                return key, inner, parts[length:], is_here
    return parts[0], None, parts[1:], False


def _set(node: Any, parts: list[str], value: Node, anchors: dict[int, Node]) -> Any:
    """A changed copy. As in an editor, aliases follow their anchor, and not the other way."""
    key, inner, rest, is_here = _yaml_step(node, parts)
    new = _set(inner, rest, value, anchors if is_here else {}) if rest else value
    if is_here and inner is not None:
        anchors[id(inner)], new.start_mark = new, inner.start_mark
    if isinstance(node, SequenceNode):
        if inner is None:
            raise InputError(f"'{key}' is not a position in its list of {len(node.value)}.")
        items = [new if str(index) == key else item for index, item in enumerate(node.value)]
        return SequenceNode(node.tag, items, node.start_mark, flow_style=node.flow_style)
    node = node if isinstance(node, MappingNode) else _node({})
    pairs = [(name, new if name.value == key else old) for name, old in node.value]
    pairs += [] if any(name.value == key for name, _ in pairs) else [(_node(key), new)]
    return MappingNode(node.tag, pairs, node.start_mark, flow_style=node.flow_style)


def _follow(root: Node, anchors: dict[int, Node]) -> None:
    for node in _containers(root):
        new = [anchors.get(id(inner), inner) for inner in _children(node)]
        keys = [key for key, _ in node.value] if isinstance(node, MappingNode) else None
        node.value = list(zip(keys, new, strict=True)) if keys else new
