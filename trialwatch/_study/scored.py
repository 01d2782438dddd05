"""Finds what scored a complete trial's value: that epoch's figures, and the weights."""

from pathlib import Path
from typing import Any

from trialwatch._core.files import BEST
from trialwatch._core.ownership import path_to_read
from trialwatch._storage.records import StoredTrial


def scored_row(trial: StoredTrial, directory: Path | None) -> dict[str, Any] | None:
    """The row of the epoch that gave a trial its value, or None if no epoch did."""
    prefix = "at_best/"
    attrs = trial.own_attrs.items()
    return {
        key.removeprefix(prefix): value for key, value in attrs if key.startswith(prefix)
    } or None


def scored_weights(trial: StoredTrial, directory: Path | None, is_program: bool) -> Path | None:
    """A function's `best.pt` or a program's folder, or None if that is not there."""
    if directory is None:
        return None
    path = directory if is_program else path_to_read(directory / BEST)
    return path if path.exists() else None


def scored_checkpoint(trial: StoredTrial, directory: Path | None) -> Path | None:
    """The file or sub-folder in which a program saved the scored epoch, if that is certain."""
    return None
