"""Finds the weights and checkpoints in a trial's folder, and deletes them. It follows no link."""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_WEIGHTS = re.compile(
    r"\.(pth?(\.tar)?|ckpt|safetensors|distcp|onnx|keras|weights\.h5)$"
    r"|(model|optim|adapter|sched|ckpt|checkpoint|weights).*\.(bin|h5|msgpack|pkl)$"
    r"|\.pt\.\w+\.partial$",
    re.IGNORECASE,
)


class Weights(NamedTuple):
    path: Path
    size: int
    is_shared: bool  # it has another name, so deleting it frees nothing


def holds_weights(path: Path) -> bool:
    """Whether it is a file of weights, or a folder with one in it."""
    return bool(_WEIGHTS.search(path.name)) or any(True for _ in weights_in(path))


def weights_in(folder: Path, delete: bool = False) -> Iterator[Weights]:
    if folder.is_symlink() or folder.parent.is_symlink() or not folder.is_dir():
        return
    for inside, _, names, descriptor in os.fwalk(folder):
        for name in sorted(filter(_WEIGHTS.search, names)):
            about = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
            if stat.S_ISREG(about.st_mode):
                if delete:
                    os.unlink(name, dir_fd=descriptor)
                yield Weights(Path(inside, name), about.st_size, about.st_nlink > 1)
