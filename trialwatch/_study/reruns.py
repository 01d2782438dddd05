"""Queues trials again under new seeds, in a study of their own beside the search's."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from optuna.pruners import NopPruner
from optuna.trial import FrozenTrial, TrialState

from trialwatch._config.parameters import Constant, suggested
from trialwatch._config.space import Space
from trialwatch._core import keys, optuna_private
from trialwatch._core.errors import InputError
from trialwatch._core.masking import masked
from trialwatch._core.secrets import MASK
from trialwatch._core.serialization import as_text, normalize_stored
from trialwatch._storage import reads, writes
from trialwatch._storage.database import Database, Sql
from trialwatch._storage.leases import Next, Running
from trialwatch._storage.reads import TrialFeed
from trialwatch._storage.records import StoredStudy, StoredTrial
from trialwatch._storage.worker_storage import HeldTrial, WorkerStorage
from trialwatch._storage.writes import Changes, to_json
from trialwatch._study import changes
from trialwatch._study.changes import CurrentSetup
from trialwatch._study.compatibility import Compatibility
from trialwatch._study.open import check_places, make_folders, new_plan
from trialwatch._study.scheduling.scheduler import Plan, Scheduler, Strategy, TrialStart
from trialwatch.pruning._context import SearchContext

# The scheduler of `rerun`: only what is queued, unpruned, each repeat under its own seed.


class RerunScheduler(Scheduler):
    def __init__(self, plan: Plan, strategy: Strategy, storage: WorkerStorage) -> None:
        super().__init__(plan, replace(strategy, pruner=NopPruner()), storage)

    def next(self, running: Running) -> FrozenTrial | Next:
        unfinished = self._storage.cache.select([TrialState.WAITING, TrialState.RUNNING])
        asked = [trial for trial in unfinished if trial.number in self._plan.reruns]
        waiting = (trial for trial in asked if trial.state == TrialState.WAITING)
        return next(waiting, Next.WAIT if asked else Next.DONE)

    def start(self, held: HeldTrial) -> TrialStart:
        about = held.trial.system_attrs[keys.RERUN]
        params = params_of_rerun(
            self._strategy.space, held.trial.params, about["params"], about.get("constants", ())
        )
        seed = self._seed(held, ("rerun", about["repeat"]))
        trial = self._open(held, SearchContext())
        optuna_private.route_suggestions(trial, partial(suggested, trial))
        return TrialStart(trial, params, seed)

    def is_stopped(self) -> bool:
        return False  # that is about the search


def params_of_rerun(
    space: Space, labels: Mapping[str, Any], earlier: Mapping[str, Any], changed: Collection[str]
) -> dict[str, Any]:
    """An earlier trial's parameters, but for the `changed` constants. Nothing is drawn."""
    drawn, params = space.as_written(labels), dict[str, Any]()
    for name, kind in space.parameters.items():
        if space.conditions.get(name, {}).keys() & changed and not space.is_active(name, params):
            continue
        if name in drawn and name not in changed:
            params[name] = drawn[name]
        elif isinstance(kind, Constant) and space.is_active(name, params):
            params[name] = kind.value
        elif name in earlier and not isinstance(kind, Constant):  # it was a constant then
            params[name] = earlier[name]
    for name in params.keys() & earlier.keys() - set(changed):
        is_constant = isinstance(space.parameters[name], Constant)
        if is_constant and _is_plain(params[name]) and MASK not in str(earlier[name]):
            params[name] = earlier[name]
    return params


def _is_plain(value: Any) -> bool:
    """Whether it comes back from the database as it was."""
    if type(value) is dict:
        return all(type(key) is str and _is_plain(inner) for key, inner in value.items())
    if type(value) is list:
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str) and masked(value) == value


def open_reruns(
    originals: Sequence[StoredTrial],
    seeds: int,
    search_id: int,
    today: CurrentSetup,
    database: Database,
) -> tuple[Plan, list[str]]:
    """Queue each repeat that is not stored yet, or that failed."""
    study, definition = today.study, today.definition
    check_places(study, database)
    changed = {trial.uid: changed_constants(trial, definition.space) for trial in originals}
    warnings = []
    if applied := {n: v for constants in changed.values() for n, v in constants.items()}:
        pairs = " ".join(f"{name}={as_text(value)}" for name, value in applied.items())
        warnings.append(f"Unlike the search's trials, the repeats train with {pairs}.")
    name = study.name + keys.RERUNS_SUFFIX

    def transaction(sql: Sql) -> Plan:
        search = writes.open_study(sql, study.name, [])
        if search.id != search_id:
            raise InputError(f"The study '{study.name}' has just been replaced. Run this again.")
        Compatibility(sql, study, search, definition)
        other_code = _other_code(sql, search, today)
        study_id = writes.open_study(sql, name, search.directions).id
        stored = [
            t for t in TrialFeed(study_id, reports=()).read(sql) if t.state != TrialState.FAIL
        ]
        if not all(keys.RERUN in trial.system_attrs for trial in stored):
            study.document.refuse(("name",), f"reruns go into '{name}', which is another study.")
        writes.set_study_attrs(sql, study_id, "user", {keys.FORMAT: keys.FORMAT_VERSION})
        if search.metrics:
            writes.set_study_attrs(sql, study_id, "system", {keys.METRIC_NAMES: search.metrics})
        known = {_identity(trial.system_attrs[keys.RERUN]): trial for trial in stored}
        asked, unfinished = set(), 0
        for repeat, original in product(range(seeds), originals):
            about = {"uid": original.uid, "repeat": repeat, "constants": changed[original.uid]}
            about["seconds"] = study.settings.time_per_trial
            about |= {"code": other_code} if other_code else {}
            trial = known.get(_identity(about)) or _queue(sql, study_id, original, about)
            asked.add(trial.number)
            unfinished += not trial.state.is_finished()
        total = sum(trial.state.is_finished() for trial in stored) + unfinished
        plan = new_plan(RerunScheduler, today, search, study.output / "reruns")
        return replace(
            plan, study_id=study_id, study_name=name, total=total, reruns=frozenset(asked)
        )

    return make_folders(database.write(transaction)), warnings


def _other_code(sql: Sql, search: StoredStudy, today: CurrentSetup) -> str | None:
    """The digest of today's code, if the repeats are to be kept apart from the search's code."""
    changed, answer = changes.Differences(search, today), today.study.settings.changed
    if not changed.of_code:
        return None
    if answer == "ask":
        changes.refuse(changed.of_code, changes.FRESH_RERUNS)
    if answer == "fresh":
        return today.digest
    record = changed.record(changed.stored_version)
    writes.set_study_attrs(sql, search.id, "user", {keys.CODE: record})
    return None


def changed_constants(trial: StoredTrial, space: Mapping[str, Any]) -> dict[str, Any]:
    """Those of today's space, in its stored form, that the trial did not have."""
    had = {name: as_text(normalize_stored(value)) for name, value in trial.params.items()}
    return {
        name: form["value"]
        for name, form in space.items()
        if "value" in form
        and (name in had or "when" not in form)
        and had.get(name) != as_text(normalize_stored(form["value"]))
    }


def _identity(about: Mapping[str, Any]) -> str:
    return f"{about['uid']} {about['repeat']} {keys.kind_of_rerun(about)}"


def _queue(sql: Sql, study_id: int, original: StoredTrial, about: dict[str, Any]) -> StoredTrial:
    row = Changes(
        drawn={
            name: drawn for name, drawn in original.drawn.items() if name not in about["constants"]
        },
        user_attrs={"rerun_of": to_json(original.uid)},
        system_attrs={keys.RERUN: to_json(about | {"params": original.params})},
    )
    if pinned := {n: v for n, v in about["constants"].items() if n in original.drawn}:
        row.system_attrs[keys.FIXED_PARAMS] = to_json(pinned)  # for a function that draws it itself
    writes.apply(sql, trial_id := writes.insert_trial(sql, study_id, TrialState.WAITING), row)
    return reads.read_trial(sql, trial_id)
