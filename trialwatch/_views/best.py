"""The best trials, as a table."""

from trialwatch._storage.reads import StoredTrial
from trialwatch._text import printable, short
from trialwatch._views import words
from trialwatch._views.results import Results, with_prefix

MOST_BEST_COLUMNS = 3


def best_table(results: Results, trials: list[StoredTrial]) -> str:
    if not trials:
        return "No trial is complete."
    others = [key for key in with_prefix(trials[0], "best/") if key not in results.metrics]
    others = others[:MOST_BEST_COLUMNS]
    rows = [["trial", *results.metrics, *(f"best {key}" for key in others), "parameters"]]
    for trial in trials:
        bests = [short(trial.attrs.get(f"best/{key}", "")) for key in others]
        rows.append(
            [trial.uid, *map(short, trial.values), *bests, words.params_text(results, trial)]
        )
    title = "Best trials" if len(results.metrics) == 1 else "The Pareto front"
    lines = words.table([[printable(cell) for cell in row] for row in rows])
    return f"{title} of {printable(results.stored.name)} ({words.counts_text(results)}):\n{lines}"
