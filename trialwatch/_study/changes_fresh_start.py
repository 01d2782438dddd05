"""`changed: fresh`: a study makes way for a new one of its name, and becomes `<name>.1`.

That is one renaming, in the transaction that opens the new study, so a kill finds it done or not
begun. No file moves: each trial's folder has a name of its own, and stays where it is.
"""

from itertools import count
from typing import Any

from trialwatch._config.study_file import StudyFile
from trialwatch._core import keys
from trialwatch._core.errors import InputError
from trialwatch._storage import leases, reads, writes
from trialwatch._storage.database import Sql
from trialwatch._storage.records import StoredStudy


def free_name(sql: Sql, study: StudyFile) -> str:
    """The first of `<name>.1`, `<name>.2`, … that names no study and no folder of one."""

    def is_free(name: str) -> bool:
        stored = reads.study_id(sql, name) or reads.study_id(sql, name + keys.RERUNS_SUFFIX)
        return not stored and not (study.folder / "runs" / name).exists()

    return next(filter(is_free, (f"{study.name}.{number}" for number in count(1))))


def refuse_while_running(sql: Sql, stored: StoredStudy) -> None:
    reruns = reads.study_id(sql, stored.name + keys.RERUNS_SUFFIX)
    for study_id in filter(None, [stored.id, reruns]):
        if running := leases.live(sql, study_id):
            raise InputError(
                f"changed=fresh cannot set '{stored.name}' aside while another launch trains it, "
                f"on {leases.host_of(running[0])}. Stop that launch, or wait for its end. One "
                f"that has vanished counts as running for {running[0]['seconds']:g} seconds."
            )


def set_aside(sql: Sql, stored: StoredStudy, new_name: str) -> None:
    """Rename a study, which must be locked, and its reruns with it."""
    reruns = reads.study_id(sql, stored.name + keys.RERUNS_SUFFIX)
    if reruns is not None:
        writes.lock_study(sql, reruns)
    refuse_while_running(sql, stored)
    writes.rename_study(sql, stored.id, new_name)
    marks: dict[str, Any] = {keys.SET_ASIDE: stored.name}
    writes.set_study_attrs(sql, stored.id, "user", marks)
    if reruns is not None:
        writes.rename_study(sql, reruns, new_name + keys.RERUNS_SUFFIX)
