"""A training function with its space and observers, ready to run a trial."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import optuna

from trialwatch._config.document import Document
from trialwatch._run.dispatch import ObserverLike
from trialwatch._run.goal import Goal
from trialwatch._run.record import Record
from trialwatch._run.run import Run
from trialwatch._space.space import Space
from trialwatch._text import did_you_mean


@dataclass
class Objective:
    function: Callable[..., Any]
    space: Space
    goal: Goal
    observers: Sequence[ObserverLike] = ()
    best: dict[str, bool] = field(default_factory=dict)
    takes_params: bool = False

    def checked(self, document: Document) -> "Objective":
        """Refuse a signature and a space that do not agree."""
        name = getattr(self.function, "__name__", type(self.function).__name__)
        lazy = (
            inspect.isgeneratorfunction,
            inspect.iscoroutinefunction,
            inspect.isasyncgenfunction,
        )
        if not callable(self.function) or any(test(self.function) for test in lazy):
            document.refuse(("objective",), f"{name} must be a plain function: no yield, no async.")
        try:
            first, *rest = inspect.signature(self.function).parameters.values()
        except ValueError:
            document.refuse(("objective",), f"{name} must take the run: def {name}(run, …).")
        if (
            first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD)
            or first.name in self.space.parameters
        ):
            document.refuse(("objective",), f"{name} must take the run first: def {name}(run, …).")
        named = {p.name: p for p in rest if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        takes_any = any(p.kind == p.VAR_KEYWORD for p in rest)
        for wanted in self.space.parameters if named and not takes_any else ():
            if wanted not in named:
                hint = did_you_mean(wanted, named)
                document.refuse(("space", wanted), f"{name}() has no such argument. {hint}")
        for argument in named.values():
            self._check_argument(argument, name, document)
        plain = first.name == "trial"
        goal = replace(self.goal, plain=True, metrics=("value",)) if plain else self.goal
        return replace(self, goal=goal, takes_params=bool(named) or takes_any)

    def _check_argument(self, argument: inspect.Parameter, name: str, document: Document) -> None:
        keys, required = ("space", argument.name), argument.default is argument.empty
        if argument.name not in self.space.parameters:
            if required:
                document.refuse(
                    ("space",),
                    f"{name}() needs '{argument.name}'. Add it to the space, or give it a default.",
                )
        elif argument.kind == argument.POSITIONAL_ONLY:
            document.refuse(keys, f"{name}() takes it by position only. Remove the / before it.")
        elif required and argument.name in self.space.conditions:
            document.refuse(
                keys,
                f"it is passed only when its condition holds, so {name}() needs a default for it, "
                f"such as {argument.name}=None.",
            )

    def new_run(
        self, record: Record, uid: str, seed: int, params: dict[str, Any], directory: Path | None
    ) -> Run:
        run = Run.__new__(Run)
        run._set_up(record, self.goal, uid, seed, params, self.observers, self.best, directory)
        return run

    def call(self, run: Run) -> Any:
        params = run._given_params if self.takes_params else {}
        if not self.goal.plain:
            return self.function(run, **params)
        assert run.trial is not None
        run.trial.report = _Report(run.trial, run)  # type: ignore[method-assign]
        return self.function(run.trial, **params)


class _Report:
    """`trial.report` for a plain objective: each report also becomes a row."""

    def __init__(self, trial: optuna.Trial, run: Run) -> None:
        self._trial, self._run = trial, run
        self._steps: set[int] = set()

    def __call__(self, value: float, step: int) -> None:
        optuna.Trial.report(self._trial, value, step)
        if int(step) not in self._steps:  # Optuna ignores a step's second report
            self._steps.add(int(step))
            self._run.step = int(step)
            self._run.log(value=float(value))
            self._run.end_epoch()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (optuna.Trial.report, self._trial)  # a pickled trial is Optuna's own
