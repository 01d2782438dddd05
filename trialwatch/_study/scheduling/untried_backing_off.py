"""Steers a search away from points that keep running out of memory."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core.errors import is_out_of_memory
from trialwatch._core.unit_cube import from_place, to_places

AFTER = 3  # in a row


def out_of_memory_streak(finished: Sequence[FrozenTrial]) -> list[FrozenTrial]:
    """The latest trials, if enough of them ran out of memory."""

    def ran_out(trial: FrozenTrial) -> bool:
        return trial.state == TrialState.FAIL and is_out_of_memory(trial.user_attrs.get("reason"))

    streak = list(takewhile(ran_out, reversed(finished)))
    return streak if len(streak) >= AFTER else []


def backed_off(streak: list[FrozenTrial], name: str, kind: BaseDistribution, proposal: Any) -> Any:
    """By turns: smaller than any that failed, the smallest, and the farthest from them."""
    tried = [trial.params[name] for trial in streak if trial.distributions.get(name) == kind]
    if not tried:
        return proposal
    turn = (len(streak) - AFTER) % 3
    if isinstance(kind, CategoricalDistribution):
        sizes: list[Any] = [choice for choice in kind.choices if type(choice) in (int, float)]
        return min(sizes) if sizes and turn < 2 else min(kind.choices, key=tried.count)
    places, options = to_places(tried, kind), np.linspace(0, 1, 21)
    farthest = options[np.abs(options[:, None] - places).min(axis=1).argmax()]
    return from_place((places.min() / 2, 0, farthest)[turn], kind)
