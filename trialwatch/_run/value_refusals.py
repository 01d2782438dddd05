"""Stops a run whose value would be another number than was meant, and says what to write."""

from contextlib import suppress
from functools import cache
from typing import Any

from trialwatch._core import keys
from trialwatch._core.errors import SearchError
from trialwatch._run.introspection import read_locals, user_frames
from trialwatch._run.metrics.rows import Row
from trialwatch._run.state import RunState
from trialwatch._run.stateful.snapshot_checksums import checksum_of_tensor, is_plain_tensor
from trialwatch._run.value import refuse_the_luckiest_fold

_COMPARED = 8  # parameters of a model, spread over its layers


class TrainedBefore:
    """Notices a model that is built outside the function, so that each trial trains it further."""

    def __init__(self) -> None:
        self._at_the_start: list[tuple[Any, int]] = []

    def check(self, state: RunState) -> None:
        """Call this as a trial's first loop begins."""
        for name, model in state.stateful.models.items():
            trained = [
                p for _, p in model.named_parameters() if is_plain_tensor(p) and p.requires_grad
            ]
            for parameter in trained[:: len(trained) // _COMPARED + 1]:
                checksum = checksum_of_tensor(parameter)
                if _as_trials_left_them().get(parameter) == checksum:
                    raise SearchError(
                        f"'{name}' has the weights that an earlier trial trained, so the last "
                        "trial would win. Build the model and its optimizer inside the function."
                    )
                self._at_the_start.append((parameter, checksum))

    def note_the_end(self) -> None:
        while self._at_the_start:
            parameter, before = self._at_the_start.pop()
            with suppress(RuntimeError):  # the trial may have spoilt its device
                if is_plain_tensor(parameter) and (now := checksum_of_tensor(parameter)) != before:
                    _as_trials_left_them()[parameter] = now


@cache
def _as_trials_left_them() -> Any:
    """The checksum of each parameter that a trial has trained, for as long as it lives."""
    from torch.utils.weak import WeakIdKeyDictionary

    return WeakIdKeyDictionary()


def check_row(state: RunState, row: Row) -> None:
    """Refuse to take the luckiest fold for a score, or one rank's shard for a model."""
    is_first_epoch = state.span is not None and state.epoch == state.span.first
    if is_first_epoch and state.ranks.size > 1 and state.directory is not None:
        state.stateful.refuse_shards_made_by_hand()
    if state.goal.metrics and state.goal.metrics[0] in row and not state.folds.are_the_rows:
        state.folds.look(has_one_model=bool(state.stateful.models))
        if state.folds.are_the_rows:
            state.record.set_hidden(keys.FOLDS, True)
            if not state.goal.function.returns_a_value:
                refuse_the_luckiest_fold(state.goal.metrics[0])


def note_the_users_epoch(state: RunState) -> None:
    """In a loop of the user's own, its variable `epoch` shows whether batches are of one epoch."""
    for frame in user_frames(state.goal.function.package):
        if type(epoch := read_locals(frame).get("epoch")) is int:
            state.open.users_epochs.add(epoch)


def refuse_an_unseen_loop(state: RunState) -> None:
    """With no epoch closed, the value would be the mean of a whole curve, or its last point."""
    if state.epoch or state.span_starts or state.goal.report_every:
        return
    epoch = state.open
    for key in state.goal.metrics:
        meter = epoch.combined().by_key.get(key.removesuffix("/mean"))
        if meter is None:
            continue
        times = meter.read().count
        if key.startswith("train/") and times <= epoch.steps:
            is_repeated = times > 1 and state.goal.function.has_an_epoch_variable
        elif times <= epoch.batches:
            is_repeated = len(epoch.users_epochs) > 1
        else:
            is_repeated = times > 1 and not epoch.evaluations
        if is_repeated or epoch.rounds > 1:
            raise SearchError(
                f"'{key}' was logged many times, but no epoch was closed, so its best is not "
                "known. Loop over run.epochs(n), or call run.end_epoch() after each epoch. If the "
                "mean is what you want, return it."
            )
