"""The data that this package's modules hand to each other, and the errors that they raise.

`WantedKeys` says what to look for, a `Reading` is what was found in one line or record, and a
`Conflict` holds two readings that cannot belong to one curve.
"""

import enum
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from trialwatch._core.errors import SearchError
from trialwatch._objectives.program.reading.counts import NO_COUNT, Count
from trialwatch._objectives.program.reading.parsing import NUMBER, Fields, Values
from trialwatch._objectives.program.reading.sources import Source
from trialwatch._run.metrics.rows import bare_key

FINAL_PREFIX = "final/"  # of a key that was read after the last row

_NUMBER_IN_BRACKETS = re.compile(rf" ?\( ?{NUMBER}\)")


@dataclass(frozen=True)
class WantedKeys:
    """The keys that a study names.

    The fields spell them as the study does, and the properties as the program does.
    """

    metrics: tuple[str, ...]
    constraints: tuple[str, ...] = ()
    bests: tuple[str, ...] = ()

    @cached_property
    def metric(self) -> str:
        """The first metric, whose values make the rows. It is "the metric" in this package."""
        return program_key(self.metrics[0])

    @property
    def metric_is_final(self) -> bool:
        """Whether the study ranks by the metric's evaluation after the last row."""
        return self.metrics[0].startswith(FINAL_PREFIX)

    @cached_property
    def needed(self) -> tuple[str, ...]:
        """The keys without which no trial can complete. The metric is the first."""
        return tuple(dict.fromkeys(map(program_key, (*self.metrics, *self.constraints))))

    @cached_property
    def needed_in_rows(self) -> frozenset[str]:
        """The needed keys, but for those that are wanted only after the last row."""
        named = (*self.metrics, *self.constraints)
        return frozenset(program_key(key) for key in named if not key.startswith(FINAL_PREFIX))

    @cached_property
    def all(self) -> tuple[str, ...]:
        return (*self.needed, *self.bests)

    def metric_appears_in(self, text: str) -> bool:
        """Whether a text holds the metric's name, or the last part of a nested one."""
        return self.metric.rpartition("/")[2] in text


def program_key(study_key: str) -> str:
    """A key as the program gives it, without the `final/` or `/mean` that trialwatch adds."""
    return bare_key(study_key).removeprefix(FINAL_PREFIX)


@dataclass(frozen=True)
class FileForm:
    """An entry of `read` that names files: `{csv: log.csv, where: {phase: val}}`."""

    name: str  # csv; a key of `file_readers.FILE_READERS`
    glob: str  # relative to the trial's folder
    where: dict[str, Any]  # the values that a record must have


class TextRange(NamedTuple):
    """Where a number stands in a line, as the bounds of a slice."""

    start: int
    end: int


@dataclass
class Reading:
    """The numbers of one line or record, and where they came from."""

    values: Values
    origin: str = ""  # the stream's name, or the file's path within the trial's folder
    text: str = ""  # the line; empty for a record of a file
    count: Count = NO_COUNT  # as the line or record itself gives it
    source: Source = field(default_factory=Source)  # of the metric; without it, only the phase
    phases: dict[str, str | None] = field(default_factory=dict)  # of the other needed keys
    span: TextRange | None = None  # of the metric's number in `text`, unless that is in a record
    fields: Fields = field(default_factory=dict)  # of a record, printed or in a file
    file_form: FileForm | None = None  # that found it, if it is a record of a file
    is_draw: bool = False  # it is of one draw of a progress bar
    is_mention: bool = False  # the line names the metric, in a way that `read` does not find
    loads_best_model: bool = False  # the line says so, as `Validating best.pt` does

    @property
    def has_running_mean(self) -> bool:
        """Whether the metric's number is followed by another in brackets: `Acc@1: 75.0 (60.2)`."""
        if self.span is None:
            return False
        return _NUMBER_IN_BRACKETS.match(self.text, self.span.end) is not None

    def distinguished_from(self, other: "Reading", name: str | None = None) -> "Reading":
        """A copy whose label has the numbered words, such as `k=10`, that the other one lacks.

        If one of those words has this `name`, it is the only one that is added.
        """
        own_words = set(self.source.numbered_words) - set(other.source.numbered_words)
        added = {word.text for word in own_words if word.name == name}
        if not added:
            added = {word.text for word in own_words}
        return replace(self, source=replace(self.source, label=self.source.label | added))


class UnreadableRecord(SearchError):
    """A line or record may hold the metric, and is too long or does not parse."""


class Problem(enum.Enum):
    """The ways in which the values of a key can fail to be one curve."""

    TWO_SOURCES = "two kinds of line or record give the metric"
    TWO_VALUES = "one count has two values"
    BATCHES = "the values are those of batches"
    RESTART = "the count starts again"
    OUT_OF_ORDER = "a summary lists the epochs in another order"
    FOLDS = "the rows are of different folds"


class Conflict(Exception):
    """Two readings of a key cannot both belong to one curve.

    This error stays within the package. `OutputReader` raises a `SearchError` that explains it.
    """

    def __init__(self, problem: Problem, first: Reading, second: Reading, key: str = "") -> None:
        self.problem = problem
        self.first = first
        self.second = second  # the first again, where one reading shows the problem
        self.key = key  # empty for the metric
