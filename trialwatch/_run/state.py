"""All that a run knows. The loop changes it, and the built-in observers are offered it."""

import json
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import optuna

from trialwatch._core.errors import Notice
from trialwatch._core.names import Groups
from trialwatch._core.ownership import SET_ASIDE, SetAside
from trialwatch._core.ranking import parse_direction
from trialwatch._run.distributed import Ranks
from trialwatch._run.introspection import Folds, FunctionFacts
from trialwatch._run.metrics.meters import Meter, Meters, OpenEpoch
from trialwatch._run.metrics.rows import Row
from trialwatch._run.outcome import GO_ON, Decision
from trialwatch._run.record import Record
from trialwatch._run.stateful.best_weights import OtherBests
from trialwatch._run.stateful.objects import Stateful

# What a study wants of a run.


@dataclass(frozen=True)
class Goal:
    metrics: tuple[str, ...] = ()
    maximize: tuple[bool, ...] = ()
    report_every: int | None = None
    patience: int | None = None
    is_optuna_style: bool = False  # a plain Optuna objective, which reports and prunes by itself
    constraints: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # min, max by key
    skips_nan: bool = False
    time_per_trial: float | None = None  # of training, after which the loop ends
    function: FunctionFacts = field(default_factory=FunctionFacts)

    def summary(self) -> list[object]:
        """What a curve means. A checkpoint is of no use under another."""
        return [[key.removesuffix("/mean") for key in self.metrics], bool(self.report_every)]


def checked_best(best: Mapping[str, str] | None) -> dict[str, str]:
    """Each key with `minimize` or `maximize`."""
    if not isinstance(best or {}, Mapping):
        raise TypeError("`best` maps keys to directions, such as {'val/acc': 'maximize'}.")
    return {key: parse_direction(word) for key, word in (best or {}).items()}


Judge = Callable[[optuna.Trial, list[float]], Decision]  # of a trial's latest report


@dataclass
class Span:
    """The epochs of one loop."""

    first: int  # the run's epoch at which it began
    length: int | None  # None where a framework does not know it
    left: bool = False  # by break, return or an error: its open epoch is set aside

    @property
    def end(self) -> int | None:
        return None if self.length is None else self.first + self.length


@dataclass
class RunState:
    params: dict[str, Any]  # as the space gave them
    directory: Path | None
    goal: Goal
    record: Record
    judge: Judge | None
    ranks: Ranks
    maximize: dict[str, bool]  # for each key that has a direction
    resumed_rows: list[Row] | None  # those that it goes on from; None in a first attempt
    groups: Groups

    step: int = 0
    epoch: int = 0
    seconds: float = 0.0  # in the epochs that have closed, or are closing
    history: list[Row] = field(default_factory=list)
    best: dict[str, float] = field(default_factory=dict)
    best_epochs: dict[str, int] = field(default_factory=dict)
    lightest: dict[str, tuple[float, int]] = field(default_factory=dict)  # weight and count by key
    breaches: dict[str, str] = field(default_factory=dict)  # broken constraints, in words
    stateful: Stateful = field(init=False)
    other_bests: OtherBests = field(default_factory=OtherBests)
    lead: str | None = None  # the key whose best epoch is the run's, once a row has had it
    # By the keys of each evaluation: its means, and the weights that gave them.
    evaluated_after_the_loop: dict[str, tuple[dict[str, float], Any]] = field(default_factory=dict)
    folds: Folds = field(init=False)
    aside: SetAside = field(init=False)  # for the files of an earlier run in the same folder

    span: Span | None = None
    length: int | None = None  # of a program's whole training, where the study file gives it
    # A program trains on while we read it, so it may have finished beyond the row that is closing.
    has_finished_training: Callable[[], bool] = lambda: False
    own_count: str = ""  # a program's name for the epoch that is closing, such as "epoch 3"
    span_starts: list[int] = field(default_factory=list)
    open: OpenEpoch = field(default_factory=OpenEpoch)
    closing: OpenEpoch = field(default_factory=OpenEpoch)  # the one whose row the hooks have
    final: OpenEpoch = field(default_factory=OpenEpoch)  # what was metered between loops
    echoes: dict[str, Meter] = field(default_factory=dict)  # meters that follow a key's values

    asked: Decision = GO_ON  # by `run.stop` or an observer, and not yet acted on
    decision: Decision = GO_ON  # the latest that was acted on
    over: bool = False

    def __post_init__(self) -> None:
        self.stateful = Stateful(self.ranks)
        self.folds = Folds(self.goal.function.package)
        self.aside = SetAside((self.directory or Path()) / SET_ASIDE)

    def lead_key(self, directed: Iterable[str] = ()) -> str | None:
        """The study's first metric; without one, the first key with a direction."""
        keys = [*self.goal.metrics, *filter(None, [self.lead]), *self.maximize, *directed]
        return keys[0].removesuffix("/mean") if keys else None

    def at_step(self, step: int) -> str:
        """For a message on the latest report."""
        return f"at {self.own_count or f'step {step}'}"

    def ask(self, decision: Decision) -> None:
        self.asked |= decision

    def take_open(self) -> OpenEpoch:
        """Hand over what has been metered, and begin afresh."""
        taken, self.open = self.open, OpenEpoch(self.echoes)
        return taken

    def planned_end(self) -> int | None:
        """While an epoch closes: the epoch before which its loop, or its time, will end."""
        ends = [self.span.end] if self.span and self.span.end else []
        if self.length is not None:
            ends.append(max(self.length, self.epoch + 1))
        if self.goal.time_per_trial and self.seconds:
            ends.append(
                math.ceil((self.epoch + 1) * max(1, self.goal.time_per_trial / self.seconds))
            )
        return min(ends, default=None)

    def is_out_of_time(self, row: Row) -> bool:
        """Not before it has a value to complete with."""
        if self.goal.time_per_trial is None or self.seconds < self.goal.time_per_trial:
            return False
        awaited = [key for key in self.goal.metrics[:1] if not key.startswith("final/")]
        return all(any(key in each for each in (row, *self.history)) for key in awaited)

    def scored_row(self) -> Row | None:
        """Where the first of the study's metrics that epochs log was best."""
        epochs = Row(self.best_epochs)
        epoch = next((epochs[key] for key in self.goal.metrics if key in epochs), None)
        return None if epoch is None or epoch >= len(self.history) else self.history[epoch]

    def learn_directions(self, higher_is_better: dict[str, bool]) -> None:
        for key, up in higher_is_better.items():
            self.maximize.setdefault(key, up)

    def state_dict(self) -> dict[str, Any]:
        """But for `stateful` and `best`, which are large and may have to be gathered."""
        return {
            "step": self.step,
            "history": json.dumps(self.history),  # text is far quicker to save than dicts
            "maximize": self.maximize,
            "lightest": dict(self.lightest),
            "goal": self.goal.summary(),
            "record": json.dumps(self.record.snapshot()),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """The record is left out: it goes back before the function starts."""
        named = self.stateful.objects if self.stateful.is_checkpointed else {}
        if saved["stateful"].keys() != named.keys():
            raise ValueError(f"it holds {', '.join(saved['stateful'])}")
        if saved.get("goal", self.goal.summary()) != self.goal.summary():
            raise ValueError("the study's metric has changed")
        self.lightest = dict(saved.get("lightest", {}))
        self.stateful.load(saved["stateful"])
        self.stateful.restore_best(saved["best"])
        self.other_bests.load_state_dict(saved.get("others", {}))
        self.history[:] = rows_in(saved)
        self.epoch, self.step = len(self.history), saved["step"]
        self.seconds = sum(row.get("time/epoch", 0.0) for row in self.history)
        self.maximize = saved["maximize"] | self.maximize


def rows_in(saved: dict[str, Any]) -> list[Row]:
    return [Row(row) for row in json.loads(saved["history"])]


# Turns what an epoch metered, on every rank and in its hooks, into its row.

_OURS = ("epoch", "step")


def closing_row(state: RunState) -> Row:
    closing = state.closing
    meters = closing.combined()
    means = meters.means()  # waits for the device, so its time counts towards the epoch
    closing.stop_clock()
    if state.ranks.size > 1:
        everyone = state.ranks.gather((meters, float(closing.samples), state.asked), "epoch")
        meters = Meters()
        for theirs, _, asked in everyone:
            meters.merge(theirs)
            state.ask(asked)
        closing.samples = sum(samples for _, samples, _ in everyone)
        means = meters.means()
    closing.cut_short = _cut_short(state, meters)
    for key in closing.cut_short:
        del means[key], meters.by_key[key]
    row = Row(epoch=state.epoch, step=state.step)
    _join(state, row, means, meters)
    for key, extreme in meters.extremes().items():
        row.setdefault(key, extreme)
    return row


def _cut_short(state: RunState, meters: Meters) -> list[str]:
    """The keys that could set a best, of which a loop that was left has only a part.

    An error that the function catches leaves the loop as `break` does. Only the weight can tell.
    """
    parts = []
    for key in dict.fromkeys(wanted.removesuffix("/mean") for wanted in state.maximize):
        if (meter := meters.by_key.get(key)) is None or not meter.weight:
            continue
        weight, count = state.lightest.get(key, (0, 0))
        if state.closing.left and meter.weight < weight and meter.count < count:
            parts.append(key)
            said = f"A loop was left part of the way through an epoch, so its '{key}' is left out."
            warnings.warn(said, Notice, stacklevel=2)
        elif not count or meter.count < count:
            state.lightest[key] = (meter.weight, meter.count)
    return parts


def join_what_a_hook_metered(state: RunState, row: Row) -> None:
    """It belongs to the epoch that is closing, and not to the next."""
    if state.open.meters.by_key or state.open.evaluations:
        meters = state.take_open().combined()
        _join(state, row, meters.means(), meters)


def join_values(state: RunState, row: Row, values: Mapping[str, Any]) -> None:
    """What an observer's `value` gave, which may hold text."""
    for name, value in values.items():
        if name not in _OURS and isinstance(value, str):
            row[name] = value
        elif name not in _OURS:
            meters = Meters()
            meters.add(None, {name: value}, 1)
            _join(state, row, meters.means(), meters)


def _join(state: RunState, row: Row, means: dict[str, float], meters: Meters) -> None:
    for key, mean in means.items():
        if key not in _OURS:
            row[key] = mean
            state.closing.logged.append(key)
    state.learn_directions(meters.higher_is_better)
