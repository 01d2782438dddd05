"""The best trials, as a table."""

from trialwatch._commands.best_disk import no_weights_text
from trialwatch._commands.best_range_hints import edge_hints
from trialwatch._commands.formatting import counts_text, no_winner_text, params_text, table
from trialwatch._core.text import printable, short
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results, with_prefix

SHOWN, MOST_BEST_COLUMNS = 5, 3


def best_trials(results: Results, most: int | None = None) -> list[StoredTrial]:
    return results.ranked()[: most or (SHOWN if len(results.metrics) == 1 else None)]


def best_text(results: Results, trials: list[StoredTrial]) -> str:
    if not trials:
        return no_winner_text(results)
    others = [key for key in with_prefix(trials[0], "best/") if key not in results.metrics]
    others = others[:MOST_BEST_COLUMNS]
    rows = [["trial", *results.metrics, *(f"best {key}" for key in others), "parameters"]]
    for trial in trials:
        bests = [short(trial.ours.get(f"best/{key}", "")) for key in others]
        rows.append([trial.uid, *map(short, trial.values), *bests, params_text(results, trial)])
    title = "Best trials" if len(results.metrics) == 1 else "The Pareto front"
    lines = table(rows)
    if missing := no_weights_text(results, trials[0]):
        lines += f"\n\n{printable(missing)}"
    if len(results.metrics) == 1 and (hints := edge_hints(results.space, trials[0])):
        lines += "\n\n" + "\n".join(hints)
    return f"{title} of {printable(results.stored.name)} ({counts_text(results)}):\n{lines}"
