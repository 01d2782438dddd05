"""Saves a run when an epoch closes, and brings it back. The checkpoint is the truth."""

import json
import warnings
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NoReturn, Protocol

from trialwatch._errors import Notice, SearchError, StartOver, describe
from trialwatch._files import BEST, CHECKPOINT
from trialwatch._ranks import Ranks
from trialwatch._run.checkpoint import torch_file
from trialwatch._run.checkpoint.generators import generator_states, restore_generators
from trialwatch._run.record import Record
from trialwatch._run.state import RunState, rows_in
from trialwatch._run.stateful.snapshot import Snapshot
from trialwatch._storage.keys import FORMAT_VERSION
from trialwatch._stored_text import as_text, respelt

MOST_TIME_SAVING = 0.05
LEAST_PAUSE = 1.0  # seconds: less work than this is not worth 5% to keep
LEAST_FOR_A_THREAD = 1 << 20  # bytes


class Part(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class Checkpoints:
    def __init__(self, directory: Path, every: int | None, params: dict[str, Any]) -> None:
        self._path, self._every, self._params = directory / CHECKPOINT, every, params
        self.directory, self._drawn = directory, as_text(params)
        self._next_save = 0.0
        self._enabled = True
        self.found: dict[str, Any] | None = None  # what an earlier attempt left, until it is used

    def look(self, record: Record, ranks: Ranks, again: bool) -> None:
        """Find what an earlier attempt left, and put the database back as it was then."""
        expected = record.resumed and not again and record.snapshot()["attrs"].get("epochs")
        found = self.found = ranks.share(self._read(bool(expected)) if record.resumed else None)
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
        except Exception as error:
            misfit = describe(error)
        if misfit := next(filter(None, state.ranks.gather(misfit, "resuming")), None):
            self.start_over(f"its checkpoint does not fit the function ({misfit})")
        restore_generators(own["global"])
        return True

    def due(self, state: RunState) -> bool:
        writer = state.stateful.writer
        writer.check()
        if self._every:
            return self._enabled and state.epoch % self._every == 0
        rested = not writer.is_busy and perf_counter() >= max(self._next_save, writer.rested_at)
        return self._enabled and rested

    def save(self, state: RunState, observers: Part, partner: str | None = None) -> None:
        """`partner` is a framework's own checkpoint of the same moment."""
        started, stateful = perf_counter(), state.stateful
        own = {"global": generator_states(), "named": stateful.generators()}
        ranks = state.ranks.gather(own, "checkpoint")
        stateful.writer.wait()
        states = stateful.states() if stateful.is_sharded or not state.ranks.rank else {}
        if state.ranks.rank or not self._enabled:
            return
        stateful.writer.check()
        content = state.state_dict() | {"observers": observers.state_dict(), "ranks": ranks}
        content |= {"format": FORMAT_VERSION, "params": self._drawn, "partner": partner}
        try:
            self._write(content | {"stateful": states}, state)
        except torch_file.Unsavable as error:
            warnings.warn(
                f"No checkpoint is saved, because {error}, which cannot be loaded safely. Keep "
                "tensors, arrays, numbers, text, lists and dicts in a state_dict.",
                Notice,
                stacklevel=2,
            )
            self.end(state)
        took = perf_counter() - started
        self._next_save = started + took / MOST_TIME_SAVING
        if took > MOST_TIME_SAVING * (state.closing.seconds or 0.0):  # too slow for each epoch
            self._next_save = max(self._next_save, started + LEAST_PAUSE)

    def end(self, state: RunState) -> None:
        """From here on, an interrupted trial starts over."""
        state.stateful.writer.wait()
        self._enabled = False
        self._path.unlink(missing_ok=True)

    def _write(self, content: dict[str, Any], state: RunState) -> None:
        """What is unchanged since the best epoch is the same tensor, which torch stores once."""
        content, best = torch_file.encoded(content), torch_file.encoded(state.stateful.best)
        snapshot = Snapshot()
        content = snapshot.of(content, best and {"stateful": best[1]}) | {"best": best}
        write = partial(torch_file.write, content, self._path, state.record.guard)
        if snapshot.size < LEAST_FOR_A_THREAD:
            return write()
        state.stateful.writer.start(write)

    def start_over(self, why: str) -> NoReturn:
        self._give_up(why)
        raise StartOver

    def _read(self, expected: bool) -> dict[str, Any] | None:
        if not self._path.exists():
            if expected:
                self._give_up("it had saved no checkpoint, or its folder is on another host")
            return None
        try:
            found: dict[str, Any] = torch_file.load(self._path)
            version, drawn = found["format"], json.loads(found["params"])
        except Exception as error:
            self._give_up(f"its checkpoint is damaged ({describe(error)})")
            return None
        if version > FORMAT_VERSION:
            raise SearchError(f"{self._path} is from a newer trialwatch. Upgrade to go on.")
        by_repr = json.loads(json.dumps(self._params, default=repr))  # as version 0.1 wrote objects
        if _sorted(drawn) not in (_sorted(json.loads(self._drawn)), _sorted(by_repr)):
            self._give_up("the search space has changed")
            return None
        return found

    def _give_up(self, why: str) -> None:
        warnings.warn(f"Trial {self._path.parent.name} starts over: {why}.", Notice, stacklevel=2)
        self._path.unlink(missing_ok=True)


def finish_writing(state: RunState) -> None:
    """Nothing may be written once the trial has ended, or has been left."""
    state.stateful.writer.wait()
    try:
        state.stateful.writer.check()
    except Exception as error:
        warnings.warn(f"The last checkpoint was not saved: {describe(error)}", Notice, stacklevel=2)


def save_best(state: RunState) -> None:
    if state.directory is None or state.stateful.best is None or state.ranks.rank:
        return
    try:
        content = torch_file.encoded(state.stateful.best[1])
        torch_file.write(content, state.directory / BEST, state.record.guard)
    except torch_file.Unsavable as error:
        warnings.warn(
            f"{BEST} is not saved: {error}, which cannot be loaded safely.", Notice, stacklevel=2
        )


def _sorted(params: dict[str, Any]) -> str:
    return json.dumps(respelt(params), sort_keys=True)
