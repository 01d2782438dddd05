"""Clears finished trials' folders of what is no longer needed."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from trialwatch._files import BEST, CHECKPOINT, PARTIAL
from trialwatch._ranking import leaders, losses
from trialwatch._storage import keys
from trialwatch._storage.database import Database
from trialwatch._storage.reads import UNFINISHED, TrialFeed


def keepers(
    complete: Iterable[tuple[str, Sequence[float]]], maximize: Sequence[bool], most: int
) -> set[str]:
    """From the uids and values of complete trials, the uids that keep their `best.pt`."""
    return {uid for uid, _ in leaders(complete, lambda pair: losses(pair[1], maximize), most)}


def sweep(
    database: Database, study_id: int, folder: Path, maximize: Sequence[bool], most: int
) -> None:
    """Remove what a worker would have removed, had it not died."""
    left: dict[str, list[str]] = {}
    for uid in os.listdir(folder) if folder.is_dir() else ():
        with suppress(OSError):
            names = os.listdir(os.path.join(folder, uid))
            if names := [n for n in names if n in (BEST, CHECKPOINT) or n.endswith(PARTIAL)]:
                left[uid] = names
    if not left:
        return
    trials = database.read(TrialFeed(study_id, reports=()).read)
    kept = keepers([(t.uid, t.values) for t in trials if t.state == "COMPLETE"], maximize, most)
    for trial in trials:
        if trial.state not in UNFINISHED and keys.is_uid(trial.uid, trial.number):
            for name in left.get(trial.uid, ()):
                if name != BEST or trial.uid not in kept:
                    (folder / trial.uid / name).unlink(missing_ok=True)
