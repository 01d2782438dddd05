"""`trialwatch show --command` and `--config`: what a user needs to train a trial again.

Standard output has only the line or the config, so that it can be run or saved. Whatever could make
the result differ from the trial's is said on standard error.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from optuna.trial import TrialState

from trialwatch._commands.formatting import json_text
from trialwatch._commands.recipe import (
    given_config,
    is_of_a_program,
    new_folder_name,
    recipe_of,
    trialwatch_command,
)
from trialwatch._commands.trial_setup import launch_of
from trialwatch._core.errors import InputError
from trialwatch._core.secrets import MASK, without_secrets
from trialwatch._core.text import counted, escaped, printable
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results

_SECRETS_ARE_MASKED = f"Secrets are not stored. Write each in place of its {MASK}"


def print_command(results: Results, trial: StoredTrial, words: Sequence[str]) -> None:
    if not launch_of(results, trial):
        raise InputError(
            f"No study file ran '{results.stored.name}', so what trained it is not stored. "
            "--config prints the trial's parameters."
        )
    if is_of_a_program(results, trial):
        recipe = recipe_of(results, trial)
        if recipe.has_masked_secrets:
            _note(f"{_SECRETS_ARE_MASKED}, in the line or in the config that it copies.")
        if trial.state == TrialState.PRUNED or (trial.values and "reason" in trial.own_attrs):
            epochs = counted(trial.epochs, "epoch")
            _note(f"The trial was stopped after {epochs}. This line trains to the program's end.")
        print(recipe.line)
        return
    _note("A function is called by trialwatch, so this line needs it.")
    print(trialwatch_command(results, trial, words, "--keep", new_folder_name(trial, Path.cwd())))


def print_config(results: Results, trial: StoredTrial) -> None:
    settings = launch_of(results, trial).get("settings", {})
    config = given_config(results, trial) if "command" in settings else None
    if config is not None:
        text = escaped(without_secrets(config.read_text(errors="replace")), keep="\n\t")
    elif "config" in settings:
        raise InputError(
            f"The folder of trial {trial.uid} has no copy of {settings['config']}. "
            "--json prints the trial's parameters."
        )
    else:
        text = json_text(trial.nested_params)
    if MASK in text:
        _note(f"{_SECRETS_ARE_MASKED}.")
    if config is not None and trial.uid in text:
        _note("It names the trial's own folder. --command trains with a copy that names a new one.")
    print(text.rstrip("\n"))


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)
