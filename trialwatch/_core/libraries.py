"""Tells the user's own code from Python, trialwatch and the installed packages."""

import os
import sys
import sysconfig
from functools import lru_cache

# Asked of the package, so that it does not depend on how deep this file lies.
PACKAGE_FOLDER = sys.modules["trialwatch"].__path__[0]

_INSTALL_FOLDER_NAMES = frozenset({"site-packages", "dist-packages"})
_LIBRARY_FOLDERS = tuple(
    os.path.realpath(folder) + os.sep
    for folder in (PACKAGE_FOLDER, sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"))
)


@lru_cache(maxsize=4096)
def is_library(file: str | os.PathLike[str]) -> bool:
    """Whether a file is part of Python, of trialwatch or of an installed package."""
    if str(file).startswith("<frozen"):
        return True
    path = os.path.realpath(file)
    is_installed = not _INSTALL_FOLDER_NAMES.isdisjoint(path.split(os.sep))
    return is_installed or path.startswith(_LIBRARY_FOLDERS)


def is_users_class(cls: type) -> bool:
    """Whether a class comes from a local module, a script or a notebook."""
    module = sys.modules.get(cls.__module__)
    if module is None or cls.__module__ == "__main__":
        return True
    file = getattr(module, "__file__", None)
    if not file:  # a module that is built into Python
        return False
    return not is_library(file)
