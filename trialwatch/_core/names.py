"""Brings the many spellings of a name to one, so that rules about names need know only that."""

import re
from collections.abc import Mapping, Sequence
from typing import Any


def in_snake_case(name: str) -> str:
    """`--wandb-key`, `wandb.key` and `wandbKey` are all `wandb_key`."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return "_".join(re.findall(r"[a-z\d]+", parted.lower()))


# A group's parameters have flat names, such as `optim.lr`. People get them nested.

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
