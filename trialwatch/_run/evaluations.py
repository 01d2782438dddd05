"""What a run does when the metric is measured, beside metering the numbers.

It checks that two data sets are not evaluated under one name, since the test set could then choose
the winner. That is `check_data`.

And it sees to it that the weights which scored are there when `best.pt` is written. The copies are
kept in `stateful/best_weights.py`, and the functions here decide when one is due:

    a loop begins               watch_unnamed_models
    an evaluation has ended     hold_the_weights
    run.log or run.batch        note_metering
    an epoch begins to close    watch_averages
    an epoch has closed         keep_other_bests
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trialwatch._core.errors import SearchError
from trialwatch._core.libraries import is_users_class
from trialwatch._core.ranking import as_loss
from trialwatch._run.checkpoint.encoding import LostOnResuming
from trialwatch._run.distributed import unwrapped
from trialwatch._run.introspection import read_locals, user_frames
from trialwatch._run.metrics.meters import Meters
from trialwatch._run.metrics.rows import Row, bare_key, is_tensor
from trialwatch._run.state import RunState
from trialwatch._run.stateful.best_weights import EVALUATED, find_averages
from trialwatch._run.stateful.snapshot import (
    States,
    checksums_of_last_parameters,
    copy_state,
    is_torch_instance,
)


@dataclass
class Evaluated:
    """One evaluation, as far as it is needed to tell it from the next."""

    data: Any  # its loader
    moment: tuple[int, ...]  # equal for two evaluations with no training in between
    meters: Meters


def moment_of(state: RunState, model: Any = None) -> tuple[int, ...]:
    """Return numbers that change whenever the model trains.

    They are the step and, for a loop that meters no train batch, checksums of the model.
    """
    return (state.step, *checksums_of_last_parameters(model))


def check_data(state: RunState, name: str, evaluated: Evaluated, fix: str) -> None:
    """Note an evaluation, and refuse it if it would replace this epoch's one of other data.

    `fix` is the sentence that tells the user what to write instead.
    """
    earlier = state.open_epoch.sources.get(name)
    if earlier is not None:
        refuse_a_second_data_set(state, earlier, evaluated, fix)
    state.open_epoch.sources[name] = evaluated


def refuse_a_second_data_set(
    state: RunState, first: Evaluated, second: Evaluated, fix: str
) -> None:
    """Raise `SearchError` if two data sets give a metric or a constraint under one name."""
    if first.moment != second.moment or is_same_data(first.data, second.data):
        return
    one = first.meters.means()
    other = second.meters.means()
    prefix = "final/" if state.is_after_a_loop else ""
    judged = {bare_key(key) for key in (*state.goal.metrics, *state.goal.constraints)}
    for key in sorted(one.keys() & other.keys()):
        if prefix + key in judged and one[key] != other[key]:
            raise SearchError(
                f"Two data sets were evaluated as '{key}' with no training in between, and gave "
                f"{one[key]:.4g} and {other[key]:.4g}. Only one can be the study's. {fix}"
            )


def is_same_data(one: Any, other: Any) -> bool:
    """Whether two loaders, or two lists of loaders, give the same samples of one data set."""
    if one is other:
        return True
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(one) == len(other) and all(map(is_same_data, one, other))
    if not (hasattr(one, "dataset") and hasattr(other, "dataset")):
        return False
    if one.dataset is not other.dataset:
        return False
    return bool(np.array_equal(_indices_of(one), _indices_of(other)))


def _indices_of(loader: Any) -> Any:
    """The indices that a loader was given; empty if it takes all of its data set."""
    sampler = getattr(loader, "sampler", None)
    indices = getattr(sampler, "indices", sampler)
    is_listed = isinstance(indices, (list, tuple, range, np.ndarray)) or is_tensor(indices)
    return indices if is_listed else []


def hold_the_weights(state: RunState, meters: Meters, model: Any = None) -> None:
    """Copy the weights that have just been evaluated, if they may be the ones to keep.

    `meters` has the evaluation's results, and `model` is what was evaluated, if that is known.
    """
    stateful = state.stateful
    means = meters.means()
    if not stateful.models:
        return
    unnamed_model = unwrapped(model) if stateful.lacks(model) else None
    if state.span is None:
        _hold_after_the_loop(state, means, unnamed_model)
        return
    lead = state.lead_key(meters.higher_is_better)
    if lead is None or lead not in means:
        return

    stateful.scored.forget()
    if stateful.is_sharded:
        # Gathering is costly, and every rank must come to the same answer. So it is done only for
        # a loop that evaluates before it trains.
        if not state.open_epoch.steps:
            stateful.scored.hold()
        return
    score = as_loss(means[lead], _is_maximized(state, meters, lead))
    if state.goal.function.returns_a_value or stateful.is_new_best(score):
        stateful.scored.hold(unnamed_model)


def _is_maximized(state: RunState, meters: Meters, key: str) -> bool:
    """A key's direction: the run's, or else the one that the evaluation gave it."""
    declared = meters.higher_is_better | state.maximize
    directions = {bare_key(name): higher for name, higher in declared.items()}
    return directions[key]


def _hold_after_the_loop(state: RunState, means: dict[str, float], unnamed_model: Any) -> None:
    """Copy the weights of an evaluation after the loop, if its score may be the trial's value."""
    metrics = state.goal.metrics
    has_a_final_metric = bool(metrics) and metrics[0].startswith("final/")
    if not (has_a_final_metric or state.goal.function.returns_a_value):
        return
    if not state.span_starts or state.directory is None or state.stateful.is_sharded:
        return
    evaluated = {} if unnamed_model is None else {EVALUATED: unnamed_model.state_dict()}
    weights = copy_state(state.stateful.weights() | evaluated)
    state.evaluated_after_the_loop[" ".join(means)] = (means, weights)


def note_metering(
    state: RunState, phase: str | None, values: Mapping[str, Any], is_a_batch: bool
) -> None:
    """Note that the live weights scored the metric, if it is among values metered by hand."""
    lead = state.lead_key()
    if not lead or state.span is None or state.stateful.is_sharded or lead.startswith("train/"):
        return
    if phase and not lead.startswith(f"{phase}/"):
        return
    name = lead.removeprefix(f"{phase}/") if phase else lead
    if name not in values:
        return
    scored = state.stateful.scored
    if not scored.is_metered:
        watch_averages(state)
    scored.note_metering(state.step, is_a_batch)


def watch_unnamed_models(state: RunState) -> None:
    """Find the models in the function's variables that the loop did not name."""
    stateful = state.stateful
    if not stateful.models or state.directory is None:
        return
    models = {
        name: unwrapped(thing)
        for name, thing in _unnamed_variables(state).items()
        if is_torch_instance(thing, "nn.Module") and stateful.lacks(thing)
    }
    stateful.scored.unnamed.set_models(models)


def watch_averages(state: RunState) -> None:
    """Find the moving averages of the weights that the loop did not name.

    A loop may make one late, or anew in each epoch. So they are looked for whenever they may be
    copied: when the metric is first metered by hand, and when an epoch closes.
    """
    stateful = state.stateful
    if not stateful.models or state.directory is None or stateful.is_sharded:
        return
    stored_ids = set()  # the named objects are stored anyway, with their attributes
    for named in stateful.objects.values():
        stored_ids.add(id(named))
        stored_ids.update(map(id, getattr(named, "__dict__", {}).values()))
    variables = {
        name: thing
        for name, thing in _unnamed_variables(state).items()
        if id(thing) not in stored_ids
        and type(thing) is not LostOnResuming  # reading its attributes would start the trial over
    }
    averages = find_averages(variables, stateful.models.values())
    if averages:  # none are found once the function has returned, so the last ones stay
        stateful.scored.unnamed.averages = averages


def _unnamed_variables(state: RunState) -> dict[str, Any]:
    """The function's variables and its own objects' attributes, but for those the loop names."""
    variables = {}
    for frame in user_frames(state.goal.function.package):
        for name, thing in read_locals(frame).items():
            variables[name] = thing
            if is_users_class(type(thing)) and not is_torch_instance(thing, "nn.Module"):
                for attribute, value in getattr(thing, "__dict__", {}).items():
                    variables[f"{name}.{attribute}"] = value
    named = state.stateful.objects
    return {name: thing for name, thing in variables.items() if name not in named}


def keep_other_bests(state: RunState, row: Row) -> None:
    """Note the epoch that has closed, with its weights, if the function may return its figures."""
    stateful = state.stateful
    if not state.goal.function.returns_a_value or stateful.is_sharded or state.ranks.rank > 0:
        return

    def weights() -> States:
        if not stateful.objects or state.directory is None:
            return {}  # only the epoch matters, as there will be no best.pt
        return stateful.weights() | stateful.scored.in_place_of_the_live_ones()

    lead = state.lead_key() or ""
    logged = {key: row[key] for key in state.closing_epoch.logged}
    if state.goal.value_window:  # the metric's best has no copy otherwise
        lead_value = None
    else:
        lead_value = state.best.get(lead)
        logged.pop(lead, None)
    state.other_bests.consider(state.epoch - 1, logged, lead, lead_value, state.maximize, weights)
