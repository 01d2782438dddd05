"""Reads and sets the names in a frame, an object, a dict, a closure or a module's globals.

Python binds names to values in each of these, in a different way. A `Namespace` gives them one
interface, by which a checkpoint finds the names that have new values, and a resumed trial binds
them again. `namespace_of` decides which objects are looked into at all.

The names that are made up here, such as "closure count", are stored in checkpoints.
"""

import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from types import CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from trialwatch._core.libraries import is_library, is_users_class
from trialwatch._run.introspection import globals_and_attributes_used, read_locals, write_local
from trialwatch._run.stateful.snapshot import is_torch_instance

# Their objects keep a training's state in plain attributes. Those of other libraries, such as
# loggers, progress bars and trackers, are not looked into.
_LIBRARIES_TO_LOOK_INTO = (
    "argparse",
    "types",
    "torch.utils.data",
    "torchvision",
    "timm",
    "sklearn",
    "gym",
    "gymnasium",
    "omegaconf",
    "accelerate.data_loader",
)

# Two facts about a torch module that are saved as if they were its attributes.
_REQUIRES_GRAD = "requires_grad of its parameters"
_STRUCTURE = "children and hooks"


class Namespace:
    """Names that are bound to values. This base class has none, and only leads to `references`.

    `references` are further objects to look into, which cannot be replaced: a method's function, or
    an object's class. Each has a label for its path.
    """

    def __init__(self, references: Mapping[str, Any] | None = None) -> None:
        self.references = references or {}

    def bindings(self) -> dict[Any, Any]:
        """Return a new dict with each name's present value."""
        return {}

    def bind(self, name: Any, value: Any) -> None:
        raise NotImplementedError

    def unbind(self, name: Any) -> None:
        """Remove a name. Where that cannot be done, the name keeps its value."""


class Locals(Namespace):
    """The variables of a running function. They lead to the globals that it uses."""

    def __init__(self, frame: FrameType) -> None:
        used = globals_and_attributes_used(frame.f_code)
        super().__init__({"globals": Globals(frame.f_globals, used)})
        self._frame = frame

    def bindings(self) -> dict[Any, Any]:
        return read_locals(self._frame)

    def bind(self, name: Any, value: Any) -> None:
        write_local(self._frame, name, value)


class DictEntries(Namespace):
    """The entries of a dict, whose keys serve as the names."""

    def __init__(
        self, entries: dict[Any, Any], references: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(references)
        self._entries = entries

    def bindings(self) -> dict[Any, Any]:
        return dict(self._entries.items())

    def bind(self, name: Any, value: Any) -> None:
        self._entries[name] = value

    def unbind(self, name: Any) -> None:
        self._entries.pop(name, None)


class Globals(DictEntries):
    """Those of a Python module's globals that one function uses.

    They lead to what the function uses of the user's other modules, as in `utils.count += 1`.
    """

    def __init__(
        self, module_globals: dict[str, Any], used: frozenset[str], follow_imports: bool = True
    ) -> None:
        self._names = sorted(name for name in used if not name.startswith("__"))
        imported = {}
        if follow_imports:
            for name in self._names:
                value: Any = module_globals.get(name)
                if _is_users_python_module(value):
                    imported[f"{name} module"] = Globals(vars(value), used, follow_imports=False)
        super().__init__(module_globals, imported)

    def bindings(self) -> dict[Any, Any]:
        return {name: self._entries[name] for name in self._names if name in self._entries}


class ClosureCell(Namespace):
    """One variable of a closure."""

    def __init__(self, cell: CellType) -> None:
        super().__init__()
        self._cell = cell

    def bindings(self) -> dict[Any, Any]:
        try:
            return {"value": self._cell.cell_contents}
        except ValueError:  # the variable is not set yet
            return {}

    def bind(self, name: Any, value: Any) -> None:
        self._cell.cell_contents = value


class Attributes(Namespace):
    """The attributes of an object, whether they are in its `__dict__` or its `__slots__`."""

    def __init__(self, owner: Any, references: Mapping[str, Any] | None = None) -> None:
        super().__init__(references)
        self._owner = owner

    def bindings(self) -> dict[Any, Any]:
        state: Any = object.__getstate__(self._owner)
        if not isinstance(state, tuple):
            return dict(state or {})
        in_dict, in_slots = state
        return {**(in_dict or {}), **(in_slots or {})}

    def bind(self, name: Any, value: Any) -> None:
        object.__setattr__(self._owner, name, value)  # its own __setattr__ may refuse, or do more

    def unbind(self, name: Any) -> None:
        with suppress(AttributeError):
            delattr(self._owner, name)


class ClassAttributes(Attributes):
    """The attributes of one of the user's classes, but for those that Python keeps there."""

    def bindings(self) -> dict[Any, Any]:
        attributes = vars(self._owner)
        return {name: value for name, value in attributes.items() if not _is_pythons_own(name)}

    def bind(self, name: Any, value: Any) -> None:
        type.__setattr__(self._owner, name, value)


class DatasetAttributes(Attributes):
    """The attributes of a data set, but for its cache.

    A cache fills again by itself, and would put all the data into each checkpoint.
    """

    def bindings(self) -> dict[Any, Any]:
        attributes = super().bindings()
        return {name: value for name, value in attributes.items() if "cache" not in name.lower()}


class PublicNumbers(Attributes):
    """The public numbers and tensors of an object whose other attributes a framework manages."""

    def bindings(self) -> dict[Any, Any]:
        return {
            name: value
            for name, value in super().bindings().items()
            if not name.startswith("_") and _is_number_or_tensor(value)
        }

    def unbind(self, name: Any) -> None:
        """Do nothing. The attribute is still there, and only is no number any more."""


class TorchModuleAttributes(Attributes):
    """A torch module's mode, counters, buffers and children, and which parameters are frozen."""

    def __init__(self, module: Any, is_users: bool) -> None:
        references = {
            f"parameter {name}": parameter
            for name, parameter in module.named_parameters(recurse=False)
        }
        if is_users:
            references["class"] = type(module)
        super().__init__(module, references)

        bases = type(module).__mro__[:-1]  # without `object`
        libraries = [base.__module__ for base in bases if not is_users_class(base)]
        is_a_metric = any(library.startswith("torchmetrics") for library in libraries)
        self._saves_all_public = is_users or is_a_metric
        # Under a framework's base class, such as LightningModule, private attributes are its own.
        has_no_framework = all(library.startswith("torch.") for library in libraries)
        self._saves_private = is_users and has_no_framework

    def bindings(self) -> dict[Any, Any]:
        module = self._owner
        bindings = {
            name: value for name, value in vars(module).items() if self._is_state(name, value)
        }
        bindings.update(module.named_children())
        bindings.update(module.named_buffers(recurse=False))
        parameters = module.parameters(recurse=False)
        bindings[_REQUIRES_GRAD] = "".join("1" if p.requires_grad else "0" for p in parameters)
        bindings[_STRUCTURE] = self._structure()
        return bindings

    def bind(self, name: Any, value: Any) -> None:
        module = self._owner
        if name == _STRUCTURE:  # it cannot be restored, but only checked
            if value != self._structure():
                raise ValueError("a module has gained or lost a child or a hook")
        elif name == _REQUIRES_GRAD:
            for parameter, flag in zip(module.parameters(recurse=False), value, strict=True):
                parameter.requires_grad_(flag == "1")
        elif _is_child_or_buffer(module, name):
            setattr(module, name, value)
        else:
            super().bind(name, value)

    def unbind(self, name: Any) -> None:
        """Do nothing. A module that has lost a child or a buffer no longer fits its state_dict."""

    def _is_state(self, name: str, value: Any) -> bool:
        if name in _attributes_of_every_module():
            return False
        if name.startswith("_"):
            return self._saves_private
        return self._saves_all_public or _is_number_or_tensor(value)

    def _structure(self) -> str:
        """The children's names and the number of forward and backward hooks, as text to compare."""
        module = self._owner
        children = [name for name, _ in module.named_children()]
        n_hooks = 0
        for name, hooks in vars(module).items():
            if name.endswith("ward_hooks"):
                n_hooks += len(hooks)
        for parameter in module.parameters(recurse=False):
            n_hooks += len(getattr(parameter, "_backward_hooks", None) or ())
        return repr([children, n_hooks])


def namespace_of(thing: Any, package: str) -> Namespace | None:
    """Return the way to look into an object, or None if it is not to be looked into.

    `package` counts as the user's own code, even where it is installed.
    """
    cls: Any = type(thing)
    if issubclass(cls, Namespace):
        return thing  # type: ignore[no-any-return]
    if cls is FunctionType:
        return _namespace_of_function(thing, package)
    if cls is MethodType:
        return Namespace({"function": thing.__func__, "owner": thing.__self__})
    if cls is partial:
        parts = {"function": thing.func, "arguments": thing.args, "keywords": thing.keywords}
        return Namespace(parts)
    if cls in (staticmethod, classmethod):
        return Namespace({"function": thing.__func__})
    if issubclass(cls, dict):
        return DictEntries(thing)
    if issubclass(cls, type):
        is_users = is_users_own(thing, package)
        return ClassAttributes(thing, {"bases": thing.__bases__}) if is_users else None
    return _namespace_of_instance(thing, is_users_own(cls, package))


def _namespace_of_instance(thing: Any, is_users: bool) -> Namespace | None:
    if is_torch_instance(thing, "nn.Module"):
        return TorchModuleAttributes(thing, is_users)
    cls: Any = type(thing)
    if not is_users and not _is_of_a_library_to_look_into(cls):
        return None
    references = {"class": cls} if is_users else {}
    if is_torch_instance(thing, "utils.data.Dataset"):
        return DatasetAttributes(thing, references)
    return Attributes(thing, references)


def _namespace_of_function(function: FunctionType, package: str) -> Namespace | None:
    """A function of the user's has attributes, and leads to its globals, defaults and closure."""
    code = function.__code__
    its_package = (function.__module__ or "").partition(".")[0]
    if its_package == "trialwatch":
        return None
    if its_package != package and is_library(code.co_filename):
        wrapped = vars(function).get("__wrapped__")  # the user's, as under @torch.no_grad()
        return Namespace({"wrapped": wrapped}) if wrapped else None

    references: dict[str, Any] = {
        "globals": Globals(function.__globals__, globals_and_attributes_used(code)),
        "defaults": function.__defaults__,
    }
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        references[f"closure {name}"] = ClosureCell(cell)
    return DictEntries(vars(function), references)


def is_users_own(cls: type, package: str) -> bool:
    """Whether a class is from the user's local files, or from their installed `package`."""
    return is_users_class(cls) or str(cls.__module__).partition(".")[0] == package


@cache
def _is_of_a_library_to_look_into(cls: type) -> bool:
    """Whether a class or any of its bases is from one of `_LIBRARIES_TO_LOOK_INTO`."""
    prefixes = tuple(f"{library}." for library in _LIBRARIES_TO_LOOK_INTO)
    return any(f"{base.__module__}.".startswith(prefixes) for base in cls.__mro__)


def _is_users_python_module(value: Any) -> bool:
    if type(value) is not ModuleType:
        return False
    file = vars(value).get("__file__")
    return file is not None and not is_library(file)


def _is_pythons_own(class_attribute: str) -> bool:
    is_dunder = class_attribute.startswith("__") and class_attribute != "__call__"
    return is_dunder or class_attribute == "_abc_impl"


def _is_number_or_tensor(value: Any) -> bool:
    return type(value) in (bool, int, float) or is_torch_instance(value, "Tensor")


def _is_child_or_buffer(module: Any, name: str) -> bool:
    """Whether a name is registered with torch, so that only `Module.__getattr__` finds it."""
    missing = object()
    return inspect.getattr_static(module, name, missing) is missing and hasattr(module, name)


@cache
def _attributes_of_every_module() -> frozenset[str]:
    """torch's own bookkeeping. `training` is left out, because it is the module's mode."""
    bare_module = sys.modules["torch"].nn.Module()
    return frozenset(vars(bare_module)) - {"training"}
