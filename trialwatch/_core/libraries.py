"""Tells the user's own code from the libraries that it uses."""

import os
import sys
import sysconfig
from functools import lru_cache

PACKAGE_FOLDER = sys.modules["trialwatch"].__path__[0]
_FOLDERS = tuple(
    os.path.realpath(folder) + os.sep
    for folder in (PACKAGE_FOLDER, sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"))
)


@lru_cache(maxsize=4096)
def is_library(file: str | os.PathLike[str]) -> bool:
    """Whether a file is part of Python, of trialwatch or of an installed package."""
    if str(file).startswith("<frozen"):
        return True
    path = os.path.realpath(file)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
    return is_installed or path.startswith(_FOLDERS)


def is_users_class(kind: type) -> bool:
    """Whether a class comes from a local module, a script or a notebook."""
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    return kind.__module__ == "__main__" or module is None or bool(file and not is_library(file))
