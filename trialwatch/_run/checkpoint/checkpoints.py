"""Saves a run when an epoch closes, and brings it back. The checkpoint is the truth."""

import json
import random
import warnings
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import numpy as np

from trialwatch._core.errors import Notice, SearchError, StartOver, describe_error
from trialwatch._core.files import BEST, CHECKPOINT, HISTORY, LOG, PARAMS, READINGS, SPOOLS
from trialwatch._core.keys import FORMAT_VERSION
from trialwatch._core.ownership import (
    SetAside,
    holds_weights,
    is_ours,
    path_to_read,
    prefixed,
    remove_if_ours,
    root_for_trial,
)
from trialwatch._core.serialization import as_text
from trialwatch._run.checkpoint.savers import Unresumable
from trialwatch._run.checkpoint.unnamed_state import UnnamedState
from trialwatch._run.distributed import Ranks
from trialwatch._run.record import Record
from trialwatch._run.state import RunState, rows_in
from trialwatch._run.stateful.snapshot import (
    Snapshot,
    Unsavable,
    as_savable,
    copied,
    load_file,
    save_file,
)

# Saves and restores the global random generators.


def generator_states() -> dict[str, Any]:
    import torch

    version, words, gauss = random.getstate()
    states = {
        "python": (version, np.array(words), gauss),  # an array saves faster than 625 numbers
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state_all()
    if torch.backends.mps.is_available():
        states["mps"] = torch.mps.get_rng_state()
    return states


def restore_generators(states: dict[str, Any]) -> None:
    import torch

    version, words, gauss = states["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if "cuda" in states:
        torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])
    if "mps" in states and torch.backends.mps.is_available():
        torch.mps.set_rng_state(states["mps"])


# Clears a folder for an attempt or a run that starts over. Nothing of the user's is deleted.


def make_way(directory: Path, why: str | None, everything: bool) -> None:
    """Set aside what the earlier attempt wrote: `everything`, or else its weights and checkpoints.

    The user is told if there is a reason to give, or if anything was moved.
    """
    aside = SetAside(root_for_trial(directory))
    # These two go first: if we are killed half-way, the next attempt must start over too.
    if is_ours(checkpoint := path_to_read(directory / CHECKPOINT)):
        aside.move(checkpoint)
    remove_readings(directory)
    if is_ours(history := path_to_read(directory / HISTORY)):
        history.unlink()
    params = directory / PARAMS
    staying = [directory / LOG, *filter(is_ours, (params, prefixed(params)))]
    for path in sorted(directory.iterdir()):
        if path not in staying and (everything or holds_weights(path)):
            aside.move(path)
    said = f"Trial {directory.name} starts over" + (f": {why}." if why else ".")
    if aside.folder:
        said += f" What it had written is in {aside.folder}."
    if why or aside.folder:
        warnings.warn(said, Notice, stacklevel=2)


def set_aside_an_earlier_run(state: RunState) -> None:
    """A `Run` with no study may be given a folder that another has used."""
    if state.directory is None or state.record.trial is not None or state.ranks.rank:
        return
    params, best = (path_to_read(state.directory / name) for name in (PARAMS, BEST))
    has_had_a_run = is_ours(params)
    if is_ours(best) or has_had_a_run:  # earlier releases did not mark their best.pt
        state.aside.move(best)
    if has_had_a_run:
        state.aside.move(params)


def remove_readings(directory: Path) -> None:
    """Our notes of a program's output. The spools are ours only beside our journal."""
    if is_ours(directory / READINGS):
        for name in (*SPOOLS, READINGS):
            (directory / name).unlink(missing_ok=True)


MOST_TIME_SAVING = 0.05
LEAST_PAUSE = 1.0  # seconds: less work than this is not worth 5% to keep
LEAST_FOR_A_THREAD = 1 << 20  # bytes


class Part(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class Partner(NamedTuple):
    """A framework's own checkpoint, from which a trial resumes together with ours."""

    folder: str  # relative to the trial's, if it is in there
    digest: str  # another trial may write to the same place


class Checkpoints:
    def __init__(self, directory: Path, every: int | None) -> None:
        self.directory, self._path, self._every = directory, directory / CHECKPOINT, every
        self._next_save = 0.0
        self._enabled = True
        self.unnamed = UnnamedState()
        self.found: dict[str, Any] | None = None  # what an earlier attempt left, until it is used

    def look(self, record: Record, ranks: Ranks, start_over: str | None) -> None:
        """Find what an earlier attempt left, and put the database back as it was then."""
        own = self._read_or_make_way(record, start_over) if record.resumed else None
        found = self.found = ranks.share(own)
        if record.resumed:
            record.rewind(json.loads(found["record"]) if found else {})

    def restore(self, state: RunState, observers: Part, epochs: int | None) -> bool:
        """Put the run back where the checkpoint left it; False if there is none."""
        found, self.found, misfit = self.found, None, None
        if found is None:
            return False
        try:
            if len(found["ranks"]) != state.ranks.size:
                raise ValueError("the number of ranks has changed")
            if epochs is not None and len(rows_in(found)) >= epochs:
                raise ValueError("the loop is now shorter than what was trained")
            own = found["ranks"][state.ranks.rank]
            state.load_state_dict(found | {"stateful": found["stateful"] | own["named"]})
            observers.load_state_dict(found["observers"])
            self.unnamed.load_state_dict(own.get("unnamed", {}))
        except StartOver as error:
            misfit = str(error)
        except Exception as error:
            misfit = describe_error(error)
        if misfit := next(filter(None, state.ranks.gather(misfit, "resuming")), None):
            raise StartOver(f"its checkpoint does not fit the function ({misfit})")
        restore_generators(own["global"])
        return True

    def due(self, state: RunState) -> bool:
        writer = state.stateful.writer
        writer.check()
        if self._every:
            return self._enabled and state.epoch % self._every == 0
        rested = not writer.is_busy and perf_counter() >= max(self._next_save, writer.rested_at)
        return self._enabled and rested

    def save(self, state: RunState, observers: Part, partner: Partner | None = None) -> None:
        """`partner` is a framework's own checkpoint of the same moment."""
        started, stateful = perf_counter(), state.stateful
        ranks = state.ranks.gather(self._of_this_rank(state), "checkpoint")
        stateful.writer.wait()
        has_a_part = stateful.is_sharded or not state.ranks.rank
        states = stateful.states() if has_a_part and stateful.is_checkpointed else {}
        if state.ranks.rank or not self._enabled:
            return
        stateful.writer.check()
        content = state.state_dict() | {"observers": observers.state_dict(), "ranks": ranks}
        content |= {"format": FORMAT_VERSION, "params": as_text(state.params)}
        content |= (
            {"partner": partner.folder, "partner_digest": partner.digest}
            if partner
            else {"partner": None}
        )
        obstacle = next((own["obstacle"] for own in ranks if "obstacle" in own), None)
        try:
            if obstacle is None:
                self._write(content | {"stateful": states}, state)
        except Unsavable as error:
            obstacle = (
                f"{error}, which cannot be loaded safely. Keep tensors, arrays, numbers, text, "
                "lists and dicts in a state_dict"
            )
        if obstacle is not None:
            said = f"No checkpoint is saved, so an interrupted trial starts over: {obstacle}."
            warnings.warn(said, Notice, stacklevel=2)
            self.end(state)
        took = perf_counter() - started
        self._next_save = started + took / MOST_TIME_SAVING
        if took > MOST_TIME_SAVING * (state.closing.seconds or 0.0):  # too slow for each epoch
            self._next_save = max(self._next_save, started + LEAST_PAUSE)

    def end(self, state: RunState) -> None:
        """From here on, an interrupted trial starts over."""
        state.stateful.writer.wait()
        self._enabled = False
        remove_if_ours(self._path)

    def _of_this_rank(self, state: RunState) -> dict[str, Any]:
        own = {"global": generator_states(), "named": state.stateful.states_of_this_rank()}
        try:
            unnamed = self.unnamed.state_dict()
            # The other ranks get it too, and must not get it on this rank's GPU.
            return own | {"unnamed": copied(unnamed) if state.ranks.size > 1 else unnamed}
        except (Unresumable, TypeError) as error:
            return {"obstacle": str(error)}

    def _write(self, content: dict[str, Any], state: RunState) -> None:
        """What is unchanged since the best epoch is the same tensor, which torch stores once."""
        content, best = as_savable(content), as_savable(state.stateful.best)
        snapshot = Snapshot()
        content = snapshot.of(content, best and {"stateful": best[1]}) | {"best": best}
        content["others"] = as_savable(state.other_bests.state_dict())  # they never change
        write = partial(save_file, content, self._path, state.record.guard)
        if snapshot.size < LEAST_FOR_A_THREAD and state.stateful.is_checkpointed:
            return write()
        state.stateful.writer.start(write)

    def _read_or_make_way(self, record: Record, start_over: str | None) -> dict[str, Any] | None:
        path, why = path_to_read(self._path), start_over
        if why is None and is_ours(path):
            try:
                return _read(path)
            except SearchError:
                raise
            except Exception as error:
                why = f"its checkpoint is damaged ({describe_error(error)})"
        elif why is None and record.snapshot()["attrs"].get("epochs"):
            why = "it had saved no checkpoint, or its folder is on another host"
            why = "its checkpoint is damaged, or was replaced" if path.exists() else why
        record.guard()
        make_way(self.directory, why, everything=record.changed is not None)
        return None


def _read(path: Path) -> dict[str, Any]:
    found: dict[str, Any] = load_file(path)
    if found["format"] > FORMAT_VERSION:
        raise SearchError(f"{path} is from a newer trialwatch. Upgrade to go on.")
    return found


def finish_writing(state: RunState) -> None:
    """Nothing may be written once the trial has ended, or has been left."""
    state.stateful.writer.wait()
    try:
        state.stateful.writer.check()
    except Exception as error:
        warnings.warn(
            f"The last checkpoint was not saved: {describe_error(error)}", Notice, stacklevel=2
        )
