"""Checks a study's command, and fills it in for a trial."""

import os
import re
import shlex
import shutil
import sys
from itertools import compress, pairwise
from pathlib import Path
from typing import Any

from trialwatch._config import sources
from trialwatch._config.study_file import StudyFile
from trialwatch._errors import InputError
from trialwatch._files import GIVEN_CONFIG, SECRET_CONFIG
from trialwatch._groups import nested
from trialwatch._objectives.program.config_file import ConfigFile
from trialwatch._objectives.program.given_config import GivenConfig
from trialwatch._objectives.program.spelling import apart, as_arguments, as_word, for_hydra
from trialwatch._secrets.data import masked
from trialwatch._space.parameters import Range, values_of
from trialwatch._text import did_you_mean

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_TRIALS_OWN = ("directory", "seed", "uid", "config", "args")
_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")
_OVERRIDE = re.compile(r"""([+~]*\w[\w./@-]*=)([^'"].*)""", re.DOTALL)


class CommandLine:
    def __init__(self, study: StudyFile) -> None:
        self._study, self._space, settings = study, study.space, study.settings
        self._words: list[str] = list(settings.command)
        self._style, self._switches = settings.arguments or "equals", settings.switches
        self._members = {name: [name] for name in self._space.parameters}  # of each placeholder
        for name, path in self._space.groups.items():
            for depth in range(1, len(path)):
                self._members.setdefault(".".join(path[:depth]), []).append(name)
        named = self._checked_placeholders("command")
        later = self._checked_placeholders("resume") - self._members.keys()
        self._named = {member for name in named for member in self._members.get(name, ())}
        own = named - self._members.keys()
        self._appends, self._has_config = not own & {"args", "config"}, "config" in own | later
        self.folder = sources.folder_here(study.folder)
        self.path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
        self._check_program()
        self._check_switches()
        self._config = self._checked_config()
        self._check_config_keys()
        self._given = GivenConfig(self._config, self._space.groups)

    def words(
        self, params: dict[str, Any], directory: Path, seed: int, uid: str, resume: bool = False
    ) -> list[str]:
        values: dict[str, Any] = {"directory": directory, "seed": seed, "uid": uid}
        values |= {"config": self._given.path(directory, params)}
        values |= {name: self._value(name, params) for name in self._members}
        words: list[str] = []
        for word in self._words:
            if word == "{args}" and "args" not in self._members:
                words += self._arguments(params)
            else:
                self._add(words, word, values)
        words += self._arguments(params) if self._appends else []
        for word in self._study.settings.resume if resume else ():
            self._add(words, word, values)
        return [sys.executable, *words[1:]] if self._words[0] == "python" else words

    def write_config(self, params: dict[str, Any], directory: Path) -> None:
        if self._has_config:
            self._given.write(directory, params)

    def remove_secret_config(self, directory: Path) -> None:
        if self._has_config:
            self._given.remove(directory, SECRET_CONFIG)

    def remove_configs(self, directory: Path) -> None:
        if self._has_config:
            self._given.remove(directory, SECRET_CONFIG)
            self._given.remove(directory, GIVEN_CONFIG)

    def files_read_at_once(self) -> set[Path]:
        """The config, which was read for the launch, and the script that Python reads first."""
        is_python = os.path.basename(self._words[0]).startswith("python")
        scripts = [word for word in self._words[1:3] if is_python and word.endswith(".py")]
        files = [self.folder / script for script in scripts[:1]]
        return {file.resolve() for file in [*files, *([self._config.path] if self._config else [])]}

    def defaults(self) -> dict[str, Any]:
        """What the config gives the parameters, where it has a single value for them."""
        return self._config.values_of(self._space.parameters) if self._config else {}

    def example(self) -> str:
        firsts = {name: kind.at(0) for name, kind in self._space.parameters.items()}
        uid = "0000-3fa9c1d2"
        words = self.words(self._space.active_part(firsts), self._study.trials_folder / uid, 0, uid)
        return shlex.join(masked(words))

    def _value(self, name: str, params: dict[str, Any]) -> Any:
        if name in self._space.parameters:
            return params.get(name)
        members = [member for member in self._members[name] if member in params]
        inside = {m: self._space.groups[m][name.count(".") + 1 :] for m in members}
        return nested({member: params[member] for member in members}, inside) or None

    def _arguments(self, params: dict[str, Any]) -> list[str]:
        words: list[str] = []
        for name, value in params.items():
            if name in self._switches and name not in self._named:
                words += [f"--{name}"] * bool(value)
            elif name not in self._named:
                words += as_arguments(name, value, self._style)
        return words

    def _add(self, words: list[str], word: str, values: dict[str, Any]) -> None:
        names = [match[1] for match in PLACEHOLDER.finditer(word) if match[1] is not None]
        alone = names and word == f"{{{names[0]}}}"
        after_option = alone and words and _OPTION.fullmatch(words[-1])
        override = self._style == "hydra" and names and _OVERRIDE.fullmatch(word)
        if alone and names[0] in self._switches:
            words += [f"--{names[0]}"] * bool(values[names[0]])
        elif override and all(self._is_given(name, values) for name in names):
            words.append(override[1] + _hydra_value(override[2], values))
        elif any(values[name] is None for name in names):
            del words[len(words) - bool(after_option) :]
        elif after_option and isinstance(text := values[names[0]], str) and text.startswith("-"):
            words[-1:] = [f"{words[-1]}={text}"] if words[-1][1] == "-" else [words[-1], text]
        else:
            words.append(apart(values[names[0]]) if alone else _filled(word, values, as_word))

    def _is_given(self, name: str, values: dict[str, Any]) -> bool:
        """A null is, unless it stands for a parameter whose condition does not hold."""
        return values[name] is not None or name not in self._space.conditions

    def _checked_placeholders(self, key: str) -> set[str]:
        named = set()
        for word in getattr(self._study.settings, key) or ():
            for name in [m[1] for m in PLACEHOLDER.finditer(word) if m[1] is not None]:
                if name not in (*self._members, *_TRIALS_OWN):
                    hint = did_you_mean(name, [*self._members, *_TRIALS_OWN])
                    self._refuse(key, f"{{{name}}} is not known. {hint} For a brace, write {{{{.")
                if (
                    name == "args"
                    and name not in self._members
                    and (word, key) != ("{args}", "command")
                ):
                    self._refuse(key, "{args} is several words, so it stands alone in the command.")
                named.add(name)
        return named

    def _check_program(self) -> None:
        program, *rest = self._words
        if re.match(r"\w+=", program):
            self._refuse("command", f"no shell runs it. Write env {program.partition('=')[0]}=….")
        where = os.fspath(self.folder / program) if "/" in program else program
        if program != "python" and "{" not in program and not shutil.which(where, path=self.path):
            hint = "Is it installed, and on the PATH?"
            if (self.folder / program).is_file():
                hint = "Put its interpreter first, such as python; or write ./ and chmod +x it."
            self._refuse("command", f"{program} is not a program that can be run. {hint}")
        is_operand = [
            not word.startswith("-") and before not in ("-W", "-X")
            for before, word in pairwise(self._words)
        ]
        script = next(compress(rest, is_operand), "")
        if re.fullmatch(r"[^{\s]+\.(py|sh)", script) and not (self.folder / script).is_file():
            path = self.folder / script
            hint = did_you_mean(path.name, [f.name for f in path.parent.glob(f"*{path.suffix}")])
            self._refuse("command", f"there is no file {path}. {hint}")

    def _check_switches(self) -> None:
        for name in self._switches:
            if (kind := self._space.parameters.get(name)) is None:
                hint = did_you_mean(name, self._space.parameters)
                self._refuse("switches", f"'{name}' is not in the space. {hint}")
            elif isinstance(kind, Range) or {*map(type, values_of(kind))} - {bool, type(None)}:
                self._refuse("switches", f"'{name}' has other values than true and false.")

    def _checked_config(self) -> ConfigFile | None:
        if (written := self._study.settings.config) is None:
            return None
        if not self._has_config:
            self._refuse("config", "the program would not get it. Put {config} in the command.")
        try:
            config = ConfigFile(sources.here(self._study.source_path(written)))
            config.with_params(dict.fromkeys(self._space.parameters))
            return config
        except InputError as error:
            self._study.document.refuse(("config",), str(error))

    def _check_config_keys(self) -> None:
        """A key that the config lacks would be added, and the program would never read it."""
        if self._config is None or "{args}" in self._words:
            return
        for name in self._space.parameters:
            if name not in self._named and not self._config.has(name):
                self._study.document.refuse(
                    ("space", name),
                    f"{self._study.settings.config} has no such key, so the program would train "
                    f"without it. {self._config.nearest(name)} If the program does read "
                    f"'{name}', add it to that file.",
                )

    def _refuse(self, key: str, message: str) -> None:
        self._study.document.refuse((key,), message)


def _filled(word: str, values: dict[str, Any], spell: Any) -> str:
    return PLACEHOLDER.sub(lambda m: m[0][0] if m[1] is None else spell(values[m[1]]), word)


def _hydra_value(word: str, values: dict[str, Any]) -> str:
    """Text that is put together, such as a path, is quoted as a whole."""
    if not PLACEHOLDER.fullmatch(word) and not re.search(
        r"[\[\]{}(),$]", PLACEHOLDER.sub(lambda m: m[0][0] * (m[1] is None), word)
    ):
        text = _filled(word, values, as_word)
        return (
            text
            if re.fullmatch(r"[-+]?(0|[1-9]\d*)(\.\d*)?([eE][-+]?\d+)?", text)
            else for_hydra(text)
        )
    return _filled(word, values, for_hydra)
