"""The lines with which a user leaves: the command that trains a trial, and its weights."""

from collections.abc import Sequence
from pathlib import Path

from trialwatch._commands.formatting import no_weights_text, path_text
from trialwatch._commands.recipe import training_command
from trialwatch._config.study_file import is_stored
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results
from trialwatch._study.scored import scored_checkpoint


def handover_lines(results: Results, trial: StoredTrial) -> list[str]:
    """A program's own command for a trial, and where the trial's weights are or why it has none."""
    lines = [training_command(results, trial), weights_text(results, trial)]
    return [line for line in lines if line]


def weights_text(results: Results, trial: StoredTrial) -> str | None:
    """Where the weights that scored a trial's value are, or why there are none."""
    if missing := no_weights_text(results, trial):
        return missing
    weights = results.weights(trial)
    if weights is None:
        return None
    if weights.is_dir():
        weights = scored_checkpoint(trial, weights) or weights
    return f"Its weights: {path_text(weights)}"


def words_with_a_file(results: Results, words: Sequence[str]) -> list[str]:
    """The words that name a study, with a study file in place of a folder or a database."""
    if words and is_stored(Path(words[0])):
        return ["study.yaml"]
    return list(words)
