"""Saves a run when an epoch closes, and brings it back. The checkpoint is the truth."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, NoReturn

from trialwatch._errors import Notice, SearchError, StartOver, describe
from trialwatch._files import BEST, CHECKPOINT
from trialwatch._metrics.rows import Row
from trialwatch._run.checkpoint import torch_file
from trialwatch._run.checkpoint.randomness import generator_states, restore_generators
from trialwatch._storage.keys import FORMAT_VERSION

if TYPE_CHECKING:
    from trialwatch._run.run import Run

MOST_TIME_SAVING = 0.05
LEAST_PAUSE = 1.0  # seconds: less work than this is not worth 5% to keep


class Checkpoints:
    def __init__(self, directory: Path, every: int | None) -> None:
        self._path = directory / CHECKPOINT
        self._every = every
        self._next_save = 0.0
        self._enabled = True
        self.found: dict[str, Any] | None = None  # what an earlier attempt left, until it is used

    def look(self, params: dict[str, Any], epochs: int) -> None:
        """Read an earlier attempt's checkpoint, if there is one that can be used."""
        if not self._path.exists():
            if epochs:
                self._give_up("it had saved no checkpoint, or its folder is on another host")
            return
        try:
            found = torch_file.load(self._path)
            version, drawn = found["format"], json.loads(found["params"])
        except Exception as error:
            self._give_up(f"its checkpoint is damaged ({describe(error)})")
            return
        if version > FORMAT_VERSION:
            raise SearchError(f"{self._path} is from a newer trialwatch. Upgrade to go on.")
        if _text(drawn) != _text(params):
            self._give_up("the search space has changed")
        else:
            self.found = found

    def restore(self, run: Run, epochs: int | None) -> bool:
        """Put the run back where the checkpoint left it; False if there is none."""
        found, self.found = self.found, None
        if found is None:
            return False
        history = [Row(row) for row in json.loads(found["history"])]
        misfit = None
        try:
            if len(found["ranks"]) != run.world_size:
                raise ValueError("the number of ranks has changed")
            if found["stateful"].keys() != run._stateful.objects.keys():
                raise ValueError(f"it holds {', '.join(found['stateful'])}")
            if epochs is not None and len(history) >= epochs:
                raise ValueError("the loop is now shorter than what was trained")
            own = found["ranks"][run.rank]
            run._stateful.load(found["stateful"] | own["named"])
            run._observers.load_state_dict(found["observers"])
        except Exception as error:
            misfit = describe(error)
        if misfit := next(filter(None, run._ranks.gather(misfit, "resuming")), None):
            self.start_over(f"its checkpoint does not fit the function ({misfit})")
        run._stateful.restore_best(found["best"])
        run._history[:] = history
        run._epoch, run.step = len(history), found["step"]
        run._maximize = found["maximize"] | run._maximize
        restore_generators(own["global"])
        return True

    def due(self, epochs_closed: int) -> bool:
        if self._every:
            return self._enabled and epochs_closed % self._every == 0
        return self._enabled and perf_counter() >= self._next_save

    def save(self, run: Run, partner: str | None = None) -> None:
        """`partner` is a framework's own checkpoint of the same moment."""
        if not self._enabled:
            return
        started = perf_counter()
        own = {"global": generator_states(), "named": run._stateful.generators()}
        ranks = run._ranks.gather(own, "checkpoint")
        if run.rank:
            return
        content = {
            "format": FORMAT_VERSION,
            "params": _text(run._given_params),
            "step": run.step,
            "history": json.dumps(run._history),  # text is far quicker to save than dicts
            "maximize": run._maximize,
            "record": json.dumps(run._record.snapshot()),
            "stateful": run._stateful.states(),
            "best": run._stateful.best,
            "observers": run._observers.state_dict(),
            "ranks": ranks,
            "partner": partner,
        }
        try:
            torch_file.save(content, self._path, run._record.guard)
        except torch_file.Unsavable as error:
            warnings.warn(
                f"No checkpoint is saved, because {error}, which cannot be loaded safely. Keep "
                "tensors, arrays, numbers, text, lists and dicts in a state_dict.",
                Notice,
                stacklevel=2,
            )
            self.end()
        took = perf_counter() - started
        self._next_save = started + took / MOST_TIME_SAVING
        if took > MOST_TIME_SAVING * (run._closing.seconds or 0.0):  # too slow for each epoch
            self._next_save = max(self._next_save, started + LEAST_PAUSE)

    def end(self) -> None:
        """From here on, an interrupted trial starts over."""
        self._enabled = False
        self._path.unlink(missing_ok=True)

    def start_over(self, why: str) -> NoReturn:
        self._give_up(why)
        raise StartOver

    def _give_up(self, why: str) -> None:
        warnings.warn(f"Trial {self._path.parent.name} starts over: {why}.", Notice, stacklevel=2)
        self._path.unlink(missing_ok=True)


def save_best(run: Run) -> None:
    if run.directory is None or run._stateful.best is None or run.rank:
        return
    try:
        torch_file.save(run._stateful.best[1], run.directory / BEST, run._record.guard)
    except torch_file.Unsavable as error:
        warnings.warn(
            f"{BEST} is not saved: {error}, which cannot be loaded safely.", Notice, stacklevel=2
        )


def _text(params: dict[str, Any]) -> str:
    return json.dumps(json.loads(json.dumps(params, default=repr)), sort_keys=True)
