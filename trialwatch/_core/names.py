"""Converts between the spellings of a name.

An option may be written `--wandb-key` or `wandbKey`, and rules about names know only its snake
case. A parameter in a group is `optim.lr` to Optuna, and `params["optim"]["lr"]` to the user.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

# The path of each parameter that is in a group, by its flat name: {"optim.lr": ["optim", "lr"]}.
# A dot alone does not make a group, as a name may be written with one.
Groups = Mapping[str, Sequence[str]]


def in_snake_case(name: str) -> str:
    """The name in snake case: `--wandb-key`, `wandb.key` and `wandbKey` are all `wandb_key`."""
    without_camel_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    words = re.findall(r"[a-z\d]+", without_camel_case.lower())
    return "_".join(words)


def nested(params: Mapping[str, Any], groups: Groups) -> dict[str, Any]:
    """The parameters with each group as a dict of its own, as the user gets them."""
    root: dict[str, Any] = {}
    for flat_name, value in params.items():
        *group_names, own_name = groups.get(flat_name, [flat_name])
        group = root
        for group_name in group_names:
            group = group.setdefault(group_name, {})
        group[own_name] = value
    return root
