"""The commands that train."""

from argparse import Namespace
from functools import partial

from trialwatch._commands import best_disk as disk
from trialwatch._commands.best import best_text, best_trials
from trialwatch._commands.formatting import command, no_winner_text
from trialwatch._commands.reading import as_json, same_study
from trialwatch._commands.terminal_choose import progress_view
from trialwatch._config.study_file import StudyFile
from trialwatch._core.errors import InputError, SearchError
from trialwatch._launch.launch import Opener, launch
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
    if spare := list(disk.spare_weights(results, disk.kept_by_clean(results))):
        clean = command("clean", *same_study(arguments), "--yes")
        print(f"To free {disk.amount_text(spare)} of weights that did not win: {clean}")
    return 0 if trials else 1


def rerun(study: StudyFile, arguments: Namespace) -> int:
    from trialwatch._commands.reruns import gather, reruns_text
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
    ranked = gather(reruns[0], reruns[1].repeats, originals, arguments.seeds)
    listed = [repeats.as_json() for repeats in ranked]
    print(as_json(listed) if arguments.json else reruns_text(search, ranked))
    return 0 if any(ranked[0].values) else 1


def _launch(study: StudyFile, arguments: Namespace, opener: Opener) -> tuple[Results, Plan] | int:
    """The results and the plan, or else the exit status."""
    view = progress_view(study, arguments.verbose)
    result = launch(study, view, opener)
    if result.signal is not None:
        view.note("Interrupted. Run the same command to go on.")
        return 128 + result.signal
    if result.error is not None or view.results is None:
        raise SearchError(result.error)
    return view.results, view.plan
