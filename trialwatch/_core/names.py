"""Brings the many spellings of a name to one, so that rules about names need know only that."""

import re


def in_snake_case(name: str) -> str:
    """`--wandb-key`, `wandb.key` and `wandbKey` are all `wandb_key`."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return "_".join(re.findall(r"[a-z\d]+", parted.lower()))
