"""What a supervisor and its workers say to each other. Results go through the database."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Plan:
    """To a worker that is ready: the study is open, so begin."""

    study_id: int
    study_name: str
    seed: int
    total: int | None
    folder: Path
    metrics: tuple[str, ...]
    failed_before: frozenset[int] = frozenset()
    is_rerun: bool = False  # only what is queued, with no pruning

    @property
    def artifacts(self) -> Path:
        return self.folder.with_name("artifacts")


# To a worker that is at work.
GO_ON = "go on"  # after a failure
WIND_DOWN = "wind down"  # finish this trial, and claim no other
STOP = "stop"  # sent beside SIGTERM, which the function's own handler may hide


@dataclass(frozen=True)
class Ready:
    findings: dict[str, Any]


@dataclass(frozen=True)
class Refused:
    text: str


@dataclass(frozen=True)
class Began:
    uid: str


@dataclass(frozen=True)
class Ended:
    """After a failure, the worker waits to be told that it may go on."""

    state: str
    reason: str | None = None


@dataclass(frozen=True)
class Broke:
    """One rank left its trial early. The others may be stuck, so the supervisor ends the trial."""

    state: str
    reason: str


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Fatal:
    text: str


@dataclass(frozen=True)
class Finished:
    """The worker has no more to do: DONE, USED_UP, STOPPED, or SIGINT."""

    why: str
