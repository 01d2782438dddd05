"""The object that a training function talks to.

def train(run, lr):
    for epoch in run.epochs(20, model=model, optimizer=optimizer):
        for x, y in loader:
            run.batch("train", len(y), loss=train_step(x, y))
        run.evaluate(model, val_loader, trialwatch.classification)
"""

import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any, Self

from trialwatch._core.keys import new_uid
from trialwatch._core.masking import remember_secrets
from trialwatch._core.names import Groups, nested
from trialwatch._run import ending
from trialwatch._run.checkpoint.checkpoints import Checkpoints
from trialwatch._run.dispatch import ObserverLike, ObserverList
from trialwatch._run.distributed import Ranks
from trialwatch._run.evaluations import (
    Evaluated,
    check_data,
    hold_the_weights,
    moment_of,
    note_metering,
)
from trialwatch._run.logging_observers import History, Parameters, Progress, Throughput
from trialwatch._run.loop import Loop
from trialwatch._run.metrics.evaluation import EvalStep, Evaluation, measure
from trialwatch._run.metrics.meters import Meters
from trialwatch._run.metrics.rows import BatchValues, Row, weight_of
from trialwatch._run.outcome import stop
from trialwatch._run.record import Record
from trialwatch._run.reporting import ByEpoch, ByStep
from trialwatch._run.scoring_observers import Best, Pruning
from trialwatch._run.state import Goal, Judge, RunState, checked_best, rows_in
from trialwatch._run.value import note_the_users_epoch

DEFAULT_OBSERVERS = (Parameters, Throughput, Best, Pruning, History, Progress)


@dataclass
class RunSpec:
    """What a study gives one run: the folder, the seed and the record are the run's own.

    A trial is a point of the space with a row in the database. A run is one training of it.
    """

    uid: str
    seed: int
    directory: Path | None = None
    goal: Goal = field(default_factory=Goal)
    record: Record = field(default_factory=Record)
    judge: Judge | None = None
    checkpoints: Checkpoints | None = None
    groups: Groups = field(default_factory=dict)


class Run:
    """Meters one training. A study makes its own; `Run()` makes one with no study."""

    def __init__(
        self,
        spec: RunSpec | None = None,
        /,
        *,
        params: Mapping[str, Any] | None = None,
        observers: Iterable[ObserverLike] = (),
        best: Mapping[str, str] | None = None,
        directory: str | os.PathLike[str] | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(spec, RunSpec | None):
            raise TypeError("Run takes its arguments by name, such as Run(params=…).")
        if seed is not None and (not hasattr(seed, "__index__") or seed < 0):
            raise TypeError(f"A seed is a whole number, 0 or more, not {seed!r}.")
        ranks, seed = Ranks(), int.from_bytes(os.urandom(4)) >> 1 if seed is None else int(seed)
        given = spec or ranks.share(RunSpec(new_uid(0), seed))
        goal, record, checkpoints = given.goal, given.record, given.checkpoints
        self.uid, self.seed, self.trial = given.uid, given.seed, record.trial
        self.rank, self.world_size = ranks.rank, ranks.size
        self.directory = None if directory is None else Path(directory)
        if self.directory is not None:
            self.directory.mkdir(parents=True, exist_ok=True)
        remember_secrets(dict(params or {}))
        maximize = dict(zip(goal.metrics, goal.maximize, strict=False))
        rows = rows_in(checkpoints.found) if checkpoints and checkpoints.found else []
        state = self._state = RunState(
            dict(params or {}),
            self.directory,
            goal,
            record,
            given.judge,
            ranks,
            maximize,
            resumed_rows=rows if record.resumed and checkpoints else None,
            groups=given.groups,
        )
        state.learn_directions({k: word == "maximize" for k, word in checked_best(best).items()})
        reporting = ByStep(state, goal.report_every) if goal.report_every else ByEpoch(state)
        state.take_open()
        watching = ((), ()) if ranks.rank else (observers, DEFAULT_OBSERVERS)
        dispatch = ObserverList(self, state, reporting, *watching)
        self._loop = Loop(state, reporting, dispatch, checkpoints)
        if checkpoints:
            stateless = dispatch.without_state_dict()
            checkpoints.unnamed.watch_observers(self, stateless, goal.function.package)

    @property
    def params(self) -> dict[str, Any]:
        """The parameters as written in the space, and those drawn through `run.trial`."""
        given, drawn = self._state.params, self.trial.params if self.trial else {}
        more = {name: value for name, value in drawn.items() if name not in given}
        return more | nested(given, self._state.groups) if self._state.groups else given | more

    @property
    def step(self) -> int:
        """The train batches so far."""
        return self._state.step

    @step.setter
    def step(self, step: int) -> None:
        self._state.step = step

    @property
    def epoch(self) -> int:
        """The epochs closed so far, over all loops: the index of the one that is open."""
        return self._loop.settled().epoch

    @property
    def history(self) -> list[Row]:
        """A row for each closed epoch."""
        return self._loop.settled().history

    @property
    def best(self) -> dict[str, float]:
        """The best value so far of each key that has a direction."""
        return Row(self._loop.settled().best)

    @property
    def should_stop(self) -> bool:
        """For loops that use `end_epoch`: whether `stop` or `patience` has asked for the end."""
        return self._state.asked.stops or self._state.decision.stops

    def epochs(self, n: int, /, **stateful: Any) -> "Epochs":
        """Yield 0..n-1, closing each epoch. `stateful` objects are checkpointed and restored."""
        if not hasattr(n, "__index__") or n < 0:
            raise TypeError(f"run.epochs needs a whole number of epochs, 0 or more, not {n!r}.")
        self._loop.close_span()
        self._state.stateful.name(stateful)
        return Epochs(self._loop, operator.index(n))

    def end_epoch(self) -> None:
        """Close an epoch by hand, in a loop that is not `run.epochs`."""
        self._loop.prepare()
        if self._state.span is not None:
            raise RuntimeError("run.epochs closes each epoch itself: remove run.end_epoch().")
        self._loop.close().enforce()

    def batch(self, phase: str, size: Any, /, **values: Any) -> None:
        """Meter a batch, weighted by `size`. A "train" batch is one step."""
        loop, state, input = self._loop, self._state, None
        if not loop.ready:
            loop.prepare()
        if type(size) is not int or size < 0:
            size, input = weight_of(size)
        epoch, now = state.open, perf_counter()
        if phase != "train":
            epoch.meters.add(_checked(phase), values, size)
            epoch.count_other_batch(now)
            if state.stateful.models:
                note_metering(state, phase, values, is_a_batch=True)
            if not (state.span_starts or state.epoch) and state.goal.metrics:
                note_the_users_epoch(state)
            return
        context = BatchValues(phase, values) if loop.observers.per_batch else None
        if context is None:
            epoch.meters.add(phase, values, size)
        else:
            epoch.meters.add(None, context.scalars, size)
        state.step += 1
        epoch.steps += 1
        if epoch.other_batches:
            epoch.resume_training()
        epoch.samples = epoch.samples + size
        epoch.last_batch = now
        if state.stateful.optimizers:
            epoch.rates = state.stateful.rates()
        if context is not None or state.echoes:
            loop.after_step(input, context).enforce()

    def log(self, phase: str | None = None, /, **values: Any) -> None:
        """Meter values with weight 1 and no step."""
        if not self._loop.ready:
            self._loop.prepare()
        self._state.open.meters.add(phase if phase is None else _checked(phase), values, 1)
        if self._state.stateful.models:
            note_metering(self._state, phase, values, is_a_batch=False)

    def evaluate(
        self,
        model: Any,
        loader: Iterable[Any],
        eval_step: EvalStep | None = None,
        *,
        phase: str = "val",
        metrics: Mapping[str, Any] | None = None,
        interval: int = 1,
        offset: int = 0,
    ) -> Evaluation | None:
        """`trialwatch.evaluate`, metered under `phase`; `None` in an epoch that it skips."""
        if not 0 <= offset < interval:
            raise ValueError(f"Need 0 <= offset < interval, but got {offset} and {interval}.")
        self._loop.prepare()
        if not self._evaluation_due(interval, offset):
            return None
        started, named = perf_counter(), Meters()
        result, meters = measure(model, loader, eval_step, metrics, keep_outputs=bool(metrics))
        named.overwrite(meters, f"{_checked(phase)}/")
        evaluated = Evaluated(loader, moment_of(self._state, model), named)
        check_data(
            self._state, phase, evaluated, 'Give the other its own phase, such as phase="test".'
        )
        hold_the_weights(self._state, named, model)
        self._loop.keep_evaluation(phase, named, perf_counter() - started)
        return result

    def stop(self) -> None:
        """End the loop when this epoch closes. The trial completes."""
        self._loop.close_if_left()
        self._state.ask(stop("stopped"))

    def load_best(self) -> None:
        """Load the best epoch's state into the objects that `run.epochs` was given."""
        self._loop.close_if_left()
        self._state.stateful.load_best()

    def __enter__(self) -> Self:
        self._loop.managed = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        loop = self._loop
        outcome = (
            ending.run_to_outcome(loop, lambda: None)
            if error is None
            else ending.end_early(loop, error)
        )
        self._state.over = True
        if outcome.error is not None and outcome.error is not error:
            raise outcome.error

    def _evaluation_due(self, interval: int, offset: int) -> bool:
        state = self._state
        if state.span is None:
            return bool(state.span_starts) or (state.epoch + 1) % interval == offset
        number = state.epoch - state.span.first + 1
        stopping = state.asked.stops and self.world_size == 1  # other ranks may not know yet
        return number % interval == offset or number == state.span.length or stopping


class Epochs:
    """What `run.epochs` returns.

    Each `for` gets a generator that only it holds, so a `break` is seen even when a progress bar
    or a variable holds this object.
    """

    def __init__(self, loop: Loop, length: int) -> None:
        self._loop, self._length = loop, length
        self._by_hand: Iterator[int] | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return self._by_hand or self._loop.epochs(self._length)

    def __next__(self) -> int:
        self._by_hand = iter(self)
        return next(self._by_hand)


def loop_of(run: Run) -> Loop:
    """For the objectives and the integrations. On `Run` itself it would be public for good."""
    return run._loop  # noqa: SLF001


def _checked(phase: object) -> str:
    if not isinstance(phase, str):
        raise TypeError(
            f"A phase is text, such as 'train' or 'val', not a {type(phase).__name__}. Give values "
            "by name: run.log('val', loss=loss)."
        )
    return phase
