"""Stops a training whose value would be another number than the user meant.

Each of these mistakes lets a search finish and name a winner, which is then the wrong one. So each
raises an error that stops the launch and says what to write instead:

- The model is built outside the function, and each trial trains it further (`ReusedModelCheck`).
- The rows are the folds of a cross-validation, and the luckiest would be the value.
- The loop never closes an epoch, and the mean of its whole curve would be the value.
"""

from bisect import bisect_right
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from trialwatch._core import keys
from trialwatch._core.errors import SearchError
from trialwatch._run.introspection import read_locals, user_frames
from trialwatch._run.metrics.rows import Row, bare_key
from trialwatch._run.state import RunState
from trialwatch._run.stateful.snapshot import checksum_of_tensor, is_plain_tensor

# How many of a model's parameters are compared, spread over its layers. More would notice a model
# that is only partly reused, and would take longer in each trial.
COMPARED_PARAMETERS = 8

_OR_USE_REPEATS = "Or set `repeats: 5` in the study file, and train only the fold run.repeat."


class ReusedModelCheck:
    """Notices a model that still has the weights with which an earlier trial left it."""

    def __init__(self) -> None:
        self._first_checksums: list[tuple[Any, int]] = []  # each with its parameter

    def check(self, state: RunState) -> None:
        """Raise `SearchError` for a reused model. Call this as a trial's first loop begins."""
        for name, model in state.stateful.models.items():
            for parameter in _some_trainable_parameters(model):
                checksum = checksum_of_tensor(parameter)
                if _checksums_after_training().get(parameter) == checksum:
                    earlier = "trial or repeat" if state.goal.repeats > 1 else "trial"
                    raise SearchError(
                        f"'{name}' has the weights that an earlier {earlier} trained, so the last "
                        "trial would win. Build the model and its optimizer inside the function."
                    )
                self._first_checksums.append((parameter, checksum))

    def remember_what_was_trained(self) -> None:
        """Note the parameters that this trial has changed, and let go of them all."""
        while self._first_checksums:
            parameter, first_checksum = self._first_checksums.pop()
            with suppress(RuntimeError):  # the trial may have spoilt its device
                if is_plain_tensor(parameter):
                    checksum = checksum_of_tensor(parameter)
                    if checksum != first_checksum:
                        _checksums_after_training()[parameter] = checksum


def _some_trainable_parameters(model: Any) -> list[Any]:
    trainable = [
        parameter
        for _, parameter in model.named_parameters()
        if is_plain_tensor(parameter) and parameter.requires_grad
    ]
    stride = len(trainable) // COMPARED_PARAMETERS + 1
    return trainable[::stride]


@cache
def _checksums_after_training() -> Any:
    """The checksum of each parameter that a trial in this process has trained, while it lives."""
    from torch.utils.weak import WeakIdKeyDictionary

    return WeakIdKeyDictionary()


def check_closing_epoch(state: RunState, row: Row) -> None:
    """Refuse to take one rank's shard for a whole model, or a fold for an epoch."""
    is_first_of_its_span = state.span is not None and state.epoch == state.span.first
    if is_first_of_its_span and state.ranks.size > 1 and state.directory is not None:
        state.stateful.refuse_shards_made_by_hand()

    metrics = state.goal.metrics
    if not metrics or metrics[0] not in row or state.folds.rows_are_folds:
        return
    state.folds.look(has_one_model=bool(state.stateful.models))
    if state.folds.rows_are_folds:
        state.record.set_system_attr(keys.FOLDS, True)
        if not state.goal.function.returns_a_value:  # so there is no need to wait for its end
            _refuse_the_luckiest_fold(metrics[0])


def refuse_folds_as_a_curve(state: RunState, metric: str) -> None:
    """Raise `SearchError` if the metric's best would be that of the luckiest fold.

    The folds may be a loop each, or the rows of one loop.
    """
    epochs = [row["epoch"] for row in state.history if metric in row]
    spans = {bisect_right(state.span_starts, epoch) for epoch in epochs}
    if len(spans) > 1:
        flaw = "the best epoch of the luckiest"
        if state.goal.value_window:
            flaw = "the end of the last, which may be one fold,"
        raise SearchError(
            f"{len(spans)} loops logged '{metric}', and {flaw} is not a score. Return the trial's "
            f"value, such as the mean over the folds. {_OR_USE_REPEATS}"
        )
    if state.folds.rows_are_folds:
        _refuse_the_luckiest_fold(metric)


def _refuse_the_luckiest_fold(metric: str) -> NoReturn:
    raise SearchError(
        "By its names, the loop goes over folds, and the luckiest fold is not a score. Return the "
        f"trial's value, such as: statistics.mean(row['{metric}'] for row in run.history)\n"
        f"{_OR_USE_REPEATS}"
    )


def note_the_epoch_variable(state: RunState) -> None:
    """Remember the value of the function's variable `epoch`, at an evaluation batch.

    In a loop that closes no epoch, only that tells one long evaluation from many short ones.
    """
    for frame in user_frames(state.goal.function.package):
        epoch = read_locals(frame).get("epoch")
        if type(epoch) is int:
            state.open_epoch.values_of_epoch_variable.add(epoch)


def refuse_a_loop_that_closed_no_epoch(state: RunState) -> None:
    """Raise `SearchError` if the function has logged a whole curve into one open epoch.

    Its value would be the mean of that curve, or its last point, and not its best.
    """
    if state.epoch or state.span_starts or state.goal.report_every:
        return
    for metric in state.goal.metrics:
        if _was_logged_for_several_epochs(state, metric):
            raise SearchError(
                f"'{metric}' was logged many times, but no epoch was closed, so its best is not "
                "known. Loop over run.epochs(n), or call run.end_epoch() after each epoch. If the "
                "mean is what you want, return it."
            )


def _was_logged_for_several_epochs(state: RunState, metric: str) -> bool:
    """Whether the open epoch's values of `metric` are plainly more than one epoch's batches."""
    epoch = state.open_epoch
    meter = epoch.combined().by_key.get(bare_key(metric))
    if meter is None:
        return False
    if epoch.rounds > 1:
        return True
    times_logged = meter.read().count
    if metric.startswith("train/") and times_logged <= epoch.steps:  # with the train batches
        return times_logged > 1 and state.goal.function.has_an_epoch_variable
    if times_logged <= epoch.eval_batches:  # with the evaluation batches
        return len(epoch.values_of_epoch_variable) > 1
    return times_logged > 1 and not epoch.evaluations  # with `run.log`
