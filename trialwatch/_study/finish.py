"""The one way in which a trial ends, for its worker and for the supervisor of a dead one."""

from collections.abc import Callable, Sequence

from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys
from trialwatch._run.outcome import Outcome, last_report
from trialwatch._storage.worker_storage_held_trial import HeldTrial
from trialwatch._study import artifacts
from trialwatch._study import finish_retention as retention
from trialwatch._study.scheduling.scheduler import Plan


def finish(
    held: HeldTrial,
    outcome: Outcome,
    plan: Plan,
    complete: Callable[[], Sequence[FrozenTrial]] = tuple,
) -> None:
    """Store the outcome, and clear the folders. `complete` gives the trials that it may beat."""
    held.guard()
    if outcome.reason is not None:
        held.set_attr("reason", outcome.reason)
    for key, value in (verdict := outcome.verdict_attrs(held.trial)).items():
        held.set_attr(key, value)
    for key, meta in artifacts.publish(plan, held.uid, outcome).items():
        held.set_hidden(key, meta)
    others: Sequence[FrozenTrial] = ()
    if retention.has_weights(plan, held.uid):
        held.set_hidden(keys.HAD_WEIGHTS, True)
        others = complete()
    note = artifacts.note(plan, held.uid, outcome, verdict.get("detail", ""))
    held.end(outcome.state, values_of(held.trial, outcome), note)
    retention.clear_after(held.trial, others, plan)


def values_of(trial: FrozenTrial, outcome: Outcome) -> list[float] | None:
    last = last_report(trial.intermediate_values) if outcome.state == TrialState.PRUNED else None
    return outcome.values if last is None else [last]
