"""What optuna-dashboard shows of a finished trial. Its delete button removes only these copies."""

import hashlib
import json
import os
import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from optuna.trial import TrialState

from trialwatch._core import keys
from trialwatch._core.files import HISTORY, LOG
from trialwatch._core.files_logs import gist_of_log
from trialwatch._core.ownership import path_to_read
from trialwatch._core.text import printable
from trialwatch._run.metrics.history_file import read_history
from trialwatch._run.outcome import Outcome
from trialwatch._study.artifacts_chart import chart
from trialwatch._study.scheduling.scheduler import Plan

LONGEST_NOTE = 1800  # the dashboard loads every note with every request


LONGEST_LOG = 20_000
_ONLY_WORDS = re.compile(r"(?!.*(//|www))[A-Za-z0-9 ,.;:()/%+'-]*")


def publish(plan: Plan, uid: str, outcome: Outcome) -> dict[str, str]:
    """Put the files in the store, and return the system attributes that list them."""
    store, listed = f"{plan.artifacts}/", {}

    def add(name: str, mimetype: str, text: str | None = None) -> None:
        # The same id for each attempt at a trial, so that a crash leaves no stray file.
        id_ = str(uuid.UUID(bytes=hashlib.sha256(f"{uid}/{name}".encode()).digest()[:16]))
        with suppress(OSError):  # a picture must not cost a trial
            if text is None:
                _link_or_copy(path_to_read(plan.folder / uid / name), store + id_)
            else:
                with open(store + id_, "wb") as file:
                    file.write(text.encode())
            meta = {"artifact_id": id_, "filename": name, "mimetype": mimetype, "encoding": None}
            listed[keys.ARTIFACT + id_] = json.dumps(meta)

    rows = outcome.rows
    with suppress(OSError, ValueError):
        rows = read_history(plan.folder / uid) if rows is None else rows
    if picture := chart(rows or (), plan.metrics):
        add("curves.svg", "image/svg+xml", picture)
    add(HISTORY, "text/csv")
    if outcome.state == TrialState.FAIL:
        add(LOG, "text/plain", gist_of_log(plan.folder / uid, LONGEST_LOG))
    return listed


def note(plan: Plan, uid: str, outcome: Outcome, detail: str) -> str:
    """Why it was stopped, or a failed trial's traceback, as Markdown."""
    if outcome.state != TrialState.FAIL:
        # In a code span, text stays text.
        said = printable(detail).replace("`", "'")
        title = "Pruned" if outcome.state == TrialState.PRUNED else "Infeasible"
        return said and f"**{title}:** {said if _ONLY_WORDS.fullmatch(said) else f'`{said}`'}"
    log = gist_of_log(plan.folder / uid, LONGEST_NOTE)
    log = re.sub("(?<=~~)~", " ~", log)  # so that it cannot close the fence
    return log and f"~~~text\n{log}\n~~~"


def _link_or_copy(source: Path, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # an earlier attempt's is there, or the file system has no links
        with suppress(FileNotFoundError):
            os.unlink(target)
        shutil.copy(source, target)
