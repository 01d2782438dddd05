"""What a form of `read` must offer: a reader of printed lines, or one of a file."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from trialwatch._objectives.program.reading.parsing_numbers import Fields
from trialwatch._objectives.program.reading.readings import WantedKeys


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
