"""The scheduler of a search: it draws new points until the total is reached."""

from functools import partial
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BruteForceSampler, GridSampler

from trialwatch._scheduling.backing_off import backed_off, out_of_memory_streak
from trialwatch._scheduling.paths import Paths
from trialwatch._scheduling.points import Points
from trialwatch._scheduling.scheduler import Plan, Scheduler, Start, Strategy
from trialwatch._storage import keys, optuna_private
from trialwatch._storage.claims import Next
from trialwatch._storage.held_trial import HeldTrial
from trialwatch._storage.worker_storage import WorkerStorage

SAMPLER_TRIES = 3  # then a repeat is replaced by a point drawn at random


class Search(Scheduler):
    def __init__(self, plan: Plan, strategy: Strategy, storage: WorkerStorage) -> None:
        super().__init__(plan, strategy, storage)
        self._points = Points(self.study, storage.mirror, strategy, plan)
        self._paths = Paths(storage.mirror, set(strategy.space.searched), plan)

    def start(self, held: HeldTrial) -> Start:
        claimed, points, space = held.trial, self._points, self._strategy.space
        streak = out_of_memory_streak(self._storage.mirror.finished)
        steer, trial = partial(self._steered, held), self._open(held)
        if points.may_repeat(claimed):
            for attempt in range(1, 0 if self._strategy.is_grid else SAMPLER_TRIES + 1):
                if not points.is_repeat(space.draw(trial, steer), claimed):
                    break
                held.replace_params({}, {})
                trial = self._open(held, attempt)
            self._storage.settle(held, lambda: points.replace_repeat(held, in_order=not streak))
        drawn = space.draw(trial, steer)
        # The space may have changed since an earlier attempt.
        unused = (space.parameters.keys() | self._plan.former_names) - (
            drawn.keys() & space.searched
        )
        held.remove_params(unused & claimed.params.keys())
        if self._strategy.samplers.sets_constraints:
            held.set_hidden(keys.CONSTRAINED, True)
        optuna_private.route_suggestions(trial, partial(self._suggest, held, trial))
        params = space.with_constants(claimed.system_attrs.get(keys.PARAMS, {}), drawn)
        return Start(trial, params, self._seed(held, claimed.number))

    def _when_none_waits(self) -> Next:
        left = self._points.any_left() and (self._strategy.is_grid or self._paths.any_left())
        return Next.NEW if left else Next.USED_UP

    def _suggest(
        self, held: HeldTrial, trial: optuna.Trial, name: str, kind: BaseDistribution
    ) -> Any:
        with self.off_the_clock():
            return optuna_private.suggest(trial, name, kind, partial(self._steered, held))

    def _steered(self, held: HeldTrial, name: str, kind: BaseDistribution, proposal: Any) -> Any:
        if isinstance(self._strategy.samplers.first, (GridSampler, BruteForceSampler)):
            return proposal  # they keep their own account of what is tried
        if streak := out_of_memory_streak(self._storage.mirror.finished):
            proposal = backed_off(streak, name, kind, proposal)
        if not self._paths.may_repeat(held.trial, name, kind):
            return proposal

        def decide() -> None:
            held.remove_params(held.trial.params.keys() & {name})  # a transaction may run again
            value = self._paths.untried(held.trial, name, kind, proposal)
            held.set_param(name, kind.to_internal_repr(value), kind)

        self._storage.settle(held, decide)
        return held.trial.params[name]
