"""A run's loop, and the one moment at which an epoch is committed."""

import enum
import sys
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from trialwatch._run.best_file import save_best
from trialwatch._run.checkpoint.checkpoints import Checkpoints, set_aside_an_earlier_run
from trialwatch._run.checkpoint.unnamed_state import Scope
from trialwatch._run.dispatch import ObserverList
from trialwatch._run.evaluations import keep_other_bests, watch_averages, watch_unnamed_models
from trialwatch._run.introspection import user_frames
from trialwatch._run.metrics.meters import Meters
from trialwatch._run.metrics.rows import BatchValues, Row
from trialwatch._run.outcome import GO_ON, STOPPED_BY_HAND, Decision, stop
from trialwatch._run.reporting import ByEpoch, Report
from trialwatch._run.state import RunState, Span, closing_row
from trialwatch._run.value import TrainedBefore, check_constraints_on_constants, check_row


class Stage(enum.Enum):
    NEW = "before on_new_trial"
    ANNOUNCED = "before on_start_train, or after on_end_train"
    TRAINING = "between the two"


class Loop:
    def __init__(
        self,
        state: RunState,
        reporting: ByEpoch,
        observers: ObserverList,
        checkpoints: Checkpoints | None,
    ) -> None:
        self.state, self.reporting = state, reporting
        self.observers, self.checkpoints = observers, checkpoints
        self.managed = False  # whether someone will say when the function has ended
        self.ready = False  # whether `prepare` has nothing to do; it saves a call for each batch
        self._trained_before = TrainedBefore()
        self._stage = Stage.ANNOUNCED if state.record.announced else Stage.NEW

    def epochs(self, length: int) -> Iterator[int]:
        state = self.state
        self.close_span()
        span = self.begin_span(length)
        try:
            for index in range(state.epoch - span.first, length):
                yield index
                if state.span is not span:
                    raise RuntimeError("run.epochs loops cannot be nested: let each end first.")
                if not self.close(last=index == length - 1).enforce():
                    break
        except GeneratorExit:
            if state.span is span:
                span.left, self.ready = True, False
                state.open.stop_clock()
            raise
        except BaseException:
            state.span = None
            raise
        self.end_span()

    def begin_span(self, length: int | None, framework: Scope | None = None) -> Span:
        """`framework` is what a trainer that owns the loop holds of the training's state."""
        state = self.state
        state.decision.enforce()  # again, if the function swallowed it
        before, span = state.open, Span(state.epoch, length)
        if not state.epoch and not state.span_starts:
            self.announce()
            decision = state.ranks.share(
                check_constraints_on_constants(state, Row(before.meters.means()))
            )
            state.decision |= decision
            decision.enforce()
        state.lightest = {}
        if state.epoch:
            if state.stateful.carried_over:  # the same model trains on: later values replace these
                state.final.defaults.overwrite(before.combined())
            else:
                state.final.meters.merge(before.combined())
            state.asked = state.decision = GO_ON
            if self.checkpoints:
                state.record.guard()
                self.checkpoints.end(state)  # locals from the earlier loop cannot be brought back
        self.reporting.clear()
        state.span_starts.append(span.first)
        self.announce()
        self._watch_the_function(framework)
        if self.checkpoints and self.checkpoints.restore(state, self.observers, length):
            self._stage = Stage.TRAINING
        if state.goal.function.returns_a_value and state.stateful.objects and state.directory:
            state.other_bests.begin_loop(user_frames(state.goal.function.package))
        self._start_training()
        state.take_open()
        state.span, self.ready = span, True
        if not state.epoch:
            state.open.defaults = before.meters
        return span

    def _watch_the_function(self, framework: Scope | None) -> None:
        """Before a checkpoint is restored, so that each attempt sees the same variables."""
        state = self.state
        state.folds.begin_loop()
        watch_unnamed_models(state)
        can_resume = bool(state.stateful.objects) or framework is not None
        if self.checkpoints and can_resume and not state.epoch:
            self.checkpoints.unnamed.watch_loop(state, framework)
        if self.managed and state.goal.maximize and not state.epoch:  # it is a trial of a study
            self._trained_before.check(state)

    def let_go(self, starts_over: bool) -> None:
        """The function has ended. Its frames must not keep its model alive."""
        self.state.folds.begin_loop()
        self.state.other_bests.end_loop()
        self._trained_before.note_the_end()
        if self.checkpoints:
            self.checkpoints.unnamed.close(starts_over)

    def end_span(self) -> None:
        self.state.span = None
        if not self.managed:
            save_best(self.state)
            self.end_training()

    def close_span(self) -> None:
        """Close the loop that is open, if one is, with the epoch that it was in."""
        if self.state.span is not None:
            self.state.span.left, self.state.open.left = False, True
            try:
                self.close(last=True).enforce()
            finally:
                self.end_span()

    def close_if_left(self) -> None:
        if self.state.span is not None and self.state.span.left:
            self.close_span()

    def settled(self) -> RunState:
        """As `close_if_left`; but a `finally` that reads the run must not commit a broken epoch."""
        if sys.exception() is None:
            self.close_if_left()
        return self.state

    def prepare(self) -> None:
        """Whatever is due before a value is metered."""
        self.close_if_left()
        self.state.decision.enforce()
        self.announce()
        if not self.state.span_starts and not (self.checkpoints and self.checkpoints.found):
            self._start_training()
        self.ready = True

    def keep_evaluation(self, name: str, meters: Meters, seconds: float) -> None:
        epoch = self.state.open
        epoch.rounds += name in epoch.evaluations
        epoch.evaluations[name] = meters
        self.reporting.evaluated(meters)
        epoch.last_batch = perf_counter()
        epoch.eval_seconds += seconds

    def after_step(self, input: Any, context: BatchValues | None) -> Decision:
        if context is not None:
            self.observers.new_batch(self.state.step, input, context)
        due = self.reporting.is_due(self.state.step)
        return self.report(self.reporting.of_step()) if due else GO_ON

    def report(self, report: Report | None) -> Decision:
        """Between two closes. Only pruning acts at once: a stop waits for the epoch's end."""
        state = self.state
        if report is not None:
            self._hear_orders()
            self.observers.report(report)
            state.record.commit()
        decision = self._agree(state.asked if state.asked.prunes else state.decision)[0]
        if report is not None:
            state.stateful.scored.forget()
        return decision

    def close(self, last: bool = False, resumable: bool = True) -> Decision:
        """Meters → one row → observers → a decision → one commit → a checkpoint."""
        state = self.state
        state.record.guard()
        if self.checkpoints:
            self.checkpoints.unnamed.check()
        watch_averages(state)
        state.closing = state.take_open()
        state.closing.last = last
        row = closing_row(state)
        check_row(state, row)
        state.seconds += state.closing.seconds or 0.0
        self._hear_orders()
        if state.is_out_of_time(row):
            state.ask(stop("time"))
        if state.echoes.keys() & state.closing.cut_short:
            self.reporting.clear()
        self.reporting.before_hooks()
        state.record.set_user_attr("epochs", state.epoch + 1)
        try:
            self.observers.new_epoch(state.epoch, row)
        finally:
            state.history.append(row)
            state.epoch += 1
        self.reporting.after_hooks()
        state.record.commit()
        asked, state.asked = state.asked, GO_ON
        # The last epoch is never skipped on resuming.
        has_state = bool(state.stateful.objects) and state.stateful.is_checkpointed
        checkpoints = self.checkpoints if has_state and resumable and not last else None
        due = checkpoints is not None and checkpoints.due(state)
        decision, due = self._agree(GO_ON if last and asked.stops else asked, row, due)
        keep_other_bests(state, row)
        state.stateful.scored.forget()
        if checkpoints and due and decision == GO_ON:
            checkpoints.save(state, self.observers)
        state.open.restart_clock()
        return decision

    def announce(self) -> None:
        if self._stage is Stage.NEW:
            self._stage = Stage.ANNOUNCED
            set_aside_an_earlier_run(self.state)
            self.observers.new_trial()
            self.state.record.commit(now=True)

    def end_training(self) -> None:
        if self._stage is Stage.TRAINING:
            self._stage = Stage.ANNOUNCED
            self.observers.call("on_end_train", self.state.step)

    def _hear_orders(self) -> None:
        if self.state.record.is_told_to_stop():
            self.state.ask(STOPPED_BY_HAND)

    def _start_training(self) -> None:
        if self._stage is not Stage.TRAINING:
            self._stage = Stage.TRAINING
            self.observers.call("on_start_train", self.state.step)

    def _agree(
        self, decision: Decision, row: Row | None = None, save: bool = False
    ) -> tuple[Decision, bool]:
        """Every rank takes what rank 0's observers decided."""
        state = self.state
        if state.ranks.size > 1:
            own = (decision, state.best, state.stateful.last_offer, row, save)
            decision, best, score, row, save = state.ranks.share(own)
            if state.ranks.rank:
                state.best = best
                if row is not None:
                    state.history[-1] = row
            state.stateful.agree(score)
        state.decision = decision
        self.ready &= not decision.prunes
        return decision, save
