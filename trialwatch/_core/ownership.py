"""Tells trialwatch's files in a run's folder from the user's, which we never delete or replace.

A training may well write a `best.pt` or a `history.csv` of its own, so a file is known as ours by
its content and not by its name. Where the user has taken a name, ours gets the prefix
`trialwatch-`.
"""

import json
import os
import re
import struct
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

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
