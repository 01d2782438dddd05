"""Closes an epoch of the trial's run for each row of its program."""

from collections.abc import Callable
from contextlib import suppress

import optuna
from optuna.trial import TrialState

from trialwatch._core import keys
from trialwatch._core.errors import StartOver
from trialwatch._objectives.program.epochs_journal import Journal
from trialwatch._objectives.program.reading.counts import Count
from trialwatch._objectives.program.reading.rows import ProgramRow
from trialwatch._run import value_limits as limits
from trialwatch._run.metrics.rows import Row
from trialwatch._run.outcome_verdict import GO_ON, Verdict
from trialwatch._run.run import Run, loop_of


class Epochs:
    """Training that is done counts: only the latest row is judged, while more is to come."""

    def __init__(self, run: Run, journal: Journal, resumed: bool, length: int | None) -> None:
        self._run, self._journal = run, journal
        self._loop = loop_of(run)
        self._state = self._loop.state
        self._state.length = length
        self._learnt_length: int | None = None
        self.is_behind = resumed  # the earlier attempts' rows wait for the first new one
        self.stop: Verdict = GO_ON  # what has asked the trial to complete early
        self.rows_read = 0

    @property
    def is_at_its_length(self) -> bool:
        return self._is_whole(self.rows_read)

    def spare_when_done(self, has_ended: Callable[[], bool]) -> None:
        """The program goes on while the pruner thinks, and may have finished by the verdict."""
        judge = self._state.judge

        def judge_unless_done(trial: optuna.Trial, values: list[float]) -> Verdict:
            verdict = judge(trial, values) if judge else GO_ON
            is_done = verdict.prunes and (has_ended() or self._is_whole(self._journal.rows))
            return GO_ON if is_done else verdict

        self._state.judge = judge_unless_done

    def close(self, rows: list[ProgramRow], has_ended: bool = False) -> None:
        """Raise `TrialPruned` if the last of these rows prunes the trial."""
        if rows and self.is_behind:
            if gap := self._journal.gap_before(rows[0]):
                raise StartOver(f"a row {gap} was lost with the kill, and may have been its best")
            self.catch_up()
        self.rows_read += len(rows)
        is_over = has_ended or self.stop.stops or (bool(rows) and self.is_at_its_length)
        for row in rows:
            self._close(row, is_judged=row is rows[-1] and not is_over)

    def catch_up(self) -> None:
        """Close the epochs of earlier attempts again, for the observers. They have been judged."""
        if self.is_behind:
            self.is_behind = False
            earlier = self._journal.earlier
            seconds = sum(row.seconds for row in earlier)
            self._state.record.rewind({"hidden": {keys.SECONDS: seconds}})
            self.close(earlier, has_ended=True)

    def count_unclosed(self, rows: list[ProgramRow]) -> None:
        """A pruned program may have trained more than its history holds, and that is spent too."""
        self._state.record.set("epochs", self.rows_read + len(rows))

    def _close(self, row: ProgramRow, is_judged: bool) -> None:
        state = self._state
        state.open.meters.by_key |= row.meters
        state.open.seconds = row.seconds
        with suppress(KeyError, ValueError, OverflowError):
            state.step = int(row.place["step"])
        state.own_count = str(Count(row.place.get("epoch"), row.place.get("step")))
        self._loop.prepare()
        verdict = self._loop.close(last=not is_judged)
        if state.epoch == 2 and state.goal.limits:  # only now is it known what is a constant
            first, second = state.history
            constants = Row({key: first[key] for key in first if key not in second})
            verdict |= limits.of_constants(state, constants)
        self.stop |= verdict
        state.verdict = self.stop
        state.verdict.obey()

    def _is_whole(self, rows: int) -> bool:
        if self._state.length is not None:
            return rows >= self._state.length
        if self._learnt_length is None and self._run.trial is not None:
            self._learnt_length = _length_of_complete_trials(self._run.trial.study)
        return rows == self._learnt_length


def _length_of_complete_trials(study: optuna.Study) -> int | None:
    """The most rows of a trial that ended by itself."""
    complete = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,))
    whole = [trial.user_attrs for trial in complete if "reason" not in trial.user_attrs]
    return max((attrs["epochs"] for attrs in whole if "epochs" in attrs), default=None)
