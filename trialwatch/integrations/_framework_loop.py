"""A loop that a framework owns: its callbacks say when steps, evaluations and epochs end."""

import copy
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from trialwatch._run.checkpoint.checkpoints import Partner
from trialwatch._run.checkpoint.unnamed_state import Scope
from trialwatch._run.evaluations import Evaluated, check_data, hold_the_weights, moment_of
from trialwatch._run.metrics.meters import Meters
from trialwatch._run.outcome import GO_ON
from trialwatch._run.run import Run, loop_of
from trialwatch._run.state import Span


class FrameworkLoop:
    def __init__(self, run: Run) -> None:
        if not isinstance(run, Run):
            raise TypeError("Pass the run that the function was given: def train(run, …).")
        self._run, self._loop = run, loop_of(run)
        self.state, self.checkpoints = self._loop.state, self._loop.checkpoints
        self._span: Span | None = None

    @property
    def active(self) -> bool:
        return self._span is not None and self.state.span is self._span

    @property
    def closed(self) -> int:
        """This loop's epochs so far, those of a checkpoint too."""
        return self.state.epoch - self._span.first if self._span else 0

    def begin(
        self, length: int | None, stateful: dict[str, Any], scope: Scope, checkpointed: bool = True
    ) -> None:
        """Begin a loop. `stateful` is restored, if it is `checkpointed` and there is a checkpoint.

        `scope` leads to any other state that the framework holds for the user, such as callbacks.
        """
        self._loop.close_span()
        self.state.stateful.name(stateful, checkpointed)
        self._span = self._loop.begin_span(length, scope)

    def mark(self) -> Callable[[], None]:
        """Return what takes the run back to this moment, for a framework that starts again."""
        state, loop = self.state, self._loop
        epoch, step, defaults = state.epoch, state.step, state.open.defaults
        best, others = state.stateful.best, state.other_bests.state_dict()
        record, observers = copy.deepcopy((state.record.snapshot(), loop.observers.state_dict()))

        def go_back() -> None:
            del state.history[epoch:]
            state.epoch, state.step, state.span = epoch, step, self._span
            state.asked = state.decision = GO_ON
            state.take_open()
            state.open.defaults = defaults
            state.stateful.forget_bests(but=best)
            state.other_bests.load_state_dict(others)
            state.record.rewind(copy.deepcopy(record))
            loop.observers.rewind(copy.deepcopy(observers))

        return go_back

    def plan(self, length: int | None) -> None:
        if self._span is not None:
            self._span.length = length

    def step(self, size: int, values: Mapping[str, Any]) -> None:
        """A train batch. `values` are by their whole keys."""
        self.meter({k: v for k, v in values.items() if not k.startswith("train/")}, size)
        own = {k.removeprefix("train/"): v for k, v in values.items() if k.startswith("train/")}
        self._run.batch("train", size, **own)

    def meter(self, values: Mapping[str, Any], weight: int = 1) -> None:
        self.state.open.meters.add(None, values, weight)

    def correct(self, means: Mapping[str, Any]) -> None:
        """The framework knows these keys' values for the epoch better than their batches do."""
        for key, mean in means.items():
            if (meter := self.state.open.meters.by_key.get(key)) and meter.read().weight:
                value = float(mean)
                meter.total = value * meter.weight
                meter.low, meter.high = min(meter.low, value), max(meter.high, value)

    def evaluated(
        self, name: str, meters: Meters, seconds: float, model: Any = None, hold: bool = True
    ) -> None:
        """It replaces one of the same name in this epoch. `model` is the one that was evaluated.

        Without `hold`, the caller sees to it that the weights which scored are the ones kept.
        """
        self._loop.prepare()
        if hold:
            hold_the_weights(self.state, meters, model)
        elif self.state.lead_key(meters.higher_is_better) not in meters.by_key:
            self.state.stateful.scored.forget()
        self._loop.keep_evaluation(name, meters, seconds)

    def check_data(self, name: str, data: Any, meters: Meters, fix: str) -> None:
        check_data(self.state, name, Evaluated(data, moment_of(self.state), meters), fix)

    def close(self, *, last: bool = False, resumable: bool = True) -> bool:
        """Close an epoch, or raise `optuna.TrialPruned`. Return whether the loop goes on."""
        planned_last = self._span is not None and self.closed + 1 == self._span.length
        if not self._loop.close(last or planned_last, resumable).enforce() or last:
            self._loop.end_span()
        return self.active

    def save(self, partner: Partner) -> None:
        """Checkpoint the run beside the framework's own checkpoint of this moment."""
        if self.checkpoints and not self.state.decision.stops:
            self.checkpoints.save(self.state, self._loop.observers, partner)

    def end(self) -> None:
        if self.active and (self.state.open.steps or self.state.open.evaluations):
            self.close(last=True)
        elif self.active:
            self._loop.end_span()


def as_evaluation(values: Mapping[str, Any]) -> Meters:
    """The values that a framework has computed over a whole data set."""
    meters = Meters()
    meters.add(None, values, 1)
    meters.whole_set = set(meters.by_key)
    meters.higher_is_better |= {key: False for key in values if key.endswith("/loss")}
    return meters


def scalars(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Of what a framework hands over, the single numbers: it may hold predictions too."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        key = str(name) if str(name).startswith(prefix) else f"{prefix}{name}"
        if isinstance(value, Mapping):
            found |= scalars(value, f"{key}/")
        elif isinstance(value, Real) or tuple(getattr(value, "shape", (0,))) in ((), (1,)):
            found[key] = value
    return found
