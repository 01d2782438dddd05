"""A group's parameters have flat names, such as `optim.lr`. People get them nested."""

from collections.abc import Mapping, Sequence
from typing import Any

Groups = Mapping[str, Sequence[str]]  # the path of each name that is in a group


def nested(params: Mapping[str, Any], groups: Groups) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in params.items():
        *parents, last = groups.get(name, [name])
        place = found
        for parent in parents:
            place = place.setdefault(parent, {})
        place[last] = value
    return found
