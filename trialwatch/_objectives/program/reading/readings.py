"""What is read from one line or record, and which keys the study wants of it."""

import enum
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from trialwatch._core.errors import SearchError
from trialwatch._objectives.program.reading.counts import NO_COUNT, Count
from trialwatch._objectives.program.reading.parsing import NUMBER, Fields, Values
from trialwatch._objectives.program.reading.sources import Source, phase_of_key

FINAL = "final/"


class UnreadableRecord(SearchError):
    """A record may hold the metric, and is too long or does not parse."""


@dataclass
class Reading:
    """The numbers of one line or record, and where they came from."""

    values: Values
    origin: str = ""  # the stream, or the file within the trial's folder
    text: str = ""  # the line, or the start of the record
    count: Count = NO_COUNT  # as the line or record itself gives it
    source: Source = field(default_factory=Source)  # of the metric; else only the phase
    phases: dict[str, str | None] = field(default_factory=dict)  # of the other needed keys
    span: tuple[int, int] | None = None  # of the metric's number in a line
    fields: Fields = field(default_factory=dict)  # of a record
    form: dict[str, Any] | None = None  # the form of `read` that found a record, as written
    is_draw: bool = False  # of a progress bar
    is_a_mention: bool = False  # the line names the metric, in a way that `read` does not find
    loads_the_best: bool = False  # it says so, as `Validating best.pt` does


class Problem(enum.Enum):
    TWO_SOURCES = "two kinds of line or record give the metric"
    TWO_VALUES = "one count has two values"
    BATCHES = "the values are those of batches"
    RESTART = "the count starts again"
    OUT_OF_ORDER = "a summary lists the epochs in another order"
    FOLDS = "the rows are of different folds"


class Conflict(Exception):
    """Two readings of a key that cannot both belong to one curve."""

    def __init__(self, problem: Problem, first: Reading, second: Reading, key: str = "") -> None:
        self.problem, self.first, self.second = problem, first, second
        self.key = key  # if it is not the metric


@dataclass(frozen=True)
class WantedKeys:
    """The keys that a study names, as the program gives them."""

    metrics: tuple[str, ...]
    constraints: tuple[str, ...] = ()
    bests: tuple[str, ...] = ()

    @cached_property
    def metric(self) -> str:
        """The key whose readings make the rows."""
        return as_given(self.metrics[0])

    @property
    def wants_final(self) -> bool:
        """Whether the study's first metric is the one that is evaluated after the last row."""
        return self.metrics[0].startswith(FINAL)

    @cached_property
    def needed(self) -> tuple[str, ...]:
        """The keys without which no trial can complete."""
        return tuple(dict.fromkeys(map(as_given, (*self.metrics, *self.constraints))))

    @cached_property
    def needed_in_rows(self) -> frozenset[str]:
        named = (*self.metrics, *self.constraints)
        return frozenset(as_given(key) for key in named if not key.startswith(FINAL))

    @cached_property
    def all(self) -> tuple[str, ...]:
        return (*self.needed, *self.bests)

    def is_in(self, text: str) -> bool:
        """Whether a text holds the metric's name, or the last part of a nested one."""
        return self.metric.rpartition("/")[2] in text


def as_given(key: str) -> str:
    """A study's key without what trialwatch adds to a program's."""
    return key.removesuffix("/mean").removeprefix(FINAL)


def mention_of(key: str) -> re.Pattern[str]:
    """Finds a key in any spelling, with its number: `val/acc1` finds `Acc@1 70.5`."""
    parts = re.findall(r"[^\W\d_]+|\d+", key)
    parts = [part for part in parts if not phase_of_key(part)] or parts
    name = r"[\W_]?".join(map(re.escape, parts))
    return re.compile(
        rf"(?<![a-z]){name}[a-z]{{0,9}}[ =:|│'\"]{{1,5}}((?>{NUMBER}))", re.IGNORECASE
    )


# What a form of `read` must offer: a reader of printed lines, or one of a file.


class Found(NamedTuple):
    """A number in a line."""

    key: str
    value: float
    start: int
    end: int


@dataclass
class LineMatch:
    """What a reader found in a line."""

    numbers: list[Found] = field(default_factory=list)
    fields: Fields = field(default_factory=dict)  # of a record that the line holds
    before_the_record: str = ""
    behind_the_record: str = ""
    has_broken_record: bool = False  # it has braces around something that does not parse


class LineReader(Protocol):
    """Built once for a launch, from the form's text. It raises ValueError if that is wrong."""

    keys: list[str]  # that it can give; none, if it can give any

    def read(self, line: str, as_printed: str) -> LineMatch | None:
        """Called for each line. Positions are those in `line`, which has no runs of spaces."""


class FileReader(Protocol):
    """Built for each file that the form's glob finds."""

    def __init__(self, path: Path, wanted: WantedKeys) -> None: ...

    @staticmethod
    def check(observers: str) -> None:
        """Called once for a launch. Raise ValueError if the form cannot work in this study."""

    @staticmethod
    def files_at(path: Path) -> list[Path]:
        """The files to read, for a path that the glob has found."""

    @staticmethod
    def origin_of(file: Path) -> Path:
        """The file or folder that is one source."""

    def read(self, last: bool) -> Iterator[Fields]:
        """Called while the program runs, for the new records. With `last`, it has ended."""
