"""Holds a function's signature against its space, and tells which kind of objective it is."""

import inspect
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trialwatch._config.document import Document, Keys
from trialwatch._config.imports import kinds_in
from trialwatch._config.parameters import Range
from trialwatch._config.space import Space
from trialwatch._core.ranking import higher_is_better_by_name
from trialwatch._core.text import did_you_mean
from trialwatch._objectives.objective import FunctionObjective, OptunaObjective
from trialwatch._run.introspection import facts_of

SHORT_LOG_RANGE = 100


def checked(objective: FunctionObjective, document: Document) -> FunctionObjective:
    """Refuse a signature and a space that do not agree."""
    function, space = objective.function, objective.space
    name = getattr(function, "__name__", type(function).__name__)
    lazy = (
        inspect.isgeneratorfunction,
        inspect.iscoroutinefunction,
        inspect.isasyncgenfunction,
    )
    if not callable(function) or any(test(function) for test in lazy):
        document.refuse(("objective",), f"{name} must be a plain function: no yield, no async.")
    if getattr(function, "__globals__", {}).get("__name__") == "hydra.main":
        script = os.path.basename(inspect.getfile(inspect.unwrap(function)))
        document.refuse(
            ("objective",),
            f"{name} is a @hydra.main function, which reads its own command line. In place of "
            f"`objective`, write `command: python {script}` and `arguments: hydra`.",
        )
    try:
        first, *rest = inspect.signature(function).parameters.values()
    except ValueError:
        document.refuse(("objective",), f"{name} must take the run: def {name}(run, …).")
    if first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD) or first.name in space.arguments():
        document.refuse(("objective",), f"{name} must take the run first: def {name}(run, …).")
    named = {p.name: p for p in rest if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_any = any(p.kind == p.VAR_KEYWORD for p in rest)
    for wanted in space.arguments() if named and not takes_any else ():
        if wanted not in named:
            hint = did_you_mean(wanted, named)
            document.refuse(("space", wanted), f"{name}() has no such argument. {hint}")
    for argument in named.values():
        _check_argument(space, argument, name, document)
    objective = replace(
        objective,
        takes_params=bool(named) or takes_any,
        space=space.with_floats(n for n in named if _type_of(named[n]) == "float"),
        goal=replace(objective.goal, function=facts_of(function)),
    )
    if first.name != "trial":
        _check_direction(objective, document, name)
        return objective
    objective.goal = replace(objective.goal, is_optuna_style=True, metrics=("value",))
    return OptunaObjective(**vars(objective))


def unmeant_whole_numbers(objective: FunctionObjective) -> Iterator[tuple[Keys, str]]:
    """Ranges that are of whole numbers only because their bounds were written with no point."""
    arguments = inspect.signature(objective.function).parameters
    for name, kind in objective.space.searched.items():
        is_in_doubt = isinstance(kind, Range) and kind.is_whole_by_spelling and kind.log
        if is_in_doubt and kind.high <= SHORT_LOG_RANGE and _type_of(arguments.get(name)) != "int":
            said = (
                f"this searches whole numbers only. For any number, write {kind.low}.0 and "
                f"{kind.high}.0. If whole numbers are meant, add type: int."
            )
            yield ("space", name), said


def defaults_of(objective: FunctionObjective) -> dict[str, Any]:
    arguments = inspect.signature(objective.function).parameters.values()
    return {each.name: each.default for each in arguments if each.default is not each.empty}


def _type_of(argument: inspect.Parameter | None) -> str | None:
    """`float` or `int`, by an argument's annotation, or else by its default."""
    if argument is None:
        return None
    said = kinds_in(argument.annotation) or {type(argument.default).__name__}
    return next((kind for kind in ("float", "int") if kind in said), None)


def _check_direction(objective: FunctionObjective, document: Document, name: str) -> None:
    """The direction is that of the returned value, and the pruner applies it to the metric too."""
    goal = objective.goal
    if not (goal.function.returns_a_value and goal.metrics and goal.maximize):
        return
    metric, maximize = goal.metrics[0], goal.maximize[0]
    if higher_is_better_by_name(metric) is (not maximize) and not metric.startswith("final/"):
        document.refuse(
            ("metric",),
            f"{name}() returns a value to {'maximize' if maximize else 'minimize'}, so the "
            f"{'highest' if maximize else 'lowest'} '{metric}' would count as the best, for "
            "pruning and for best.pt. Name the key that it returns as the metric, or none.",
        )


def _check_argument(
    space: Space, argument: inspect.Parameter, name: str, document: Document
) -> None:
    keys, required = ("space", argument.name), argument.default is argument.empty
    if argument.name not in space.arguments():
        if required:
            document.refuse(
                ("space",),
                f"{name}() needs '{argument.name}'. Add it to the space, or give it a default.",
            )
    elif argument.kind == argument.POSITIONAL_ONLY:
        document.refuse(keys, f"{name}() takes it by position only. Remove the / before it.")
    elif required and not space.arguments()[argument.name]:
        document.refuse(
            keys,
            f"it is passed only when its condition holds, so {name}() needs a default for it, "
            f"such as {argument.name}=None.",
        )
