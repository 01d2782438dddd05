"""A training function as an ordinary Optuna objective.

study = optuna.create_study(direction="minimize")
study.optimize(trialwatch.watch(train, metric="val/loss", space=space), n_trials=20)
"""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import optuna

from trialwatch._config.document import Document
from trialwatch._config.space_reader import read_space
from trialwatch._core import keys, optuna_private
from trialwatch._core.errors import InputError
from trialwatch._core.ranking import Ranking
from trialwatch._core.seeds import derive_seed
from trialwatch._objectives.objective import FunctionObjective
from trialwatch._objectives.signature import checked
from trialwatch._run.dispatch import ObserverLike
from trialwatch._run.record import Record
from trialwatch._run.run import RunSpec
from trialwatch._run.state import Goal, checked_best
from trialwatch._study.scheduling.pruners import ask_pruner


class Watched:
    """What `watch` returns. A study file may name it, and then adds to its settings."""

    def __init__(self, objective: FunctionObjective, directory: Path | None) -> None:
        functools.update_wrapper(self, objective.function, updated=())
        self.objective, self.directory = objective, directory

    def __call__(self, trial: optuna.Trial) -> Any:
        objective = self._for_study(trial.study)
        uid = keys.new_uid(trial.number)
        directory = self.directory and self.directory / uid
        spec = RunSpec(uid, derive_seed(uid), directory, objective.goal, Record(trial), ask_pruner)
        outcome = objective.run(spec, objective.space.draw(trial))
        for key, value in outcome.ending_attrs(optuna_private.frozen(trial)).items():
            spec.record.set_user_attr(key, value)
        if outcome.error is not None:
            raise outcome.error
        return outcome.values[0] if outcome.values and len(outcome.values) == 1 else outcome.values

    def _for_study(self, study: optuna.Study) -> FunctionObjective:
        maximize = Ranking.of(study.directions).maximize
        metrics = self.objective.goal.metrics
        if metrics and len(metrics) != len(maximize):
            raise InputError(f"watch has {len(metrics)} metrics for {len(maximize)} directions.")
        goal = replace(self.objective.goal, maximize=maximize)
        objective = checked(replace(self.objective, goal=goal), Document({}, "watch"))
        if metrics and study.metric_names is None:
            optuna_private.set_metric_names(study, list(metrics))
        return objective


@overload
def watch(fn: Callable[..., Any], **options: Any) -> Watched: ...
@overload
def watch(**options: Any) -> Callable[[Callable[..., Any]], Watched]: ...
def watch(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    *,
    metric: str | Sequence[str] | None = None,
    space: Mapping[str, Any] | None = None,
    observers: Iterable[ObserverLike] = (),
    best: Mapping[str, str] | None = None,
    directory: str | os.PathLike[str] | None = None,
) -> Watched | Callable[[Callable[..., Any]], Watched]:
    """Wrap `fn(run, **params)` for `study.optimize`; or decorate it, with or without options."""

    def wrap(function: Callable[..., Any]) -> Watched:
        document = Document({}, "watch")
        metrics = (metric,) if isinstance(metric, str) else tuple(metric or ())
        searched = read_space(space or {}, document)
        goal, bests = Goal(metrics), checked_best(best)
        objective = FunctionObjective(searched, goal, list(observers), bests, function=function)
        if space is not None:  # else a study file may yet bring one
            checked(objective, document)
        return Watched(objective, None if directory is None else Path(directory))

    return wrap if fn is None else wrap(fn)
