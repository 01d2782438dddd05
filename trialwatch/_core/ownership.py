"""Tells trialwatch's files in a run's folder from the user's, which we never delete or replace.

A training may well write a `best.pt` or a `history.csv` of its own, so a file is known as ours by
its content and not by its name. Where the user has taken a name, ours gets the prefix
`trialwatch-`.
"""

import json
import os
import re
import shutil
import stat
import struct
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple

from trialwatch._core.files import CHECKPOINT, PARTIAL, READINGS

PREFIX = "trialwatch-"
_MARK = b"written by trialwatch"  # the comment at the end of the zip archive that torch.save writes
_KEYS_OF_A_CHECKPOINT = (b"observers", b"stateful", b"record", b"ranks")
_OUR_PARTIAL = re.compile(
    rf"({PREFIX})?(best\.pt|checkpoint\.pt|history\.csv|params\.json|output\.log|readings\.jsonl)"
    rf"\.[0-9a-f]+{re.escape(PARTIAL)}"
)


def mark_as_ours(archive: BinaryIO) -> None:
    """Sign what torch.save has just written. An archive ends with the length of its comment."""
    archive.seek(-2, os.SEEK_END)
    archive.write(struct.pack("<H", len(_MARK)) + _MARK)


def is_ours(path: Path) -> bool:
    """Whether trialwatch wrote this file. One that cannot be read is the user's."""
    with suppress(OSError, ValueError, zipfile.BadZipFile):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                return _has_our_content(path.name, file)
    return False


def is_our_partial(name: str) -> bool:
    """Whether it is what a write of ours leaves when it is killed."""
    return _OUR_PARTIAL.fullmatch(name) is not None


def prefixed(path: Path) -> Path:
    return path.with_name(PREFIX + path.name.removeprefix(PREFIX))


def path_to_write(path: Path) -> Path:
    """Where our file of this name goes."""
    is_taken = os.path.lexists(path) and not is_ours(path)
    return prefixed(path) if is_taken or prefixed(path).exists() else path


def path_to_read(path: Path) -> Path:
    """Where our file of this name is, if we have written one."""
    return other if os.path.exists(other := prefixed(path)) else path


def remove_if_ours(path: Path) -> None:
    for candidate in (path, prefixed(path)):
        if is_ours(candidate):
            candidate.unlink(missing_ok=True)


def _has_our_content(name: str, file: BinaryIO) -> bool:
    if name.endswith(".pt"):
        file.seek(max(0, os.fstat(file.fileno()).st_size - len(_MARK)))
        return file.read() == _MARK or (name == CHECKPOINT and _is_an_unmarked_checkpoint(file))
    first_line = file.readline(1 << 22)
    if name.endswith(".csv"):
        return first_line.startswith(b"epoch,step,") and b",time/epoch" in first_line
    if name == READINGS:
        return first_line[:2] in (b"", b"[{")
    params = json.loads(first_line)
    return isinstance(params, dict) and list(params) == ["uid", "number", "params", "seed"]


def _is_an_unmarked_checkpoint(file: BinaryIO) -> bool:
    """Earlier releases left no mark. Their keys tell, without anything being loaded."""
    with zipfile.ZipFile(file) as archive:
        pickles = [archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")]
    return any(all(key in pickled for key in _KEYS_OF_A_CHECKPOINT) for pickled in pickles)


# Moves files that must make way into a numbered folder, where only `clean` deletes them.

SET_ASIDE = "set-aside"


class SetAside:
    """The files of one occasion go into one folder: `<root>/1`, and the next time `<root>/2`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.folder: Path | None = None  # made when the first file is moved

    def move(self, path: Path) -> None:
        if os.path.lexists(path):
            self.folder = self.folder or self._new_folder()
            shutil.move(path, self.folder / path.name)

    def _new_folder(self) -> Path:
        self._root.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            try:
                (self._root / str(number)).mkdir()
                break
            except FileExistsError:
                continue
        return self._root / str(number)


def root_for_trial(directory: Path) -> Path:
    """Outside the trial's folder, so that a script which looks for a checkpoint finds none."""
    return directory.parent.parent / SET_ASIDE / directory.name


# Finds the weights and checkpoints in a trial's folder, and deletes them. It follows no link.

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
