"""Imports what a study file names, and refuses what does not fit. It writes nothing."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from trialwatch._config import imports, packing
from trialwatch._config.parameters import Range
from trialwatch._config.settings import Settings
from trialwatch._config.space import MOST_GRID_POINTS, Space
from trialwatch._config.space_reader import read_enqueued
from trialwatch._config.study_file import Definition, StudyFile, check_objectives
from trialwatch._core.serialization import as_stored, as_text
from trialwatch._objectives.components import build_observers, build_pruner, build_samplers
from trialwatch._objectives.objective import FunctionObjective, Objective
from trialwatch._objectives.signature import checked, defaults_of, unmeant_whole_numbers
from trialwatch._objectives.watch import Watched
from trialwatch._run.state import Goal, checked_best
from trialwatch._study.scheduling.scheduler import Strategy


@dataclass
class Prepared:
    objective: Objective
    strategy: Strategy
    definition: Definition


def prepare(study: StudyFile) -> Prepared:
    study.remember_secrets()
    settings = study.settings
    samplers = build_samplers(study, settings.sampler)
    pruner = build_pruner(study, settings.pruner)
    ranges = [kind for kind in study.space.searched.values() if isinstance(kind, Range)]
    is_settled = not any(kind.is_whole_by_spelling for kind in ranges)
    if study.space.searched and is_settled:  # before the objective's import, which may be slow
        _check_space(study, study.space)
    objective, definition = (_program if settings.command else _function)(study)
    space = objective.space
    labels = {name: kind.labels for name, kind in space.searched.items() if hasattr(kind, "labels")}
    return Prepared(
        objective,
        Strategy(space, samplers, pruner, is_grid=settings.sampler.name == "grid"),
        definition(as_stored(space.written()), labels, _check_space(study, space)),
    )


def _goal(settings: Settings, metrics: list[str]) -> Goal:
    return Goal(
        tuple(metrics),
        tuple(direction == "maximize" for direction in settings.direction),
        settings.report_every,
        settings.patience,
        constraints=settings.constraints,
        skips_nan=settings.nan == "skip",
        time_per_trial=settings.time_per_trial,
    )


def _program(study: StudyFile) -> tuple[Objective, Callable[..., Definition]]:
    from trialwatch._objectives.program.objective import ProgramObjective

    settings, refuse = study.settings, study.document.refuse
    if settings.ranks > 1:
        refuse(("ranks",), "a command starts its own ranks: begin it with torchrun --standalone.")
    if settings.report_every:
        refuse(("report_every",), "a command reports whenever it gives the metric. Remove this.")
    goal, best = _goal(settings, settings.metric), checked_best(settings.best)
    objective = ProgramObjective(study, goal, build_observers(study), best)
    files = [packing.here(path).read_bytes() for path in packing.of_command(study)]
    source = _hash(b"".join(files) + as_text([settings.arguments, settings.read]).encode())
    about: dict[str, Any] = {
        "example": objective.line.example(),
        "defaults": as_stored(objective.line.defaults()),
    }
    return objective, partial(Definition, settings.metric, source=source, remarks=[], **about)


def _function(study: StudyFile) -> tuple[Objective, Callable[..., Definition]]:
    settings, document = study.settings, study.document
    named = imports.resolve(settings.objective, study, ("objective",))
    own = (
        named.objective
        if isinstance(named, Watched)
        else FunctionObjective(Space(), Goal(), function=named)
    )
    metrics = settings.metric or list(own.goal.metrics)
    check_objectives(settings.model_copy(update={"metric": metrics}), document)
    inherited = {n: p for n, p in own.space.parameters.items() if n not in study.space.parameters}
    conditions = {n: c for n, c in own.space.conditions.items() if n in inherited}
    for name in {parent for c in conditions.values() for parent in c} - inherited.keys():
        document.refuse(("space", name), "watch has a condition on it. Change it there.")
    merged = replace(
        own,
        space=Space(
            inherited | study.space.parameters,
            conditions | study.space.conditions,
            own.space.groups | study.space.groups,
        ),
        goal=_goal(settings, metrics),
        observers=[*own.observers, *build_observers(study)],
        best=own.best | checked_best(settings.best),
    )
    objective = checked(merged, document)
    for key in ("report_every", "patience"):
        if getattr(settings, key) and objective.goal.is_optuna_style:
            document.refuse((key,), "a plain Optuna objective reports and stops by itself.")
        if getattr(settings, key) and not metrics:
            document.refuse((key,), "it needs a `metric` to watch.")
    if objective.goal.is_optuna_style and settings.time_per_trial:
        document.refuse(("time_per_trial",), "a plain Optuna objective stops by itself.")
    if objective.goal.is_optuna_style and settings.constraints:
        document.refuse(("constraints",), "a plain Optuna objective calls trial.set_constraint.")
    if objective.goal.is_optuna_style and settings.nan == "skip":
        document.refuse(("nan",), "a plain Optuna objective decides by itself what it reports.")
    if settings.ranks > 1 and objective.goal.is_optuna_style:
        document.refuse(("ranks",), "only rank 0 has the trial, so the function must take `run`.")
    remarks = [document.describe(*remark) for remark in unmeant_whole_numbers(objective)]
    return objective, partial(
        Definition,
        metrics,
        source=_source_hash(own.function),
        remarks=remarks,
        defaults=_stored_defaults(objective),
    )


def _stored_defaults(objective: FunctionObjective) -> dict[str, Any]:
    stored: dict[str, Any] = {}
    for name, default in defaults_of(objective).items():
        with suppress(TypeError, ValueError):  # such as a dict whose keys JSON cannot hold
            stored |= as_stored({name: default})
    return stored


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
    """As earlier releases made it: of the objective's file, or else of the function."""
    function = inspect.unwrap(getattr(function, "func", function))
    if (code := getattr(function, "__code__", None)) is None:
        return None
    source = code.co_code + repr([c for c in code.co_consts if not inspect.iscode(c)]).encode()
    with suppress(OSError):
        if function.__module__ != "__main__":
            return _hash(Path(code.co_filename).read_bytes())
    return hashlib.sha256(source).hexdigest()[:16]


def _hash(text: bytes) -> str:
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()[:16]
