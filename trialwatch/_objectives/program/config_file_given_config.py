"""The file that a program gets as `{config}`: where it is, and who may read it."""

import json
import os
import stat
from pathlib import Path
from typing import Any

from trialwatch._core.files import GIVEN_CONFIG, SECRET_CONFIG
from trialwatch._core.masking import masked
from trialwatch._core.names_groups import Groups, nested
from trialwatch._objectives.program.config_file import ConfigFile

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
