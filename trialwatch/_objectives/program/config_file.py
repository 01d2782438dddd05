"""The user's config file, in either format."""

import json
import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trialwatch._core.errors import InputError
from trialwatch._core.files import GIVEN_CONFIG, SECRET_CONFIG
from trialwatch._core.masking import masked
from trialwatch._core.names import Groups, nested
from trialwatch._core.text import did_you_mean
from trialwatch._objectives.program.config_formats import ConfigFormat, JsonConfig, YamlConfig

MOST_LISTED = 20  # keys, in a message

_NAMES_A_CONFIG = re.compile(r".{1,300}\.(ya?ml|json5?|toml|py|gin|cfg|ini)", re.IGNORECASE)
_NAMES_ITS_BASE = re.compile(
    r"(?<![a-z])(bases?|extends?|inherits?|includes?|parents?|imports?)(?![a-z])"
)


class ConfigFile:
    def __init__(self, path: Path, working_folder: Path) -> None:
        """Raise `InputError` if it cannot be read, or is past a limit."""
        self.path, self.suffix = path, path.suffix
        self._working_folder = working_folder
        format: type[ConfigFormat] = JsonConfig if self.suffix.lower() == ".json" else YamlConfig
        try:
            with path.open("rb") as file:
                raw = file.read(format.MOST_BYTES + 1)
            is_too_large = len(raw) > format.MOST_BYTES
            text = "" if is_too_large else raw.decode(json.detect_encoding(raw))
        except (OSError, ValueError) as error:
            raise InputError(f"it cannot be read as YAML or JSON: {error}") from None
        if is_too_large:
            raise InputError(f"it is over the limit of {format.MOST_BYTES >> 20} MiB.")
        self._parsed = format(text, self._found_from_anywhere)
        self.has_secrets = self._parsed.has_secrets

    def has(self, name: str) -> bool:
        return self._parsed.has(name)

    def values_of(self, names: Iterable[str]) -> dict[str, Any]:
        """The single values that it has under these names."""
        return self._parsed.single_values(list(names))

    def nearest(self, name: str) -> str:
        """A sentence that names the key which was probably meant."""
        paths = list(self._parsed.paths())
        last = name.rpartition(".")[2]
        same_end = [path for path in paths if path.rpartition(".")[2] == last]
        if same_end:
            return f"Did you mean {' or '.join(map(repr, same_end[:3]))}?"
        hint = did_you_mean(name, paths)
        return hint if hint.startswith("Did") else did_you_mean(name, paths[:MOST_LISTED])

    def with_params(self, params: dict[str, Any], masking: bool = False) -> str:
        """Its text with the parameters set. With `masking`, its own secrets are masked."""
        return self._parsed.with_params(params, masking)

    def _found_from_anywhere(self, text: str, at: str) -> str:
        """The whole path of another config that the text names from this one's folder.

        The copy is in the trial's folder, from which the relative path leads nowhere. A path that
        the program can have meant from its working folder stays as it is.
        """
        is_a_base = _NAMES_ITS_BASE.search(at.lower()) is not None
        if not (is_a_base or _NAMES_A_CONFIG.fullmatch(text)) or os.path.isabs(text):
            return text
        beside = os.path.join(self.path.parent, text)
        has_no_suffix = is_a_base and text and os.path.isfile(beside + self.suffix)
        is_there = has_no_suffix or (_NAMES_A_CONFIG.fullmatch(text) and os.path.isfile(beside))
        if not is_there:
            return text
        from_the_program = self._working_folder / text
        if from_the_program.exists() and not (is_a_base and from_the_program.samefile(beside)):
            return text
        return os.path.realpath(beside)


# The file that a program gets as `{config}`: where it is, and who may read it.

PRIVATE, USUAL = 0o600, 0o666


class GivenConfig:
    """A copy of the user's config with the parameters set, or else the parameters alone, as JSON.

    The trial's folder keeps a copy in which secrets are masked. If there are any, the program reads
    a second copy, which only its user can open, and which is removed when the program ends.
    """

    def __init__(self, original: ConfigFile | None, groups: Groups) -> None:
        self._original, self._groups = original, groups
        self._suffix = original.suffix if original else ".json"
        self._mode = _mode_of_a_copy(original.path) if original else USUAL

    def path(self, directory: Path, params: dict[str, Any]) -> Path:
        """Not config.yaml, which programs write there themselves."""
        stem = SECRET_CONFIG if self._holds_a_secret(params) else GIVEN_CONFIG
        return directory / f"{stem}{self._suffix}"

    def write(self, directory: Path, params: dict[str, Any]) -> None:
        shown = self._text(masked(params), masking=True)
        _create(directory / f"{GIVEN_CONFIG}{self._suffix}", shown, self._mode)
        if self._holds_a_secret(params):
            _create(self.path(directory, params), self._text(params, masking=False), PRIVATE)

    def remove(self, directory: Path, stem: str) -> None:
        (directory / f"{stem}{self._suffix}").unlink(missing_ok=True)

    def _holds_a_secret(self, params: dict[str, Any]) -> bool:
        return bool(self._original and self._original.has_secrets) or masked(params) != params

    def _text(self, params: dict[str, Any], masking: bool) -> str:
        if self._original:
            return self._original.with_params(params, masking)
        return json.dumps(nested(params, self._groups), indent=2, default=str) + "\n"


def _mode_of_a_copy(original: Path) -> int:
    """Others may read a copy only if everyone can reach the original, and read it."""
    real = original.resolve()
    is_reachable = all(folder.stat().st_mode & stat.S_IXOTH for folder in real.parents)
    everyone = stat.S_IRGRP | stat.S_IROTH
    return 0o644 if is_reachable and real.stat().st_mode & everyone == everyone else PRIVATE


def _create(path: Path, text: str, mode: int) -> None:
    path.unlink(missing_ok=True)  # an earlier attempt's, which may have another mode
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    with open(descriptor, "w", encoding="utf-8") as file:
        file.write(text)
