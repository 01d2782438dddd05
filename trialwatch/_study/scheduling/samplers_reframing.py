"""Shows a sampler the trials of an earlier space as if they were of today's."""

import copy
from dataclasses import dataclass
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from trialwatch._config.space import Space
from trialwatch._core.unit_cube import from_place

_CMA_STATE = ("cma:", "sepcma:", "cmawm:")  # it is in the coordinates of its own space


@dataclass(frozen=True)
class Reframing:
    """Most samplers search only what all trials share, or what the first one had."""

    space: Space
    since: int  # the first trial of today's space and code

    def __call__(self, trials: list[FrozenTrial]) -> list[FrozenTrial]:
        if not self.since:
            return trials
        complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
        # Only the latest trials show what the function draws by itself.
        today = {name: kind for trial in complete for name, kind in trial.distributions.items()}
        today |= {name: kind.distribution() for name, kind in self.space.searched.items()}
        earlier = {name for trial in trials if trial.number < self.since for name in trial.params}
        recent = [trial.params for trial in complete if trial.number >= self.since]
        always = {n for n in today.keys() - earlier if all(n in params for params in recent)}
        always = (always | self.space.searched.keys()) - self.space.conditions.keys()
        return [_reframed(t, today, always) if t.number < self.since else t for t in trials]


def _reframed(
    trial: FrozenTrial, today: dict[str, BaseDistribution], always: set[str]
) -> FrozenTrial:
    kinds = {name: today.get(name, kind) for name, kind in trial.distributions.items()}
    kinds |= {name: kind for name, kind in today.items() if name in always}
    if kinds == trial.distributions or not trial.state.is_finished():
        return trial
    kept = {n: v for n, v in trial.params.items() if n in kinds and _holds(kinds[n], v)}
    twin = copy.copy(trial)
    twin.distributions = kinds
    twin.params = {name: from_place(0.5, kind) for name, kind in kinds.items()} | kept
    twin.system_attrs = {k: v for k, v in twin.system_attrs.items() if not k.startswith(_CMA_STATE)}
    if len(kept) < len(kinds):  # it has no place in today's space
        twin.state = TrialState.FAIL
    return twin


def _holds(kind: Any, value: Any) -> bool:
    if isinstance(kind, CategoricalDistribution):
        return value in kind.choices
    return isinstance(value, (int, float)) and kind.low <= value <= kind.high
