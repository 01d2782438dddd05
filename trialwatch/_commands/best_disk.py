"""The weights in a study's folder: whether the winner has any, and what `clean` would free."""

from collections.abc import Iterable, Iterator

from trialwatch._config.study_file import StudyFile
from trialwatch._core import keys
from trialwatch._core.ownership_weights import Weights, weights_in
from trialwatch._core.text import count, size
from trialwatch._storage.records import StoredTrial
from trialwatch._study.finish_retention import folders_to_clean, keepers
from trialwatch._study.results import Results

KEEP_BEST = 3  # for a study that has stored none


def kept_by_clean(results: Results) -> set[int]:
    """The numbers of the trials whose weights `clean` spares."""
    study, keep = results.study, results.settings.get("keep_best", KEEP_BEST)
    if isinstance(study, StudyFile) and "keep_best" in study.document.data:
        # One that the file has raised since must not lose its weights.
        least = 0 if study.document.is_overridden(("keep_best",)) else keep
        keep = max(least, study.settings.keep_best)
    return keepers(results.ranking, results.trials, keep)


def spare_weights(results: Results, kept: set[int], delete: bool = False) -> Iterator[Weights]:
    for folder in folders_to_clean(results.trials, results.folder, kept):
        yield from weights_in(folder, delete)


def amount_text(files: Iterable[Weights]) -> str:
    listed = list(files)
    freed = sum(file.size for file in listed if not file.is_shared)
    return f"{size(freed)} in {count(len(listed), 'file')}"


def no_weights_text(results: Results, trial: StoredTrial) -> str | None:
    """Why a complete trial's folder holds no weights, and how to get them. None if it has some."""
    directory = results.directory(trial)
    if directory is None or not directory.is_dir() or results.has_weights(trial):
        return None
    if keys.HAD_WEIGHTS in trial.system_attrs:
        return (
            f"Trial {trial.uid} has no weights any more: they were deleted while it was not among "
            "the `keep_best`. `trialwatch rerun` trains its parameters again."
        )
    said = f"Trial {trial.uid} has no weights in its folder."
    if "command" in results.settings:
        return f"{said} Its program saved none to {{directory}}, or they have been cleaned."
    return f"{said} To keep them, name the model: run.epochs(n, model=model)."
