"""The baseline's trial: queues it, gives it its values, and stops a search whose baseline fails.

A baseline's trial has its values under `keys.BASELINE_POINT`, for good. The user attribute
`baseline` is only on the present one. Optuna's own `params` have the nearest point of the space,
which is what samplers read.
"""

from collections.abc import Mapping
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from trialwatch._config.baseline import NOTHING_NEAR, nearest_in
from trialwatch._config.parameters import Choices, Constant, Range, is_equal, keep_proposal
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
    written = reads.read_study(sql, study_id).settings.get("baseline")
    usable = [
        trial
        for trial in stored
        if definition.baseline
        and _trains_the_baseline(trial, definition, written)
        and trial.state not in (TrialState.FAIL, TrialState.PRUNED)
        and trial.number not in excluded
    ]
    usable.sort(key=keys.is_baseline, reverse=True)  # if that is still the baseline, it stays so
    present = usable[0] if usable else None
    for trial in stored:
        if trial is not present and keys.is_baseline(trial):
            unmark_baseline(sql, trial)
            set_verdict_note(sql, study_id, [])  # which was of that baseline
    if not definition.baseline:
        return

    if present is None:
        mark_baseline(sql, study_id, _queue(sql, study_id, definition, stored))
        return
    values = present.system_attrs[keys.BASELINE_POINT] | definition.baseline  # with any new names
    writes.apply(sql, present.id, Changes(system_attrs={keys.BASELINE_POINT: to_json(values)}))
    if not keys.is_baseline(present):
        mark_baseline(sql, study_id, present.id)


def _trains_the_baseline(trial: StoredTrial, definition: Definition, written: Any) -> bool:
    """Whether a former or present baseline trains today's config, although the space may differ.

    A parameter that is not in the space has its default. So it is no new baseline if a parameter
    joins or leaves the space at that value. `written` is the study file's `baseline`.
    """
    had = trial.params
    constants = {name: form["value"] for name, form in definition.space.items() if "value" in form}
    named = written if isinstance(written, dict) else {}
    for name, value in definition.baseline.items():
        is_left_to_its_default = name not in named and name.partition(".")[0] not in named
        if name not in had and is_left_to_its_default:
            continue
        if not _has(definition.defaults | had, name, value):
            return False
    today = definition.defaults | constants | definition.baseline
    old_values = trial.system_attrs[keys.BASELINE_POINT]
    return all(_has(today, name, value) for name, value in old_values.items())


def _has(values: Mapping[str, Any], name: str, value: Any) -> bool:
    """Whether a name has this value. 0 and 0.0 are the same, but 0 and false are not."""
    if name not in values:
        return False
    return as_text(values[name]) == as_text(value) or (
        not isinstance(value, bool) and is_equal(values[name], value)
    )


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
        elif "low" in form and nearest_in(_range_of(form), value) == value:
            point[name] = value
        else:
            return {}
    return point


def _range_of(form: Mapping[str, Any]) -> Range:
    is_int = form["type"] == "int"
    step = form.get("step", 1 if is_int else None)
    return Range(form["low"], form["high"], form.get("log", False), step, is_int)


def is_outside_the_space(trial: AnyTrial) -> bool:
    """Whether a trial is a baseline that only stands near the point which Optuna has for it.

    Such a baseline is queued with no fixed parameters, so that it uses up no point of the space.
    """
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
        if not is_active or isinstance(parameter, Constant):
            continue
        nearest = nearest_in(parameter, params[name])
        if nearest is not NOTHING_NEAR:
            distribution = parameter.distribution()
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
