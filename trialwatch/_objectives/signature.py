"""Holds a function's signature against its space, and tells which kind of objective it is."""

import inspect
import os
from collections.abc import Iterator
from dataclasses import replace

from trialwatch._config.document import Document, Keys
from trialwatch._config.imports import kinds_in
from trialwatch._objectives.function import FunctionObjective
from trialwatch._objectives.optuna_style import OptunaObjective
from trialwatch._space.parameters import Range
from trialwatch._space.space import Space
from trialwatch._text import did_you_mean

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
    objective = replace(objective, takes_params=bool(named) or takes_any)
    if first.name != "trial":
        return objective
    objective.goal = replace(objective.goal, plain=True, metrics=("value",))
    return OptunaObjective(**vars(objective))


def unmeant_whole_numbers(objective: FunctionObjective) -> Iterator[tuple[Keys, str]]:
    """Ranges that are of whole numbers only because their bounds were written with no point."""
    arguments = inspect.signature(objective.function).parameters
    for name, kind in objective.space.searched.items():
        if isinstance(kind, Range) and kind.whole and not kind.typed and kind.step == 1:
            argument = arguments.get(name)
            said = (
                kinds_in(argument.annotation) | {type(argument.default).__name__}
                if argument
                else set()
            )
            if "float" in said or (kind.log and kind.high <= SHORT_LOG_RANGE and "int" not in said):
                yield (
                    ("space", name),
                    (
                        f"this searches whole numbers only. For any number, write {kind.low}.0 and "
                        f"{kind.high}.0. If whole numbers are meant, add type: int."
                    ),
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
