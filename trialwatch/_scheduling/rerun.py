"""The scheduler of `rerun`: only what is queued, unpruned, each repeat under its own seed."""

from dataclasses import replace
from typing import Any

from optuna.pruners import NopPruner

from trialwatch._scheduling.scheduler import Plan, Scheduler, Start, Strategy
from trialwatch._space.parameters import Constant
from trialwatch._storage import keys
from trialwatch._storage.claims import Next
from trialwatch._storage.held_trial import HeldTrial
from trialwatch._storage.worker_storage import WorkerStorage
from trialwatch.pruning._forecast.circumstances import Circumstances


class Rerun(Scheduler):
    def __init__(self, plan: Plan, strategy: Strategy, storage: WorkerStorage) -> None:
        super().__init__(plan, replace(strategy, pruner=NopPruner()), storage)

    def start(self, held: HeldTrial) -> Start:
        """Nothing is drawn, even if the space has changed."""
        space, original = self._strategy.space, held.trial.system_attrs[keys.RERUN]
        drawn, params = space.as_written(held.trial.params), dict[str, Any]()
        for name, kind in space.parameters.items():
            if name in drawn:
                params[name] = drawn[name]
            elif isinstance(kind, Constant) and space.is_active(name, params):
                params[name] = kind.value
            elif name in original["params"]:  # it was a constant then
                params[name] = original["params"][name]
        seed = self._seed(held, ("rerun", original["repeat"]))
        return Start(
            self._open(held, Circumstances()),
            space.with_constants(original["params"], params),
            seed,
        )

    def is_stopped(self) -> bool:
        return False  # that is about the search

    def _when_none_waits(self) -> Next:
        return Next.DONE
