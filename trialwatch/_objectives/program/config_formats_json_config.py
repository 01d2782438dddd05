"""A config in JSON."""

import copy
import json
from collections.abc import Iterator
from typing import Any

from trialwatch._config.document_yaml_reader import MOST_DEPTH
from trialwatch._core.errors import InputError
from trialwatch._core.masking import masked, remember_secrets
from trialwatch._objectives.program.config_formats import MOST_VALUES, TOO_DEEP, TOO_MANY, Relocate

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
            _, value, parts = _step(value, parts)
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


def _step(holder: Any, parts: list[str]) -> tuple[Any, Any, list[str]]:
    """The next key, which may have dots of its own; its value; and the rest of the path."""
    if isinstance(holder, list) and parts[0].isdecimal() and int(parts[0]) < len(holder):
        return int(parts[0]), holder[int(parts[0])], parts[1:]
    for length in range(len(parts), 0, -1) if isinstance(holder, dict) else ():
        if (key := ".".join(parts[:length])) in holder:
            return key, holder[key], parts[length:]
    return parts[0], _MISSING, parts[1:]


def _with_value(holder: Any, parts: list[str], value: Any) -> Any:
    """A copy in which the path leads to the value."""
    key, inner, rest = _step(holder, parts)
    if isinstance(holder, list) and inner is _MISSING:
        raise InputError(f"'{key}' is not a position in its list of {len(holder)}.")
    changed = copy.copy(holder) if isinstance(holder, list | dict) else {}
    changed[key] = _with_value(inner, rest, value) if rest else value
    return changed
