"""`trialwatch show --command` and `--config`: what a user needs to train a trial again.

Standard output has only the line or the config, so that it can be run or saved. Whatever could make
the result differ from the trial's is said on standard error.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from optuna.trial import TrialState

from trialwatch._commands.formatting import json_text, path_text, print_note
from trialwatch._commands.masks import SECRETS_ARE_MASKED
from trialwatch._commands.recipe import (
    given_config,
    is_of_a_program,
    new_folder_name,
    recipe_of,
    trialwatch_command,
)
from trialwatch._commands.trial_setup import (
    edited_code,
    folder_of_code,
    kept_file_of,
    launch_of,
    load_if_possible,
    words_with_a_file,
)
from trialwatch._config.study_file import StudyFile
from trialwatch._core.errors import InputError
from trialwatch._core.repeats import record_of
from trialwatch._core.secrets import MASK, without_secrets
from trialwatch._core.text import counted, escaped
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results
from trialwatch._study.stored_runs import first_run, runs_of


def print_command(results: Results, trial: StoredTrial, words: Sequence[str]) -> None:
    if not launch_of(results, trial):
        raise InputError(
            f"No study file ran '{results.stored.name}', so what trained it is not stored. "
            "--config prints the trial's parameters."
        )
    if is_of_a_program(results, trial):
        line = _line_of_a_program(results, trial)
    else:
        line = _line_of_a_function(results, trial, words)
    if trial.state == TrialState.PRUNED and not record_of(trial):
        print_note(f"The trial was stopped after {counted(trial.epochs, 'epoch')}. This trains on.")
    print(line)


def _line_of_a_program(results: Results, trial: StoredTrial) -> str:
    recipes = [recipe_of(results, run) for run in runs_of(trial)]
    if record := record_of(trial):
        print_note(
            f"Each line trains one repeat. The trial began {len(recipes)} of {record['count']}."
        )
    if any(recipe.has_masked_secrets for recipe in recipes):
        print_note(f"{SECRETS_ARE_MASKED}, in the line or in the config that it copies.")
    if trial.state == TrialState.COMPLETE and "reason" in trial.own_attrs:
        print_note(f"The trial was ended after {counted(trial.epochs, 'epoch')}. This trains on.")
    if isinstance(results.study, StudyFile):
        _note_edits(results, trial, results.study)
    elif (kept := kept_file_of(results, launch_of(results, trial))) and (
        copy := load_if_possible(kept)
    ):
        # The copy's settings, on the code that the line will run.
        _note_edits(results, trial, replace(copy, folder=folder_of_code(results, trial)))
    return "\n".join(recipe.line for recipe in recipes)


def _line_of_a_function(results: Results, trial: StoredTrial, words: Sequence[str]) -> str:
    with_a_file = words_with_a_file(results, words, trial)
    if with_a_file is None:
        raise InputError(
            f"A function is called by trialwatch, and no study file of '{results.stored.name}' "
            f"was found. With that file, use: trialwatch try FILE --trial {trial.number} --keep "
            "FOLDER. From Python, use trialwatch.rerun."
        )
    print_note("A function is called by trialwatch, so this line needs it.")
    if study := load_if_possible(with_a_file[0], with_a_file[1:]):
        _note_edits(results, trial, study)
    folder = new_folder_name(trial, Path.cwd())
    line = trialwatch_command(results, trial, with_a_file, "--keep", folder)
    if MASK in line:
        print_note(f"{SECRETS_ARE_MASKED}.")
    return line


def _note_edits(results: Results, trial: StoredTrial, study: StudyFile) -> None:
    edits = edited_code(results, trial, study)
    if not edits:
        return
    kept = kept_file_of(results, launch_of(results, trial))
    where = f" The code that it ran is in {path_text(kept.parent)}." if kept else ""
    print_note(f"Since the trial, {'; '.join(edits)}. So its value may differ.{where}")


def print_config(results: Results, trial: StoredTrial) -> None:
    settings = launch_of(results, trial).get("settings", {})
    config = given_config(results, first_run(trial)) if "command" in settings else None
    if config is not None:
        text = escaped(without_secrets(config.text), keep="\n\t")
    elif "config" in settings:
        raise InputError(
            f"The folder of trial {trial.uid} has no copy of {settings['config']}. "
            "--json prints the trial's parameters."
        )
    else:
        text = json_text(trial.nested_params)
    if config is not None and record_of(trial):
        print_note("This is the config of its first repeat.")
    if MASK in text:
        print_note(f"{SECRETS_ARE_MASKED}.")
    if config is not None and trial.uid in text:
        print_note(
            "It names the trial's own folder. --command trains with a copy that names a new one."
        )
    print(text.rstrip("\n"))
