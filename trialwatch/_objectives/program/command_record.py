"""What a trial's program was started with, as it is stored under `keys.COMMAND`.

The record holds the words themselves, so it stays true whatever becomes of the study file. Only the
trial's folder and uid are left open in them, so that the same training can write somewhere else.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from trialwatch._core.files import GIVEN_CONFIG, SECRET_CONFIG
from trialwatch._core.serialization import as_stored
from trialwatch._objectives.program.command_line import CommandLine, TrialIdentity

# These stand for the trial's folder and its uid in a record's words. The first is an absolute path
# that no style of `arguments` puts in quotes.
DIRECTORY = "/TRIALWATCH_DIRECTORY"
UID = "TRIALWATCH-UID"

VARIABLES = ("TRIALWATCH_SEED", "TRIALWATCH_DIRECTORY", "TRIALWATCH_UID", "TRIALWATCH_REPEAT")


class CommandRecord(TypedDict):
    """The command of a trial, without the words of `resume`, and with its secrets masked."""

    words: list[str]
    directory: str  # the trial's folder, as its config has it
    repeat: NotRequired[int]  # absent for 0
    variables: NotRequired[list[str]]  # those of VARIABLES that the program's code names
    secrets: NotRequired[list[str]]  # the variables that stand in the words, as `${NAME}`
    absolute: NotRequired[bool]  # true if the program may leave its working folder


def command_record(
    line: CommandLine,
    params: dict[str, Any],
    trial: TrialIdentity,
    variables: Iterable[str],
    absolute: bool,
) -> CommandRecord:
    """The record of the command that `line` gives a trial."""
    anywhere = TrialIdentity(Path(DIRECTORY), trial.seed, UID, trial.repeat)
    # The copy that holds the secrets is removed when the program ends.
    words = [
        word.replace(f"{DIRECTORY}/{SECRET_CONFIG}", f"{DIRECTORY}/{GIVEN_CONFIG}")
        for word in line.words_to_show(params, anywhere)
    ]
    record = CommandRecord(words=as_stored(words), directory=str(trial.directory))
    if trial.repeat:
        record["repeat"] = trial.repeat
    if variables:
        record["variables"] = list(variables)
    if line.variables.names:
        record["secrets"] = line.variables.names
    if absolute:
        record["absolute"] = True
    return record
