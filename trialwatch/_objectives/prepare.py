"""Imports what a study file names, and refuses what does not fit. It writes nothing."""

import hashlib
import inspect
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from optuna.pruners import BasePruner

from trialwatch._config import imports
from trialwatch._config.components import build_pruner
from trialwatch._config.space_reader import read_enqueued
from trialwatch._config.study_file import StudyFile, check_objectives
from trialwatch._objectives.function import Objective
from trialwatch._objectives.watch import Watched
from trialwatch._run.dispatch import ObserverLike
from trialwatch._run.goal import Goal, parse_best
from trialwatch._run.observer import SETTINGS, Observer
from trialwatch._scheduling.samplers import Samplers
from trialwatch._space.parameters import as_text, own_copy
from trialwatch._space.space import MOST_GRID_POINTS, Space


@dataclass
class Prepared:
    objective: Objective
    samplers: Samplers
    pruner: BasePruner
    findings: dict[str, Any]  # as plain data, for a supervisor that has imported none of this


def prepare(study: StudyFile) -> Prepared:
    settings, document = study.settings, study.document
    samplers, pruner = Samplers(study), build_pruner(study)
    if study.space.searched:  # before the objective's import, which may be slow
        _check_space(study, study.space)
    named = imports.resolve(settings.objective, study, ("objective",))
    own = named.objective if isinstance(named, Watched) else Objective(named, Space(), Goal())
    metrics = settings.metric or list(own.goal.metrics)
    check_objectives(settings.model_copy(update={"metric": metrics}), document)
    maximize = tuple(direction == "maximize" for direction in settings.direction)
    inherited = {n: p for n, p in own.space.parameters.items() if n not in study.space.parameters}
    conditions = {n: c for n, c in own.space.conditions.items() if n in inherited}
    for name in {parent for c in conditions.values() for parent in c} - inherited.keys():
        document.refuse(("space", name), "watch has a condition on it. Change it there.")
    objective = replace(
        own,
        space=Space(inherited | study.space.parameters, conditions | study.space.conditions),
        goal=Goal(tuple(metrics), maximize, settings.report_every, settings.patience),
        observers=[*own.observers, *_observers(study)],
        best=own.best | parse_best(settings.best),
    ).checked(document)
    for key in ("report_every", "patience"):
        if getattr(settings, key) and objective.goal.plain:
            document.refuse((key,), "a plain Optuna objective reports and stops by itself.")
        if getattr(settings, key) and not metrics:
            document.refuse((key,), "it needs a `metric` to watch.")
    if settings.ranks > 1 and objective.goal.plain:
        document.refuse(("ranks",), "only rank 0 has the trial, so the function must take `run`.")
    findings = {
        "metrics": metrics,
        "space": json.loads(as_text(objective.space.written())),
        "labels": {
            n: p.labels for n, p in objective.space.searched.items() if hasattr(p, "labels")
        },
        "queue": _check_space(study, objective.space),
        "source": _source_hash(objective.function),
    }
    return Prepared(objective, samplers, pruner, findings)


def _check_space(study: StudyFile, space: Space) -> list[dict[str, Any]]:
    settings, document = study.settings, study.document
    if settings.sampler.name == "grid":
        for name, parameter in space.parameters.items():
            if parameter.size is None:
                document.refuse(("space", name), "a grid needs a step, or a list of choices.")
        if space.size() is None:
            document.refuse(
                ("sampler",),
                f"the grid has more than {MOST_GRID_POINTS:,} points. Take larger steps, or "
                "another sampler.",
            )
    elif settings.trials is None and settings.timeout is None:
        document.refuse((), "the study would never end. Add `trials: 40`, or `timeout: 2h`.")
    return read_enqueued(settings.enqueue, space, document)


def _observers(study: StudyFile) -> list[ObserverLike]:
    found: list[ObserverLike] = []
    for position, (name, options) in enumerate(study.settings.observers):
        keys = ("observers", position)
        named = imports.resolve(name, study, keys)
        if isinstance(named, Observer) and not options:
            found.append(named)
            continue
        # The four common settings work whether or not the class's __init__ takes them.
        accepted = inspect.signature(named).parameters if callable(named) else {}
        later = {k: v for k, v in options.items() if k in SETTINGS and k not in accepted}
        own = {k: v for k, v in options.items() if k not in later}
        for key in options.keys() & SETTINGS:
            kinds = (int, float) if key == "priority" else (int,)
            if type(options[key]) not in kinds or (key != "priority" and options[key] < 0):
                study.document.refuse((*keys, key), "it must be a number, such as 2.")
        imports.instance(named, own, Observer, study, keys)
        found.append(partial(_fresh_observer, named, own, later))
    return found


def _fresh_observer(kind: Any, options: dict[str, Any], settings: dict[str, Any]) -> Observer:
    observer: Observer = kind(**{key: own_copy(value) for key, value in options.items()})
    vars(observer).update(settings)
    return observer


def _source_hash(function: Any) -> str | None:
    """Of the objective's file, or of the function where it has none."""
    function = inspect.unwrap(getattr(function, "func", function))
    if (code := getattr(function, "__code__", None)) is None:
        return None
    source = code.co_code + repr([c for c in code.co_consts if not inspect.iscode(c)]).encode()
    with suppress(OSError):
        if function.__module__ != "__main__":
            source = Path(code.co_filename).read_bytes().replace(b"\r\n", b"\n")
    return hashlib.sha256(source).hexdigest()[:16]
