"""A study's settings as plain data, with the place that each came from."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from trialwatch._core.errors import InputError
from trialwatch._core.text import printable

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
