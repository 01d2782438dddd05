"""Drives a run: begins and ends its training loops, closes its epochs, and acts on decisions.

`Loop.close` is the heart of it, and the moment at which an epoch is committed. `Run` calls it for
`run.epochs` and `run.end_epoch`; so do the integrations, and the reader of a program's output.

A *span* is the epochs of one training loop, of which a function may have several. Python does not
tell a generator why its `for` was left, so a span that is left keeps its epoch open. If the
function goes on, as after `break`, its next call on the run closes that epoch. If it ends with an
error, the epoch is dropped.
"""

import enum
import sys
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple

from trialwatch._run.best_file import save_best
from trialwatch._run.checkpoint.checkpoints import Checkpoints, set_aside_an_earlier_run
from trialwatch._run.checkpoint.unnamed_state import Scope
from trialwatch._run.dispatch import ObserverList
from trialwatch._run.evaluations import keep_other_bests, watch_averages, watch_unnamed_models
from trialwatch._run.introspection import user_frames
from trialwatch._run.metrics.meters import Meters, OpenEpoch
from trialwatch._run.metrics.rows import BatchValues, Row
from trialwatch._run.outcome import GO_ON, STOPPED_BY_HAND, Decision, stop
from trialwatch._run.reporting import Report, Reporter, row_of_closing_epoch
from trialwatch._run.sanity_checks import ReusedModelCheck, check_closing_epoch
from trialwatch._run.state import RunState, Span
from trialwatch._run.value import check_constraints_on_constants


class _Stage(enum.Enum):
    """Which of their hooks the observers have had."""

    NEW = "before on_new_trial"
    ANNOUNCED = "before on_start_train, or after on_end_train"
    TRAINING = "between the two"


class _Conclusion(NamedTuple):
    """What a rank has made of an epoch or a report. That of rank 0 holds for all."""

    decision: Decision
    row: Row | None = None  # with what the observers have added
    saves_checkpoint: bool = False


class Loop:
    """The behaviour behind a `Run`, whose data is in `state`."""

    def __init__(
        self,
        state: RunState,
        reporter: Reporter,
        observers: ObserverList,
        checkpoints: Checkpoints | None,
    ) -> None:
        self.state = state
        self.reporter = reporter
        self.observers = observers
        self.checkpoints = checkpoints
        # Whether a study or a `with` block will say when the function has ended. If not, the end of
        # each span has to stand for that.
        self.is_managed = False
        self.is_prepared = False  # whether `prepare` has nothing to do; it saves a call a batch
        self._reused_model_check = ReusedModelCheck()
        self._stage = _Stage.ANNOUNCED if state.record.announced else _Stage.NEW

    # Closing an epoch

    def close(self, last: bool = False, resumable: bool = True) -> Decision:
        """Close the open epoch, and return the decision on the trial. The caller enforces that.

        With `last`, it is too late to cut the training short at this epoch, so the pruner is not
        asked: no more training follows, or a program has already given its next row. `resumable` is
        False where the loop could not go on from this point, so that no checkpoint is saved.
        """
        state = self.state
        self._check_that_the_attempt_is_valid()
        row = self._make_row(last)
        self._request_an_end_if_due(row)
        self._show_row_to_observers(row)  # `Pruning` reports here, and may request a pruning
        state.record.commit()
        conclusion = self._conclude_epoch(row, last, resumable)
        self._keep_weights_and_checkpoint(row, conclusion)
        state.open_epoch.restart_clock()
        return conclusion.decision

    def _check_that_the_attempt_is_valid(self) -> None:
        """Raise if another worker has the trial, or if the function used what resuming had lost."""
        self.state.record.guard()
        if self.checkpoints:
            self.checkpoints.unnamed.check()

    def _make_row(self, last: bool) -> Row:
        """Make the open epoch the closing one, and return its row."""
        state = self.state
        watch_averages(state)
        state.closing_epoch = state.take_open_epoch()
        state.closing_epoch.is_last = last
        row = row_of_closing_epoch(state)
        check_closing_epoch(state, row)
        state.seconds += state.closing_epoch.seconds or 0.0
        return row

    def _request_an_end_if_due(self, row: Row) -> None:
        """Heed `trialwatch stop` and `time_per_trial`, which no observer looks at."""
        self._heed_the_stop_command()
        if _is_out_of_time(self.state, row):
            self.state.request(stop("time"))

    def _show_row_to_observers(self, row: Row) -> None:
        """Call the observers, and add the row to the history even if one of them raises."""
        state = self.state
        if state.followers.keys() & state.closing_epoch.partial_keys:
            self.reporter.discard_unreported()
        self.reporter.before_observers()
        state.record.set_user_attr("epochs", state.epoch + 1)
        try:
            self.observers.new_epoch(state.epoch, row)
        finally:
            state.history.append(row)
            state.epoch += 1
        self.reporter.after_observers()

    def _conclude_epoch(self, row: Row, last: bool, resumable: bool) -> _Conclusion:
        """Turn what has been requested into the run's decision, the same on every rank."""
        decision = self.state.requested
        self.state.requested = GO_ON
        if last and decision.stops:
            decision = GO_ON  # the loop ends anyway, so the trial was not cut short
        # No checkpoint follows the last epoch, as a resumed loop must have one left to train.
        saves_checkpoint = resumable and not last and self._is_checkpoint_due()
        return self._adopt(_Conclusion(decision, row, saves_checkpoint))

    def _is_checkpoint_due(self) -> bool:
        stateful = self.state.stateful
        if self.checkpoints is None or not stateful.objects or not stateful.is_checkpointed:
            return False
        return self.checkpoints.is_due(self.state)

    def _keep_weights_and_checkpoint(self, row: Row, conclusion: _Conclusion) -> None:
        state = self.state
        keep_other_bests(state, row)
        state.stateful.scored.forget()
        if self.checkpoints and conclusion.saves_checkpoint and conclusion.decision == GO_ON:
            self.checkpoints.save(state, self.observers)

    def _heed_the_stop_command(self) -> None:
        if self.state.record.is_told_to_stop():
            self.state.request(STOPPED_BY_HAND)

    def _adopt(self, own: _Conclusion) -> _Conclusion:
        """Make rank 0's conclusion this run's, and return it. Only that rank has observers."""
        conclusion = own if self.state.ranks.size == 1 else self._take_from_rank_zero(own)
        self.state.decision = conclusion.decision
        if conclusion.decision.prunes:
            self.is_prepared = False  # so the next batch raises again, if the function swallows it
        return conclusion

    def _take_from_rank_zero(self, own: _Conclusion) -> _Conclusion:
        """Return rank 0's conclusion, and take over its row, bests and choice of weights."""
        state = self.state
        conclusion, best, offer = state.ranks.broadcast(
            (own, state.best, state.stateful.last_offer)
        )
        if state.ranks.rank != 0:
            state.best = best
            if conclusion.row is not None:
                state.history[-1] = conclusion.row
        state.stateful.agree(offer)
        return conclusion

    # Within an epoch

    def prepare(self) -> None:
        """Do whatever is due before a value is metered. In a pruned trial, raise `TrialPruned`."""
        self.close_span_if_left()
        self.state.decision.enforce()
        self.announce()
        is_about_to_resume = bool(self.checkpoints and self.checkpoints.found)
        if not self.state.span_starts and not is_about_to_resume:
            self._start_training()
        self.is_prepared = True

    def after_step(self, input: Any, context: BatchValues | None) -> Decision:
        """Show a train batch to the observers, if they want its `context`, and report if due."""
        if context is not None:
            self.observers.new_batch(self.state.step, input, context)
        if self.reporter.is_due(self.state.step):
            return self.report(self.reporter.report_of_step())
        return GO_ON

    def report(self, report: Report | None) -> Decision:
        """Hand out a report that is made between two rows, and return the decision on it.

        Only a pruning acts at once, while a stop waits for the end of the epoch. Every rank must
        call this, even one that has no report.
        """
        state = self.state
        if report is not None:
            self._heed_the_stop_command()
            self.observers.new_report(report)
            state.record.commit()
        decision = state.requested if state.requested.prunes else state.decision
        conclusion = self._adopt(_Conclusion(decision))
        if report is not None:
            state.stateful.scored.forget()
        return conclusion.decision

    def keep_evaluation(self, phase: str, meters: Meters, seconds: float) -> None:
        """Add an evaluation to the open epoch, in place of an earlier one of the same phase."""
        epoch = self.state.open_epoch
        if phase in epoch.evaluations:
            epoch.rounds += 1
        epoch.evaluations[phase] = meters
        self.reporter.on_evaluation(meters)
        epoch.last_batch_at = perf_counter()
        epoch.eval_seconds += seconds

    # Spans

    def epochs(self, length: int) -> Iterator[int]:
        """The generator behind `run.epochs`. It closes an epoch when it is asked for the next."""
        state = self.state
        self.close_span()
        span = self.begin_span(length)
        already_trained = state.epoch - span.first  # more than 0 on resuming
        try:
            for index in range(already_trained, length):
                yield index
                if state.span is not span:
                    raise RuntimeError("run.epochs loops cannot be nested: let each end first.")
                goes_on = self.close(last=index == length - 1).enforce()
                if not goes_on:
                    break
        except GeneratorExit:
            if state.span is span:
                span.was_left = True
                self.is_prepared = False
                state.open_epoch.stop_clock()
            raise
        except BaseException:
            state.span = None
            raise
        self.end_span()

    def begin_span(self, length: int | None, framework: Scope | None = None) -> Span:
        """Begin a training loop of `length` epochs, and restore the checkpoint if there is one.

        `framework` is what a trainer that owns the loop holds of the training's state.
        """
        state = self.state
        state.decision.enforce()  # again, if the function swallowed it
        span = Span(state.epoch, length)
        before_loop = state.open_epoch
        if not state.epoch and not state.span_starts:
            self.announce()
            self._prune_if_infeasible(constants=Row(before_loop.meters.means()))
        state.least_metered = {}
        if state.epoch:
            self._leave_the_earlier_span_behind(since_its_end=before_loop)
        self.reporter.discard_unreported()
        state.span_starts.append(span.first)
        self.announce()

        self._watch_the_function(framework)
        if self.checkpoints and self.checkpoints.restore(state, self.observers, length):
            self._stage = _Stage.TRAINING  # an earlier attempt has called `on_start_train`
        if state.goal.function.returns_a_value:
            state.other_bests.begin_loop(user_frames(state.goal.function.package))
        self._start_training()

        state.take_open_epoch()
        if not state.epoch:
            state.open_epoch.defaults = before_loop.meters
        state.span = span
        self.is_prepared = True
        return span

    def _prune_if_infeasible(self, constants: Row) -> None:
        """Raise `TrialPruned` on every rank, if these values break a constraint on rank 0."""
        state = self.state
        decision = state.ranks.broadcast(check_constraints_on_constants(state, constants))
        state.decision |= decision
        decision.enforce()

    def _leave_the_earlier_span_behind(self, since_its_end: OpenEpoch) -> None:
        """Keep what was logged between two loops for the `final/` keys, and lift any stop."""
        state = self.state
        if state.stateful.continues_last_loop:
            # The same model trains on, so what is logged after a later loop replaces these.
            state.after_loops.defaults.overwrite(since_its_end.combined())
        else:
            # A new model, as for the next fold, so the `final/` keys are means over the loops.
            state.after_loops.meters.merge(since_its_end.combined())
        state.requested = GO_ON
        state.decision = GO_ON
        if self.checkpoints:
            state.record.guard()
            self.checkpoints.disable(state)  # locals from the earlier loop cannot be brought back

    def _watch_the_function(self, framework: Scope | None) -> None:
        """Look at the function's variables and models, as a span begins.

        This comes before a checkpoint is restored, so that each attempt sees the same variables.
        """
        state = self.state
        state.folds.begin_loop()
        watch_unnamed_models(state)
        if state.epoch:
            return
        can_resume = bool(state.stateful.objects) or framework is not None
        if self.checkpoints and can_resume:
            self.checkpoints.unnamed.watch_loop(state, framework)
        is_a_trial_of_a_study = self.is_managed and bool(state.goal.maximize)
        if is_a_trial_of_a_study:
            self._reused_model_check.check(state)

    def end_span(self) -> None:
        """End the current span, whose epochs are all closed."""
        self.state.span = None
        if not self.is_managed:
            save_best(self.state)
            self.end_training()

    def close_span(self) -> None:
        """End the current span, if there is one, and close the epoch that it was in."""
        state = self.state
        if state.span is None:
            return
        state.span.was_left = False  # or an observer that reads the run would close it again
        state.open_epoch.was_left_early = True
        try:
            self.close(last=True).enforce()
        finally:
            self.end_span()

    def close_span_if_left(self) -> None:
        if self.state.span is not None and self.state.span.was_left:
            self.close_span()

    def up_to_date_state(self) -> RunState:
        """The state for the user to read, with the epoch closed in which a loop was left.

        While an error is on its way, that epoch stays open: a `finally` that reads the run must not
        store a broken epoch.
        """
        if sys.exception() is None:
            self.close_span_if_left()
        return self.state

    # The beginning and the end of the trial

    def announce(self) -> None:
        """Call the observers' `on_new_trial`, unless they have had it."""
        if self._stage is _Stage.NEW:
            self._stage = _Stage.ANNOUNCED
            set_aside_an_earlier_run(self.state)
            self.observers.new_trial()
            self.state.record.commit(now=True)  # so that a crash finds the parameters on record

    def _start_training(self) -> None:
        if self._stage is not _Stage.TRAINING:
            self._stage = _Stage.TRAINING
            self.observers.call("on_start_train", self.state.step)

    def end_training(self) -> None:
        """Call the observers' `on_end_train`, if they have had `on_start_train`."""
        if self._stage is _Stage.TRAINING:
            self._stage = _Stage.ANNOUNCED
            self.observers.call("on_end_train", self.state.step)

    def release_the_function(self, starts_over: bool) -> None:
        """Let go of the frames of a function that has ended, which would keep its model alive."""
        self.state.folds.begin_loop()
        self.state.other_bests.end_loop()
        self._reused_model_check.remember_what_was_trained()
        if self.checkpoints:
            self.checkpoints.unnamed.close(starts_over)


def _is_out_of_time(state: RunState, row: Row) -> bool:
    """Whether the trial has used its `time_per_trial`, and has a value to complete with."""
    limit = state.goal.time_per_trial
    if limit is None or state.seconds < limit:
        return False
    metrics = state.goal.metrics
    if not metrics or metrics[0].startswith("final/"):
        return True  # its value comes after the loop
    return any(metrics[0] in each for each in (row, *state.history))
