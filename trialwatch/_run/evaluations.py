"""What a run does with an evaluation beside metering it: keep its weights, and check its data."""

import operator
from dataclasses import dataclass
from typing import Any

from trialwatch._errors import SearchError
from trialwatch._evaluation.wrappers import unwrapped
from trialwatch._metrics.meters import Meters
from trialwatch._run.carried.contents import checksum_of_tensor
from trialwatch._run.carried.kinds import is_plain_tensor
from trialwatch._run.state import RunState


@dataclass
class Evaluated:
    """One evaluation, as far as it is needed to tell it from the next."""

    data: Any  # its loader
    moment: tuple[int, ...]  # equal for two evaluations with no training in between
    meters: Meters


def moment_of(state: RunState, model: Any = None) -> tuple[int, ...]:
    """The step, and a checksum of the last parameters, for a loop that meters no train batch."""
    parameters = list(model.parameters())[-2:] if hasattr(model, "named_parameters") else []
    return state.step, *map(checksum_of_tensor, filter(is_plain_tensor, parameters))


def refuse_a_second_data_set(
    state: RunState, first: Evaluated, second: Evaluated, fix: str
) -> None:
    """Stop where two data sets give the study's metric under one name: the test set could win."""
    if first.moment != second.moment or is_same_data(first.data, second.data):
        return
    one, other = first.meters.means(), second.meters.means()
    prefix = "final/" if state.span is None and state.span_starts else ""
    wanted = {key.removesuffix("/mean") for key in (*state.goal.metrics, *state.goal.limits)}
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
    chosen = (getattr(getattr(each, "sampler", None), "indices", None) for each in (one, other))
    return one.dataset is other.dataset and bool(operator.is_(*chosen))


def hold_the_weights(state: RunState, meters: Meters, model: Any = None) -> None:
    """Copy the weights that have just been evaluated, if they may turn out to be the best."""
    stateful, lead = state.stateful, state.lead_key(meters.higher_is_better)
    is_in_a_loop = state.span is not None
    if not stateful.models or not is_in_a_loop or lead not in meters.means():
        return
    stateful.scored.forget()
    if stateful.is_sharded:  # gathering is costly, and every rank must come to the same answer
        if not state.open.steps:
            stateful.scored.hold()
        return
    is_up = {
        k.removesuffix("/mean"): up for k, up in (meters.higher_is_better | state.maximize).items()
    }
    value = meters.means()[lead]
    may_be_returned = state.goal.function.returns_a_value
    if may_be_returned or stateful.is_new_best(-value if is_up[lead] else value):
        stateful.scored.hold(unwrapped(model) if stateful.lacks(model) else None)
