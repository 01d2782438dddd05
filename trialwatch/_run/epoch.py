"""A run's loop, and the one moment at which an epoch is committed."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import optuna

from trialwatch._metrics.meters import Meters
from trialwatch._metrics.open_epoch import Tally
from trialwatch._metrics.rows import BatchValues, Row
from trialwatch._run.checkpoint.checkpoints import save_best

if TYPE_CHECKING:
    from trialwatch._run.run import Run


@dataclass
class Loop:
    first: int  # the run's epoch at which it began
    length: int | None  # None where a framework does not know it
    left: bool = False  # by break, return or an error: its open epoch is set aside

    @property
    def end(self) -> int | None:
        return None if self.length is None else self.first + self.length


class Epochs:
    """What `run.epochs` returns.

    Each `for` gets a generator that only it holds, so a `break` is seen even when a progress bar
    or a variable holds this object.
    """

    def __init__(self, run: Run, length: int) -> None:
        self._run, self._length = run, length
        self._by_hand: Iterator[int] | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return self._by_hand or _loop(self._run, self._length)

    def __next__(self) -> int:
        self._by_hand = iter(self)
        return next(self._by_hand)


def _loop(run: Run, length: int) -> Iterator[int]:
    close_open_loop(run)
    this = begin_loop(run, length)
    try:
        for index in range(run._epoch - this.first, length):
            yield index
            if run._loop is not this:
                raise RuntimeError("run.epochs loops cannot be nested: run them one after another.")
            close(run, last=index == length - 1)
            if run._stopped:
                break
    except GeneratorExit:
        if run._loop is this:
            this.left, run._ready = True, False
            run._tally.stop_clock()
        raise
    except BaseException:
        run._loop = None
        raise
    end_loop(run)


def _resume(run: Run, length: int | None) -> None:
    """Go on from the checkpoint if there is one; else start training."""
    run._announce()
    if run._checkpoints and run._checkpoints.restore(run, length):
        run._training = True
    else:
        run._start_training()


def begin_loop(run: Run, length: int | None) -> Loop:
    run._raise_if_pruned()
    before, this = run._tally, Loop(run._epoch, length)
    if run._epoch:
        if run._stateful.carried_over:  # the same model trains on, so later values replace these
            run._final.defaults.overwrite(before.combined())
        else:
            run._final.meters.merge(before.combined())
        run._stop_reason = run._stopped = None
        if run._checkpoints:
            run._record.guard()
            run._checkpoints.end()  # locals from the earlier loop cannot be brought back
    run._window.clear()
    run._loop_starts.append(this.first)
    _resume(run, length)
    run._loop, run._tally, run._ready = this, Tally(run._echoes), True
    if not run._epoch:
        run._tally.defaults = before.meters
    return this


def end_loop(run: Run) -> None:
    run._loop = None
    if not run._managed:  # nobody will say when the function ends
        save_best(run)
        run._end_training()


def close_if_left(run: Run) -> None:
    if run._loop is not None and run._loop.left:
        close_open_loop(run)


def close_to_be_read(run: Run) -> None:
    """As `close_if_left`; but a `finally` that reads the run must not commit a broken epoch."""
    if sys.exception() is None:
        close_if_left(run)


def close_open_loop(run: Run) -> None:
    if run._loop is not None:
        run._loop.left = False
        try:
            close(run, last=True)
        finally:
            end_loop(run)


def evaluation_due(run: Run, interval: int, offset: int) -> bool:
    if run._loop is None:
        return bool(run._loop_starts) or (run._epoch + 1) % interval == offset
    number = run._epoch - run._loop.first + 1
    stopping = bool(run._stop_reason) and run.world_size == 1  # other ranks may not know yet
    return number % interval == offset or number == run._loop.length or stopping


def after_step(run: Run, input: Any, context: BatchValues | None) -> None:
    every = run._goal.report_every
    reporting = every is not None and run.step % every == 0
    if reporting and run.world_size > 1:
        run._window.pool(run)
    if context is not None:
        run._observers.new_batch(run, run.step, input, context)
    if reporting:
        run._record.commit()
        _share_verdict(run)
        run._raise_if_pruned()


def close(run: Run, last: bool = False, resumable: bool = True) -> None:
    """Meters → one row → observers → one commit → a checkpoint."""
    run._record.guard()
    tally, run._tally = run._tally, Tally(run._echoes)
    row = _row(run, tally)
    run._closing, run._may_prune = tally, not last
    run._window.mark(run)
    run._record.set("epochs", run._epoch + 1)
    try:
        run._observers.new_epoch(run, run._epoch, row, join_what_a_hook_metered)
    except optuna.TrialPruned as pruned:
        run._pruned = ("pruned", str(pruned))
    finally:
        run._history.append(row)
        run._epoch += 1
        run._may_prune = True
    run._record.commit()
    run._stopped, run._stop_reason = None if last else run._stop_reason, None
    checkpoints = run._checkpoints if run._stateful.objects and resumable and not last else None
    save = _share_verdict(run, row, checkpoints is not None and checkpoints.due(run._epoch))
    run._raise_if_pruned()
    if checkpoints and save and not run._stopped:  # the last epoch is never skipped on resuming
        checkpoints.save(run)
    run._tally.restart_clock()


def _row(run: Run, tally: Tally) -> Row:
    meters = tally.combined()
    means = meters.means()  # waits for the device, so its time counts towards the epoch
    tally.stop_clock()
    if run.world_size > 1:
        everyone = run._ranks.gather((meters, float(tally.samples), run._stop_reason), "epoch")
        if run._goal.report_every:
            run._window.pool(run)
        meters = Meters()
        for theirs, _, stop_reason in everyone:
            meters.merge(theirs)
            run._stop_reason = run._stop_reason or stop_reason
        tally.samples = sum(samples for _, samples, _ in everyone)
        means = meters.means()
    for key, up in meters.higher_is_better.items():
        run._maximize.setdefault(key, up)
    tally.logged = [key for key in means if key not in ("epoch", "step")]
    row = Row(epoch=0, step=0)
    row.update(means)
    for key, extreme in meters.extremes().items():
        row.setdefault(key, extreme)
    row["epoch"], row["step"] = run._epoch, run.step
    return row


def join_what_a_hook_metered(run: Run, row: Row) -> None:
    """It belongs to the epoch that is closing, and not to the next."""
    if run._tally.meters.by_key or run._tally.evaluations:
        meters, run._tally = run._tally.combined(), Tally(run._echoes)
        means = {key: mean for key, mean in meters.means().items() if key not in ("epoch", "step")}
        row.update(means)
        run._closing.logged += means
        for key, up in meters.higher_is_better.items():
            run._maximize.setdefault(key, up)


def _share_verdict(run: Run, row: Row | None = None, save: bool = False) -> bool:
    """Tell the other ranks what rank 0's observers decided."""
    if run.world_size == 1:
        return save
    own = (run._pruned, run._stopped, run._best, run._stateful.last_offer, row, save)
    run._pruned, run._stopped, best, score, row, save = run._ranks.share(own)
    if run.rank:
        run._best = best
        if row is not None:
            run._history[-1] = row
        if score is not None:
            run._stateful.offer(score)
    run._stateful.last_offer = run._stateful.held = None
    return save
