"""What every kind of objective is: something that runs a trial, and gives its `Outcome`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trialwatch._run.dispatch import ObserverLike
from trialwatch._run.ending import conduct
from trialwatch._run.goal import Goal
from trialwatch._run.outcome import Outcome
from trialwatch._run.run import Assignment, Run, loop_of
from trialwatch._space.space import Space


@dataclass
class Objective(ABC):
    space: Space
    goal: Goal
    observers: Sequence[ObserverLike] = ()
    best: dict[str, str] = field(default_factory=dict)

    def run(
        self,
        assignment: Assignment,
        params: dict[str, Any],
        directory: Path | None,
        afterwards: Callable[[], None] = lambda: None,
    ) -> Outcome:
        """`afterwards` is called however the training ends, and may raise to void its result."""
        run = Run(
            assignment, params=params, observers=self.observers, best=self.best, directory=directory
        )

        def train() -> Any:
            try:
                return self.train(run, params)
            finally:
                afterwards()

        return conduct(loop_of(run), train)

    @abstractmethod
    def train(self, run: Run, params: dict[str, Any]) -> Any:
        """Return the trial's value, or None for its metric's best."""
