"""The baseline's trial: queues it, gives it its values, and stops a search whose baseline fails.

A baseline's trial has its values under `keys.BASELINE_POINT`, for good. The user attribute
`baseline` is only on the present one. Optuna's own `params` have the nearest point of the space,
which is what samplers read.
"""

from collections.abc import Mapping
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from trialwatch._config.baseline import nearest_in
from trialwatch._config.parameters import Choices, Constant, Range, keep_proposal
from trialwatch._config.study_file import Definition
from trialwatch._core import keys
from trialwatch._core.errors import SearchError
from trialwatch._core.files import LOG, log_excerpt
from trialwatch._core.ranking import AnyTrial
from trialwatch._core.serialization import as_text
from trialwatch._run.outcome import STOPPED_BY_HAND
from trialwatch._storage import reads, writes
from trialwatch._storage.database import Sql
from trialwatch._storage.records import StoredTrial
from trialwatch._storage.worker_storage import HeldTrial
from trialwatch._storage.writes import Changes, to_json
from trialwatch._study.notes import mark_baseline, set_verdict_note, unmark_baseline
from trialwatch._study.repeating import value_behind
from trialwatch._study.scheduling.scheduler import Plan, Strategy


def enqueue_baseline(sql: Sql, study_id: int, definition: Definition) -> None:
    """Make a trial with the study file's baseline the only one that is marked so.

    That is a stored trial, if one has those values and has a result or may yet get one. Otherwise
    a new one is queued.
    """
    ids = reads.system_attr_by_trial_id(sql, study_id, keys.BASELINE_POINT)
    stored = [reads.read_trial(sql, trial_id) for trial_id in sorted(ids)]
    excluded = reads.excluded_numbers(sql, study_id)
    usable = [
        trial
        for trial in stored
        if _text_of(trial.system_attrs[keys.BASELINE_POINT]) == _text_of(definition.baseline)
        and trial.state not in (TrialState.FAIL, TrialState.PRUNED)
        and trial.number not in excluded
    ]
    present = usable[0] if usable else None
    for trial in stored:
        if trial is not present and keys.is_baseline(trial):
            unmark_baseline(sql, trial)
            set_verdict_note(sql, study_id, [])  # which was of that baseline
    if not definition.baseline or (present and keys.is_baseline(present)):
        return

    trial_id = present.id if present else _queue(sql, study_id, definition, stored)
    mark_baseline(sql, study_id, trial_id)


def _queue(sql: Sql, study_id: int, definition: Definition, former: list[StoredTrial]) -> int:
    """Give a waiting trial the baseline's values, and return its id.

    A former baseline that never began is reused, as nobody wants its old values trained.
    """
    unused = next(filter(_has_never_begun, former), None)
    trial_id = unused.id if unused else writes.insert_trial(sql, study_id, TrialState.WAITING)
    system_attrs: dict[str, str | None] = {
        keys.BASELINE_POINT: to_json(definition.baseline),
        keys.FIXED_PARAMS: to_json(_as_a_point_of_the_space(definition)),
    }
    writes.apply(sql, trial_id, Changes(system_attrs=system_attrs))
    return trial_id


def _text_of(values: Mapping[str, Any]) -> str:
    return as_text(sorted(values.items()))


def _has_never_begun(trial: StoredTrial) -> bool:
    is_claimed_or_asked_for = keys.LEASE in trial.system_attrs or keys.RETRY in trial.system_attrs
    return trial.state == TrialState.WAITING and not is_claimed_or_asked_for


def _as_a_point_of_the_space(definition: Definition) -> dict[str, Any]:
    """The baseline as Optuna stores a point, or nothing if any value lies outside the space."""
    point = {}
    for name, value in definition.baseline.items():
        form = definition.space.get(name, {})
        if "choices" in form and (index := Choices(form["choices"]).index(value)) is not None:
            point[name] = definition.labels[name][index]
        elif "low" in form and nearest_in(_range_of(form), value) == [value]:
            point[name] = value
        else:
            return {}
    return point


def _range_of(form: Mapping[str, Any]) -> Range:
    is_int = form["type"] == "int"
    step = form.get("step", 1 if is_int else None)
    return Range(form["low"], form["high"], form.get("log", False), step, is_int)


def is_outside_the_space(trial: AnyTrial) -> bool:
    """Whether a trial is a baseline that only stands near the point which Optuna has for it."""
    attrs = trial.system_attrs
    return keys.BASELINE_POINT in attrs and not attrs.get(keys.FIXED_PARAMS)


def params_of_baseline(held: HeldTrial, trial: optuna.Trial, strategy: Strategy) -> dict[str, Any]:
    """The parameters that a baseline trains with. The nearest ones are stored for the sampler."""
    space = strategy.space
    values = held.trial.system_attrs[keys.BASELINE_POINT]
    params: dict[str, Any] = {}
    for name, parameter in space.parameters.items():
        is_active = space.is_active(name, params)
        if name not in values:
            if is_active:  # a constant, or a parameter that is newer than this former baseline
                params[name] = parameter.draw(trial, name, keep_proposal)
            continue
        params[name] = value_behind(name, values[name], parameter, strategy.baseline)
        if is_active and not isinstance(parameter, Constant):
            distribution = parameter.distribution()
            for nearest in nearest_in(parameter, params[name]):
                held.set_param(name, distribution.to_internal_repr(nearest), distribution)
    return params


def refuse_a_baseline_without_a_value(trial: FrozenTrial, plan: Plan) -> None:
    """Raise `SearchError` if the baseline has failed or diverged. The user may stop it by hand."""
    reason = trial.user_attrs.get("reason")
    if trial.state not in (TrialState.FAIL, TrialState.PRUNED) or reason == STOPPED_BY_HAND.reason:
        return
    folder = plan.trial_folder(str(trial.user_attrs.get("uid")))
    raise SearchError(
        f"The baseline has no value to compare trials with. It ended with: {reason}\n"
        "Mend `baseline` or the training, and run the same command again.\n"
        f"From {folder / LOG}:\n{log_excerpt(folder)}"
    )
