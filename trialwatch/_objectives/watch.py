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
from trialwatch._errors import InputError
from trialwatch._objectives.function import Objective
from trialwatch._run import life
from trialwatch._run.checkpoint.randomness import derive_seed
from trialwatch._run.dispatch import ObserverLike
from trialwatch._run.goal import Goal, parse_best
from trialwatch._run.record import Record
from trialwatch._storage import keys, optuna_private
from trialwatch.pruning._curve import maximized


class Watched:
    """What `watch` returns. A study file may name it, and then adds to its settings."""

    def __init__(self, objective: Objective, directory: Path | None) -> None:
        functools.update_wrapper(self, objective.function, updated=())
        self.objective, self.directory = objective, directory

    def __call__(self, trial: optuna.Trial) -> Any:
        objective = self._for_study(trial.study)
        uid = keys.new_uid(trial.number)
        directory = self.directory and self.directory / uid
        trial.set_user_attr = functools.partial(_set_attr, trial)  # type: ignore[method-assign]
        params = objective.space.draw(trial)
        run = objective.new_run(Record(trial), uid, derive_seed(uid), params, directory)
        return life.conduct(run, lambda: objective.call(run))

    def _for_study(self, study: optuna.Study) -> Objective:
        maximize = tuple(maximized(study))
        metrics = self.objective.goal.metrics
        if metrics and len(metrics) != len(maximize):
            raise InputError(f"watch has {len(metrics)} metrics for {len(maximize)} directions.")
        goal = replace(self.objective.goal, maximize=maximize)
        objective = replace(self.objective, goal=goal).checked(Document({}, "watch"))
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
        objective = Objective(function, searched, Goal(metrics), list(observers), parse_best(best))
        if space is not None:  # else a study file may yet bring one
            objective.checked(document)
        return Watched(objective, None if directory is None else Path(directory))

    return wrap if fn is None else wrap(fn)


def _set_attr(trial: optuna.Trial, key: str, value: Any) -> None:
    """Optuna's own storages cannot take a NumPy or torch value as an attribute."""
    optuna.Trial.set_user_attr(trial, key, _plain(value))


def _plain(value: Any) -> Any:
    if type(value) is dict:
        return {key: _plain(inner) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value
