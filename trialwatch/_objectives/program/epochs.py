"""Closes an epoch of the trial's run for each row of its program."""

import json
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import dropwhile, pairwise
from pathlib import Path

import optuna
from optuna.trial import TrialState

from trialwatch._core import keys
from trialwatch._core.errors import StartOver
from trialwatch._core.files import atomic_write
from trialwatch._objectives.program.reading.counts import Count
from trialwatch._objectives.program.reading.rows import ProgramRow
from trialwatch._run.metrics.meters import Meter
from trialwatch._run.metrics.rows import Row
from trialwatch._run.outcome import GO_ON, Decision
from trialwatch._run.run import Run, loop_of
from trialwatch._run.value import check_constraints_on_constants

# Keeps a program's rows in a file while its trial is unfinished, so that it can resume.

_PLACES = ("epoch", "step")


class Journal:
    def __init__(self, path: Path, resumed: bool) -> None:
        self._path = path
        self.earlier: list[ProgramRow] = []  # of earlier attempts
        # A crash may have cut the last line short.
        with suppress(ValueError, TypeError), path.open("rb" if resumed else "w+b") as file:
            for sums, place, seconds in map(json.loads, file):
                meters = {key: Meter.of(*each) for key, each in sums.items()}
                self.earlier.append(ProgramRow(meters, place, seconds))
        self._is_joined = not resumed  # whether a new row has shown how many earlier ones stand
        self.repeat_of_the_last: ProgramRow | None = None
        self._new_rows = 0

    @property
    def rows(self) -> int:
        """How many the trial has, with those that no epoch has been closed for yet."""
        return len(self.earlier) + self._new_rows

    @property
    def lacks_a_count(self) -> bool:
        """Whether nothing could tell the earlier rows from those that are trained again."""
        return bool(self.earlier) and not self.earlier[-1].place

    def catch_up(self, left: Iterable[ProgramRow]) -> None:
        """Add the rows that the program had written, and that were not read before the kill."""
        for position, row in enumerate(left):
            is_later = _comes_before(self.earlier[-1], row) if self.earlier else True
            if is_later is None:
                is_later = position >= len(self.earlier)
            if is_later:
                self.earlier.append(row)
        self._rewrite()

    def add(self, rows: list[ProgramRow]) -> list[ProgramRow]:
        """Write down new rows, and return those that count."""
        if not self._is_joined:
            rows = self._join(rows)
        self._new_rows += len(rows)
        if rows:
            with self._path.open("ab") as file:
                file.writelines(map(_as_line, rows))
        return rows

    def gap_before(self, first: ProgramRow) -> str | None:
        """Where a row is missing between the earlier ones and this one, if one is."""
        if not first.place:
            return None
        key = next(key for key in _PLACES if key in first.place)
        counts = [row.place[key] for row in self.earlier if key in row.place] or [math.inf]
        last = counts[-1]
        usual = max((later - before for before, later in pairwise(counts)), default=0)
        if first.place[key] - last > max(usual, 1 if key == "epoch" else last):
            return f"between {key} {last:g} and {first.place[key]:g}"
        return None

    def _join(self, rows: list[ProgramRow]) -> list[ProgramRow]:
        """The first new row drops the earlier ones that are being trained again."""
        if self.earlier:  # a resumed program may first show where it stands
            rows = list(dropwhile(lambda row: not row.place, rows))
        if not rows:
            return []
        if self.repeat_of_the_last is not None:
            rows = [self.repeat_of_the_last, *rows]
            self.repeat_of_the_last = None
        elif len(rows) == 1 and self.earlier and rows[0].place == self.earlier[-1].place:
            # If no row follows, the training was over, and this is its closing evaluation.
            self.repeat_of_the_last = rows[0]
            return []
        while self.earlier and _comes_before(self.earlier[-1], rows[0]) is False:
            self.earlier.pop()
        self._drop_repeated_constants(rows[0])
        self._rewrite()
        self._is_joined = True
        return rows

    def _drop_repeated_constants(self, row: ProgramRow) -> None:
        """What a program prints as it starts, such as its size, is printed again on resuming."""
        if not self.earlier:
            return
        first, *later = self.earlier
        for key in first.meters.keys() & row.meters.keys() - row.beside_the_metric:
            is_the_same = first.meters[key].mean == row.meters[key].mean
            if not any(key in other.meters for other in later) and (later or is_the_same):
                del row.meters[key]

    def _rewrite(self) -> None:
        with atomic_write(self._path) as file:
            file.writelines(map(_as_line, self.earlier))


def _comes_before(row: ProgramRow, other: ProgramRow) -> bool | None:
    """None, if they have no counter in common."""
    known = [key for key in _PLACES if key in row.place and key in other.place]
    if not known:
        return None
    return [row.place[key] for key in known] < [other.place[key] for key in known]


def _as_line(row: ProgramRow) -> bytes:
    sums = {key: meter.sums() for key, meter in row.meters.items()}
    return f"{json.dumps([sums, row.place, row.seconds])}\n".encode()


class Epochs:
    """Training that is done counts: only the latest row is judged, while more is to come."""

    def __init__(self, run: Run, journal: Journal, resumed: bool, length: int | None) -> None:
        self._run, self._journal = run, journal
        self._loop = loop_of(run)
        self._state = self._loop.state
        self._state.length = length
        self._learnt_length: int | None = None
        self.is_behind = resumed  # the earlier attempts' rows wait for the first new one
        self.stop: Decision = GO_ON  # what has asked the trial to complete early
        self.rows_read = 0

    @property
    def is_at_its_length(self) -> bool:
        return self._is_whole(self.rows_read)

    def watch_for_the_end(self, has_exited: Callable[[], bool]) -> None:
        """Let the run know when the program has finished its training, so that it is not pruned."""
        self._state.has_finished_training = lambda: (
            has_exited() or self._is_whole(self._journal.rows)
        )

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
        self._state.record.set_user_attr("epochs", self.rows_read + len(rows))

    def _close(self, row: ProgramRow, is_judged: bool) -> None:
        state = self._state
        state.open.meters.by_key |= row.meters
        state.open.seconds = row.seconds
        with suppress(KeyError, ValueError, OverflowError):
            state.step = int(row.place["step"])
        state.own_count = str(Count(row.place.get("epoch"), row.place.get("step")))
        self._loop.prepare()
        decision = self._loop.close(last=not is_judged)
        if state.epoch == 2 and state.goal.constraints:  # only now is it known what is a constant
            first, second = state.history
            constants = Row({key: first[key] for key in first if key not in second})
            decision |= check_constraints_on_constants(state, constants)
        self.stop |= decision
        state.decision = self.stop
        state.decision.enforce()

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
