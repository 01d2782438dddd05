"""The scheduler of a search: it draws new points until the total or the budget is reached."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BruteForceSampler, GridSampler
from optuna.trial import FrozenTrial, TrialState

from trialwatch._config.parameters import suggested
from trialwatch._core import keys, optuna_private
from trialwatch._storage.leases import Next, Running
from trialwatch._storage.worker_storage import HeldTrial, WorkerStorage
from trialwatch._study.scheduling.budget import BudgetTracker
from trialwatch._study.scheduling.scheduler import Plan, Scheduler, Strategy, TrialStart
from trialwatch._study.scheduling.starting_points import WarmPoints
from trialwatch._study.scheduling.untried import Paths, Points, backed_off, out_of_memory_streak
from trialwatch.pruning._context import SearchContext

SAMPLER_TRIES = 3  # then a repeat is replaced by a point drawn at random
A_TRIAL = 0.4  # of a whole training, on average, when trials are scarce


class SearchScheduler(Scheduler):
    def __init__(self, plan: Plan, strategy: Strategy, storage: WorkerStorage) -> None:
        super().__init__(plan, strategy, storage)
        self._points = Points(self.study, storage.cache, strategy, plan)
        self._paths = Paths(storage.cache, set(strategy.space.searched), plan)
        self._warm_points = WarmPoints(() if strategy.is_grid else plan.earlier, storage.cache)
        self._ledger = plan.budget and BudgetTracker(
            plan.budget, storage.cache, plan.reports_by_step
        )
        kinds = {name: kind.distribution() for name, kind in strategy.space.searched.items()}
        self._usual = SearchContext(kinds, plan.first_trial_since_change, plan.earlier)

    def next(self, running: Running) -> FrozenTrial | Next:
        cache, total = self._storage.cache, self._plan.total
        waiting = cache.select([TrialState.WAITING])
        if retried := [trial for trial in waiting if keys.RETRY in trial.system_attrs]:
            return retried[0]  # someone asked for it, whatever the limits
        if total is not None and cache.n_complete_or_pruned + running.trials >= total:
            return (
                Next.WAIT if running.elsewhere and cache.n_complete_or_pruned < total else Next.DONE
            )
        if self._ledger and self._ledger.uncommitted() <= 0:
            # The budget cuts off no trial.
            waiting, wanted = [t for t in waiting if keys.LEASE in t.system_attrs], Next.DONE
        else:
            wanted = Next.NEW if waiting or self._has_points() else Next.USED_UP
        if waiting:
            return waiting[0]
        # A running trial may yet free its point, or its share of the budget.
        return Next.WAIT if running.trials and wanted is not Next.NEW else wanted

    def start(self, held: HeldTrial) -> TrialStart:
        claimed, points, space = held.trial, self._points, self._strategy.space
        drawn_earlier = set(claimed.params)
        streak = out_of_memory_streak(self._storage.cache.finished)
        context = self._context(claimed)
        steer, trial = partial(self._steered, held), self._open(held, context)
        if points.may_repeat(claimed):
            for attempt in range(1, 0 if self._strategy.is_grid else SAMPLER_TRIES + 1):
                if not points.is_repeat(space.draw(trial, steer), claimed):
                    break
                held.replace_params({}, {})
                trial = self._open(held, replace(context, attempt=attempt))
            self._storage.decide_under_lock(
                held, lambda: points.replace_repeat(held, in_order=not streak)
            )
        drawn = space.draw(trial, steer)
        # The space may have changed since an earlier attempt.
        unused = (space.parameters.keys() | self._plan.former_names) - (
            drawn.keys() & space.searched
        )
        held.remove_params(unused & claimed.params.keys())
        if self._strategy.samplers.sets_constraints:
            held.set_system_attr(keys.CONSTRAINED, True)
        optuna_private.route_suggestions(trial, partial(self._suggest, held, trial))
        changed = None
        if claimed.system_attrs.get(keys.CODE, 0) != self._plan.code_version:
            changed = "the code or a constant has changed"
        elif drawn_earlier != claimed.params.keys():
            changed = "the search space has changed"
        return TrialStart(trial, drawn, self._seed(held, claimed.number), changed)

    def _has_points(self) -> bool:
        return self._points.any_left() and (self._strategy.is_grid or self._paths.any_left())

    def _context(self, claimed: FrozenTrial) -> SearchContext:
        """The search plans for whichever limit comes first."""
        cache, plan, ledger = self._storage.cache, self._plan, self._ledger
        # The total itself must not count: a search to 20 and then to 40 trials is one to 40.
        by_trials = A_TRIAL * ((plan.total or math.inf) - cache.n_complete_or_pruned)
        if not ledger or not plan.budget or by_trials < (left := ledger.trainings_left(claimed)):
            return replace(self._usual, trials_are_scarce=bool(plan.total))
        # Cheap points teach the most for their cost; the last ones only have to be good.
        thrift = min(1.0, 3 * max(0.0, ledger.left() + ledger.cost(claimed)) / plan.budget.amount)
        return replace(self._usual, trainings_left=left, thrift=thrift, spent_on=ledger.cost)

    def _suggest(
        self, held: HeldTrial, trial: optuna.Trial, name: str, kind: BaseDistribution
    ) -> Any:
        with self.off_the_clock():
            return suggested(trial, name, kind, partial(self._steered, held))

    def _steered(self, held: HeldTrial, name: str, kind: BaseDistribution, proposal: Any) -> Any:
        if isinstance(self._strategy.samplers.first, (GridSampler, BruteForceSampler)):
            return proposal  # they keep their own account of what is tried
        proposal = self._warm_points.value(held.trial, name, kind, proposal)
        if streak := out_of_memory_streak(self._storage.cache.finished):
            proposal = backed_off(streak, name, kind, proposal)
        if not self._paths.may_repeat(held.trial, name, kind):
            return proposal

        def decide() -> None:
            held.remove_params(held.trial.params.keys() & {name})  # a transaction may run again
            value = self._paths.untried(held.trial, name, kind, proposal)
            held.set_param(name, kind.to_internal_repr(value), kind)

        self._storage.decide_under_lock(held, decide)
        return held.trial.params[name]
