"""Queues trials again under new seeds, in a study of their own beside the search's."""

from collections.abc import Sequence
from dataclasses import replace

from optuna.trial import TrialState

from trialwatch._config.definition import Definition
from trialwatch._config.study_file import StudyFile
from trialwatch._scheduling.rerun import Rerun
from trialwatch._scheduling.scheduler import Plan
from trialwatch._storage import keys, reads, writes
from trialwatch._storage.database import Database, Sql
from trialwatch._storage.reads import TrialFeed
from trialwatch._storage.records import StoredTrial
from trialwatch._storage.writes import Changes, to_json
from trialwatch._study.open import check_stored, make_folders, new_plan


def open_reruns(
    originals: Sequence[StoredTrial],
    seeds: int,
    study: StudyFile,
    definition: Definition,
    database: Database,
) -> tuple[Plan, list[str]]:
    """Queue each repeat that is not stored yet, or that failed."""
    warnings = check_stored(study, definition, database)
    name = f"{study.name}.rerun"

    def transaction(sql: Sql) -> Plan:
        search = reads.find_study(sql, study.name)
        assert search is not None
        study_id = writes.open_study(sql, name, search.directions).id
        stored = [
            t for t in TrialFeed(study_id, reports=()).read(sql) if t.state != TrialState.FAIL
        ]
        if not all(keys.RERUN in trial.system_attrs for trial in stored):
            study.document.refuse(("name",), f"reruns go into '{name}', which is another study.")
        writes.set_study_attrs(sql, study_id, "user", {keys.FORMAT: keys.FORMAT_VERSION})
        if search.metrics:
            writes.set_study_attrs(sql, study_id, "system", {keys.METRIC_NAMES: search.metrics})
        known = {
            (t.system_attrs[keys.RERUN]["uid"], t.system_attrs[keys.RERUN]["repeat"])
            for t in stored
        }
        new = [(t, r) for r in range(seeds) for t in originals if (t.uid, r) not in known]
        for original, repeat in new:
            about = to_json({"uid": original.uid, "repeat": repeat, "params": original.params})
            changes = Changes(
                drawn=dict(original.drawn),
                attrs={"rerun_of": to_json(original.uid)},
                hidden={keys.RERUN: about},
            )
            writes.apply(sql, writes.insert_trial(sql, study_id, TrialState.WAITING), changes)
        plan = new_plan(Rerun, study, search, study.output / "reruns")
        return replace(plan, study_id=study_id, study_name=name, total=len(stored) + len(new))

    return make_folders(database.write(transaction)), warnings
