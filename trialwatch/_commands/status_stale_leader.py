"""Notices a leader from before a change of the space or the code, which no new trial gets past."""

from optuna.trial import TrialState

from trialwatch._study.results import Results

ENOUGH, MOSTLY = 5, 0.8


def stale_leader(results: Results, since: int) -> str | None:
    """`since` is the first trial of today's space and code."""
    new = [trial for trial in results.complete_and_pruned if trial.number >= since]
    pruned = sum(t.state == TrialState.PRUNED and t.ours.get("reason") == "pruned" for t in new)
    leaders = (
        results.ranked()[: 1 if len(results.metrics) == 1 else None] if pruned >= ENOUGH else []
    )
    if not leaders or pruned < MOSTLY * len(new) or any(t.number >= since for t in leaders):
        return None
    return (
        f"{pruned} of the {len(new)} trials since the space or the code changed were pruned, and "
        f"the leader, {leaders[0].uid}, is from before. If the old results no longer hold, take "
        "them out with `trialwatch exclude`, or give the study a new name and a `warm_start`."
    )
