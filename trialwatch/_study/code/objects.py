"""The code of an objective that is given as an object, and of all that it refers to.

A function from a file is that file's matter. One from a notebook has no file, so it gets a digest
of its own, and so do the functions, classes and plain values that it names.
"""

import ast
import dis
import enum
import inspect
import linecache
import os
import re
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from trialwatch._core.libraries import is_library, is_users_class
from trialwatch._core.names import in_snake_case
from trialwatch._study.code.local_files import LocalFiles
from trialwatch._study.code.syntax import Tree, digest_of, last_name, parsed, without_incidentals

# Describes a notebook's value by what would show an edit, and is the same when it is run again.
#
# So data counts by its shape and not by its numbers, which may be drawn anew each time.

MOST_ITEMS = 100  # a longer list is data
MOST_DEPTH = 4
_A_DEVICE = re.compile(r"cpu|mps|cuda(:\d+)?")
_OF_TORCH = ("torch.nn.", "torch.optim.", "torch.utils.data.", "torchvision.transforms.")
# By name, and not all attributes, as a newer torch may add some.
_SETTINGS = (
    *("batch_size", "drop_last", "sampler", "dataset", "tensors", "transform", "transforms"),
    *("p", "size", "mean", "std", "reduction", "label_smoothing", "ignore_index", "margin"),
    *("beta", "delta", "negative_slope", "in_features", "out_features", "out_channels"),
)


def description_of(thing: Any, depth: int = 0) -> Any:
    """Plain data. The entries of a mapping, and the attributes of an object, are left out."""
    kind = type(thing)
    if issubclass(kind, (str, PurePath)):
        return _of_text(str(thing))
    if thing is None or kind in (bool, int, float):
        return thing
    if issubclass(kind, np.generic):
        return thing.item()
    if issubclass(kind, enum.Enum):
        return thing.name
    if kind in (list, tuple, set, frozenset, dict):
        return _of_container(thing, depth)
    if kind is partial:
        return [description_of(thing.func), len(thing.args), sorted(thing.keywords)]
    if issubclass(kind, ModuleType):
        return thing.__name__
    if callable(thing) and isinstance(name := getattr(thing, "__qualname__", None), str):
        return name
    if kind.__name__ in ("Tensor", "ndarray", "DataFrame"):
        return list(thing.shape)
    if kind.__module__.startswith(_OF_TORCH) and depth < MOST_DEPTH:
        return [kind.__name__, _settings_of(thing, depth)]
    return kind.__name__


def _of_text(text: str) -> str:
    """Only the end of an absolute path is the same on every host."""
    if _A_DEVICE.fullmatch(text) or os.path.dirname(text) == tempfile.gettempdir():
        return ""
    return os.path.basename(text) if os.path.isabs(text) else text


def _of_container(items: Any, depth: int) -> Any:
    if len(items) > MOST_ITEMS or depth >= MOST_DEPTH:
        return len(items)
    described = [description_of(item, depth + 1) for item in items]
    if isinstance(items, dict) and depth:  # nothing else looks into a dict within a list
        described += [description_of(value, depth + 1) for value in items.values()]
    return described if isinstance(items, (list, tuple)) else sorted(described, key=repr)


def _settings_of(thing: Any, depth: int) -> dict[str, Any]:
    """Of a layer, a loss, a transform or a loader: its usual settings, and its children's."""
    settings = {
        key: description_of(value, depth + 1)
        for key, value in sorted(vars(thing).items())
        if key in _SETTINGS
    }
    children = thing.children() if hasattr(thing, "children") else ()
    return settings | {"children": [description_of(child, depth + 1) for child in children]}


_ADDING_METHODS = ("append", "extend", "add")
# What a script works out anew on each host or for each launch, and what only steers the search.
_NAME_OF_A_CIRCUMSTANCE = re.compile(
    r"(^|_)(device|workers|threads|cpus|host|hostname|port|pid|(job|run)_(id|name)|t0|start_time|"
    r"timestamp|trials|timeout|(out|output|save|tmp|temp|work|run|ckpt|checkpoint|cache)_?"
    r"(dir|folder|path))$"
)


class Referents:
    def __init__(self, files: LocalFiles, folder: Path) -> None:
        """Each module that is reached is added to `files`."""
        self._files, self._folder = files, folder
        self._seen: dict[int, Any] = {}
        self._digests: dict[str, str] = {}
        self._namespaces: dict[str, Namespace] = {}
        self._attributes: set[str] = set()  # those that the functions read, of any object
        self._results: set[str] = set()  # names that a function writes, such as a list of losses
        self.ranges: list[str] = []

    def digests(self) -> dict[str, str]:
        """By a label, such as "the function train" or "the value of EPOCHS"."""
        while self._namespaces:  # a command line also has options that no training reads
            name, namespace = self._namespaces.popitem()
            read = {key: value for key, value in vars(namespace).items() if key in self._attributes}
            self._add_parts(read, name, depth=0)
        written = {f"the value of {name}" for name in self._results}
        return {
            label: digest
            for label, digest in self._digests.items()
            if label.partition(".")[0] not in written
        }

    def add(self, thing: Any, name: str = "", depth: int = 0) -> None:
        """Follow a function, a class or an object. With a `name`, what that stands for counts."""
        if name and not _NAME_OF_A_CIRCUMSTANCE.search(in_snake_case(name)):
            described = without_incidentals(description_of(thing), name)
            self._note(f"the value of {name}", digest_of(repr(described)))
        if id(thing) not in self._seen and depth <= MOST_DEPTH:
            self._seen[id(thing)] = thing
            self._add_object(thing, name, depth)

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
            self.add(thing.__self__, name and f"{name}.self", depth)
        elif kind is partial:
            self.add(thing.func)
            self._add_parts(dict(enumerate(thing.args)) | thing.keywords, name, depth)
        elif kind in (list, tuple) and len(thing) <= MOST_ITEMS:
            for item in thing:
                self.add(item, depth=depth + 1)
        elif kind is dict and len(thing) <= MOST_ITEMS:
            self._add_parts({key: v for key, v in thing.items() if type(key) is str}, name, depth)
        elif kind is Namespace:
            self._namespaces[name] = thing
        elif is_users_class(kind) or kind is SimpleNamespace:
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
        self._results.update(_names_written_in(code))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not set yet
                self.add(cell.cell_contents, name)
        self._attributes.update(step.argval for step in _steps(code) if "ATTR" in step.opname)
        used = {step.argval for step in _steps(code) if step.opname == "LOAD_GLOBAL"}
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
            self._add_globals(function, used, in_a_file)

    def _add_globals(self, function: FunctionType, used: set[str], in_a_script: bool) -> None:
        """A script's values follow from its text, but for those from its command line."""
        namespace = function.__globals__
        typed = _set_from_the_command_line(namespace) if in_a_script else set()
        for name in sorted(used & namespace.keys()):
            if not in_a_script or name in typed or type(namespace[name]) is Namespace:
                self.add(namespace[name], name)
            elif type(namespace[name]) is FunctionType:
                self.add(namespace[name])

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
        earlier = self._digests.get(label, digest)
        self._digests[label] = digest if earlier == digest else digest_of(earlier + digest)


def _has_a_file(namespace: dict[str, Any]) -> bool:
    file = namespace.get("__file__")
    return bool(file) and str(file).endswith(".py") and os.path.isfile(str(file))


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    """Its instructions, and those of the functions within it."""
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _steps(inner)


def _names_written_in(code: CodeType) -> Iterator[str]:
    """As in `name = …` and `name.append(…)`."""
    for step, following in pairwise(_steps(code)):
        is_added_to = following.argval in _ADDING_METHODS
        is_loaded = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF") or (is_loaded and is_added_to):
            yield step.argval


def _set_from_the_command_line(namespace: dict[str, Any]) -> set[str]:
    """The globals that a script sets as in `EPOCHS = args.epochs`."""
    sources = {"argv", *(name for name, value in namespace.items() if type(value) is Namespace)}
    script = parsed("".join(linecache.getlines(namespace["__file__"])))
    names = set()
    for node in ast.walk(script) if script else ():
        if isinstance(node, ast.Assign) and sources & set(map(last_name, ast.walk(node.value))):
            names |= {last_name(part) for target in node.targets for part in ast.walk(target)}
    return names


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
