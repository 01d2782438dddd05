"""`trialwatch rerun`: trains finished trials again under new seeds.

The reruns are the trials of a study of their own, `<name>.rerun`, so they never mix with the
search's. `open_reruns` queues one for each original and seed, with a `RerunRecord` that says what
it trains. `RerunScheduler` then hands them to the workers. A rerun that is stored already is not
trained again, so the command can be resumed, or given more seeds.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from optuna.pruners import NopPruner
from optuna.trial import FrozenTrial, TrialState

from trialwatch._config.parameters import Constant, suggested
from trialwatch._config.space import Space
from trialwatch._config.study_file import StudyFile
from trialwatch._core import keys, optuna_private
from trialwatch._core.errors import InputError
from trialwatch._core.masking import masked
from trialwatch._core.secrets import MASK
from trialwatch._core.serialization import as_text, normalize_stored
from trialwatch._storage import reads, writes
from trialwatch._storage.database import Database, Sql
from trialwatch._storage.leases import Next, RunningTrials
from trialwatch._storage.records import RerunRecord, StoredStudy, StoredTrial
from trialwatch._storage.worker_storage import HeldTrial, WorkerStorage
from trialwatch._storage.writes import Changes, to_json
from trialwatch._study import changes
from trialwatch._study.changes import CurrentSetup
from trialwatch._study.compatibility import Compatibility
from trialwatch._study.open import check_locations, make_folders, new_plan
from trialwatch._study.scheduling.scheduler import Plan, Scheduler, Strategy, TrialStart
from trialwatch.pruning._context import SearchContext


def open_reruns(
    originals: Sequence[StoredTrial],
    seeds: int,
    search_id: int,
    current: CurrentSetup,
    database: Database,
) -> tuple[Plan, list[str]]:
    """Queue `seeds` reruns of each original. Return the launch's plan, and warnings for the user.

    Only those that are not stored yet, or that failed, are added. `search_id` is the id of the
    study that the originals were read from.
    """
    study = current.study
    check_locations(study, database)
    space = current.definition.space
    constants_by_uid = {trial.uid: _changed_constants(trial, space) for trial in originals}
    name = study.name + keys.RERUNS_SUFFIX

    def transaction(sql: Sql) -> Plan:
        search = writes.lock_or_create_study(sql, study.name, [])
        if search.id != search_id:
            raise InputError(f"The study '{study.name}' has just been replaced. Run this again.")
        Compatibility(sql, study, search, current.definition).check()
        code_digest = _settle_code_change(sql, search, current)
        study_id = writes.lock_or_create_study(sql, name, search.directions).id
        stored = _read_reruns(sql, study_id, name, study)
        _copy_study_attrs(sql, search, study_id)

        by_identity = {_identity(trial.system_attrs[keys.RERUN]): trial for trial in stored}
        asked = []
        for repeat, original in product(range(seeds), originals):
            record = RerunRecord(
                uid=original.uid,
                repeat=repeat,
                constants=constants_by_uid[original.uid],
                seconds=study.settings.time_per_trial,
                params=original.params,
            )
            if code_digest:
                record["code"] = code_digest
            trial = by_identity.get(_identity(record))
            if trial is None:
                trial = _enqueue(sql, study_id, original, record)
            asked.append(trial)

        finished = [trial for trial in stored if trial.state.is_finished()]
        to_train = [trial for trial in asked if not trial.state.is_finished()]
        return replace(
            new_plan(RerunScheduler, current, search, study.output / "reruns"),
            study_id=study_id,
            study_name=name,
            total=len(finished) + len(to_train),
            reruns=frozenset(trial.number for trial in asked),
        )

    return make_folders(database.write(transaction)), _constant_warnings(constants_by_uid)


def _changed_constants(trial: StoredTrial, space: Mapping[str, Any]) -> dict[str, Any]:
    """The constants of the current space, given in its stored form, that the trial did not have."""
    old_texts = {name: as_text(normalize_stored(value)) for name, value in trial.params.items()}
    changed = {}
    for name, form in space.items():
        if "value" not in form:
            continue
        if "when" in form and name not in old_texts:
            continue  # its condition did not hold for this trial
        if old_texts.get(name) != as_text(normalize_stored(form["value"])):
            changed[name] = form["value"]
    return changed


def _constant_warnings(constants_by_uid: Mapping[str, dict[str, Any]]) -> list[str]:
    """A warning that names the constants in which any rerun differs from its original."""
    changed: dict[str, Any] = {}
    for constants in constants_by_uid.values():
        changed |= constants
    if not changed:
        return []
    pairs = " ".join(f"{name}={as_text(value)}" for name, value in changed.items())
    return [f"Unlike the search's trials, the repeats train with {pairs}."]


def _settle_code_change(sql: Sql, search: StoredStudy, current: CurrentSetup) -> str | None:
    """Do as `changed` says, if the code is no longer the search's.

    Under `fresh`, return the digest of the code, which keeps its reruns apart from all others.
    Under `same`, the code is stored as the search's own.
    """
    differences = changes.Differences(search, current)
    if not differences.of_code:
        return None
    on_change = current.study.settings.changed
    if on_change == "ask":
        changes.refuse(differences.of_code, changes.FRESH_FOR_RERUNS)
    if on_change == "fresh":
        return current.digest
    record = differences.new_record(differences.stored_version)
    writes.set_study_attrs(sql, search.id, "user", {keys.CODE: record})
    return None


def _read_reruns(sql: Sql, study_id: int, name: str, study: StudyFile) -> list[StoredTrial]:
    """The stored reruns that have not failed. Refuses a study that only has the reruns' name."""
    trials = reads.TrialFeed(study_id, reports=()).read(sql)
    trials = [trial for trial in trials if trial.state != TrialState.FAIL]
    if not all(keys.RERUN in trial.system_attrs for trial in trials):
        study.document.refuse(("name",), f"reruns go into '{name}', which is another study.")
    return trials


def _copy_study_attrs(sql: Sql, search: StoredStudy, study_id: int) -> None:
    """Give the study of the reruns the format and the metrics' names, which its readers need."""
    writes.set_study_attrs(sql, study_id, "user", {keys.FORMAT: keys.FORMAT_VERSION})
    if search.metrics:
        writes.set_study_attrs(sql, study_id, "system", {keys.METRIC_NAMES: search.metrics})


def _identity(record: RerunRecord) -> tuple[str, int, str]:
    """What two reruns share if they are the same training."""
    return record["uid"], record["repeat"], keys.kind_of_rerun(record)


def _enqueue(sql: Sql, study_id: int, original: StoredTrial, record: RerunRecord) -> StoredTrial:
    """Create a waiting trial with the original's parameters, but for those that are constants."""
    constants = record["constants"]
    rows = Changes(
        drawn={name: drawn for name, drawn in original.drawn.items() if name not in constants},
        user_attrs={"rerun_of": to_json(original.uid)},
        system_attrs={keys.RERUN: to_json(record)},
    )
    pinned = {name: value for name, value in constants.items() if name in original.drawn}
    if pinned:  # a function that calls suggest_* itself must get the constant too
        rows.system_attrs[keys.FIXED_PARAMS] = to_json(pinned)
    trial_id = writes.insert_trial(sql, study_id, TrialState.WAITING)
    writes.apply(sql, trial_id, rows)
    return reads.read_trial(sql, trial_id)


class RerunScheduler(Scheduler):
    """Runs the reruns that this launch has asked for, each under its own seed, and prunes none."""

    def __init__(self, plan: Plan, strategy: Strategy, storage: WorkerStorage) -> None:
        super().__init__(plan, replace(strategy, pruner=NopPruner()), storage)

    def next(self, running: RunningTrials) -> FrozenTrial | Next:
        unfinished = self._storage.cache.select([TrialState.WAITING, TrialState.RUNNING])
        asked = [trial for trial in unfinished if trial.number in self._plan.reruns]
        for trial in asked:
            if trial.state == TrialState.WAITING:
                return trial
        return Next.WAIT if asked else Next.DONE

    def start(self, held: HeldTrial) -> TrialStart:
        record: RerunRecord = held.trial.system_attrs[keys.RERUN]
        params = params_of_rerun(
            self._strategy.space, held.trial.params, record["params"], record.get("constants", ())
        )
        seed = self._run_seed(held, ("rerun", record["repeat"]))
        trial = self._open_trial(held, SearchContext())
        optuna_private.route_suggestions(trial, partial(suggested, trial))
        return TrialStart(trial, params, seed)

    def is_stopped(self) -> bool:
        return False  # an objective's `study.stop()` is meant for the search


def params_of_rerun(
    space: Space, labels: Mapping[str, Any], earlier: Mapping[str, Any], changed: Collection[str]
) -> dict[str, Any]:
    """The parameters with which an earlier trial is trained again. Nothing is drawn.

    `labels` are those that the trial drew, as Optuna stores them, and `earlier` are all that it
    got. The constants that are named in `changed` take their values from the current `space`.
    """
    drawn = space.as_written(labels)
    params: dict[str, Any] = {}
    for name, parameter in space.parameters.items():
        depends_on_a_change = any(parent in changed for parent in space.conditions.get(name, {}))
        if depends_on_a_change and not space.is_active(name, params):
            continue
        if name in drawn and name not in changed:
            params[name] = drawn[name]
        elif isinstance(parameter, Constant):
            if space.is_active(name, params):
                params[name] = parameter.value
        elif name in earlier:  # it is searched now, and was a constant then
            params[name] = earlier[name]

    # The other constants get the trial's own values, where the database has kept those whole.
    for name, value in params.items():
        is_constant = isinstance(space.parameters[name], Constant)
        if not is_constant or name in changed or name not in earlier:
            continue
        if _survives_storage(value) and MASK not in str(earlier[name]):
            params[name] = earlier[name]
    return params


def _survives_storage(value: Any) -> bool:
    """Whether a value comes back from the database as it was: plain JSON, with no secret."""
    if type(value) is dict:
        return all(type(key) is str and _survives_storage(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_survives_storage, value))
    return type(value) in (type(None), bool, int, float, str) and masked(value) == value
