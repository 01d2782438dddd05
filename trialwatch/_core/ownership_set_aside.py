"""Moves files that must make way into a numbered folder, where only `clean` deletes them."""

import os
import shutil
from itertools import count
from pathlib import Path

SET_ASIDE = "set-aside"


class SetAside:
    """The files of one occasion go into one folder: `<root>/1`, and the next time `<root>/2`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.folder: Path | None = None  # made when the first file is moved

    def move(self, path: Path) -> None:
        if os.path.lexists(path):
            self.folder = self.folder or self._new_folder()
            shutil.move(path, self.folder / path.name)

    def _new_folder(self) -> Path:
        self._root.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            try:
                (self._root / str(number)).mkdir()
                break
            except FileExistsError:
                continue
        return self._root / str(number)


def root_for_trial(directory: Path) -> Path:
    """Outside the trial's folder, so that a script which looks for a checkpoint finds none."""
    return directory.parent.parent / SET_ASIDE / directory.name
