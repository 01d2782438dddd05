"""A training function, which takes the run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trialwatch._core.names_groups import nested
from trialwatch._objectives.objective import Objective
from trialwatch._run.run import Run


@dataclass(kw_only=True)
class FunctionObjective(Objective):
    function: Callable[..., Any]
    takes_params: bool = False

    def train(self, run: Run, params: dict[str, Any]) -> Any:
        return self.function(run, **self.arguments(params))

    def arguments(self, params: dict[str, Any]) -> dict[str, Any]:
        return nested(params, self.space.groups) if self.takes_params else {}
