"""A run's loop, and the one moment at which an epoch is committed."""

import enum
import sys
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Any

from trialwatch._files import BEST, PARAMS
from trialwatch._metrics.meters import Meters
from trialwatch._metrics.rows import BatchValues, Row
from trialwatch._ownership import is_ours, path_to_read
from trialwatch._run import limits
from trialwatch._run.best_file import save_best
from trialwatch._run.carried.changes import Scope
from trialwatch._run.checkpoint.checkpoints import Checkpoints
from trialwatch._run.dispatch import Dispatch
from trialwatch._run.epoch_row import closing_row
from trialwatch._run.evaluations import Evaluated, refuse_a_second_data_set
from trialwatch._run.introspection.frames import user_frames
from trialwatch._run.reporting import ByEpoch, Report
from trialwatch._run.state import RunState, Span
from trialwatch._run.trial_value import refuse_the_luckiest_fold
from trialwatch._run.verdict import BY_HAND, GO_ON, Verdict, stop
from trialwatch._storage import keys


class Stage(enum.Enum):
    NEW = "before on_new_trial"
    ANNOUNCED = "before on_start_train, or after on_end_train"
    TRAINING = "between the two"


class Loop:
    def __init__(
        self,
        state: RunState,
        reporting: ByEpoch,
        observers: Dispatch,
        checkpoints: Checkpoints | None,
    ) -> None:
        self.state, self.reporting = state, reporting
        self.observers, self.checkpoints = observers, checkpoints
        self.managed = False  # whether someone will say when the function has ended
        self.ready = False  # whether `prepare` has nothing to do; it saves a call for each batch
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
                if not self.close(last=index == length - 1).obey():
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
        state.verdict.obey()  # again, if the function swallowed it
        before, span = state.open, Span(state.epoch, length)
        if not state.epoch and not state.span_starts:
            self.announce()
            verdict = state.ranks.share(limits.of_constants(state, Row(before.meters.means())))
            state.verdict |= verdict
            verdict.obey()
        state.lightest = {}
        if state.epoch:
            if state.stateful.carried_over:  # the same model trains on: later values replace these
                state.final.defaults.overwrite(before.combined())
            else:
                state.final.meters.merge(before.combined())
            state.asked = state.verdict = GO_ON
            if self.checkpoints:
                state.record.guard()
                self.checkpoints.end(state)  # locals from the earlier loop cannot be brought back
        self.reporting.clear()
        state.span_starts.append(span.first)
        self.announce()
        self._watch_the_function(framework)
        if self.checkpoints and self.checkpoints.restore(state, self.observers, length):
            self._stage = Stage.TRAINING
        state.other_bests.note_the_variables()
        self._start_training()
        state.take_open()
        state.span, self.ready = span, True
        if not state.epoch:
            state.open.defaults = before.meters
        return span

    def _watch_the_function(self, framework: Scope | None) -> None:
        """Before a checkpoint is restored, so that each attempt sees the same variables."""
        state, function = self.state, self.state.goal.function
        state.folds.begin_loop()
        can_resume = bool(state.stateful.objects) or framework is not None
        if self.checkpoints and can_resume and not state.epoch:
            self.checkpoints.unnamed.watch_loop(state, framework)
        if function.returns_a_value and state.stateful.objects and state.directory:
            state.other_bests.begin_loop(user_frames(function.package))

    def let_go(self, starts_over: bool) -> None:
        """The function has ended. Its frames must not keep its model alive."""
        self.state.folds.begin_loop()
        self.state.other_bests.end_loop()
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
                self.close(last=True).obey()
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
        self.state.verdict.obey()
        self.announce()
        if not self.state.span_starts and not (self.checkpoints and self.checkpoints.found):
            self._start_training()
        self.ready = True

    def note_metering(self, phase: str | None, values: Mapping[str, Any], is_a_batch: bool) -> None:
        """If the metric is among values that are metered by hand, these weights scored it."""
        state = self.state
        lead = state.lead_key()
        if lead and state.span and not state.stateful.is_sharded and not lead.startswith("train/"):
            name = lead.removeprefix(f"{phase}/") if phase else lead
            if name in values and (not phase or name != lead):
                state.stateful.scored.note_metering(state.step, is_a_batch)

    def check_data(self, name: str, evaluated: Evaluated, fix: str) -> None:
        """Refuse an evaluation that would replace one of other data. `fix` says what to write."""
        sources = self.state.open.sources
        if name in sources:
            refuse_a_second_data_set(self.state, sources[name], evaluated, fix)
        sources[name] = evaluated

    def keep_evaluation(self, name: str, meters: Meters, seconds: float) -> None:
        epoch = self.state.open
        epoch.rounds += name in epoch.evaluations
        epoch.evaluations[name] = meters
        self.reporting.evaluated(meters)
        epoch.last_batch = perf_counter()
        epoch.eval_seconds += seconds

    def after_step(self, input: Any, context: BatchValues | None) -> Verdict:
        if context is not None:
            self.observers.new_batch(self.state.step, input, context)
        due = self.reporting.is_due(self.state.step)
        return self.report(self.reporting.of_step()) if due else GO_ON

    def report(self, report: Report | None) -> Verdict:
        """Between two closes. Only pruning acts at once: a stop waits for the epoch's end."""
        state = self.state
        if report is not None:
            self._hear_orders()
            self.observers.report(report)
            state.record.commit()
        verdict = self._agree(state.asked if state.asked.prunes else state.verdict)[0]
        if report is not None:
            state.stateful.scored.forget()
        return verdict

    def close(self, last: bool = False, resumable: bool = True) -> Verdict:
        """Meters → one row → observers → a verdict → one commit → a checkpoint."""
        state = self.state
        state.record.guard()
        if self.checkpoints:
            self.checkpoints.unnamed.check()
        state.closing = state.take_open()
        state.closing.last = last
        row = closing_row(state)
        self._check_what_the_rows_are(row)
        state.seconds += state.closing.seconds or 0.0
        self._hear_orders()
        if state.is_out_of_time(row):
            state.ask(stop("time"))
        if state.echoes.keys() & state.closing.cut_short:
            self.reporting.clear()
        self.reporting.before_hooks()
        state.record.set("epochs", state.epoch + 1)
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
        verdict, due = self._agree(GO_ON if last and asked.stops else asked, row, due)
        self._keep_other_bests(row)
        state.stateful.scored.forget()
        if checkpoints and due and verdict == GO_ON:
            checkpoints.save(state, self.observers)
        state.open.restart_clock()
        return verdict

    def announce(self) -> None:
        if self._stage is Stage.NEW:
            self._stage = Stage.ANNOUNCED
            self._set_aside_an_earlier_run()
            self.observers.new_trial()
            self.state.record.commit(now=True)

    def end_training(self) -> None:
        if self._stage is Stage.TRAINING:
            self._stage = Stage.ANNOUNCED
            self.observers.call("on_end_train", self.state.step)

    def _set_aside_an_earlier_run(self) -> None:
        """A `Run` with no study may be given a folder that another has used."""
        state = self.state
        if state.directory is None or state.record.trial is not None or state.ranks.rank:
            return
        params, best = (path_to_read(state.directory / name) for name in (PARAMS, BEST))
        has_had_a_run = is_ours(params)
        if is_ours(best) or has_had_a_run:  # earlier releases did not mark their best.pt
            state.aside.move(best)
        if has_had_a_run:
            state.aside.move(params)

    def _check_what_the_rows_are(self, row: Row) -> None:
        """Refuse to take the luckiest fold for a score, or one rank's shard for a model."""
        state = self.state
        is_first_epoch = state.span is not None and state.epoch == state.span.first
        if is_first_epoch and state.ranks.size > 1 and state.directory is not None:
            state.stateful.refuse_shards_made_by_hand()
        if state.goal.metrics and state.goal.metrics[0] in row and not state.folds.are_the_rows:
            state.folds.look(in_run_epochs=state.span is not None)
            if state.folds.are_the_rows:
                state.record.set_hidden(keys.FOLDS, True)
                if not state.goal.function.returns_a_value:
                    refuse_the_luckiest_fold(state.goal.metrics[0])

    def _keep_other_bests(self, row: Row) -> None:
        state, stateful = self.state, self.state.stateful
        is_wanted = state.goal.function.returns_a_value and stateful.objects and state.directory
        if is_wanted and not stateful.is_sharded and not state.ranks.rank:
            lead = state.lead_key() or ""
            logged = {key: row[key] for key in state.closing.logged if key != lead}
            state.other_bests.consider(
                state.epoch - 1,
                logged,
                state.best.get(lead),
                state.maximize,
                lambda: stateful.weights() | stateful.scored.taken(),
            )

    def _hear_orders(self) -> None:
        if self.state.record.is_told_to_stop():
            self.state.ask(BY_HAND)

    def _start_training(self) -> None:
        if self._stage is not Stage.TRAINING:
            self._stage = Stage.TRAINING
            self.observers.call("on_start_train", self.state.step)

    def _agree(
        self, verdict: Verdict, row: Row | None = None, save: bool = False
    ) -> tuple[Verdict, bool]:
        """Every rank takes what rank 0's observers decided."""
        state = self.state
        if state.ranks.size > 1:
            own = (verdict, state.best, state.stateful.last_offer, row, save)
            verdict, best, score, row, save = state.ranks.share(own)
            if state.ranks.rank:
                state.best = best
                if row is not None:
                    state.history[-1] = row
            state.stateful.agree(score)
        state.verdict = verdict
        self.ready &= not verdict.prunes
        return verdict, save
