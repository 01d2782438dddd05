"""The commands that train."""

import sys
from argparse import Namespace
from functools import partial
from typing import Any

from optuna.trial import TrialState

from trialwatch._commands.best import (
    amount_text,
    best_text,
    best_trials,
    kept_by_clean,
    spare_weights,
)
from trialwatch._commands.formatting import STATES, command, no_winner_text, pairs_text
from trialwatch._commands.reading import as_json, same_study
from trialwatch._commands.show import rows_text
from trialwatch._commands.terminal import progress_view
from trialwatch._config.study_file import StudyFile
from trialwatch._core.errors import InputError, SearchError, users_traceback
from trialwatch._core.serialization import as_stored
from trialwatch._core.text import printable, printable_lines
from trialwatch._launch.foreground import try_one
from trialwatch._launch.launch import Phase, launch
from trialwatch._storage.records import StoredTrial
from trialwatch._study.open import open_study
from trialwatch._study.results import Results
from trialwatch._study.scheduling.scheduler import Plan


def run(study: StudyFile, arguments: Namespace) -> int:
    if isinstance(launched := _launch(study, arguments, open_study), int):
        return launched
    results, _ = launched
    trials = best_trials(results)
    print(best_text(results, trials))
    print(f"\nTo see them: {command('dashboard', *same_study(arguments))}")
    if spare := list(spare_weights(results, kept_by_clean(results))):
        clean = command("clean", *same_study(arguments), "--yes")
        print(f"To free {amount_text(spare)} of weights that did not win: {clean}")
    return 0 if trials else 1


def rerun(study: StudyFile, arguments: Namespace) -> int:
    from trialwatch._commands.rerun import gather, reruns_text
    from trialwatch._study.reruns import open_reruns

    search = Results(study)
    distinct: dict[str, StoredTrial] = {}  # suggest_* may have drawn one point twice
    for trial in search.ranked():
        distinct.setdefault(repr(sorted(trial.params.items())), trial)
    if not (originals := list(distinct.values())[: arguments.n]):
        raise InputError(f"{no_winner_text(search)} So there is none to run again.")
    opener = partial(open_reruns, originals, arguments.seeds, search.stored.id)
    if isinstance(reruns := _launch(study.apart_from_the_search(), arguments, opener), int):
        return reruns
    ranked = gather(reruns[0], reruns[1].reruns, originals, arguments.seeds)
    listed = [repeats.as_json() for repeats in ranked]
    print(as_json(listed) if arguments.json else reruns_text(search, ranked))
    return 0 if any(ranked[0].values) else 1


def _launch(study: StudyFile, arguments: Namespace, opener: Phase) -> tuple[Results, Plan] | int:
    """The results and the plan, or else the exit status."""
    view = progress_view(study, arguments.verbose)
    result = launch(study, view, [opener])
    if result.signal is not None:
        view.note("Interrupted. Run the same command to go on.")
        return 128 + result.signal
    if result.error is not None or view.results is None:
        raise SearchError(result.error)
    return view.results, view.plan


# `trialwatch try`.


def try_(study: StudyFile, arguments: Namespace) -> int:
    original = Results(study).named(arguments.trial) if arguments.trial else None
    if study.settings.ranks > 1:
        _say("This runs on one rank, so its numbers differ from those of a search.")

    def began(params: dict[str, Any], seed: int) -> None:
        which = f"trial {original.uid}" if original else "a draw"
        _say(f"Trying {which}, with the seed {seed}: {pairs_text(as_stored(params))}")

    def shown(line: str, values: dict[str, float]) -> None:
        _say(f"  read {pairs_text(values)}" + f"  from: {line.strip()[:60]}" * bool(line))

    outcome = try_one(study.apart_from_the_search(), original, began, shown)
    if isinstance(error := outcome.error, KeyboardInterrupt):
        raise error
    if outcome.rows:
        print(rows_text(outcome.rows, study.settings.metric))
    if isinstance(error, SearchError):
        raise error
    if error and outcome.state == TrialState.FAIL and (trace := users_traceback(error)):
        print(printable_lines(trace.rstrip()), file=sys.stderr)
    said = [", ".join(map(repr, outcome.values or ())), outcome.reason, outcome.detail]
    said += [f"infeasible: {text}" for text in outcome.breaches.values() if not outcome.detail]
    if original and original.state == TrialState.COMPLETE:
        said.append(f"in the search it had {', '.join(map(repr, original.values))}")
    print(printable(f"{STATES[outcome.state]}: {'; '.join(filter(None, said))}"))
    return int(outcome.state == TrialState.FAIL)


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)
