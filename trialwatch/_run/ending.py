"""Runs a function as one trial, and says how it ended."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import optuna
from optuna.trial import TrialState

from trialwatch._core import optuna_private
from trialwatch._core.errors import (
    Abort,
    StartOver,
    TrialTimeout,
    describe_error,
    outage_cause,
    users_traceback,
)
from trialwatch._core.files import append_to_log, blame_disk
from trialwatch._run.best_file import save_best, source_of_metric, source_of_returned
from trialwatch._run.checkpoint.checkpoints import finish_writing
from trialwatch._run.loop import Loop
from trialwatch._run.metrics.meters import Meters, OpenEpoch
from trialwatch._run.metrics.rows import Row
from trialwatch._run.outcome import Outcome, last_report
from trialwatch._run.state import RunState
from trialwatch._run.value import check_constraints_at_the_end, refuse_an_unseen_loop, trial_values


def run_to_outcome(loop: Loop, function: Callable[[], Any]) -> Outcome:
    """Only what leaves the trial unfinished is raised."""
    try:
        return _to_the_end(loop, function)
    finally:
        loop.state.over = True
        finish_writing(loop.state)
        loop.let_go(starts_over=isinstance(sys.exception(), StartOver))


def _to_the_end(loop: Loop, function: Callable[[], Any]) -> Outcome:
    state, loop.managed = loop.state, True
    try:
        if state.params:
            loop.announce()
        returned = function()
        if loop.checkpoints:
            loop.checkpoints.unnamed.check()
        if returned is None:
            refuse_an_unseen_loop(state)
        _close_what_is_open(loop)
        loop.end_training()
        final = _store_final(state, state.ranks.gather)
        values = trial_values(state, returned, final)
        check_constraints_at_the_end(state, final, complete=True)
        if values and returned is not None:
            save_best(state, source_of_returned(state, values[0], final))
        else:
            save_best(state, source_of_metric(state, final))
    except BaseException as error:
        return end_early(loop, error)
    try:
        value = values[0] if values and len(values) == 1 else values
        loop.observers.call("on_end_trial", TrialState.COMPLETE, value)
    except Exception as error:
        return _ended_by(state, error)
    if state.decision.reason:
        state.record.set_user_attr("reason", state.decision.reason)
    reason, rows = state.decision.reason, state.history
    return Outcome(TrialState.COMPLETE, reason, values, rows, breaches=state.breaches)


def end_early(loop: Loop, error: BaseException) -> Outcome:
    """End a pruned or failed trial. One that is only interrupted does not end."""
    state = loop.state
    if state.directory is not None:
        blame_disk(error, if_full=state.directory)
    goes_on_later = isinstance(error, KeyboardInterrupt) or outage_cause(error)
    if isinstance(error, Abort) or (state.record.resumable and goes_on_later):
        raise error
    if loop.checkpoints:
        loop.checkpoints.unnamed.check(error)
    state.record.guard()
    if state.span is not None:
        state.span = None  # its open epoch is not whole
    elif state.span_starts:
        _store_final(state, lambda own: [own])
    check_constraints_at_the_end(state, Row(), complete=False)
    outcome = _ended_by(state, error)
    if not state.record.resumable:  # a launch keeps only the best complete trials' weights
        save_best(state)

    def end_trial() -> None:
        trial = state.record.trial if outcome.state == TrialState.PRUNED else None
        value = trial and last_report(optuna_private.frozen(trial).intermediate_values)
        loop.observers.call("on_end_trial", outcome.state, value)

    for hook in (loop.announce, loop.end_training, end_trial):
        try:
            hook()
        except optuna.TrialPruned:
            pass  # it is ending already
        except Exception as another:
            if outcome.state == TrialState.PRUNED:
                outcome = _ended_by(state, another)
            else:
                error.add_note(f"Then, while the trial was ending: {describe_error(another)}")
    return outcome


def outcome_of_error(error: BaseException, decision_reason: str | None = None) -> Outcome:
    """What an error means for its trial."""
    if isinstance(error, optuna.TrialPruned):
        return Outcome(
            TrialState.PRUNED, decision_reason or "pruned", error=error, detail=str(error)
        )
    if isinstance(error, TrialTimeout):
        return Outcome(TrialState.PRUNED, "timeout", error=error, detail=str(error))
    return Outcome(TrialState.FAIL, describe_error(error), error=error)


def _ended_by(state: RunState, error: BaseException) -> Outcome:
    found = outcome_of_error(error, state.decision.reason if state.decision.prunes else None)
    state.record.set_user_attr("reason", str(found.reason))
    if state.directory is not None and not isinstance(error, optuna.TrialPruned):
        append_to_log(state.directory, users_traceback(error))
    elif state.directory is not None and not state.ranks.rank:
        append_to_log(state.directory, f"{found.reason}: {error}".removesuffix(": ") + "\n")
    agreed = state.decision.prunes and isinstance(error, optuna.TrialPruned)
    return replace(found, rows=state.history, agreed=agreed, breaches=state.breaches)


def _close_what_is_open(loop: Loop) -> None:
    loop.close_span()
    loop.prepare()
    if loop.checkpoints:  # one that no loop has used makes the trial start over
        loop.checkpoints.restore(loop.state, loop.observers, 0)
    if not loop.state.epoch:
        loop.close(last=True).enforce()
    loop.report(loop.reporting.remainder()).enforce()


def _store_final(state: RunState, gather: Callable[[Meters], list[Meters]]) -> Row:
    state.final.meters.merge(state.take_open().combined())
    own, meters, state.final = state.final.combined(), Meters(), OpenEpoch()
    for theirs in gather(own):
        meters.merge(theirs)
    final = Row({f"final/{key}": mean for key, mean in meters.means().items()})
    for key, mean in final.items():
        if math.isfinite(mean):
            state.record.set_user_attr(key, mean)
    return final
