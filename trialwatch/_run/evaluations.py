"""What a run does with an evaluation beside metering it: keep its weights, and check its data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trialwatch._core.errors import SearchError
from trialwatch._core.libraries import is_users_class
from trialwatch._run.checkpoint.encoding import LostOnResuming, is_of_torch
from trialwatch._run.distributed import unwrapped
from trialwatch._run.introspection import read_locals, user_frames
from trialwatch._run.metrics.meters import Meters
from trialwatch._run.metrics.rows import Row, is_tensor
from trialwatch._run.state import RunState
from trialwatch._run.stateful.best_weights import EVALUATED, averages_among
from trialwatch._run.stateful.snapshot import checksums_of_last_parameters, copied


@dataclass
class Evaluated:
    """One evaluation, as far as it is needed to tell it from the next."""

    data: Any  # its loader
    moment: tuple[int, ...]  # equal for two evaluations with no training in between
    meters: Meters


def moment_of(state: RunState, model: Any = None) -> tuple[int, ...]:
    """The step, and a checksum of the last parameters, for a loop that meters no train batch."""
    return state.step, *checksums_of_last_parameters(model)


def refuse_a_second_data_set(
    state: RunState, first: Evaluated, second: Evaluated, fix: str
) -> None:
    """Stop where two data sets give the study's metric under one name: the test set could win."""
    if first.moment != second.moment or is_same_data(first.data, second.data):
        return
    one, other = first.meters.means(), second.meters.means()
    prefix = "final/" if state.span is None and state.span_starts else ""
    wanted = {key.removesuffix("/mean") for key in (*state.goal.metrics, *state.goal.constraints)}
    for key in sorted(one.keys() & other.keys()):
        if prefix + key in wanted and one[key] != other[key]:
            raise SearchError(
                f"Two data sets were evaluated as '{key}' with no training in between, and gave "
                f"{one[key]:.4g} and {other[key]:.4g}. Only one can be the study's. {fix}"
            )


def is_same_data(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(one) == len(other) and all(map(is_same_data, one, other))
    if not (hasattr(one, "dataset") and hasattr(other, "dataset")):
        return False
    if one.dataset is not other.dataset:
        return False
    return bool(np.array_equal(_samples_of(one), _samples_of(other)))


def _samples_of(loader: Any) -> Any:
    """The indices that a loader was given; empty if it takes all of its data set."""
    sampler = getattr(loader, "sampler", None)
    indices = getattr(sampler, "indices", sampler)
    is_listed = isinstance(indices, (list, tuple, range, np.ndarray)) or is_tensor(indices)
    return indices if is_listed else []


def check_data(state: RunState, name: str, evaluated: Evaluated, fix: str) -> None:
    """Refuse an evaluation that would replace one of other data. `fix` says what to write."""
    sources = state.open.sources
    if name in sources:
        refuse_a_second_data_set(state, sources[name], evaluated, fix)
    sources[name] = evaluated


def hold_the_weights(state: RunState, meters: Meters, model: Any = None) -> None:
    """Copy the weights that have just been evaluated, if they may be the ones to keep."""
    stateful, lead = state.stateful, state.lead_key(meters.higher_is_better)
    means = meters.means()
    if not stateful.models:
        return
    unnamed = unwrapped(model) if stateful.lacks(model) else None
    if state.span is None:
        return _hold_after_the_loop(state, means, unnamed)
    if lead not in means:
        return
    stateful.scored.forget()
    if stateful.is_sharded:  # gathering is costly, and every rank must come to the same answer
        if not state.open.steps:
            stateful.scored.hold()
        return
    directions = meters.higher_is_better | state.maximize
    is_up = {key.removesuffix("/mean"): up for key, up in directions.items()}[lead]
    score = -means[lead] if is_up else means[lead]
    if state.goal.function.returns_a_value or stateful.is_new_best(score):
        stateful.scored.hold(unnamed)


def _hold_after_the_loop(state: RunState, means: dict[str, float], unnamed_model: Any) -> None:
    """The function may return this score, or it may be the study's `final/` metric."""
    is_wanted = any(metric.startswith("final/") for metric in state.goal.metrics[:1])
    is_wanted |= state.goal.function.returns_a_value
    if is_wanted and state.span_starts and state.directory and not state.stateful.is_sharded:
        more = {} if unnamed_model is None else {EVALUATED: unnamed_model.state_dict()}
        weights = copied(state.stateful.weights() | more)
        state.evaluated_after_the_loop[" ".join(means)] = (means, weights)


def watch_unnamed_models(state: RunState) -> None:
    """Find the models in the function's variables, and in those objects' attributes."""
    stateful = state.stateful
    if not stateful.models or state.directory is None:
        return
    stateful.scored.watch_unnamed(
        {
            name: unwrapped(thing)
            for name, thing in _unnamed_variables(state).items()
            if is_of_torch(thing, "nn.Module") and stateful.lacks(thing)
        }
    )


def watch_averages(state: RunState) -> None:
    """Find the unnamed averages of the weights. A loop may make one late, or anew in each epoch."""
    stateful = state.stateful
    if not stateful.models or state.directory is None or stateful.is_sharded:
        return
    # The named objects are stored anyway, with their attributes.
    named = stateful.objects.values()
    attributes = [part for thing in named for part in getattr(thing, "__dict__", {}).values()]
    stored_ids = {id(thing) for thing in [*named, *attributes]}
    variables = {
        name: thing
        for name, thing in _unnamed_variables(state).items()
        if id(thing) not in stored_ids
        and type(thing) is not LostOnResuming  # reading its attributes would start the trial over
    }
    stateful.scored.watch_averages(averages_among(variables, stateful.models.values()))


def _unnamed_variables(state: RunState) -> dict[str, Any]:
    """The function's variables and its own objects' attributes, but for those the loop names."""
    found = {}
    for frame in user_frames(state.goal.function.package):
        for name, thing in read_locals(frame).items():
            found[name] = thing
            if is_users_class(type(thing)) and not is_of_torch(thing, "nn.Module"):
                parts = getattr(thing, "__dict__", {})
                found |= {f"{name}.{key}": part for key, part in parts.items()}
    objects = state.stateful.objects
    return {name: thing for name, thing in found.items() if name not in objects}


def note_metering(
    state: RunState, phase: str | None, values: Mapping[str, Any], is_a_batch: bool
) -> None:
    """If the metric is among values that are metered by hand, these weights scored it."""
    lead = state.lead_key()
    if lead and state.span and not state.stateful.is_sharded and not lead.startswith("train/"):
        name = lead.removeprefix(f"{phase}/") if phase else lead
        if name in values and (not phase or name != lead):
            if not state.stateful.scored.is_metered:
                watch_averages(state)
            state.stateful.scored.note_metering(state.step, is_a_batch)


def keep_other_bests(state: RunState, row: Row) -> None:
    """After an epoch has closed, for a function that may return another best than the metric's."""
    stateful = state.stateful
    is_wanted = state.goal.function.returns_a_value and stateful.objects and state.directory
    if is_wanted and not stateful.is_sharded and not state.ranks.rank:
        lead = state.lead_key() or ""
        state.other_bests.consider(
            state.epoch - 1,
            {key: row[key] for key in state.closing.logged if key != lead},
            state.best.get(lead),
            state.maximize,
            lambda: stateful.weights() | stateful.scored.in_place_of_the_live_ones(),
        )
