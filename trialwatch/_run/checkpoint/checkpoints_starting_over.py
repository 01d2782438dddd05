"""Clears a folder for an attempt or a run that starts over. Nothing of the user's is deleted."""

import warnings
from pathlib import Path

from trialwatch._core.errors import Notice
from trialwatch._core.files import BEST, CHECKPOINT, HISTORY, LOG, PARAMS, READINGS, SPOOLS
from trialwatch._core.ownership import is_ours, path_to_read, prefixed
from trialwatch._core.ownership_set_aside import SetAside, root_for_trial
from trialwatch._core.ownership_weights import holds_weights
from trialwatch._run.state import RunState


def make_way(directory: Path, why: str | None, everything: bool) -> None:
    """Set aside what the earlier attempt wrote: `everything`, or else its weights and checkpoints.

    The user is told if there is a reason to give, or if anything was moved.
    """
    aside = SetAside(root_for_trial(directory))
    # These two go first: if we are killed half-way, the next attempt must start over too.
    if is_ours(checkpoint := path_to_read(directory / CHECKPOINT)):
        aside.move(checkpoint)
    remove_readings(directory)
    if is_ours(history := path_to_read(directory / HISTORY)):
        history.unlink()
    params = directory / PARAMS
    staying = [directory / LOG, *filter(is_ours, (params, prefixed(params)))]
    for path in sorted(directory.iterdir()):
        if path not in staying and (everything or holds_weights(path)):
            aside.move(path)
    said = f"Trial {directory.name} starts over" + (f": {why}." if why else ".")
    if aside.folder:
        said += f" What it had written is in {aside.folder}."
    if why or aside.folder:
        warnings.warn(said, Notice, stacklevel=2)


def set_aside_an_earlier_run(state: RunState) -> None:
    """A `Run` with no study may be given a folder that another has used."""
    if state.directory is None or state.record.trial is not None or state.ranks.rank:
        return
    params, best = (path_to_read(state.directory / name) for name in (PARAMS, BEST))
    has_had_a_run = is_ours(params)
    if is_ours(best) or has_had_a_run:  # earlier releases did not mark their best.pt
        state.aside.move(best)
    if has_had_a_run:
        state.aside.move(params)


def remove_readings(directory: Path) -> None:
    """Our notes of a program's output. The spools are ours only beside our journal."""
    if is_ours(directory / READINGS):
        for name in (*SPOOLS, READINGS):
            (directory / name).unlink(missing_ok=True)
