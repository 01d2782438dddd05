"""The code of an objective that is given as an object, and of all that it refers to.

A function from a file is that file's matter. One from a notebook has no file, so it gets a digest
of its own, and so do the functions, classes and plain values that it names.
"""

import ast
import dis
import inspect
import linecache
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from trialwatch._code.incidental import without_incidentals
from trialwatch._code.local_files import LocalFiles
from trialwatch._code.syntax import Tree, digest_of, parsed
from trialwatch._libraries import is_library, is_users_class
from trialwatch._secrets.names import in_snake_case

MOST_ITEMS = 100  # a longer list is data, which may be drawn anew each time
MOST_DEPTH = 4
_ADDING_METHODS = ("append", "extend", "add", "update", "setdefault")
# What a script works out anew on each host, or for each launch.
_NAME_OF_A_PLACE = re.compile(r"(^|_)(device|workers|threads|cpus|host|port|pid|job|trials)(_|$)")
_A_PLACE = re.compile(r"/.*|cpu|mps|cuda(:\d+)?")


class Referents:
    def __init__(self, files: LocalFiles, folder: Path) -> None:
        """Each module that is reached is added to `files`."""
        self._files, self._folder = files, folder
        self._seen: dict[int, Any] = {}
        self.digests: dict[str, str] = {}  # by a label, such as "the function train"
        self.ranges: list[str] = []

    def add(self, thing: Any, name: str = "", depth: int = 0) -> None:
        """Follow a function, a class or an object. A plain value counts if it has a `name`."""
        if name and _is_plain(thing):
            self._add_value(thing, name)
        elif id(thing) not in self._seen and depth <= MOST_DEPTH:
            self._seen[id(thing)] = thing
            self._add_object(thing, name, depth)

    def _add_value(self, value: Any, name: str) -> None:
        is_a_place = isinstance(value, str) and _A_PLACE.fullmatch(value)
        if not is_a_place and not _NAME_OF_A_PLACE.search(in_snake_case(name)):
            self._note(f"the value of {name}", digest_of(repr(without_incidentals(value, name))))

    def _add_object(self, thing: Any, name: str, depth: int) -> None:
        kind = type(thing)
        if issubclass(kind, ModuleType):
            self._add_module(thing)
        elif kind is FunctionType:
            self._add_function(thing)
        elif issubclass(kind, type):
            self._add_class(thing)
        elif kind is MethodType:
            self.add(thing.__func__)
            self.add(thing.__self__, name, depth)
        elif kind is partial:
            self.add(thing.func)
            self._add_parts(dict(enumerate(thing.args)) | thing.keywords, "argument", depth)
        elif kind in (list, tuple) and len(thing) <= MOST_ITEMS:
            self._add_parts(dict(enumerate(thing)), "", depth)
        elif kind is dict:
            self._add_parts(thing, name, depth)
        elif is_users_class(kind) or kind.__name__ in ("Namespace", "SimpleNamespace"):
            self.add(kind)
            self._add_parts(getattr(thing, "__dict__", {}), name, depth)
        elif callable(thing):  # such as what `watch` or `functools.cache` returns
            self.add(inspect.getattr_static(thing, "__wrapped__", None))

    def _add_parts(self, parts: dict[Any, Any], name: str, depth: int) -> None:
        for key, part in list(parts.items())[:MOST_ITEMS]:
            self.add(part, name and f"{name}.{key}", depth + 1)

    def _add_module(self, module: ModuleType) -> None:
        file = vars(module).get("__file__")
        if not file or is_library(file):
            return
        if module.__name__ == "__main__" or self._files.add_module(module.__name__) is None:
            self._files.add_python(Path(file).resolve(), is_script=module.__name__ == "__main__")

    def _add_function(self, function: FunctionType) -> None:
        self.add(vars(function).get("__wrapped__"))
        code = function.__code__
        if is_library(code.co_filename):
            return
        results = set(_names_written_in(code))  # such as a list of losses, which is no setting
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not set yet
                self.add(cell.cell_contents, "" if name in results else name)
        used = set(_names_in(code)) - results
        in_a_file = _has_a_file(function.__globals__)
        if in_a_file:
            module = sys.modules.get(function.__globals__.get("__name__", ""))
            if module is not None and vars(module) is function.__globals__:
                self._add_module(module)
            else:  # it was run by its path
                self._files.add_python(Path(code.co_filename).resolve(), is_script=True)
        else:
            self._add_definition(function)
        if not in_a_file or function.__module__ == "__main__":
            self._add_globals(function, used, by_value=not in_a_file)

    def _add_globals(self, function: FunctionType, used: set[str], by_value: bool) -> None:
        """A script's values follow from its text, but for those from its command line."""
        for name in sorted(used & function.__globals__.keys()):
            value = function.__globals__[name]
            if type(value) is Namespace:
                self._add_parts({k: v for k, v in vars(value).items() if k in used}, name, 0)
            elif by_value or type(value) is FunctionType:
                self.add(value, name)

    def _add_definition(self, function: FunctionType) -> None:
        label, code = f"the function {function.__qualname__}", function.__code__
        if (node := _definition_of(code)) is None:
            self._note(label, _digest_of_bytecode(code))
        else:
            tree = Tree(node)
            self._note(label, tree.digest)
            self.ranges += filter(None, [tree.ranges])
            for inner in ast.walk(tree.root):
                self._files.follow_import(inner, self._folder, self._folder)
        names = code.co_varnames[: code.co_argcount][::-1]
        defaults = dict(zip(names, (function.__defaults__ or ())[::-1], strict=False))
        self._add_parts(defaults | (function.__kwdefaults__ or {}), function.__name__, 0)

    def _add_class(self, kind: type) -> None:
        if not is_users_class(kind):
            return
        module = sys.modules.get(kind.__module__)
        if module is not None and _has_a_file(vars(module)):
            return self._add_module(module)
        bases = ", ".join(base.__qualname__ for base in kind.__bases__)
        self._note(f"the class {kind.__qualname__}", digest_of(bases))
        for base in kind.__bases__:
            self.add(base)
        for name, member in sorted(vars(kind).items()):
            # For a staticmethod, a classmethod and a property.
            member = getattr(member, "__func__", None) or getattr(member, "fget", member)
            if type(member) is FunctionType or not name.startswith("_"):
                self.add(member, f"{kind.__name__}.{name}")
        methods = sorted(name for name, member in vars(kind).items() if callable(member))
        self._note(f"the class {kind.__qualname__}", digest_of(repr(methods)))

    def _note(self, label: str, digest: str) -> None:
        """Two things may have one label, as all lambdas do."""
        earlier = self.digests.get(label, digest)
        self.digests[label] = digest if earlier == digest else digest_of(earlier + digest)


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) in (list, tuple) and len(value) <= MOST_ITEMS and depth < MOST_DEPTH:
        return all(_is_plain(item, depth + 1) for item in value)
    return value is None or type(value) in (bool, int, float, str)


def _has_a_file(namespace: dict[str, Any]) -> bool:
    file = namespace.get("__file__")
    return bool(file) and str(file).endswith(".py") and os.path.isfile(str(file))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _names_written_in(code: CodeType) -> Iterator[str]:
    """As in `name = …`, `name.append(…)` and `name[key] = …`."""
    steps = list(dis.get_instructions(code))
    for step, second, third in zip(steps, steps[1:], steps[2:], strict=False):
        is_changed = second.argval in _ADDING_METHODS or third.opname == "STORE_SUBSCR"
        is_loaded = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF") or (is_loaded and is_changed):
            yield step.argval
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_written_in(inner)


def _definition_of(code: CodeType) -> ast.AST | None:
    """A function's tree, from the text that the notebook keeps of its cell."""
    cell = parsed("".join(linecache.getlines(code.co_filename)))
    for node in ast.walk(cell) if cell else ():
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
            lines = [part.lineno for part in (node, *getattr(node, "decorator_list", ()))]
            if getattr(node, "name", "<lambda>") == code.co_name and code.co_firstlineno in lines:
                return node
    return None


def _digest_of_bytecode(code: CodeType) -> str:
    """For a function whose text is gone, as after `python -c`."""
    constants = [
        _digest_of_bytecode(constant) if inspect.iscode(constant) else _in_order(constant)
        for constant in code.co_consts
    ]
    return digest_of(repr([code.co_code, code.co_names, constants]))


def _in_order(constant: Any) -> Any:
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
