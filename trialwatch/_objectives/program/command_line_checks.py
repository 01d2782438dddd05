"""Refuses what is wrong in the keys that make a command line, as far as the study file shows it."""

import json
import os
import re
import shutil
from collections.abc import Collection
from itertools import compress, pairwise
from pathlib import Path
from typing import Any

from trialwatch._config.parameters import Range, values_of
from trialwatch._config.study_file import StudyFile
from trialwatch._core.text import did_you_mean
from trialwatch._objectives.program.arguments_placeholders import names_in

OF_A_TRIAL = ("directory", "seed", "uid", "repeat")
_OWN = (*OF_A_TRIAL, "config", "args")


def checked_placeholders(study: StudyFile, key: str, parameters: Collection[str]) -> set[str]:
    """The names in the words of `command` or `resume`."""
    named = set()
    for word in getattr(study.settings, key) or ():
        for name in names_in(word):
            if name not in (*parameters, *_OWN):
                hint = did_you_mean(name, [*parameters, *_OWN])
                said = f"{{{name}}} is not known. {hint} For a brace, write {{{{."
                study.document.refuse((key,), said)
            stands_alone = (word, key) == ("{args}", "command")
            if name == "args" and name not in parameters and not stands_alone:
                said = "{args} is several words, so it stands alone in the command."
                study.document.refuse((key,), said)
            named.add(name)
    return named


def check_program(study: StudyFile, folder: Path, path: str) -> None:
    """The program must be there, and so must its script."""
    words, refuse = study.settings.command, study.document.refuse
    program, *rest = words
    if re.match(r"\w+=", program):
        refuse(("command",), f"no shell runs it. Write env {program.partition('=')[0]}=….")
    where = os.fspath(folder / program) if "/" in program else program
    if program != "python" and "{" not in program and not shutil.which(where, path=path):
        hint = "Is it installed, and on the PATH?"
        if (folder / program).is_file():
            hint = "Put its interpreter first, such as python; or write ./ and chmod +x it."
        refuse(("command",), f"{program} is not a program that can be run. {hint}")
    is_operand = [
        not word.startswith("-") and before not in ("-W", "-X") for before, word in pairwise(words)
    ]
    script = next(compress(rest, is_operand), "")
    if re.fullmatch(r"[^{\s]+\.(py|sh)", script) and not (folder / script).is_file():
        file = folder / script
        hint = did_you_mean(file.name, [f.name for f in file.parent.glob(f"*{file.suffix}")])
        refuse(("command",), f"there is no file {file}. {hint}")


def check_switches(study: StudyFile) -> None:
    parameters, refuse = study.space.parameters, study.document.refuse
    for name in study.settings.switches:
        if (parameter := parameters.get(name)) is None:
            refuse(("switches",), f"'{name}' is not in the space. {did_you_mean(name, parameters)}")
        if isinstance(parameter, Range) or {*map(type, values_of(parameter))} - {bool, type(None)}:
            refuse(("switches",), f"'{name}' has other values than true and false.")


def check_words(study: StudyFile, passed: Collection[str]) -> None:
    """`passed` are the parameters that the command line has, and not only the config."""
    parameters, refuse = study.space.parameters, study.document.refuse
    for name, by_value in study.settings.words.items():
        if (parameter := parameters.get(name)) is None:
            refuse(("words", name), f"it is not in the space. {did_you_mean(name, parameters)}")
        if name not in passed:
            refuse(("words", name), f"only the config has it. Put {{{name}}} in the command.")
        for value, words in by_value.items():
            for unknown in {name for word in words for name in names_in(word)} & {"config", "args"}:
                refuse(("words", name), f"{{{unknown}}} belongs in the command.")
            if isinstance(parameter, Range):
                is_known = type(value) in (int, float) and parameter.low <= value <= parameter.high
            else:  # both of a pair may be written, where an override pins one
                known = map(key_of_words, values_of(parameter))
                is_known = key_of_words(value) in known or study.document.is_overridden(
                    ("space", name)
                )
            if not is_known and not isinstance(value, bool | None):
                refuse(("words", name), f"the parameter never has the value {key_of_words(value)}.")


def key_of_words(value: Any) -> str:
    """How `words` names a value. A YAML key cannot be a list, so a list is named by its JSON."""
    if isinstance(value, str) and value[:1] in ("[", "{"):
        return value.replace(" ", "")
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str).replace(" ", "")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, ensure_ascii=False, default=str)
