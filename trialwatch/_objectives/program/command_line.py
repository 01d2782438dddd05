"""Fills in a study's command for a trial.

python train.py --out {directory} --clip {clip}    with lr 0.1 and clip null becomes
python train.py --out runs/study/trials/0003-9f2c61aa --lr=0.1
"""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import compress, pairwise
from pathlib import Path
from typing import Any

from trialwatch._config import packing
from trialwatch._config.parameters import Range, values_of
from trialwatch._config.study_file import StudyFile
from trialwatch._core.errors import InputError
from trialwatch._core.files import GIVEN_CONFIG, SECRET_CONFIG
from trialwatch._core.masking import masked
from trialwatch._core.names import nested
from trialwatch._core.text import did_you_mean
from trialwatch._objectives.program.arguments import (
    PLACEHOLDER,
    as_arguments,
    as_own_words,
    as_word,
    filled,
    for_hydra,
    for_python,
    names_in,
    script_in,
    with_its_arguments_apart,
)
from trialwatch._objectives.program.config_file import ConfigFile, GivenConfig

# Refuses what is wrong in the keys that make a command line, as far as the study file shows it.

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


OPTION = re.compile(r"--?[A-Za-z][\w.-]*")
_OVERRIDE = re.compile(r"""([+~]*\w[\w./@-]*=)([^'"].*)""", re.DOTALL)  # Hydra's key=value
_KEY = re.compile(r"[A-Z][A-Z\d_]*(\.[A-Z][A-Z\d_]*)+")  # SOLVER.BASE_LR, before its value
_OF_A_TRIAL = re.compile(rf"(?<![${{])\{{({'|'.join(OF_A_TRIAL)})\}}")  # ${seed} is OmegaConf's
_LEFT_OUT = object()  # the value of a parameter whose condition does not hold

Words = Mapping[str, Mapping[str, list[str]]]  # by a parameter's name and a value's key


@dataclass(frozen=True)
class TrialIdentity:
    """What a trial gives its command, beside the parameters."""

    directory: Path
    seed: int
    uid: str
    repeat: int = 0


class CommandLine:
    def __init__(self, study: StudyFile) -> None:
        """Refuse a command that is wrong."""
        settings = study.settings
        self._study, self._space = study, study.space
        self._style = settings.arguments or "equals"
        self.own_words: Words = {
            name: {key_of_words(value): words for value, words in by_value.items()}
            for name, by_value in settings.words.items()
        }
        self.flags: frozenset[str] | None = None  # the options with no value, once they are known
        self.folder = packing.folder_here(study.folder)
        self.path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])

        self._members = {name: [name] for name in self._space.parameters}  # of each placeholder
        for name, path in self._space.groups.items():
            for depth in range(1, len(path)):
                self._members.setdefault(".".join(path[:depth]), []).append(name)
        named = checked_placeholders(study, "command", self._members)
        on_resuming = checked_placeholders(study, "resume", self._members)
        self._named = {member for name in named for member in self._members.get(name, ())}
        ours = named - self._members.keys()
        self.has_config = "config" in ours | (on_resuming - self._members.keys())
        self._appends = not ours & {"args", "config"}
        self._has_args = self._appends or "args" in ours
        # Those that are passed one by one, and not only in a group or the config.
        self.passed = [
            name
            for name in self._space.parameters
            if name in named or (self._has_args and name not in self._named)
        ]

        check_program(study, self.folder, self.path)
        check_switches(study)
        check_words(study, self.passed)
        self.script = script_in(settings.command, self.folder, self.path)
        self._config = self._checked_config()
        self._given = GivenConfig(self._config, self._space.groups)

    def words(
        self,
        params: dict[str, Any],
        trial: TrialIdentity,
        resume: bool = False,
        own_words: Words | None = None,
    ) -> list[str]:
        """The whole command. `own_words` stands in for the study's `words`."""
        params = self._with_the_trials_own(params, trial)
        values = vars(trial) | {"config": self._given.path(trial.directory, params)}
        values |= {name: self._value(name, params) for name in self._members}
        exact = _exact_words(params, values, self.own_words if own_words is None else own_words)
        arguments = self._arguments(params, exact)
        words: list[str] = []
        for word in with_its_arguments_apart(self._study.settings.command, self.script):
            if word == "{args}" and "args" not in self._members:
                words += arguments
            else:
                self._add(words, word, values, exact)
        if self._appends:
            words += arguments
        for word in self._study.settings.resume if resume else ():
            self._add(words, word, values, exact)
        starts_with_python = self._study.settings.command[0] == "python"
        return [sys.executable, *words[1:]] if starts_with_python else words

    def environment(self, trial: TrialIdentity) -> dict[str, str]:
        own = {"DIRECTORY": trial.directory, "SEED": trial.seed, "UID": trial.uid}
        named = {f"TRIALWATCH_{name}": str(value) for name, value in own.items()}
        return dict(os.environ, PATH=self.path, PWD=str(self.folder), **named)

    def options_before(self, name: str) -> list[str]:
        """The options that pass a parameter: before its placeholder, or else by its name."""
        words, found = self._study.settings.command, []
        for before, word in pairwise(["", *words]):
            if name in names_in(word):
                option = before if word == f"{{{name}}}" else word.partition("=")[0]
                found += [option] if OPTION.fullmatch(option) else []
        return found if name in self._named else [f"--{name}"]

    def follows_an_option(self, name: str) -> bool:
        """Whether its placeholder stands behind an option, which may or may not be its own."""
        words = self._study.settings.command
        pairs = pairwise(words)
        return any(
            OPTION.fullmatch(before) and name in names_in(word) and not _is_an_argument(word)
            for before, word in pairs
        )

    def first_point(self) -> dict[str, Any]:
        """Each parameter at its first value."""
        firsts = {name: parameter.at(0) for name, parameter in self._space.parameters.items()}
        return self._space.active_part(firsts)

    def example(self) -> str:
        uid = "0000-3fa9c1d2"
        trial = TrialIdentity(self._study.trials_folder / uid, 0, uid)
        return shlex.join(masked(self.words(self.first_point(), trial)))

    def arguments_of_the_script(self, words: list[str]) -> list[str]:
        """Of a whole command, the words behind the script."""
        position = self.script.position if self.script else 0
        return words[words.index(self.script_word, 1) + 1 :] if position else words[1:]

    @property
    def script_word(self) -> str:
        return str(self._study.settings.command[self.script.position if self.script else 0])

    @property
    def config_path(self) -> Path | None:
        return self._config.path if self._config else None

    def write_config(self, params: dict[str, Any], trial: TrialIdentity) -> None:
        if self.has_config:
            self._given.write(trial.directory, self._with_the_trials_own(params, trial))

    def remove_secret_config(self, directory: Path) -> None:
        if self.has_config:
            self._given.remove(directory, SECRET_CONFIG)

    def remove_configs(self, directory: Path) -> None:
        if self.has_config:
            self._given.remove(directory, SECRET_CONFIG)
            self._given.remove(directory, GIVEN_CONFIG)

    def files_read_at_once(self) -> set[Path]:
        """The config, which was read for the launch, and the script that Python reads first."""
        words = self._study.settings.command
        is_python = os.path.basename(words[0]).startswith("python")
        scripts = [word for word in words[1:3] if is_python and word.endswith(".py")]
        files = [self.folder / script for script in scripts[:1]]
        return {file.resolve() for file in [*files, *([self._config.path] if self._config else [])]}

    def defaults(self) -> dict[str, Any]:
        """What the config gives the parameters, where it has a single value for them."""
        return self._config.values_of(self._space.parameters) if self._config else {}

    def _with_the_trials_own(self, params: dict[str, Any], trial: TrialIdentity) -> dict[str, Any]:
        """With `{directory}` and the like filled in within the values."""
        own = {name: params.get(name, value) for name, value in vars(trial).items()}
        return {
            name: _filled_within(value, own | (vars(trial) if name in own else {}))
            for name, value in params.items()
        }

    def _value(self, name: str, params: dict[str, Any]) -> Any:
        if name in self._space.parameters:
            return params.get(name, _LEFT_OUT)
        members = [member for member in self._members[name] if member in params]
        inside = {m: self._space.groups[m][name.count(".") + 1 :] for m in members}
        return nested({member: params[member] for member in members}, inside) or _LEFT_OUT

    def _arguments(self, params: dict[str, Any], exact: dict[str, list[str]]) -> list[str]:
        """The words of `{args}`."""
        words: list[str] = []
        for name, value in params.items():
            if name in self._named:
                continue
            if name in exact:
                words += exact[name]
            elif name in self._study.settings.switches:
                words += [f"--{name}"] if value else []
            else:
                words += as_arguments(name, value, self._style)
        return words

    def _add(
        self, words: list[str], word: str, values: dict[str, Any], exact: dict[str, list[str]]
    ) -> None:
        """Add one word of the command, filled in. It may become several words, or none."""
        names = names_in(word)
        if names and word == f"{{{names[0]}}}":
            self._add_placeholder(words, names[0], values[names[0]], exact.get(names[0]))
            return
        own = next((exact[name] for name in names if name in exact), None)
        override = _OVERRIDE.fullmatch(word) if self._style == "hydra" and names else None
        has_a_null = self._style == "python" or override is not None
        if own is not None and (len(own) != 1 or _is_an_argument(own[0])):
            words += own
        elif any(values[name] is _LEFT_OUT for name in names):
            self._leave_out(words, word)
        elif own is not None:
            words.append(filled(word, lambda n: exact[n][0] if n in exact else as_word(values[n])))
        elif override is not None:
            words.append(override[1] + _hydra_value(override[2], values))
        elif has_a_null or all(values[name] is not None for name in names):
            is_a_value = self._style == "python" and re.fullmatch(r"[^{]*=\{[^{}]*\}", word)
            spell = for_python if is_a_value else as_word
            words.append(filled(word, lambda name: spell(values[name])))
        else:
            self._leave_out(words, word)

    def _leave_out(self, words: list[str], word: str) -> None:
        """A word such as `run_{momentum}` takes its option with it."""
        is_a_value = not _is_an_argument(word) and len(words) > 1
        if is_a_value and OPTION.fullmatch(words[-1]) and words[-1] not in (self.flags or ()):
            words.pop()

    def _add_placeholder(
        self, words: list[str], name: str, value: Any, own: list[str] | None
    ) -> None:
        """Add a placeholder that is a word by itself. The word before it may be its option."""
        if own is None and name in self._study.settings.switches:
            words += [f"--{name}"] if value is True else []
            return
        if own is None:
            is_missing = value is _LEFT_OUT or (value is None and self._style != "python")
            own = [] if is_missing else as_own_words(value, self._style)
            stands_for_itself = is_missing
        else:
            stands_for_itself = not own or _is_an_argument(own[0])
        before = words[-1] if len(words) > 1 else ""
        is_its_option = self._passes(before, name)
        if is_its_option and stands_for_itself:
            words[-1:] = own
        elif (
            is_its_option
            and isinstance(value, str)
            and self._would_be_an_option(value, before, name)
        ):
            words[-1] = f"{before}={own[0]}"
        else:
            words += own

    def _passes(self, word: str, name: str) -> bool:
        """Whether a word is the option or the key of the value that follows it."""
        if OPTION.fullmatch(word):
            return word not in (self.flags or ())
        is_a_file = (self.folder / word).is_file()
        return not is_a_file and (_KEY.fullmatch(word) is not None or _is_named_alike(word, name))

    def _would_be_an_option(self, value: str, option: str, name: str) -> bool:
        """Whether a value must be joined to its option, or the parser would take it for one."""
        if not value.startswith("-") or not option.startswith("--"):
            return False
        is_meant_as_one = OPTION.fullmatch(value.partition("=")[0]) and not _is_named_alike(
            option, name
        )
        return self.flags is not None or not is_meant_as_one

    def _checked_config(self) -> ConfigFile | None:
        written, refuse = self._study.settings.config, self._study.document.refuse
        if written is None:
            return None
        if not self.has_config:
            refuse(("config",), "the program would not get it. Put {config} in the command.")
        try:
            config = ConfigFile(packing.here(self._study.source_path(written)), self.folder)
            config.with_params(dict.fromkeys(self._space.parameters))
        except InputError as error:
            refuse(("config",), str(error))
        # A key that the config lacks would be added, and the program would never read it.
        for name in self._space.parameters if not self._has_args else ():
            if name not in self._named and not config.has(name):
                refuse(
                    ("space", name),
                    f"{written} has no such key, so the program would train without it. "
                    f"{config.nearest(name)} If the program does read it, add it to that file.",
                )
        return config


def _exact_words(
    params: dict[str, Any], values: dict[str, Any], words: Words
) -> dict[str, list[str]]:
    """The `words` of each parameter whose value has some."""
    own = {name: values[name] for name in OF_A_TRIAL}
    return {
        name: [as_word(_filled_within(word, own)) for word in words[name][key_of_words(value)]]
        for name, value in params.items()
        if key_of_words(value) in words.get(name, ())
    }


def _filled_within(value: Any, own: dict[str, Any]) -> Any:
    if type(value) is dict:
        return {key: _filled_within(inner, own) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_filled_within(inner, own) for inner in value)
    if not isinstance(value, str):
        return value
    whole = _OF_A_TRIAL.fullmatch(value)
    if whole and isinstance(own[whole[1]], int):  # a seed stays a number
        return own[whole[1]]
    return _OF_A_TRIAL.sub(lambda match: str(own[match[1]]), value)


def _is_an_argument(word: str) -> bool:
    """Whether it names its own option or key, and is not only a value."""
    return OPTION.match(word) is not None or re.match(r"[+~]*[A-Za-z][\w./@-]*=", word) is not None


def _is_named_alike(word: str, name: str) -> bool:
    """Such as `--weight-decay` or `OPTIM.WEIGHT_DECAY`, and `weight_decay`."""
    return last_word(word) == last_word(name)


def last_word(name: str) -> str:
    """The last part of a dotted name, in the spelling that an option and a key have in common."""
    return re.sub(r"[-_]", "", name.rpartition(".")[2]).lower()


def _hydra_value(word: str, values: dict[str, Any]) -> str:
    """Text that is put together, such as a path, is quoted as a whole."""
    has_grammar = re.search(r"[\[\]{}(),$]", filled(word, lambda name: ""))
    if PLACEHOLDER.fullmatch(word) or has_grammar:
        return filled(word, lambda name: for_hydra(values[name]))
    text = filled(word, lambda name: as_word(values[name]))
    is_a_number = re.fullmatch(r"[-+]?(0|[1-9]\d*)(\.\d*)?([eE][-+]?\d+)?", text)
    return text if is_a_number else for_hydra(text)
