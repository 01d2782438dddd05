"""A trial's whole life."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import optuna
from optuna.trial import TrialState

from trialwatch._errors import Abort, TrialTimeout, describe, outage, their_traceback
from trialwatch._files import LOG
from trialwatch._metrics.meters import Meters
from trialwatch._metrics.open_epoch import Tally
from trialwatch._metrics.rows import Row
from trialwatch._run import epoch, trial_value
from trialwatch._run.built_in.pruning import Pruning, outlook_of
from trialwatch._run.checkpoint.checkpoints import save_best

if TYPE_CHECKING:
    from trialwatch._run.run import Run


def conduct(run: Run, function: Callable[[], Any]) -> float | Sequence[float] | None:
    """Run the function as one trial. Return its value, or raise why it has none."""
    run._managed = True
    try:
        if run._given_params:
            run._announce()
        returned = function()
        _close_what_is_open(run)
        run._end_training()
        value = trial_value.trial_value(run, returned, _store_final(run, run._ranks.gather))
        save_best(run)
    except BaseException as error:
        end_early(run, error)
        raise
    try:
        run._observers.call("on_end_trial", run, TrialState.COMPLETE, value)
    except Exception as error:
        _record_cause(run, error)
        raise
    if run._stopped:
        run._record.set("reason", run._stopped)
    return value


def end_early(run: Run, error: BaseException) -> None:
    """End a pruned or failed trial. One that is only interrupted does not end."""
    goes_on_later = isinstance(error, KeyboardInterrupt) or outage(error)
    if isinstance(error, Abort) or (run._record.resumable and goes_on_later):
        return
    run._record.guard()
    pruned = isinstance(error, (optuna.TrialPruned, TrialTimeout))
    if run._loop is not None:
        run._loop = None  # its open epoch is not whole
    elif run._loop_starts:
        _store_final(run, lambda own: [own])
    _record_cause(run, error)
    if not run._record.resumable:  # a launch keeps only the best complete trials' weights
        save_best(run)
    later: list[Exception] = []
    for hook in (run._announce, run._end_training):
        try:
            hook()
        except Exception as another:
            later.append(another)
    state = TrialState.PRUNED if pruned and not later else TrialState.FAIL
    try:
        value = trial_value.last_report(run) if state == TrialState.PRUNED else None
        run._observers.call("on_end_trial", run, state, value)
    except Exception as another:
        later.append(another)
    if later and pruned:
        _record_cause(run, later[0])
        raise later[0]
    for another_error in later:
        error.add_note(f"Then, while the trial was ending: {describe(another_error)}")


def _close_what_is_open(run: Run) -> None:
    epoch.close_open_loop(run)
    run._prepare()
    if run._checkpoints:
        run._checkpoints.restore(run, 0)  # one that no loop has used makes the trial start over
    if not run._epoch:
        epoch.close(run, last=True)
    if run._goal.report_every and not run.rank:
        run._observers.find(Pruning)._report_remainder(run)


def _store_final(run: Run, gather: Callable[[Meters], list[Meters]]) -> Row:
    run._final.meters.merge(run._tally.combined())
    own, meters = run._final.combined(), Meters()
    run._final, run._tally = Tally(), Tally()
    for theirs in gather(own):
        meters.merge(theirs)
    final = Row({f"final/{key}": mean for key, mean in meters.means().items()})
    for key, mean in final.items():
        if math.isfinite(mean):
            run._record.set(key, mean)
    return final


def _record_cause(run: Run, error: BaseException) -> None:
    if isinstance(error, optuna.TrialPruned):
        reason = run._pruned[0] if run._pruned else "pruned"
        why = str(error) or (run._goal.plain and run.trial and outlook_of(run.trial))
        text = f"{reason}: {why}\n" if why else f"{reason}\n"
    else:
        reason = "timeout" if isinstance(error, TrialTimeout) else describe(error)
        text = their_traceback(error)
    run._record.set("reason", reason)
    if run.directory is not None and not (run.rank and isinstance(error, optuna.TrialPruned)):
        with suppress(OSError), (run.directory / LOG).open("ab") as log:
            log.write(text.encode(errors="replace"))
