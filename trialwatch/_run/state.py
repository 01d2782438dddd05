"""All that a run knows. The loop changes it, and the built-in observers are offered it."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import optuna

from trialwatch._core.names_groups import Groups
from trialwatch._core.ownership_set_aside import SET_ASIDE, SetAside
from trialwatch._run.distributed import Ranks
from trialwatch._run.introspection_folds import Folds
from trialwatch._run.metrics.meters import Meter
from trialwatch._run.metrics.meters_open_epoch import OpenEpoch
from trialwatch._run.metrics.rows import Row
from trialwatch._run.outcome_verdict import GO_ON, Verdict
from trialwatch._run.record import Record
from trialwatch._run.state_goal import Goal
from trialwatch._run.stateful.best_weights_other_bests import OtherBests
from trialwatch._run.stateful.objects import Stateful

Judge = Callable[[optuna.Trial, list[float]], Verdict]  # of a trial's latest report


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
    own_count: str = ""  # a program's name for the epoch that is closing, such as "epoch 3"
    span_starts: list[int] = field(default_factory=list)
    open: OpenEpoch = field(default_factory=OpenEpoch)
    closing: OpenEpoch = field(default_factory=OpenEpoch)  # the one whose row the hooks have
    final: OpenEpoch = field(default_factory=OpenEpoch)  # what was metered between loops
    echoes: dict[str, Meter] = field(default_factory=dict)  # meters that follow a key's values

    asked: Verdict = GO_ON  # by `run.stop` or an observer, and not yet acted on
    verdict: Verdict = GO_ON  # the latest that was acted on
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

    def ask(self, verdict: Verdict) -> None:
        self.asked |= verdict

    def take_open(self) -> OpenEpoch:
        """Hand over what has been metered, and begin afresh."""
        taken, self.open = self.open, OpenEpoch(self.echoes)
        return taken

    def planned_end(self) -> int | None:
        """While an epoch closes: the epoch before which its loop, or its time, will end."""
        ends = [self.span.end] if self.span and self.span.end else []
        if self.length is not None:
            ends.append(max(self.length, self.epoch + 1))
        if self.goal.seconds and self.seconds:
            ends.append(math.ceil((self.epoch + 1) * max(1, self.goal.seconds / self.seconds)))
        return min(ends, default=None)

    def is_out_of_time(self, row: Row) -> bool:
        """Not before it has a value to complete with."""
        if self.goal.seconds is None or self.seconds < self.goal.seconds:
            return False
        awaited = [key for key in self.goal.metrics[:1] if not key.startswith("final/")]
        return all(any(key in each for each in (row, *self.history)) for key in awaited)

    def best_row(self) -> Row | None:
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
