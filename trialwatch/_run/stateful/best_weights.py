"""The models' weights at the moment when the metric was measured.

An epoch's best is known only when it closes, and by then the weights may be others: the loop may
evaluate first and train afterwards, or have swapped averaged weights in for the evaluation.
"""

from collections.abc import Callable, Mapping
from typing import Any

from trialwatch._run.stateful.snapshot import copied
from trialwatch._run.stateful.snapshot_checksums import checksums_of_last_parameters

States = dict[str, Any]
EVALUATED = "evaluated"  # among the states: the model that was evaluated, if the loop lacks it
MISSED = "<missed>"  # among the states: the weights that scored were gone before they were copied


class ScoredWeights:
    """After an evaluation, the caller says when to copy them.

    Where the metric is metered by hand, a copy in each epoch would cost most loops memory for
    nothing. So it is made in the first epoch, and from the first in which the weights then moved.
    """

    def __init__(self, models: Mapping[str, Any], live_weights: Callable[[], States]) -> None:
        self._models, self._live_weights = models, live_weights
        self._unnamed: dict[str, tuple[Any, tuple[int, ...]]] = {}  # each with its first checksums
        self._averages: States = {}  # unnamed too, but kept as plain tensors
        self._averages_when_metered: States = {}
        self._held: States = {}
        self._step: int | None = None  # at which the metric was first metered by hand
        self._checksums: list[tuple[int, ...]] | None = None  # of the models, at that moment
        self._copies_each_time = True
        self._have_moved = False

    def watch_unnamed(self, models: Mapping[str, Any]) -> None:
        """A metric that is computed by hand may be of a model that the loop did not name."""
        self._unnamed = {
            name: (model, checksums_of_last_parameters(model)) for name, model in models.items()
        }

    def watch_averages(self, averages: States) -> None:
        """Remember the moving averages that are to be copied with the weights."""
        if averages:  # none are found once the function has returned, so keep the last ones
            self._averages = averages

    def unnamed_weights(self) -> States:
        """A copy of the moving averages, and of the unnamed models that the loop has changed."""
        averages: States = copied(self._averages)
        return self._of_changed_models() | averages

    @property
    def is_metered(self) -> bool:
        """Whether the metric has been metered by hand since it was last reported."""
        return self._step is not None

    def hold(self, unnamed_model: Any = None) -> None:
        """Copy the weights as they are now."""
        more = {} if unnamed_model is None else {EVALUATED: unnamed_model.state_dict()}
        self._held = copied(more | self._live_weights())

    def note_metering(self, step: int, is_a_batch: bool) -> None:
        """The metric is being metered by hand, with `run.log` or as one batch of an evaluation."""
        if not self.is_metered:
            self._step, self._checksums = step, self._checksums_now()
            self._averages_when_metered = copied(self._averages)
            if self._copies_each_time:
                self.hold()
                self._held |= self._of_changed_models() | self._averages_when_metered
        elif step != self._step or not is_a_batch:
            # It is a mean over the training, which no single state has scored.
            self._held = {}
            self._checksums = None
            self._averages_when_metered = {}

    def in_place_of_the_live_ones(self) -> States:
        """The copies of the weights that scored, for the caller to merge over the live states.

        Where the metric was metered by hand, the named models are left out if their weights have
        not changed since. If they have, and no copy was made, the result holds only `MISSED`.
        """
        if not self.is_metered:
            return self._held or self.unnamed_weights()
        if self._have_moved_since():
            return self._held or {MISSED: True}
        self._held = {}
        averages = self._averages_when_metered or copied(self._averages)
        return self._of_changed_models() | averages

    def forget(self) -> None:
        """The metric has been reported."""
        if self.is_metered:
            self._have_moved |= self._have_moved_since()
            self._copies_each_time = self._have_moved
        self._held, self._step, self._checksums = {}, None, None
        self._averages_when_metered = {}

    def _of_changed_models(self) -> States:
        return {
            name: copied(model.state_dict())
            for name, (model, at_first) in self._unnamed.items()
            if checksums_of_last_parameters(model) != at_first
        }

    def _have_moved_since(self) -> bool:
        return self._checksums is not None and self._checksums != self._checksums_now()

    def _checksums_now(self) -> list[tuple[int, ...]]:
        unnamed = [model for model, _ in self._unnamed.values()]
        return list(map(checksums_of_last_parameters, [*self._models.values(), *unnamed]))
