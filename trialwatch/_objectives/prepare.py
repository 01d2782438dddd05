"""Imports what a study file names, and refuses what does not fit. It writes nothing."""

import hashlib
import inspect
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trialwatch._config import imports
from trialwatch._config.components import build_observers, build_pruner, build_samplers
from trialwatch._config.definition import Definition
from trialwatch._config.space_reader import read_enqueued
from trialwatch._config.study_file import StudyFile, check_objectives
from trialwatch._objectives.function import FunctionObjective
from trialwatch._objectives.objective import Objective
from trialwatch._objectives.signature import checked, unmeant_whole_numbers
from trialwatch._objectives.watch import Watched
from trialwatch._run.goal import Goal, checked_best
from trialwatch._scheduling.scheduler import Strategy
from trialwatch._space.space import MOST_GRID_POINTS, Space
from trialwatch._stored_text import as_stored


@dataclass
class Prepared:
    objective: Objective
    strategy: Strategy
    definition: Definition


def prepare(study: StudyFile) -> Prepared:
    settings, document = study.settings, study.document
    samplers = build_samplers(study, settings.sampler)
    pruner = build_pruner(study, settings.pruner)
    if study.space.searched:  # before the objective's import, which may be slow
        _check_space(study, study.space)
    named = imports.resolve(settings.objective, study, ("objective",))
    own = (
        named.objective
        if isinstance(named, Watched)
        else FunctionObjective(Space(), Goal(), function=named)
    )
    metrics = settings.metric or list(own.goal.metrics)
    check_objectives(settings.model_copy(update={"metric": metrics}), document)
    maximize = tuple(direction == "maximize" for direction in settings.direction)
    inherited = {n: p for n, p in own.space.parameters.items() if n not in study.space.parameters}
    conditions = {n: c for n, c in own.space.conditions.items() if n in inherited}
    for name in {parent for c in conditions.values() for parent in c} - inherited.keys():
        document.refuse(("space", name), "watch has a condition on it. Change it there.")
    merged = replace(
        own,
        space=Space(inherited | study.space.parameters, conditions | study.space.conditions),
        goal=Goal(
            tuple(metrics),
            maximize,
            settings.report_every,
            settings.patience,
            limits=settings.constraints,
            skips_nan=settings.nan == "skip",
        ),
        observers=[*own.observers, *build_observers(study)],
        best=own.best | checked_best(settings.best),
    )
    objective = checked(merged, document)
    for key in ("report_every", "patience"):
        if getattr(settings, key) and objective.goal.plain:
            document.refuse((key,), "a plain Optuna objective reports and stops by itself.")
        if getattr(settings, key) and not metrics:
            document.refuse((key,), "it needs a `metric` to watch.")
    if objective.goal.plain and settings.constraints:
        document.refuse(("constraints",), "a plain Optuna objective calls trial.set_constraint.")
    if objective.goal.plain and settings.nan == "skip":
        document.refuse(("nan",), "a plain Optuna objective decides by itself what it reports.")
    if settings.ranks > 1 and objective.goal.plain:
        document.refuse(("ranks",), "only rank 0 has the trial, so the function must take `run`.")
    space = objective.space
    labels = {name: kind.labels for name, kind in space.searched.items() if hasattr(kind, "labels")}
    queue, source = _check_space(study, space), _source_hash(own.function)
    remarks = [document.describe(*remark) for remark in unmeant_whole_numbers(objective)]
    return Prepared(
        objective,
        Strategy(space, samplers, pruner, is_grid=settings.sampler.name == "grid"),
        Definition(metrics, as_stored(space.written()), labels, queue, source, remarks),
    )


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
    elif not (settings.trials or settings.budget or settings.timeout):
        document.refuse(
            (),
            "the study would never end. Add `trials: 40`, `budget: 600 epochs` or `timeout: 2h`.",
        )
    return read_enqueued(settings.enqueue, space, document)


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
