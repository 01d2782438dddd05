"""The object that a training function talks to.

def train(run, lr):
    for epoch in run.epochs(20, model=model, optimizer=optimizer):
        for x, y in loader:
            run.batch("train", len(y), loss=train_step(x, y))
        run.evaluate(model, val_loader, trialwatch.classification)
"""

import operator
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import optuna

from trialwatch._evaluation.evaluation import EvalStep, Evaluation, measure
from trialwatch._metrics.meters import Meters
from trialwatch._metrics.open_epoch import Tally
from trialwatch._metrics.rows import BatchValues, Row
from trialwatch._metrics.values import weight_of
from trialwatch._ranks import Ranks
from trialwatch._run import epoch, life
from trialwatch._run.built_in.best import Best
from trialwatch._run.built_in.history import History
from trialwatch._run.built_in.parameters import Parameters
from trialwatch._run.built_in.progress import Progress
from trialwatch._run.built_in.pruning import Pruning
from trialwatch._run.built_in.throughput import Throughput
from trialwatch._run.checkpoint.checkpoints import Checkpoints
from trialwatch._run.checkpoint.stateful import Stateful
from trialwatch._run.dispatch import Dispatch, ObserverLike
from trialwatch._run.epoch import Epochs, Loop
from trialwatch._run.goal import Goal, parse_best
from trialwatch._run.observer import BuiltIn
from trialwatch._run.record import Record
from trialwatch._run.window import Window
from trialwatch._storage.keys import new_uid

DEFAULT_OBSERVERS = (Parameters, Throughput, Best, Pruning, History, Progress)


class Run:
    """Meters one training. A study makes its own; `Run()` makes one with no study."""

    def __init__(
        self,
        *,
        params: Mapping[str, Any] | None = None,
        observers: Iterable[ObserverLike] = (),
        best: Mapping[str, str] | None = None,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        folder = None if directory is None else Path(directory)
        seed = int.from_bytes(os.urandom(4)) >> 1
        uid, seed = Ranks().share((new_uid(0), seed))
        self._set_up(Record(), Goal(), uid, seed, params or {}, observers, parse_best(best), folder)

    def _set_up(
        self,
        record: Record,
        goal: Goal,
        uid: str,
        seed: int,
        params: Mapping[str, Any],
        observers: Iterable[ObserverLike],
        best: Mapping[str, bool],
        directory: Path | None,
    ) -> None:
        self.uid, self.seed, self.directory, self.trial = uid, seed, directory, record.trial
        self._ranks = Ranks()
        self.rank, self.world_size = self._ranks.rank, self._ranks.size
        self.step = self._epoch = 0
        self._record, self._goal, self._given_params = record, goal, dict(params)
        self._maximize = dict(zip(goal.metrics, goal.maximize, strict=False))
        self._maximize |= {key: up for key, up in best.items() if key not in self._maximize}
        self._best: dict[str, float] = {}
        self._history: list[Row] = []
        self._reports: list[float] = []  # the first metric, as Optuna was told it
        self._stateful = Stateful()
        self._checkpoints: Checkpoints | None = None
        self._window = Window()
        names = (
            (goal.metrics[0], goal.metrics[0].removesuffix("/mean")) if goal.report_every else ()
        )
        self._echoes = dict.fromkeys(names, self._window)
        self._tally = self._closing = Tally(self._echoes)
        self._final = Tally()  # what was metered between loops
        self._loop: Loop | None = None
        self._loop_starts: list[int] = []
        self._managed = False  # whether someone will tell the run that the function has ended
        self._announced, self._training = record.announced, False
        self._ready = False  # nothing is due before the next value is metered
        self._may_prune = True
        self._stop_reason: str | None = None
        self._stopped: str | None = None  # why the last closed epoch ended its loop early
        self._pruned: tuple[str, str] | None = None  # the reason, and a line for the log
        if directory is not None:
            directory.mkdir(parents=True, exist_ok=True)
        self._observers = Dispatch((), ()) if self.rank else Dispatch(observers, DEFAULT_OBSERVERS)
        for observer in self._observers.observers:
            if isinstance(observer, BuiltIn):
                observer._reset(self)
        self._observers.subscribe()

    @property
    def params(self) -> dict[str, Any]:
        """The parameters as written in the space, and those drawn through `run.trial`."""
        drawn = self.trial.params if self.trial else {}
        return self._given_params | {k: v for k, v in drawn.items() if k not in self._given_params}

    @property
    def epoch(self) -> int:
        """The epochs closed so far, over all loops: the index of the one that is open."""
        epoch.close_to_be_read(self)
        return self._epoch

    @property
    def history(self) -> list[Row]:
        """A row for each closed epoch."""
        epoch.close_to_be_read(self)
        return self._history

    @property
    def best(self) -> dict[str, float]:
        """The best value so far of each key that has a direction."""
        epoch.close_to_be_read(self)
        return Row(self._best)

    @property
    def should_stop(self) -> bool:
        """For loops that use `end_epoch`: whether `stop` or `patience` has asked for the end."""
        return bool(self._stop_reason or self._stopped)

    def epochs(self, n: int, /, **stateful: Any) -> Epochs:
        """Yield 0..n-1, closing each epoch. `stateful` objects are checkpointed and restored."""
        if not hasattr(n, "__index__") or n < 0:
            raise TypeError(f"run.epochs needs a whole number of epochs, 0 or more, not {n!r}.")
        epoch.close_open_loop(self)
        self._stateful.name(stateful)
        return Epochs(self, operator.index(n))

    def end_epoch(self) -> None:
        """Close an epoch by hand, in a loop that is not `run.epochs`."""
        self._prepare()
        if self._loop is not None:
            raise RuntimeError("run.epochs closes each epoch itself: remove run.end_epoch().")
        epoch.close(self)

    def batch(self, phase: str, size: Any, /, **values: Any) -> None:
        """Meter a batch, weighted by `size`. A "train" batch is one step."""
        if not self._ready:
            self._prepare()
        input = None
        if type(size) is not int or size < 0:
            size, input = weight_of(size)
        tally, now = self._tally, perf_counter()
        if phase != "train":
            tally.meters.add(_checked(phase), values, size)
            tally.count_other_batch(now)
            return
        context = BatchValues(phase, values) if self._observers.per_batch else None
        if context is None:
            tally.meters.add(phase, values, size)
        else:
            tally.meters.add(None, context.scalars, size)
        self.step += 1
        tally.steps += 1
        if tally.other_batches:
            tally.resume_training()
        tally.samples = tally.samples + size
        tally.last_batch = now
        if self._stateful.optimizers:
            tally.rates = self._stateful.rates()
        if context is not None or self._echoes:
            epoch.after_step(self, input, context)

    def log(self, phase: str | None = None, /, **values: Any) -> None:
        """Meter values with weight 1 and no step."""
        if not self._ready:
            self._prepare()
        self._tally.meters.add(phase if phase is None else _checked(phase), values, 1)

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
        self._prepare()
        if not epoch.evaluation_due(self, interval, offset):
            return None
        started, named = perf_counter(), Meters()
        result, meters = measure(model, loader, eval_step, metrics, keep_outputs=bool(metrics))
        named.overwrite(meters, f"{_checked(phase)}/")
        self._keep_evaluation(phase, named, perf_counter() - started)
        return result

    def stop(self) -> None:
        """End the loop when this epoch closes. The trial completes."""
        epoch.close_if_left(self)
        self._stop_reason = self._stop_reason or "stopped"

    def load_best(self) -> None:
        """Load the best epoch's state into the objects that `run.epochs` was given."""
        epoch.close_if_left(self)
        self._stateful.load_best()

    def __enter__(self) -> Self:
        self._managed = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            life.conduct(self, lambda: None)
        else:
            life.end_early(self, error)

    def _keep_evaluation(self, name: str, meters: Meters, seconds: float) -> None:
        self._tally.evaluations[name] = meters
        for key in meters.by_key.keys() & self._echoes.keys():
            if self._loop is not None or not self._loop_starts:
                self._window.add_evaluation(self, meters.by_key[key])
        self._tally.last_batch = perf_counter()
        self._tally.eval_seconds += seconds

    def _prepare(self) -> None:
        """Whatever is due before a value is metered."""
        epoch.close_if_left(self)
        self._raise_if_pruned()
        self._announce()
        if not self._loop_starts and not (self._checkpoints and self._checkpoints.found):
            self._start_training()
        self._ready = True

    def _announce(self) -> None:
        if not self._announced:
            self._announced = True
            number = self.trial.number if self.trial else 0
            self._observers.new_trial(number, self, self.step, self.params, self.uid)
            self._record.commit(now=True)

    def _start_training(self) -> None:
        if not self._training:
            self._training = True
            self._observers.call("on_start_train", self, self.step)

    def _end_training(self) -> None:
        if self._training:
            self._training = False
            self._observers.call("on_end_train", self, self.step)

    def _raise_if_pruned(self) -> None:
        if self._pruned:
            self._ready = False  # so it is raised again if the function swallows it
            raise optuna.TrialPruned(self._pruned[1])


def _checked(phase: object) -> str:
    if not isinstance(phase, str):
        raise TypeError(
            f"A phase is text, such as 'train' or 'val', not a {type(phase).__name__}. Give values "
            "by name: run.log('val', loss=loss)."
        )
    return phase
