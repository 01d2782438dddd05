"""A custom observer: it adds a key to every row, and stops a trial that overfits.

trialwatch studies/overfitting.yaml
"""

from dataclasses import dataclass
from typing import Any

import trialwatch


@dataclass
class StopOnOverfitting(trialwatch.Observer):
    largest_gap: float = 0.1
    gap: float = 0.0

    def on_new_epoch(self, task: trialwatch.Run, epoch: int, context: dict[str, Any]) -> None:
        self.gap = context["val/loss"] - context["train/loss"]
        if self.gap > self.largest_gap:
            task.stop()

    def value(self) -> dict[str, float]:
        return {"gap": self.gap}

    def state_dict(self) -> dict[str, Any]:
        return {"gap": self.gap}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.gap = state["gap"]
