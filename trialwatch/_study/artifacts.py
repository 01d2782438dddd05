"""What optuna-dashboard shows of a finished trial. Its delete button removes only these copies."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from trialwatch._files import HISTORY, LOG, last_lines
from trialwatch._storage import keys, writes
from trialwatch._storage.database import Sql
from trialwatch._study.chart import chart
from trialwatch._text import printable_lines, without_passwords
from trialwatch._worker.messages import Plan

LONGEST_NOTE = 1800  # the dashboard loads every note with every request


def publish(plan: Plan, uid: str, rows: Sequence[dict[str, Any]], failed: bool) -> dict[str, str]:
    """Put the files in the store, and return the system attributes that list them."""
    store, listed = f"{plan.artifacts}/", {}

    def add(name: str, mimetype: str, text: str | None = None) -> None:
        # The same id for each attempt at a trial, so that a crash leaves no stray file.
        id_ = str(uuid.UUID(bytes=hashlib.sha256(f"{uid}/{name}".encode()).digest()[:16]))
        with suppress(OSError):  # a picture must not cost a trial
            if text is None:
                _link_or_copy(f"{plan.folder}/{uid}/{name}", store + id_)
            else:
                with open(store + id_, "wb") as file:
                    file.write(text.encode())
            meta = {"artifact_id": id_, "filename": name, "mimetype": mimetype, "encoding": None}
            listed[keys.ARTIFACT + id_] = json.dumps(meta)

    if picture := chart(rows, plan.metrics):
        add("curves.svg", "image/svg+xml", picture)
    add(HISTORY, "text/csv")
    if failed:
        add(LOG, "text/plain", _end_of_log(plan, uid, 200))
    return listed


def note_failure(sql: Sql, plan: Plan, trial_id: int, uid: str) -> None:
    """Show the traceback as the trial's note, unless someone has written one."""
    version, text = (key.format(trial_id) for key in keys.NOTE)
    query = "SELECT 1 FROM study_system_attributes WHERE study_id = ? AND key = ?"
    if (log := _end_of_log(plan, uid, 30)[-LONGEST_NOTE:]) and not sql.value(
        query, plan.study_id, version
    ):
        log = re.sub("(?<=~~)~", " ~", log)[-LONGEST_NOTE:]  # so that it cannot close the fence
        note = {version: 1, text: f"~~~text\n{log}\n~~~"}
        writes.set_study_attrs(sql, plan.study_id, "system", note)


def _end_of_log(plan: Plan, uid: str, lines: int) -> str:
    return printable_lines(without_passwords(last_lines(plan.folder / uid / LOG, lines)))


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # an earlier attempt's is there, or the file system has no links
        with suppress(FileNotFoundError):
            os.unlink(target)
        shutil.copyfile(source, target)
