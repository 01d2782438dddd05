"""Notices values that come from a loop inside an epoch: over batches, classes or data sets."""

import re
from dataclasses import dataclass, field, replace

from trialwatch._objectives.program.reading.context import Point, is_rounded
from trialwatch._objectives.program.reading.counts import places_in
from trialwatch._objectives.program.reading.parsing import NUMBER
from trialwatch._objectives.program.reading.readings import Conflict, Problem, Reading

LONGEST_CYCLE = 1000

_MEAN_BEHIND = re.compile(rf" ?\( ?{NUMBER}\)")


def mean_behind(reading: Reading) -> bool:
    """Whether the metric's number is followed by another in brackets: `Acc@1: 75.0 (60.2)`."""
    return bool(reading.span and _MEAN_BEHIND.match(reading.text, reading.span[1]))


def refuse_a_batch_with_its_mean(reading: Reading) -> None:
    """One line such as `Test: [0/78] Acc@1: 75.0 (75.0)` is enough to know."""
    count = reading.count
    is_short_of_its_end = count.batch is not None and count.batch != count.total
    if reading.source.counts_an_evaluation and is_short_of_its_end and mean_behind(reading):
        raise Conflict(Problem.BATCHES, reading, reading)


def are_batches(last: Point, point: Point, rows_in_epoch: int) -> bool:
    """Whether two lines of one kind count batches. `rows_in_epoch` includes `last`."""
    old, new = last.reading.count, point.reading.count
    if point.reading.is_draw or old.inner is None or new.inner is None:
        return False
    is_a_new_epoch = point.count.has_a_later_epoch(last.count)
    if point.reading.source.evaluates_at_its_count or "step" in places_in(point.reading.values):
        # `Epoch 1 [200/1000] val_loss` is an evaluation, unless there is one at every step.
        is_at_every_step = rows_in_epoch > 2 and old.inner <= rows_in_epoch
        return is_at_every_step and is_a_new_epoch and new.inner < old.inner
    if new.inner > old.inner:  # `Epoch 1 [100/300]`, and then `Epoch 1 [200/300]`
        return new.batch is not None and point.count.epoch is not None and not is_a_new_epoch
    if new.inner == old.inner:  # only `Test: [0/50]` is printed, in each epoch
        return new.batch is not None and new.total is not None and new.batch < new.total - 1
    return rows_in_epoch > 1 and (new.total is not None or is_a_new_epoch)  # it starts again


class CrowdedHeadings:
    """Finds several values under each of `Epoch 1` and `Epoch 2`, with no training between them.

    Under one heading alone they prove nothing, as that may be a setting or a notice.
    """

    def __init__(self) -> None:
        self._conflict: Conflict | None = None  # in this epoch
        self._expected: tuple[float, int] | None = None  # the epoch after such a one, and its rows

    def note_another_value(self, last: Point, point: Point) -> None:
        if self._conflict is None and not is_rounded(point.value, last.value):
            self._conflict = Conflict(Problem.TWO_VALUES, last.reading, point.reading)

    def end_epoch(self, epoch: float | None, rows: int) -> None:
        if self._conflict and self._expected == (epoch, rows):
            raise self._conflict
        self._expected = (epoch + 1, rows) if self._conflict and epoch is not None else None
        self._conflict = None


@dataclass
class _Cycle:
    """The words in which one name has been numbered, such as `k=10` and `k=20`."""

    words: list[str | None] = field(default_factory=list)
    is_closed: bool = False  # the first has come back


class Cycles:
    """Finds a numbered name that goes round: cifar10, cifar100, cifar10, cifar100.

    Most numbers in a line only count or measure, so one line cannot tell that they name data.
    """

    def __init__(self) -> None:
        self._cycles: dict[str, _Cycle] | None = None  # by the names in the first line
        self._first: Reading | None = None

    def check(self, point: Point) -> None:
        """Call this with each value of the curve's kind. It raises `Conflict` in a second round."""
        reading = point.reading
        if self._cycles is None or self._first is None:
            self._cycles = {name: _Cycle() for name, _ in reading.source.numbered}
            self._first = reading
        words = dict(reading.source.numbered)
        for name, cycle in list(self._cycles.items()):
            word = words.get(name)
            if cycle.is_closed and word == cycle.words[1] and not point.has_trained:
                first, second = told_apart(self._first, reading, name)
                raise Conflict(Problem.TWO_SOURCES, first, second)
            if cycle.is_closed or len(cycle.words) > LONGEST_CYCLE or cycle.words[-1:] == [word]:
                del self._cycles[name]
            elif cycle.words[:1] == [word]:
                cycle.is_closed = True
            else:
                cycle.words.append(word)


def told_apart(first: Reading, second: Reading, name: str | None = None) -> list[Reading]:
    """The two readings, each with the numbered words in which it differs in its label."""
    apart = []
    for reading, other in ((first, second), (second, first)):
        own = set(reading.source.numbered) - set(other.source.numbered)
        named = {word for each, word in own if each == name}
        label = reading.source.label | (named or {word for _, word in own})
        apart.append(replace(reading, source=replace(reading.source, label=label)))
    return apart
