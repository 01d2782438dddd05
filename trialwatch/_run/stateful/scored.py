"""The models' weights at the moment when the metric was measured.

An epoch's best is known only when it closes, and by then the weights may be others: the loop may
evaluate first and train afterwards, or have swapped averaged weights in for the evaluation.
"""

from collections.abc import Callable
from typing import Any

from trialwatch._run.stateful.snapshot import copied, is_same

States = dict[str, Any]
EVALUATED = "evaluated"  # in best.pt: the model that was evaluated, where the loop did not name it


class ScoredWeights:
    def __init__(self, live_weights: Callable[[], States]) -> None:
        self._live_weights = live_weights
        self.states: States = {}
        self._step: int | None = None  # at which the metric was first metered by hand
        self._weights_move: bool | None = None  # after that. The first epoch shows whether they do.

    def hold(self, unnamed_model: Any = None) -> None:
        """Copy the weights as they are now, for an evaluation."""
        more = {} if unnamed_model is None else {EVALUATED: unnamed_model.state_dict()}
        self.states = copied(more | self._live_weights())

    def note_metering(self, step: int, is_a_batch: bool) -> None:
        """The metric is being metered by hand, with `run.log` or as one batch of an evaluation."""
        if self._step is None:
            self._step = step
            if self._weights_move is not False:
                self.hold()
        elif self.states and (step != self._step or not is_a_batch):
            # It is a mean over the training, which no single state has scored.
            self.states, self._weights_move = {}, bool(self._weights_move)

    def taken(self) -> States:
        """What stands in for the live weights, if the metric was measured with others."""
        if self.states and self._step is not None and self._weights_move is None:
            self._weights_move = not is_same(self._live_weights(), self.states)
            self.states = self.states if self._weights_move else {}
        return self.states

    def forget(self) -> None:
        self.states, self._step = {}, None
