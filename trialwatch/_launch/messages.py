"""What a supervisor and its workers say to each other. Results go through the database."""

import enum
from dataclasses import dataclass
from typing import Any, Protocol

from optuna.trial import TrialState

from trialwatch._config.study_file import Definition
from trialwatch._run.outcome import Outcome
from trialwatch._storage.leases import Owner

# One rank has found that its checkpoint will not do. The supervisor removes it.
RANKS_START_OVER = Outcome(TrialState.WAITING, "restarted, as its checkpoint lacked a variable")


class Channel(Protocol):
    """A worker's end of the line."""

    def send(self, message: Any, /) -> None: ...
    def poll(self, seconds: float | None, /) -> bool: ...
    def recv(self) -> Any: ...


@dataclass(frozen=True)
class Hello:
    """To a new worker. Once it is ready and the study is open, it gets the `Plan`."""

    pickled_study: bytes
    owner: Owner | None  # None for a rank that claims nothing


class Order(enum.Enum):
    GO_ON = "after a failure"
    WIND_DOWN = "finish this trial, and claim no other"
    STOP = "sent beside SIGTERM, which the function's own handler may hide"


class Ending(enum.Enum):
    """Why the work is over, with what the user is told."""

    DONE = ""
    SIGINT = "Interrupted."
    USED_UP = "Every point of the space has been tried, so the study ends here."
    TIMEOUT = "The timeout is reached. Run the same command to go on."
    EDITED = "The code has been edited, so no new trial begins. The running ones go on."
    STOPPED = "The objective or the sampler called study.stop()."


@dataclass(frozen=True)
class Ready:
    definition: Definition


@dataclass(frozen=True)
class Began:
    uid: str


@dataclass(frozen=True)
class Ended:
    """After a failure, the worker waits to be told that it may go on."""

    outcome: Outcome
    leaving: bool = False  # to be replaced


@dataclass(frozen=True)
class Clock:
    """The seconds that are left of `trial_timeout`; None while the clock stands still."""

    left: float | None


@dataclass(frozen=True)
class RankLeft:
    """One rank left its trial early. The others may be stuck, so the supervisor ends the trial."""

    outcome: Outcome


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Fatal:
    text: str
    bad_input: bool = False
