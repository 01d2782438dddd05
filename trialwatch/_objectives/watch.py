"""Turns a training function into an ordinary Optuna objective, for a study of the user's own.

    study = optuna.create_study(direction="minimize")
    study.optimize(trialwatch.watch(train, metric="val/loss", space=space), n_trials=20)

Optuna then samples, prunes and stores. There is no launch, so nothing resumes.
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
from trialwatch._objectives.signature import fit_to_signature
from trialwatch._run.dispatch import ObserverLike
from trialwatch._run.record import Record
from trialwatch._run.run import RunSpec
from trialwatch._run.state import Goal, checked_best
from trialwatch._study.scheduling.pruners import ask_pruner


class Watched:
    """The Optuna objective that `watch` returns.

    A study file may also name one as its `objective`, and then adds its own settings to these.
    """

    def __init__(self, objective: FunctionObjective, directory: Path | None) -> None:
        functools.update_wrapper(self, objective.function, updated=())
        self.objective = objective
        self.directory = directory  # in which each trial gets a folder

    def __call__(self, trial: optuna.Trial) -> Any:
        """Run one trial. Return its value, or raise what pruned or failed it, as Optuna expects."""
        objective = self._objective_for(trial.study)
        uid = keys.new_uid(trial.number)
        directory = None if self.directory is None else self.directory / uid
        record = Record(trial)
        spec = RunSpec(uid, derive_seed(uid), directory, objective.goal, record, ask_pruner)
        outcome = objective.run(spec, objective.space.draw(trial))

        for key, value in outcome.ending_attrs(optuna_private.frozen(trial)).items():
            record.set_user_attr(key, value)
        if outcome.error is not None:
            raise outcome.error
        if outcome.values and len(outcome.values) == 1:
            return outcome.values[0]
        return outcome.values

    def _objective_for(self, study: optuna.Study) -> FunctionObjective:
        """The objective with the study's directions, which `watch` itself is not told.

        A study that has no names for its metrics gets ours.
        """
        maximize = Ranking.of(study.directions).maximize
        metrics = self.objective.goal.metrics
        if metrics and len(metrics) != len(maximize):
            raise InputError(f"watch has {len(metrics)} metrics for {len(maximize)} directions.")
        goal = replace(self.objective.goal, maximize=maximize)
        objective = fit_to_signature(replace(self.objective, goal=goal), _watch_as_a_document())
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
    """Wrap `fn(run, **params)` for `study.optimize`; or decorate it, with or without options.

    Args:
        fn: The training function.
        metric: The key that is reported to the pruner, or one key for each of the study's
            directions. Its best is the trial's value, unless the function returns one.
        space: The parameters to draw, written as in a study file.
        observers: The observers of each run.
        best: Other keys whose best is kept, each with "minimize" or "maximize".
        directory: Where each trial gets a folder. Without it, no file is written.
    """

    def wrap(function: Callable[..., Any]) -> Watched:
        document = _watch_as_a_document()
        metrics = (metric,) if isinstance(metric, str) else tuple(metric or ())
        objective = FunctionObjective(
            space=read_space(space or {}, document),
            goal=Goal(metrics),
            best=checked_best(best),
            observers=list(observers),
            function=function,
        )
        if space is not None:  # else a study file may yet bring one
            fit_to_signature(objective, document)  # to refuse now, and not in the first trial
        return Watched(objective, None if directory is None else Path(directory))

    return wrap if fn is None else wrap(fn)


def _watch_as_a_document() -> Document:
    """Stands in for a study file, so that an error names `watch` as its place."""
    return Document({}, "watch")
