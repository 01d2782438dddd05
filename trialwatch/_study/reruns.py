"""Queues trials again under new seeds, in a study of their own beside the search's."""

from collections.abc import Sequence
from typing import Any

from trialwatch._config.study_file import StudyFile
from trialwatch._storage import keys, reads, writes
from trialwatch._storage.database import Database, Sql
from trialwatch._storage.reads import StoredTrial, TrialFeed
from trialwatch._storage.writes import Changes, to_json
from trialwatch._study.open import check_stored, make_folders
from trialwatch._worker.messages import Plan


def rerun_name(study: StudyFile) -> str:
    return f"{study.name}.rerun"


def open_reruns(
    originals: Sequence[StoredTrial],
    seeds: int,
    study: StudyFile,
    findings: dict[str, Any],
    database: Database,
) -> tuple[Plan, list[str]]:
    """Queue each repeat that is not stored yet, or that failed."""
    warnings = check_stored(study, findings, database)
    name, folder = rerun_name(study), study.output / "reruns"

    def transaction(sql: Sql) -> Plan:
        search = reads.find_study(sql, study.name)
        assert search is not None
        writes.insert_study(sql, name, search.directions)
        study_id = sql.value("SELECT study_id FROM studies WHERE study_name = ?", name)
        writes.lock_study(sql, study_id)
        stored = [t for t in TrialFeed(study_id, reports=()).read(sql) if t.state != "FAIL"]
        if not all(keys.RERUN in trial.hidden for trial in stored):
            study.document.refuse(("name",), f"reruns go into '{name}', which is another study.")
        writes.set_study_attrs(sql, study_id, "user", {keys.FORMAT: keys.FORMAT_VERSION})
        if search.metrics:
            writes.set_study_attrs(sql, study_id, "system", {keys.METRIC_NAMES: search.metrics})
        known = {(t.hidden[keys.RERUN]["uid"], t.hidden[keys.RERUN]["repeat"]) for t in stored}
        new = [(t, r) for r in range(seeds) for t in originals if (t.uid, r) not in known]
        for original, repeat in new:
            about = to_json({"uid": original.uid, "repeat": repeat, "params": original.params})
            changes = Changes(
                drawn=original.drawn,
                attrs={"rerun_of": to_json(original.uid)},
                hidden={keys.RERUN: about},
            )
            writes.apply(sql, writes.insert_trial(sql, study_id, "WAITING"), changes)
        seed, total = search.attrs.get(keys.SEED, 0), len(stored) + len(new)
        return Plan(
            study_id, name, seed, total, folder, tuple(search.metrics or ["value"]), is_rerun=True
        )

    return make_folders(database.write(transaction)), warnings
