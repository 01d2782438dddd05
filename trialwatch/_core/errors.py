"""The errors that cross layers, and how an error is put into words."""

import errno
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from trialwatch._core.libraries import PACKAGE_FOLDER
from trialwatch._core.secrets import without_secrets

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
OBSERVER_NOTE = "in observer "
DISK_NOTE = "The study's own disk is full."
_OUT_OF_MEMORY = re.compile(
    r"MemoryError|out.of.memory|(cannot|can't|failed to|unable to) allocate", re.IGNORECASE
)


class InputError(ValueError):
    """The study file, an argument or the function's signature is wrong. Nothing was written."""


class SearchError(RuntimeError):
    """The search cannot go on. What it had finished is stored."""


class DatabaseError(SearchError):
    """The database stayed out of reach, or would not take a write."""


class ProgramFailed(Exception):
    """Its message is the program's own last error."""


class Notice(UserWarning):
    """A warning of ours. A worker passes it on, so that it is not only in `output.log`."""


class Abort(BaseException):
    """Leaves the training function without ending the trial; `except Exception` lets it by."""


class Interrupted(Abort):
    """The worker was asked to stop."""


class Killed(Abort):
    """The trial's program was killed from outside."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


class LeaseLost(Abort):
    """The trial is no longer this worker's."""


class StartOver(Abort):
    """What an earlier attempt left will not do, so the trial must run again from its start."""

    def __init__(self, why: str, on_every_rank: bool = True) -> None:
        super().__init__(why)
        self.on_every_rank = on_every_rank


class TrialTimeout(BaseException):
    """The trial ran past `trial_timeout`."""


@contextmanager
def optional_import(packages: str) -> Iterator[None]:
    """Around the import of an optional package."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}: pip install {packages}", name=error.name) from None


def describe_error(error: BaseException) -> str:
    """The error in one short line: a failed trial's `reason`."""
    text = without_secrets(str(error))
    if isinstance(error, SearchError):  # it stops the launch, which prints it whole
        text = text.partition("\n")[0]
    message = " ".join(text.split())
    if len(message) > 500:
        message = message[:499] + "…"
    line = f"{type(error).__name__}: {message}" if message else type(error).__name__
    line = message if isinstance(error, ProgramFailed) else line
    places = [note for note in getattr(error, "__notes__", ()) if note.startswith(OBSERVER_NOTE)]
    return f"{line} ({places[0]})" if places else line


def users_traceback(error: BaseException) -> str:
    """From the user's function on: the frames of ours that led to it explain nothing."""
    if isinstance(error, ProgramFailed):
        return ""  # it has printed its own
    ours, frames = PACKAGE_FOLDER + os.sep, error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames or error.__traceback__))


def is_out_of_memory(reason: object) -> bool:
    return _OUT_OF_MEMORY.search(str(reason)) is not None


def is_disk_full(error: BaseException) -> bool:
    """On some disk: it may be /dev/shm, and not the study's."""
    return any(isinstance(cause, OSError) and cause.errno in DISK_FULL for cause in _chain(error))


def outage_cause(error: BaseException) -> str | None:
    """The cause, if the machine is at fault and not the trial: a full disk, a lost database."""
    for cause in _chain(error):
        if isinstance(cause, DatabaseError):
            return str(cause)
        if DISK_NOTE in getattr(cause, "__notes__", ()):
            return f"the disk is full ({cause}); free some space"
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
