"""Finds, among the weights that a program has saved, those of the epoch that gave its value.

A program does not say which those are, and a wrong file is worse than none. So only three kinds are
known, and each must be the only one that fits:

    checkpoint-750/             by its step, or by the evaluation in its trainer_state.json
    epoch=3-step=400.ckpt       Lightning's, by the counts in its name
    model.pt                    the only weights of a training whose last epoch scored
"""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trialwatch._core.ownership import weights_in
from trialwatch._run.origin import ScoredRecord

_STEP_FOLDER = re.compile(r"checkpoint-(\d+)")
_LIGHTNING_FILE = re.compile(r"epoch=(\d+)-step=(\d+)\.ckpt")
# As in epoch3.pt, ckpt_400.pt or run/400/model.pt, but not in resnet18.pt.
_HAS_A_COUNT = re.compile(r"(?:epoch|ep|step|iter|checkpoint|ckpt|model|(?<![a-z\d]))\d", re.I)
_SAYS_LAST = re.compile("last|latest", re.IGNORECASE)  # a "final" model may be the best, reloaded
_NO_MODEL = re.compile("optim|sched|rng_state|scaler|tokenizer", re.IGNORECASE)

# The Trainer prints four significant digits, and in older releases an epoch with two decimals.
_PRINTED_TOLERANCE = 1e-3
_PRINTED_EPOCH_TOLERANCE = 0.005


def checkpoint_of(
    scored: ScoredRecord, directory: Path, is_the_end: bool, is_every_best: bool
) -> Path | None:
    """The file or folder within `directory` that has the scored epoch's weights, or None.

    `is_the_end` says that the training ran to its end with that epoch, and `is_every_best` that
    each key with a direction was best in it.
    """
    try:
        files = [each.path for each in weights_in(directory)]
    except OSError:  # a file was deleted meanwhile
        return None
    models = [path for path in files if not _NO_MODEL.search(path.name)]

    folders = {path.parent for path in models} - {directory}
    fitting = [folder for folder in folders if _is_its_step_folder(folder, scored)]
    fitting += [path for path in models if _is_its_lightning_file(path, scored)]
    if len(fitting) == 1:
        return fitting[0]

    if len(models) == 1 and is_the_end:
        name = str(models[0].relative_to(directory))
        # Many programs save only when they improve, so the last epoch may never have been saved.
        was_saved = is_every_best or _SAYS_LAST.search(name)
        if was_saved and not _HAS_A_COUNT.search(name):
            return models[0]
    return None


def _is_its_step_folder(folder: Path, scored: ScoredRecord) -> bool:
    named = _STEP_FOLDER.fullmatch(folder.name)
    if not named:
        return False
    step = int(named[1])
    if "step" in scored["count"]:
        return step == scored["count"]["step"]
    return _is_its_evaluation(_logged_by_the_trainer(folder, step), scored)


def _logged_by_the_trainer(folder: Path, step: int) -> dict[str, Any]:
    """All that Transformers' Trainer logged at a step, by the state in a checkpoint's folder."""
    logged: dict[str, Any] = {}
    try:
        for entry in json.loads((folder / "trainer_state.json").read_bytes())["log_history"]:
            if entry["step"] == step:
                logged |= entry
    except (OSError, ValueError, KeyError, TypeError):  # it is another program's, or damaged
        return {}
    return logged


def _is_its_evaluation(logged: Mapping[str, Any], scored: ScoredRecord) -> bool:
    """Whether the Trainer's log has the scored row's evaluation, and at its epoch."""
    row = scored["row"] or {}
    shared = [key for key in logged if key.startswith("eval_") and key in row]
    if not shared or not all(_was_printed_as(logged[key], row[key]) for key in shared):
        return False
    epoch = scored["count"].get("epoch")
    return epoch is None or _was_printed_as(logged.get("epoch"), epoch, _PRINTED_EPOCH_TOLERANCE)


def _was_printed_as(exact: Any, printed: Any, absolute: float = 0.0) -> bool:
    if not isinstance(exact, (int, float)) or not isinstance(printed, (int, float)):
        return False
    return math.isclose(exact, printed, rel_tol=_PRINTED_TOLERANCE, abs_tol=absolute)


def _is_its_lightning_file(path: Path, scored: ScoredRecord) -> bool:
    """Whether the name has the row's counts. Its epoch counts from 0, and its step from 1."""
    named = _LIGHTNING_FILE.fullmatch(path.name)
    if not named or scored["row"] is None:
        return False
    epoch = int(named[1])
    step = int(named[2])
    count = scored["count"]
    if "step" not in count:
        ends_an_epoch = step % (epoch + 1) == 0
        return scored["rows_are_epochs"] and epoch == scored["row"]["epoch"] and ends_an_epoch

    # Lightning's loggers give a row the step before the checkpoint's. A program may print either.
    if step - count["step"] not in (0, 1):
        return False
    if scored["rows_are_epochs"]:
        return bool(epoch == scored["row"]["epoch"])
    has_a_row_a_step = count["step"] <= scored["row"]["epoch"] + 1  # so a neighbour would fit too
    return not has_a_row_a_step
