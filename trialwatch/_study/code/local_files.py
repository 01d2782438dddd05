"""Gathers the local files that a training uses, by following imports and names from its first.

files = LocalFiles(study_folder, import_folders, words=[])
files.add_python(Path("train.py"), is_script=True)
files.gathered()  # train.py, and the data.py that it imports
"""

import ast
import importlib.util
import os
import re
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from trialwatch._core.libraries import is_library
from trialwatch._study.code.source_file import YAML_SUFFIXES, Content, SourceFile, content_of
from trialwatch._study.code.syntax import digest_of, last_name

# Finds the files of a local module by its name, as an import would, but without importing it.


def root_of(top: str, folders: Sequence[Path], unsure: Sequence[Path] = ()) -> Path | None:
    """The folder from which a top-level module is imported, or None if it is not a local one.

    `folders` come before the installed packages, and the `unsure` ones after them. As in Python, a
    folder with no `__init__.py` loses to an installed package: it may be the logs in `wandb/`.
    """
    if not top.isidentifier() or top == "trialwatch":
        return None
    for folder in folders:
        if _file_of(folder / top):
            return folder
    spec = None
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(top)
    if spec is not None and spec.origin is not None:
        file = Path(spec.origin)
        if not spec.has_location or is_library(file):
            return None
        return file.parents[1] if file.stem == "__init__" else file.parent
    places = [Path(place).parent for place in (spec and spec.submodule_search_locations) or ()]
    for folder in [*folders, *unsure, *places]:
        if not is_library(folder / top) and (_file_of(folder / top) or os.path.isdir(folder / top)):
            return folder
    return None


def files_of(module: str, root: Path) -> list[Path]:
    """The files that importing `a.b.c` runs. Its last parts may be names within a module."""
    parts = module.split(".")
    places = (root.joinpath(*parts[: depth + 1]) for depth in range(len(parts)))
    return [file for place in places if (file := _file_of(place))]


def _file_of(place: Path) -> Path | None:
    candidates = (place / "__init__.py", place.parent / f"{place.name}.py")
    return next((file for file in candidates if os.path.isfile(file)), None)


MOST_FOLDERS = 16  # in which a script with `cd` may be by now
_SCRIPTS = (".sh", ".bash", ".r", ".jl", ".pl", ".rb", ".js")
_CONFIGS = (*YAML_SUFFIXES, ".toml", ".gin", ".cfg", ".ini", ".conf")
_MEANS_A_CONFIG = re.compile(
    r"conf|cfg|param|setting|args|deepspeed|^[\W_]*(base|extend|inherit|include|parent)s?_* ",
    re.IGNORECASE,
)
_MEANS_AN_OUTPUT = re.compile(
    r"(?<![a-z])(o|out|outputs?|save|dump|logs?|results?|write|export|metrics|report)(?![a-z])",
    re.IGNORECASE,
)
_UP_TO_A_VARIABLE = re.compile(r"""^.*(\$\w+|\$\{\w+\}|\))["']?/""")  # $HERE/train.py
_RUNS_A_MODULE = re.compile(r"-[uOBEsI]*m|--module")
_DOTTED_NAME = re.compile(r"[A-Za-z_]\w*([.:][A-Za-z_]\w*)+")
_IMPORTS_BY_NAME = {"import_module", "__import__"}
_RUNS_FILES = {"exec", "run_path", "spec_from_file_location", "subprocess", "system", "fromfile"}
_HYDRA_FOLDERS = ("conf", "config", "configs")


class _Waiting(NamedTuple):
    path: Path
    root: Path  # its name is relative to this
    is_script: bool


class LocalFiles:
    def __init__(self, folder: Path, import_folders: Sequence[Path], words: Iterable[str]) -> None:
        """`words` are the texts among the parameters. They may name a module or a Hydra config."""
        self._folder = folder
        self._import_folders = list(import_folders)
        self._unsure_folders: list[Path] = []  # those that some module may add to sys.path
        self._words = set(words)
        self._config_words: set[str] = set()  # the parts of those in commands and configs
        self._hydra_configs: dict[Path, Path] = {}  # each with the folder of all of them
        self._roots: dict[str, Path] = {}
        self._waiting: deque[_Waiting] = deque()
        self._files: dict[Path, SourceFile] = {}
        self._names: set[str] = set()
        self.ranges: list[str] = []  # digests of what the files give to suggest_*

    def add_python(self, path: Path, is_script: bool) -> None:
        """A file that is named by its path. The modules beside it can be imported."""
        if path.parent not in self._import_folders:
            self._import_folders.insert(0, path.parent)
        is_inside = is_script and path.is_relative_to(self._folder)
        self._waiting.append(_Waiting(path, self._folder if is_inside else path.parent, is_script))

    def add_config(self, path: Path) -> None:
        self._waiting.append(_Waiting(path, self._folder, is_script=True))

    def add_module(self, name: str, is_script: bool = False) -> Path | None:
        """A module and the packages that it is in, if it is local. Return its own file."""
        top = name.partition(".")[0]
        root = self._roots.get(top) or root_of(top, self._import_folders, self._unsure_folders)
        if root is None:
            return None
        self._roots[top] = root
        files = files_of(f"{name}.__main__" if is_script else name, root)
        self._waiting += (_Waiting(file, root, is_script and file == files[-1]) for file in files)
        return files[-1] if files else None

    def add_named_in(self, words: Sequence[str], *folders: Path) -> None:
        """The scripts, modules and configs that a command line, a script or a config names."""
        places = [self._folder, *folders]
        written = {after for word, after in pairwise(words) if word in (">", ">>", "tee")}
        for before, word in pairwise(["", *words]):
            option, _, value = word.rpartition("=")
            if not option and before.startswith("-") and "=" not in before:
                option = before
            value = _UP_TO_A_VARIABLE.sub("", value)
            self._words.add(value)
            self._config_words.update(re.split(r"[=/@ +~]|\.ya?ml", f"{option}={value}"))
            if before == "cd":
                places = [*(place / value for place in places), *places][:MOST_FOLDERS]
            elif option == "PYTHONPATH":
                entries = word.partition("=")[2].split(":")
                ends = [_UP_TO_A_VARIABLE.sub("", entry) for entry in entries]
                self._import_folders += (place / end for place in places for end in ends)
            elif _RUNS_A_MODULE.fullmatch(option):
                self._unsure_folders += places
                self.add_module(value, is_script=True)
            elif value.endswith(".py") or not (word in written or _MEANS_AN_OUTPUT.search(option)):
                self._add_by_name(value, option, places)

    def gathered(self) -> list[SourceFile]:
        """Follow all that was added, and return each file once."""
        while self._waiting:
            self._read(self._waiting.popleft())
            if not self._waiting:
                self._add_hydra_configs()
        return list(self._files.values())

    def _add_by_name(self, text: str, option: str, folders: Sequence[Path]) -> None:
        suffix = os.path.splitext(text)[1].lower()
        # JSON is often data, or what the program writes.
        is_json_config = suffix == ".json" and _MEANS_A_CONFIG.search(f"{option} {text}")
        is_code = suffix in (".py", *_SCRIPTS, *_CONFIGS) or is_json_config
        paths = [Path(os.path.abspath(folder / text)) for folder in folders] if is_code else []
        path = next(filter(os.path.isfile, paths), None)
        if path is not None and suffix == ".py":
            self.add_python(path, is_script=True)
        elif path is not None:
            self.add_config(path)
        elif _DOTTED_NAME.fullmatch(text):  # such as Hydra's `_target_: models.Net`
            self.add_module(text.replace(":", "."))

    def _read(self, file: _Waiting) -> None:
        path = file.path
        if path in self._files or is_library(path) or not os.path.isfile(path):
            return
        raw = path.read_bytes()
        content = content_of(path, raw, file.is_script)
        name = os.path.relpath(path, file.root)
        if name in self._names:
            name = os.path.join(".", os.path.relpath(path, self._folder))
        self._names.add(name)
        self._files[path] = SourceFile(path, name, file.is_script, digest_of(raw), content.digest)
        self.ranges += filter(None, [content.ranges])
        self.add_named_in(content.words, path.parent)
        self._follow_python(file, content)

    def _follow_python(self, file: _Waiting, content: Content) -> None:
        nodes = list(ast.walk(content.tree)) if content.tree else []
        names = {last_name(node) for node in nodes if isinstance(node, (ast.Name, ast.Attribute))}
        texts = [last_name(node) for node in nodes if isinstance(node, ast.Constant)]
        texts = [text for text in texts if 0 < len(text) < 200 and text.isprintable()]
        if {"sys", "path"} <= names and names & {"insert", "append", "extend"}:
            self._guess_import_folders(file.path, texts)
        for node in nodes:
            self.follow_import(node, file.path.parent, file.root)
            if isinstance(node, ast.Call) and last_name(node.func) in _IMPORTS_BY_NAME:
                self._follow_import_by_name(node, file, texts)
        if names & _RUNS_FILES:
            words = [word for text in texts for word in text.split() if word.endswith(".py")]
            self.add_named_in(words, file.path.parent)
        if "hydra" in names:
            self._note_hydra_configs(file.path, nodes, texts)

    def follow_import(self, node: ast.AST, package: Path, root: Path) -> None:
        """Add what a statement imports. A relative import starts from the folder `package`."""
        if isinstance(node, ast.Import):
            for alias in node.names:
                self.add_module(alias.name)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if node.module else alias.name
                if node.level:
                    self._add_relative(name, Path(package, *[".."] * (node.level - 1)), root)
                else:
                    self.add_module(name)

    def _add_relative(self, name: str, package: Path, root: Path) -> None:
        files = files_of(name, Path(os.path.normpath(package)))
        self._waiting += (_Waiting(file, root, is_script=False) for file in files)

    def _follow_import_by_name(self, call: ast.Call, file: _Waiting, texts: list[str]) -> None:
        """`import_module(f"models.{name}")` may import any module of that package.

        Of those, only the ones that a parameter names count, if it names any.
        """
        argument = call.args[0] if call.args else None
        if isinstance(argument, ast.Constant) and not last_name(argument).startswith("."):
            self.add_module(last_name(argument))
            return
        constants = [n for n in ast.walk(call) if isinstance(n, ast.Constant) and last_name(n)]
        start = last_name(constants[0]).rpartition(".")[0] if constants else ""
        root, package = file.root, file.path.parent
        if start.strip("."):
            self.add_module(start)
            root = self._roots.get(start.partition(".")[0], root)
            package = root.joinpath(*start.split("."))
        elif not (package / "__init__.py").exists():  # in no package, so any text may be the name
            for name in sorted({*self._words, *texts}):
                self.add_module(name)
            return
        members = sorted([*package.glob("*.py"), *package.glob("*/__init__.py")])
        named = [member for member in members if _module_name(member) in self._words]
        self._waiting += (_Waiting(member, root, is_script=False) for member in named or members)

    def _guess_import_folders(self, path: Path, texts: list[str]) -> None:
        """A module that changes sys.path adds a folder near it, or one that it names."""
        for start in [*list(path.parents)[:3], self._folder]:
            for text in [".", *texts]:
                folder = Path(os.path.normpath(start / text))
                if folder not in self._unsure_folders and os.path.isdir(folder):
                    self._unsure_folders.append(folder)

    def _note_hydra_configs(self, path: Path, nodes: list[ast.AST], texts: list[str]) -> None:
        given = [n for n in nodes if isinstance(n, ast.keyword) and n.arg == "config_path"]
        written = [last_name(n.value) for n in given if isinstance(n.value, ast.Constant)]
        self._words.update(texts)
        for name in filter(None, written or _HYDRA_FOLDERS):
            top = Path(os.path.normpath(path.parent / name))
            for inside, folders, files in os.walk(top):
                folders[:] = sorted(f for f in folders if not f.startswith("."))  # .hydra is output
                configs = [Path(inside, f) for f in sorted(files) if f.endswith(YAML_SUFFIXES)]
                self._hydra_configs |= dict.fromkeys(configs, top)

    def _add_hydra_configs(self) -> None:
        """Hydra reads a config only if it is named. One in a group needs the group named too."""
        named = {Path(word).stem for word in self._words} if self._hydra_configs else set()
        for path, top in list(self._hydra_configs.items()):
            parts = path.relative_to(top).with_suffix("").parts
            if path.stem in named if len(parts) == 1 else self._config_words.issuperset(parts):
                del self._hydra_configs[path]
                self.add_config(path)


def _module_name(file: Path) -> str:
    return file.parent.name if file.stem == "__init__" else file.stem
