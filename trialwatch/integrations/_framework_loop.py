"""Drives a run from a framework's callbacks, in place of `run.epochs`.

An integration calls, in this order:

1. `begin`, when the training starts.
2. `step` for each train batch, and `evaluated` for each evaluation.
3. `close` wherever a row is to end. That tells whether the training goes on.
4. `end`, when the training is over.
"""

import copy
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from trialwatch._run.checkpoint.checkpoints import FrameworkCheckpoint
from trialwatch._run.checkpoint.unnamed_state import Scope
from trialwatch._run.evaluations import Evaluated, check_data, hold_the_weights, moment_of
from trialwatch._run.metrics.meters import Meters
from trialwatch._run.outcome import GO_ON
from trialwatch._run.run import Run, loop_of
from trialwatch._run.state import Span


class FrameworkLoop:
    """One framework's training loop, as a span of a run's epochs."""

    def __init__(self, run: Run) -> None:
        if not isinstance(run, Run):
            raise TypeError("Pass the run that the function was given: def train(run, …).")
        self._run = run
        self._loop = loop_of(run)
        self._span: Span | None = None
        self.state = self._loop.state
        self.checkpoints = self._loop.checkpoints

    @property
    def is_active(self) -> bool:
        """Whether this loop has begun and not ended. A framework may call hooks outside that."""
        return self._span is not None and self.state.span is self._span

    @property
    def closed_epochs(self) -> int:
        """This loop's epochs so far, with those that a checkpoint has restored."""
        return self.state.epoch - self._span.first if self._span else 0

    def begin(
        self, length: int | None, stateful: dict[str, Any], scope: Scope, checkpointed: bool = True
    ) -> None:
        """Begin a loop of `length` rows, and resume from the run's checkpoint if there is one.

        `stateful` is as for `run.epochs`. Unless it is `checkpointed`, the framework saves and
        restores those objects itself, and the run keeps only their best state. `scope` leads to any
        other state that the framework holds for the user, such as callbacks.
        """
        self._loop.close_span()
        self.state.stateful.set_objects(stateful, checkpointed)
        self._span = self._loop.begin_span(length, scope)

    def set_length(self, length: int | None) -> None:
        """Say how many rows the loop will have, where that was not known at `begin`."""
        if self._span is not None:
            self._span.length = length

    def savepoint(self) -> Callable[[], None]:
        """Return a function that takes the run back to this moment, as often as it is called.

        That is for a framework that starts its training again.
        """
        state = self.state
        observers = self._loop.observers
        epoch = state.epoch
        step = state.step
        defaults = state.open_epoch.defaults
        best_states = state.stateful.best
        other_bests = state.other_bests.state_dict()
        record = copy.deepcopy(state.record.snapshot())
        observer_states = copy.deepcopy(observers.state_dict())

        def roll_back() -> None:
            del state.history[epoch:]
            state.epoch = epoch
            state.step = step
            state.span = self._span
            state.requested = GO_ON
            state.decision = GO_ON
            state.take_open_epoch()
            state.open_epoch.defaults = defaults
            state.stateful.forget_bests(but=best_states)
            state.other_bests.load_state_dict(other_bests)
            state.record.rewind(copy.deepcopy(record))
            observers.rewind(copy.deepcopy(observer_states))

        return roll_back

    def step(self, size: int, values: Mapping[str, Any]) -> None:
        """Meter a train batch. `values` are by their whole keys, which need not be `train/…`."""
        of_train_phase = {}
        others = {}
        for key, value in values.items():
            if key.startswith("train/"):
                of_train_phase[key.removeprefix("train/")] = value
            else:
                others[key] = value
        self.meter(others, size)
        self._run.batch("train", size, **of_train_phase)

    def meter(self, values: Mapping[str, Any], weight: int = 1) -> None:
        """Meter values by their whole keys, and count no step."""
        self.state.open_epoch.meters.add(None, values, weight)

    def replace_means(self, means: Mapping[str, Any]) -> None:
        """Give these keys the framework's own values for the epoch, in place of their batches'."""
        for key, mean in means.items():
            meter = self.state.open_epoch.meters.by_key.get(key)
            if meter is not None and meter.read().weight:
                meter.replace_mean(float(mean))

    def evaluated(
        self,
        name: str,
        meters: Meters,
        seconds: float,
        model: Any = None,
        hold_weights: bool = True,
    ) -> None:
        """Meter an evaluation of `model`, in place of one of the same `name` in this epoch.

        Without `hold_weights`, the caller sees to it that the weights which scored are kept.
        """
        self._loop.prepare()
        if hold_weights:
            hold_the_weights(self.state, meters, model)
        elif self.state.lead_key(meters.higher_is_better) not in meters.by_key:
            self.state.stateful.scored.forget()  # the caller's copy has scored nothing that counts
        self._loop.keep_evaluation(name, meters, seconds)

    def check_data(self, name: str, data: Any, meters: Meters, fix: str) -> None:
        """Refuse an evaluation that would replace one of other data. `fix` says what to write."""
        check_data(self.state, name, Evaluated(data, moment_of(self.state), meters), fix)

    def close(self, *, last: bool = False, resumable: bool = True) -> bool:
        """Close an epoch, and return whether the loop goes on; or raise `optuna.TrialPruned`.

        `last` ends the loop. `resumable` is False where the framework could not resume from here.
        """
        is_planned_last = self._span is not None and self.closed_epochs + 1 == self._span.length
        goes_on = self._loop.close(last or is_planned_last, resumable).enforce()
        if last or not goes_on:
            self._loop.end_span()
        return self.is_active

    def save_checkpoint(self, partner: FrameworkCheckpoint) -> None:
        """Checkpoint the run beside the framework's own checkpoint of this moment."""
        if self.checkpoints and not self.state.decision.stops:
            self.checkpoints.save(self.state, self._loop.observers, partner)

    def end(self) -> None:
        """End the loop. What it has trained or evaluated since its last row becomes one more."""
        if not self.is_active:
            return
        if self.state.open_epoch.steps or self.state.open_epoch.evaluations:
            self.close(last=True)
        else:
            self._loop.end_span()


def as_evaluation(values: Mapping[str, Any]) -> Meters:
    """Meters for values that a framework has computed over a whole data set."""
    meters = Meters()
    meters.add(None, values, 1)
    meters.whole_set = set(meters.by_key)
    meters.higher_is_better |= {key: False for key in values if key.endswith("/loss")}
    return meters


def scalars(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """The single numbers in what a framework hands over, which may hold predictions too.

    Each key gets `prefix`, unless it has that already. Nested mappings are flattened.
    """
    found: dict[str, Any] = {}
    for name, value in values.items():
        key = prefix + str(name).removeprefix(prefix)
        if isinstance(value, Mapping):
            found |= scalars(value, f"{key}/")
        elif _is_a_single_number(value):
            found[key] = value
    return found


def _is_a_single_number(value: Any) -> bool:
    if isinstance(value, Real):
        return True
    return hasattr(value, "shape") and tuple(value.shape) in ((), (1,))
