"""Saves a run when an epoch closes, and brings it back. The checkpoint is the truth."""

import json
import warnings
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from trialwatch._core.errors import Notice, SearchError, StartOver, describe
from trialwatch._core.files import CHECKPOINT
from trialwatch._core.keys import FORMAT_VERSION
from trialwatch._core.ownership import is_ours, path_to_read, remove_if_ours
from trialwatch._core.serialization import as_text
from trialwatch._run.checkpoint.checkpoints_generators import generator_states, restore_generators
from trialwatch._run.checkpoint.checkpoints_starting_over import make_way
from trialwatch._run.checkpoint.contents import Unresumable
from trialwatch._run.checkpoint.unnamed_state_unnamed import UnnamedState
from trialwatch._run.distributed import Ranks
from trialwatch._run.record import Record
from trialwatch._run.state import RunState, rows_in
from trialwatch._run.stateful import snapshot_torch_file as torch_file
from trialwatch._run.stateful.snapshot import Snapshot, copied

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
            misfit = describe(error)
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
        except torch_file.Unsavable as error:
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
        content, best = torch_file.encoded(content), torch_file.encoded(state.stateful.best)
        snapshot = Snapshot()
        content = snapshot.of(content, best and {"stateful": best[1]}) | {"best": best}
        content["others"] = torch_file.encoded(state.other_bests.state_dict())  # they never change
        write = partial(torch_file.write, content, self._path, state.record.guard)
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
                why = f"its checkpoint is damaged ({describe(error)})"
        elif why is None and record.snapshot()["attrs"].get("epochs"):
            why = "it had saved no checkpoint, or its folder is on another host"
            why = "its checkpoint is damaged, or was replaced" if path.exists() else why
        record.guard()
        make_way(self.directory, why, everything=record.changed is not None)
        return None


def _read(path: Path) -> dict[str, Any]:
    found: dict[str, Any] = torch_file.load(path)
    if found["format"] > FORMAT_VERSION:
        raise SearchError(f"{path} is from a newer trialwatch. Upgrade to go on.")
    return found


def finish_writing(state: RunState) -> None:
    """Nothing may be written once the trial has ended, or has been left."""
    state.stateful.writer.wait()
    try:
        state.stateful.writer.check()
    except Exception as error:
        warnings.warn(f"The last checkpoint was not saved: {describe(error)}", Notice, stacklevel=2)
