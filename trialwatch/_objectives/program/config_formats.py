"""Reads a program's config, in JSON or YAML, and sets values in it by their dotted names.

A dotted name leads through mappings and lists alike: `layers.0.width`. A key may have dots of its
own, so at each level the longest key that fits is taken.

`JsonConfig` edits plain data. `YamlConfig` edits the parser's nodes and never builds objects from
them, so all that is not set keeps its text, quotes and tags, such as `!include`.
"""

import copy
import io
import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from trialwatch._config.document import MOST_DEPTH
from trialwatch._core.errors import InputError
from trialwatch._core.masking import masked, name_of_word, name_within, remember_secrets

# Counted with every alias written out: a few lines of aliases can stand for billions of values.
MOST_VALUES = 500_000
_TOO_DEEP = f"it is nested more than {MOST_DEPTH} levels deep."
_TOO_MANY = f"with its aliases written out, it is over the limit of {MOST_VALUES:,} values."
_NOT_A_MAPPING = "it must hold a mapping, in YAML or JSON."

# Is given a text and the dotted path at which it stands, and returns what to write in its place.
Relocate = Callable[[str, str], str]


class ConfigFormat(Protocol):
    """A parsed file. Its constructor raises `InputError` if the text is wrong or past a limit."""

    MOST_BYTES: int
    has_secrets: bool

    def __init__(self, text: str, relocate: Relocate) -> None: ...

    def has(self, name: str) -> bool:
        """Whether a dotted name leads to a value."""

    def scalars_at(self, names: list[str]) -> dict[str, Any]:
        """The values under these dotted names, without those that are lists or mappings."""

    def plain_values_at(self, names: list[str]) -> dict[str, Any]:
        """The values under these dotted names that every reader of the file would take alike."""

    def paths(self) -> Iterator[str]:
        """The dotted name of each scalar."""

    def with_params(self, params: dict[str, Any], mask_secrets: bool) -> str:
        """The file's text with the parameters set. `mask_secrets` applies to the file's own."""


class _Step(NamedTuple):
    """One level down a dotted name."""

    key: Any  # in the mapping or list; if it is not there, the key that would be added
    child: Any  # `_MISSING` if it is not there
    rest: list[str]  # the parts of the name that are left
    is_written_here: bool = False  # in YAML: the child is neither an alias nor merged in


_MISSING = object()


def _look_up(root: Any, name: str, step_into: Callable[[Any, list[str]], _Step]) -> Any:
    """What a dotted name leads to, or `_MISSING`."""
    found = root
    parts = name.split(".")
    while parts and found is not _MISSING:
        step = step_into(found, parts)
        found = step.child
        parts = step.rest
    return found


def _outside_its_list(key: str, length: int) -> InputError:
    return InputError(f"'{key}' is not a position in its list of {length}.")


class JsonConfig:
    """A `ConfigFormat` that holds the data as `json.loads` gives it."""

    MOST_BYTES = 16 << 20

    def __init__(self, text: str, relocate: Relocate) -> None:
        try:
            data = json.loads(text)
        except RecursionError:
            raise InputError(_TOO_DEEP) from None
        except ValueError as error:
            raise InputError(f"it cannot be read as JSON: {error}") from None
        if not isinstance(data, dict):
            raise InputError(_NOT_A_MAPPING)
        for count, scalar in enumerate(_json_scalars(data), start=1):
            if count > MOST_VALUES:
                raise InputError(_TOO_MANY)
            value = scalar.container[scalar.key]
            if isinstance(value, str):
                scalar.container[scalar.key] = relocate(value, scalar.path)
        remember_secrets(data)
        self._data = data
        self._masked = masked(data)
        # Compared as text, because a NaN is not equal to itself.
        self.has_secrets = json.dumps(self._masked) != json.dumps(data)

    def has(self, name: str) -> bool:
        return _look_up(self._data, name, _step_into_json) is not _MISSING

    def scalars_at(self, names: list[str]) -> dict[str, Any]:
        found = {}
        for name in names:
            value = _look_up(self._data, name, _step_into_json)
            if value is not _MISSING and not isinstance(value, list | dict):
                found[name] = value
        return found

    def plain_values_at(self, names: list[str]) -> dict[str, Any]:
        found = {name: _look_up(self._data, name, _step_into_json) for name in names}
        return {name: value for name, value in found.items() if value is not _MISSING}

    def paths(self) -> Iterator[str]:
        return (scalar.path for scalar in _json_scalars(self._data))

    def with_params(self, params: dict[str, Any], mask_secrets: bool) -> str:
        data = self._masked if mask_secrets else self._data
        for name, value in params.items():
            data = _json_with_value(data, name.split("."), value)
        return json.dumps(data, indent=2, default=str) + "\n"


class _JsonScalar(NamedTuple):
    """Where a scalar is: `container[key]`."""

    path: str
    container: Any
    key: str | int


def _json_scalars(container: Any, prefix: str = "", depth: int = 1) -> Iterator[_JsonScalar]:
    if depth > MOST_DEPTH:
        raise InputError(_TOO_DEEP)
    keys = container if isinstance(container, dict) else range(len(container))
    for key in keys:
        if isinstance(container[key], list | dict):
            yield from _json_scalars(container[key], f"{prefix}{key}.", depth + 1)
        else:
            yield _JsonScalar(f"{prefix}{key}", container, key)


def _step_into_json(container: Any, parts: list[str]) -> _Step:
    if isinstance(container, list) and parts[0].isdecimal():
        index = int(parts[0])
        if index < len(container):
            return _Step(index, container[index], parts[1:])
    if isinstance(container, dict):
        for length in range(len(parts), 0, -1):
            key = ".".join(parts[:length])
            if key in container:
                return _Step(key, container[key], parts[length:])
    return _Step(parts[0], _MISSING, parts[1:])


def _json_with_value(container: Any, parts: list[str], value: Any) -> Any:
    """A copy in which the path leads to the value. Mappings that it lacks are added."""
    step = _step_into_json(container, parts)
    if isinstance(container, list) and step.child is _MISSING:
        raise _outside_its_list(step.key, len(container))
    changed = copy.copy(container) if isinstance(container, list | dict) else {}
    changed[step.key] = _json_with_value(step.child, step.rest, value) if step.rest else value
    return changed


_STANDARD_TAG = "tag:yaml.org,2002:"  # + int, str and so on


class YamlConfig:
    """A `ConfigFormat` that holds the parser's nodes. An alias is the same node as its anchor."""

    MOST_BYTES = 1 << 20  # less than JSON's, as this parser is written in Python

    def __init__(self, text: str, relocate: Relocate) -> None:
        self._text = text
        self._relocate = relocate
        try:
            self._root = self._parse()
        except MaxDepthExceededError:
            raise InputError(_TOO_DEEP) from None
        except (ValueError, YAMLError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"it cannot be read as YAML: {cause}") from None
        if not isinstance(self._root, MappingNode):
            raise InputError(_NOT_A_MAPPING)
        _check_size(self._root, sizes={}, ancestors=[])
        self.has_secrets = False
        for scalar in _yaml_scalars(self._root):
            value = _value_of(scalar.node)
            remember_secrets(value, scalar.name)
            if masked(value, scalar.name) != value:
                self.has_secrets = True

    def has(self, name: str) -> bool:
        return _look_up(self._root, name, _step_into_yaml) is not _MISSING

    def scalars_at(self, names: list[str]) -> dict[str, Any]:
        found = {}
        for name in names:
            node = _look_up(self._root, name, _step_into_yaml)
            if isinstance(node, ScalarNode):
                found[name] = _value_of(node)
        return found

    def plain_values_at(self, names: list[str]) -> dict[str, Any]:
        found = {name: _plain_value(_look_up(self._root, name, _step_into_yaml)) for name in names}
        return {name: value for name, value in found.items() if value is not _MISSING}

    def paths(self) -> Iterator[str]:
        return (scalar.path for scalar in _yaml_scalars(self._root))

    def with_params(self, params: dict[str, Any], mask_secrets: bool) -> str:
        root = self._parse()  # anew, because the nodes are edited in place
        for scalar in _yaml_scalars(root):
            node = scalar.node
            # A tag such as !include says as much about a text as its key does.
            own_tag = "" if str(node.tag).startswith(_STANDARD_TAG) else str(node.tag)
            node.value = self._relocate(node.value, scalar.path + own_tag)
            if mask_secrets and self.has_secrets:
                _mask_node(node, scalar.name)
        for name, value in params.items():
            replaced: dict[int, Node] = {}
            root = _yaml_with_value(root, name.split("."), _as_node(value), replaced)
            _redirect_aliases(root, replaced)
        text = io.StringIO()
        _new_yaml().serialize(root, text)
        return text.getvalue()

    def _parse(self) -> Any:
        """The root node. An empty file is an empty mapping."""
        yaml = _new_yaml()
        yaml.max_depth = MOST_DEPTH + 1
        return yaml.compose(self._text) or _as_node({})


def _new_yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.width = 1 << 20  # so that no line is folded
    return yaml


def _as_node(value: Any) -> Any:
    return _new_yaml().compose(_as_yaml(value))


def _as_yaml(value: Any) -> str:
    """A value as text that means the same in YAML 1.1, which PyYAML reads, as in YAML 1.2.

    In 1.1, 1e-05 is text unless it has a decimal point, and a bare `no` is false.
    """
    if isinstance(value, float):
        with_a_point = re.sub(r"^(-?\d)e", r"\1.0e", repr(value))
        return with_a_point.replace("inf", ".inf").replace("nan", ".nan")
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(_as_yaml(item) for item in value) + "]"
    if isinstance(value, dict):
        entries = [f"{_as_yaml(key)}: {_as_yaml(item)}" for key, item in value.items()]
        return "{" + ", ".join(entries) + "}"
    text = json.dumps(value, ensure_ascii=False, default=str)
    # JSON leaves these characters as they are, and YAML forbids them or takes them for line breaks.
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)


_READERS_BY_TAG: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "bool": lambda text: text.lower() == "true",
    "null": lambda text: None,
}


def _value_of(node: Any) -> Any:
    """A scalar's value if it is a plain number, a boolean or null, and else its text."""
    if str(node.value).lower().endswith("nan"):  # as a float, it would not be equal to itself
        return node.value
    read = _READERS_BY_TAG.get(str(node.tag).removeprefix(_STANDARD_TAG), str)
    try:
        return read(node.value)
    except ValueError:  # such as 0x1f or .inf
        return node.value


def _plain_value(node: Any) -> Any:
    """The value of a scalar or of a list of such, or `_MISSING` if readers may differ on it.

    They do on a tag of the program's own, and on what YAML 1.1 and 1.2 read differently.
    """
    if isinstance(node, SequenceNode) and str(node.tag) == _STANDARD_TAG + "seq":
        items = [_plain_value(item) for item in node.value]
        return _MISSING if any(item is _MISSING for item in items) else items
    if not isinstance(node, ScalarNode):
        return _MISSING
    if not node.style and re.fullmatch(r"yes|no|on|off|0\d+", node.value, re.IGNORECASE):
        return _MISSING
    value = _value_of(node)
    is_read = not isinstance(value, str) or str(node.tag) == _STANDARD_TAG + "str"
    return value if is_read else _MISSING


def _mask_node(node: Any, name: str) -> None:
    """If a scalar is or holds a secret, make it a quoted text in which that is masked."""
    value = _value_of(node)
    shown = masked(value, name)
    if shown != value:
        node.value = shown
        node.tag = _STANDARD_TAG + "str"
        node.style = '"'


def _children(node: Any) -> list[Any]:
    if isinstance(node, MappingNode):
        return [child for _, child in node.value]
    return list(node.value) if isinstance(node, SequenceNode) else []


class _Size(NamedTuple):
    values: int
    depth: int


def _check_size(node: Node, sizes: dict[int, _Size], ancestors: list[Node]) -> _Size:
    """Return a node's size with its aliases written out, and raise if that is past a limit.

    `sizes` remembers each node's by its id, so an alias costs nothing to measure.
    """
    if any(node is ancestor for ancestor in ancestors):
        raise InputError("it has an alias inside its own anchor.")
    if id(node) not in sizes:
        children = [_check_size(child, sizes, [*ancestors, node]) for child in _children(node)]
        values = 1 + sum(child.values for child in children)
        depth = max((child.depth + 1 for child in children), default=0)
        if values > MOST_VALUES:
            raise InputError(_TOO_MANY)
        if depth > MOST_DEPTH:
            raise InputError(_TOO_DEEP)
        sizes[id(node)] = _Size(values, depth)
    return sizes[id(node)]


class _PlacedNode(NamedTuple):
    node: Any
    path: str  # dotted
    name: str  # that it stands under, by which `masked` tells whether it is a secret


def _yaml_scalars(root: Node) -> Iterator[_PlacedNode]:
    """Each scalar, breadth first. A list or a mapping that has aliases is entered only once."""
    waiting = deque([_PlacedNode(root, path="", name="")])
    entered = set()
    while waiting:
        placed = waiting.popleft()
        if isinstance(placed.node, ScalarNode):
            yield placed._replace(path=placed.path.removeprefix("."))
        elif id(placed.node) not in entered:
            entered.add(id(placed.node))
            is_a_mapping = isinstance(placed.node, MappingNode)
            waiting.extend(_placed_values(placed) if is_a_mapping else _placed_items(placed))


def _placed_values(mapping: _PlacedNode) -> Iterator[_PlacedNode]:
    by_key = {str(key.value): child for key, child in mapping.node.value}
    is_a_variable = by_key.keys() == {"name", "value"}  # as Kubernetes lists an environment
    name = str(by_key["name"].value) if is_a_variable else mapping.name
    for key, child in mapping.node.value:
        yield _PlacedNode(child, f"{mapping.path}.{key.value}", name_within(name, str(key.value)))


def _placed_items(sequence: _PlacedNode) -> Iterator[_PlacedNode]:
    """The items of a list, which may be a command's words: `[--token, hunter2]`."""
    before = None
    for index, item in enumerate(sequence.node.value):
        word = item.value if isinstance(item, ScalarNode) else ""
        name = name_of_word(sequence.name, before, word)
        yield _PlacedNode(item, f"{sequence.path}.{index}", name)
        before = word


class _Entry(NamedTuple):
    key: str
    child: Node
    is_written_here: bool  # and is neither an alias nor merged in


def _entries(node: Any) -> Iterator[_Entry]:
    """The entries of a list or a mapping. Those that `<<` merges in come last.

    An alias is known by its node, which begins earlier in the text than the place of the alias.
    """
    if isinstance(node, SequenceNode):
        for index, item in enumerate(node.value):
            is_written_here = _begins_after(item, node) and item not in node.value[:index]
            yield _Entry(str(index), item, is_written_here)
    elif isinstance(node, MappingNode):
        for key, child in node.value:
            yield _Entry(key.value, child, _begins_after(child, key))
        for source in _merged_mappings(node):
            for entry in _entries(source):
                yield entry._replace(is_written_here=False)


def _merged_mappings(mapping: MappingNode) -> Iterator[Node]:
    """What `<<: *a` and `<<: [*a, *b]` name."""
    for key, child in mapping.value:
        if key.value == "<<":
            yield from child.value if isinstance(child, SequenceNode) else [child]


def _begins_after(node: Any, other: Any) -> bool:
    return bool(node.start_mark.index > other.start_mark.index)


def _step_into_yaml(node: Any, parts: list[str]) -> _Step:
    for length in range(len(parts), 0, -1):
        key = ".".join(parts[:length])
        for entry in _entries(node):
            if entry.key == key:
                return _Step(key, entry.child, parts[length:], entry.is_written_here)
    return _Step(parts[0], _MISSING, parts[1:])


def _yaml_with_value(node: Any, parts: list[str], value: Node, replaced: dict[int, Node]) -> Any:
    """A copy of a node in which the path leads to the value. Mappings that it lacks are added.

    As in an editor, aliases follow a change to their anchor, but a change to an alias is only its
    own. So `replaced` gets the new node for the id of each old one that was written on the path.
    """
    step = _step_into_yaml(node, parts)
    child = value
    if step.rest:
        replaced_below = replaced if step.is_written_here else {}
        child = _yaml_with_value(step.child, step.rest, value, replaced_below)
    if step.is_written_here:
        replaced[id(step.child)] = child
        child.start_mark = step.child.start_mark  # so that it still counts as written here

    if isinstance(node, SequenceNode):
        if step.child is _MISSING:
            raise _outside_its_list(step.key, len(node.value))
        items = list(node.value)
        items[int(step.key)] = child
        return SequenceNode(node.tag, items, node.start_mark, flow_style=node.flow_style)

    mapping = node if isinstance(node, MappingNode) else _as_node({})
    pairs = [(key, child if key.value == step.key else old) for key, old in mapping.value]
    if not any(key.value == step.key for key, _ in pairs):
        pairs.append((_as_node(step.key), child))
    return MappingNode(mapping.tag, pairs, mapping.start_mark, flow_style=mapping.flow_style)


def _redirect_aliases(root: Node, replaced: dict[int, Node]) -> None:
    """Wherever a node that has been replaced still stands, put its replacement."""
    for node in _containers(root):
        if isinstance(node, MappingNode):
            node.value = [(key, replaced.get(id(child), child)) for key, child in node.value]
        else:
            node.value = [replaced.get(id(child), child) for child in node.value]


def _containers(root: Node) -> list[Node]:
    """Each list and mapping that is not empty, once."""
    found: dict[int, Node] = {}
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if id(node) not in found and (children := _children(node)):
            found[id(node)] = node
            waiting += children
    return list(found.values())
