"""Where a study stands: counts, running trials, failures and the epochs that pruning saved."""

from typing import Any

from optuna.trial import TrialState

from trialwatch._commands.formatting import (
    STATES,
    counts_text,
    epochs_text,
    no_winner_text,
    params_text,
    progress,
    table,
    values_text,
)
from trialwatch._core import keys
from trialwatch._core.keys import planned_epochs
from trialwatch._core.text import counted, format_value, printable
from trialwatch._storage import leases
from trialwatch._storage.records import StoredTrial
from trialwatch._study.open import first_trial_since_change
from trialwatch._study.results import Results, cause_of, with_prefix

# Notices a leader from before a change of the space or the code, which no new trial gets past.

ENOUGH, MOSTLY = 5, 0.8


def stale_leader(results: Results, since: int) -> str | None:
    """`since` is the first trial of today's space and code."""
    new = [trial for trial in results.complete_and_pruned if trial.number >= since]
    pruned = sum(
        t.state == TrialState.PRUNED and t.own_attrs.get("reason") == "pruned" for t in new
    )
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


MOST_CAUSES = 10


def status(results: Results) -> dict[str, Any]:
    running = results.in_state(TrialState.RUNNING)
    abandoned = results.database.read(lambda sql: leases.abandoned_among(sql, running))
    spent, saved = results.epochs_spent_and_saved()
    return {
        "name": results.stored.name,
        "total": results.total,
        "counts": {word: results.counts[state] for state, word in STATES.items()},
        **({"infeasible": len(results.infeasible)} if results.infeasible else {}),
        **({"excluded": sorted(results.excluded)} if results.excluded else {}),
        "running": [_running(trial, abandoned.get(trial.id, False)) for trial in running],
        "failures": [
            {"number": trial.number, "uid": trial.uid, "reason": cause_of(trial)}
            for trial in results.in_state(TrialState.FAIL)
        ],
        "epochs_spent": spent,
        "epochs_saved": saved,
    }


def _running(trial: StoredTrial, abandoned: bool) -> dict[str, Any]:
    return {
        "number": trial.number,
        "uid": trial.uid,
        "epochs": trial.epochs,
        "epochs_planned": planned_epochs(trial),
        "best": with_prefix(trial, "best/"),
        "params": trial.nested_params,
        "host": leases.host_of(trial.system_attrs.get(keys.LEASE, {})) or None,
        "abandoned": abandoned,
    }


def status_text(results: Results) -> str:
    found = status(results)
    done = f"{results.done:,}" + (f" of {results.total:,}" if results.total else "")
    lines = [
        printable(f"{found['name']}: {done} trials done ({counts_text(results)})"),
        epochs_text(found["epochs_spent"], found["epochs_saved"]),
    ]
    if results.budget:
        lines.append(f"Budget: {results.budget.progress(results.spent())}")
    if len(results.metrics) == 1 and (ranked := results.ranked()):
        best = values_text(results, ranked[0].values)
        lines.append(printable(f"Best: {ranked[0].uid}  {best}  {params_text(results, ranked[0])}"))
    elif results.infeasible and not results.ranked():
        lines.append(no_winner_text(results))
    if len(results.stored.launches) > 1:
        since = results.database.read(lambda sql: first_trial_since_change(sql, results.stored))
        lines += filter(None, [stale_leader(results, since)])
    if found["running"]:
        metric = results.metrics[0].removesuffix("/mean")
        rows = [["Running", "epochs", f"best {metric}", "host", "parameters"]]
        for entry in found["running"]:
            trial = results.by_number[entry["number"]]
            host = "gone: the next launch goes on" if entry["abandoned"] else entry["host"] or ""
            best = format_value(entry["best"].get(metric, ""))
            rows.append([trial.uid, progress(trial), best, host, params_text(results, trial)])
        lines += ["", table(rows)]
    if causes := results.failures_by_cause():
        rows = [["Failed", "latest", "cause"]]
        for cause, trials in list(causes.items())[:MOST_CAUSES]:
            rows.append([counted(len(trials), "trial"), trials[-1].uid, cause])
        lines += ["", table(rows)]
        if len(causes) > MOST_CAUSES:
            lines.append(f"… and {len(causes) - MOST_CAUSES:,} more causes: see --json.")
    return "\n".join(lines)
