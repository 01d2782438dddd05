"""The scheduler of `rerun`: only what is queued, unpruned, each repeat under its own seed."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from optuna.pruners import NopPruner
from optuna.trial import FrozenTrial, TrialState

from trialwatch._config.parameters import Constant, suggested
from trialwatch._config.space import Space
from trialwatch._core import keys, optuna_private
from trialwatch._core.masking import masked
from trialwatch._core.secrets_names import MASK
from trialwatch._storage.leases_claims import Next, Running
from trialwatch._storage.worker_storage import WorkerStorage
from trialwatch._storage.worker_storage_held_trial import HeldTrial
from trialwatch._study.scheduling.scheduler import Plan, Scheduler, Start, Strategy
from trialwatch.pruning._context import Circumstances


class Rerun(Scheduler):
    def __init__(self, plan: Plan, strategy: Strategy, storage: WorkerStorage) -> None:
        super().__init__(plan, replace(strategy, pruner=NopPruner()), storage)

    def next(self, running: Running) -> FrozenTrial | Next:
        unfinished = self._storage.mirror.select([TrialState.WAITING, TrialState.RUNNING])
        asked = [trial for trial in unfinished if trial.number in self._plan.repeats]
        waiting = (trial for trial in asked if trial.state == TrialState.WAITING)
        return next(waiting, Next.WAIT if asked else Next.DONE)

    def start(self, held: HeldTrial) -> Start:
        about = held.trial.system_attrs[keys.RERUN]
        params = repeated(
            self._strategy.space, held.trial.params, about["params"], about.get("constants", ())
        )
        seed = self._seed(held, ("rerun", about["repeat"]))
        trial = self._open(held, Circumstances())
        optuna_private.route_suggestions(trial, partial(suggested, trial))
        return Start(trial, params, seed)

    def is_stopped(self) -> bool:
        return False  # that is about the search


def repeated(
    space: Space, labels: Mapping[str, Any], earlier: Mapping[str, Any], changed: Collection[str]
) -> dict[str, Any]:
    """An earlier trial's parameters, but for the `changed` constants. Nothing is drawn."""
    drawn, params = space.as_written(labels), dict[str, Any]()
    for name, kind in space.parameters.items():
        if space.conditions.get(name, {}).keys() & changed and not space.is_active(name, params):
            continue
        if name in drawn and name not in changed:
            params[name] = drawn[name]
        elif isinstance(kind, Constant) and space.is_active(name, params):
            params[name] = kind.value
        elif name in earlier and not isinstance(kind, Constant):  # it was a constant then
            params[name] = earlier[name]
    for name in params.keys() & earlier.keys() - set(changed):
        is_constant = isinstance(space.parameters[name], Constant)
        if is_constant and _is_plain(params[name]) and MASK not in str(earlier[name]):
            params[name] = earlier[name]
    return params


def _is_plain(value: Any) -> bool:
    """Whether it comes back from the database as it was."""
    if type(value) is dict:
        return all(type(key) is str and _is_plain(inner) for key, inner in value.items())
    if type(value) is list:
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str) and masked(value) == value
