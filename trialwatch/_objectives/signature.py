"""Checks a training function's signature against its space, before any trial runs.

The signature also tells how to call the function:

    def train(run)                  reads its parameters from the run
    def train(run, lr, width=64)    gets them as keyword arguments
    def objective(trial)            is a plain Optuna objective, by the name `trial`

An argument that is a float, by its annotation or its default, makes `{low: 0, high: 1}` a range of
floats.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from inspect import Parameter
from typing import Any

from trialwatch._config.document import Document, Keys
from trialwatch._config.imports import type_names_in
from trialwatch._config.parameters import Range
from trialwatch._config.space import Space
from trialwatch._core.ranking import higher_is_better_by_name
from trialwatch._core.text import did_you_mean
from trialwatch._objectives.objective import FunctionObjective, OptunaObjective
from trialwatch._run.introspection import facts_of
from trialwatch._run.state import Goal

# A log range that ends at or below this holds few whole numbers, so floats were probably meant.
# One that ends higher is likely a width or a batch size, and a remark on it would be noise.
SHORT_LOG_RANGE = 100


def fit_to_signature(objective: FunctionObjective, document: Document) -> FunctionObjective:
    """Return the objective as its function's signature says to call it.

    Refuse a function that cannot be an objective, or whose arguments do not agree with the space.
    """
    function = objective.function
    space = objective.space
    name = getattr(function, "__name__", type(function).__name__)
    _check_is_plain(function, name, document)
    first, *others = _checked_arguments(function, space, name, document)

    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    named = {argument.name: argument for argument in others if argument.kind not in variadic}
    takes_kwargs = any(argument.kind == Parameter.VAR_KEYWORD for argument in others)
    if named and not takes_kwargs:
        _check_takes_every_parameter(space, named, name, document)
    for argument in named.values():
        _check_gets_its_value(space, argument, name, document)

    floats = [argument.name for argument in named.values() if _number_type(argument) == "float"]
    objective = replace(
        objective,
        takes_params=bool(named) or takes_kwargs,
        space=space.with_floats(floats),
        goal=replace(objective.goal, function=facts_of(function)),
    )
    if first.name == "trial":
        objective.goal = replace(objective.goal, is_optuna_style=True, metrics=("value",))
        return OptunaObjective(**vars(objective))
    _check_direction(objective.goal, name, document)
    return objective


def remarks_on_whole_numbers(objective: FunctionObjective) -> Iterator[tuple[Keys, str]]:
    """A place and a remark for each range that probably was not meant to be of whole numbers.

    `{low: 1, high: 10, log: true}` is such a range only because its bounds have no decimal point.
    """
    arguments = inspect.signature(objective.function).parameters
    for name, parameter in objective.space.searched.items():
        if not isinstance(parameter, Range) or not parameter.is_whole_by_spelling:
            continue
        is_declared_int = name in arguments and _number_type(arguments[name]) == "int"
        if parameter.log and parameter.high <= SHORT_LOG_RANGE and not is_declared_int:
            remark = (
                f"this searches whole numbers only. For any number, write {parameter.low}.0 and "
                f"{parameter.high}.0. If whole numbers are meant, add type: int."
            )
            yield ("space", name), remark


def _number_type(argument: Parameter) -> str | None:
    """`float` or `int`, by an argument's annotation, or else by its default."""
    types = type_names_in(argument.annotation) or {type(argument.default).__name__}
    if "float" in types:
        return "float"
    return "int" if "int" in types else None


def _check_is_plain(function: Callable[..., Any], name: str, document: Document) -> None:
    """Refuse a function that would not train with our arguments when it is called."""
    is_lazy = (
        inspect.isgeneratorfunction(function)
        or inspect.iscoroutinefunction(function)
        or inspect.isasyncgenfunction(function)
    )
    if not callable(function) or is_lazy:
        document.refuse(("objective",), f"{name} must be a plain function: no yield, no async.")
    if getattr(function, "__globals__", {}).get("__name__") == "hydra.main":
        script = os.path.basename(inspect.getfile(inspect.unwrap(function)))
        document.refuse(
            ("objective",),
            f"{name} is a @hydra.main function, which reads its own command line. In place of "
            f"`objective`, write `command: python {script}` and `arguments: hydra`.",
        )


def _checked_arguments(
    function: Callable[..., Any], space: Space, name: str, document: Document
) -> list[Parameter]:
    """The function's arguments. Refuse it unless the first of them can take the run."""
    try:
        arguments = list(inspect.signature(function).parameters.values())
    except ValueError:  # a builtin may have no signature
        arguments = []
    if not arguments:
        document.refuse(("objective",), f"{name} must take the run: def {name}(run, …).")
    first = arguments[0]
    is_keyword_only = first.kind in (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD)
    if is_keyword_only or first.name in space.arguments():
        document.refuse(("objective",), f"{name} must take the run first: def {name}(run, …).")
    return arguments


def _check_takes_every_parameter(
    space: Space, arguments: dict[str, Parameter], name: str, document: Document
) -> None:
    for parameter in space.arguments():
        if parameter not in arguments:
            hint = did_you_mean(parameter, arguments)
            document.refuse(("space", parameter), f"{name}() has no such argument. {hint}")


def _check_gets_its_value(space: Space, argument: Parameter, name: str, document: Document) -> None:
    """Refuse an argument that some trial could not pass by name, unless a default stands in."""
    is_required = argument.default is Parameter.empty
    is_always_passed = space.arguments()
    if argument.name not in is_always_passed:
        if is_required:
            document.refuse(
                ("space",),
                f"{name}() needs '{argument.name}'. Add it to the space, or give it a default.",
            )
        return
    keys = ("space", argument.name)
    if argument.kind == Parameter.POSITIONAL_ONLY:
        document.refuse(keys, f"{name}() takes it by position only. Remove the / before it.")
    if is_required and not is_always_passed[argument.name]:
        document.refuse(
            keys,
            f"it is passed only when its condition holds, so {name}() needs a default for it, "
            f"such as {argument.name}=None.",
        )


def _check_direction(goal: Goal, name: str, document: Document) -> None:
    """Refuse a metric whose name says that it goes the other way than the returned value.

    The study's direction is that of the returned value, but the pruner applies it to the metric
    too. So a function that returns an accuracy cannot have `val/loss` as its metric.
    """
    if not (goal.function.returns_a_value and goal.metrics and goal.maximize):
        return
    metric = goal.metrics[0]
    maximize = goal.maximize[0]
    higher_is_better = higher_is_better_by_name(metric)
    if higher_is_better is None or higher_is_better == maximize or metric.startswith("final/"):
        return
    document.refuse(
        ("metric",),
        f"{name}() returns a value to {'maximize' if maximize else 'minimize'}, so the "
        f"{'highest' if maximize else 'lowest'} '{metric}' would count as the best, for "
        "pruning and for best.pt. Name the key that it returns as the metric, or none.",
    )
