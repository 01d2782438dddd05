"""The things that hold variables: a frame, an object, a dict, a closure, a module's globals.

Each has slots that can be read and set by their keys, and may lead to further parts.
"""

import inspect
import sys
from contextlib import suppress
from functools import cache, partial
from types import CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from trialwatch._core.libraries import is_library, is_users_class
from trialwatch._run.checkpoint.encoding import is_of_torch
from trialwatch._run.introspection import names_in, read_locals, write_local

# Their objects keep a training's state in plain attributes. Those of other libraries, such as
# loggers, progress bars and trackers, are not looked into.
_OPEN_LIBRARIES = (
    *("argparse", "types", "torch.utils.data", "torchvision", "timm"),
    *("sklearn", "gym", "gymnasium", "omegaconf", "accelerate.data_loader"),
)
_FLAGS = "requires_grad of its parameters"
_STRUCTURE = "children and hooks"


class Holder:
    """With no slots of its own, it only leads to `parts`."""

    def __init__(self, **parts: Any) -> None:
        self.parts = parts

    def slots(self) -> dict[Any, Any]:
        return {}

    def set(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def delete(self, key: Any) -> None:
        """A slot that cannot be emptied keeps its value."""


class Locals(Holder):
    def __init__(self, frame: FrameType) -> None:
        super().__init__(globals=Globals(frame.f_globals, names_in(frame.f_code)))
        self._frame = frame

    def slots(self) -> dict[Any, Any]:
        return read_locals(self._frame)

    def set(self, key: Any, value: Any) -> None:
        write_local(self._frame, key, value)


class Entries(Holder):
    def __init__(self, entries: dict[Any, Any], **parts: Any) -> None:
        super().__init__(**parts)
        self._entries = entries

    def slots(self) -> dict[Any, Any]:
        return dict(self._entries.items())

    def set(self, key: Any, value: Any) -> None:
        self._entries[key] = value

    def delete(self, key: Any) -> None:
        self._entries.pop(key, None)


class Globals(Entries):
    """Those of a module that one function uses, and those that it uses of other local modules."""

    def __init__(
        self, namespace: dict[str, Any], names: frozenset[str], follow: bool = True
    ) -> None:
        self._names = sorted(name for name in names if not name.startswith("__"))
        used = {name: namespace[name] for name in self._names if follow and name in namespace}
        local = {name: value for name, value in used.items() if _is_local_module(value)}
        others = {f"{n} module": Globals(vars(m), names, follow=False) for n, m in local.items()}
        super().__init__(namespace, **others)

    def slots(self) -> dict[Any, Any]:
        return {name: self._entries[name] for name in self._names if name in self._entries}


class Attributes(Holder):
    """Of an object, or of a class."""

    def __init__(self, owner: Any, **parts: Any) -> None:
        super().__init__(**parts)
        self._owner = owner

    def slots(self) -> dict[Any, Any]:
        if isinstance(self._owner, type):
            return {k: v for k, v in vars(self._owner).items() if not _is_machinery(k)}
        state = object.__getstate__(self._owner)  # a pair, where the class has __slots__
        halves: Any = state if isinstance(state, tuple) else [state]
        return {key: value for half in halves if half for key, value in half.items()}

    def set(self, key: Any, value: Any) -> None:
        base = type if isinstance(self._owner, type) else object  # not its own __setattr__
        base.__setattr__(self._owner, key, value)

    def delete(self, key: Any) -> None:
        with suppress(AttributeError):
            delattr(self._owner, key)


class DatasetAttributes(Attributes):
    """A data set's cache fills again by itself, and would put all the data into each checkpoint."""

    def slots(self) -> dict[Any, Any]:
        return {key: value for key, value in super().slots().items() if "cache" not in key.lower()}


class PublicNumbers(Attributes):
    """The counters of an object whose other attributes are its framework's own matter."""

    def slots(self) -> dict[Any, Any]:
        public = {key: value for key, value in super().slots().items() if not key.startswith("_")}
        return {key: value for key, value in public.items() if _is_a_number(value)}

    def delete(self, key: Any) -> None:
        """The attribute is still there, and only is no number any more."""


class ModuleAttributes(Attributes):
    """A torch module's mode, counters, buffers and children, and which parameters are frozen."""

    def __init__(self, module: Any, is_users: bool) -> None:
        parts = {f"parameter {n}": each for n, each in module.named_parameters(recurse=False)}
        super().__init__(module, **parts, **({"class": type(module)} if is_users else {}))
        bases = [base for base in type(module).__mro__[:-1] if not is_users_class(base)]
        is_a_metric = any(base.__module__.startswith("torchmetrics") for base in bases)
        self._has_public_state = is_users or is_a_metric
        # Under a framework's base class, such as LightningModule, private attributes are its own.
        self._has_private_state = is_users and all(b.__module__.startswith("torch.") for b in bases)

    def slots(self) -> dict[Any, Any]:
        module = self._owner
        found = {
            key: value
            for key, value in vars(module).items()
            if key not in _torchs_own_attributes() and self._is_state(key, value)
        }
        flags = "".join(str(int(p.requires_grad)) for p in module.parameters(recurse=False))
        return found | self._registered() | {_FLAGS: flags, _STRUCTURE: self._structure()}

    def set(self, key: Any, value: Any) -> None:
        if key == _STRUCTURE:
            if value != self._structure():
                raise ValueError("a module has gained or lost a child or a hook")
        elif key == _FLAGS:
            for parameter, flag in zip(self._owner.parameters(recurse=False), value, strict=True):
                parameter.requires_grad_(flag == "1")
        elif _is_registered(self._owner, key):
            setattr(self._owner, key, value)
        else:
            super().set(key, value)

    def delete(self, key: Any) -> None:
        """A module that has lost a child or a buffer no longer fits its state_dict."""

    def _is_state(self, key: str, value: Any) -> bool:
        if key.startswith("_"):
            return self._has_private_state
        return self._has_public_state or _is_a_number(value)

    def _structure(self) -> str:
        module = self._owner
        hooks = [len(value) for key, value in vars(module).items() if key.endswith("ward_hooks")]
        own = module.parameters(recurse=False)
        hooks += [len(getattr(parameter, "_backward_hooks", None) or ()) for parameter in own]
        return repr([[name for name, _ in module.named_children()], sum(hooks)])

    def _registered(self) -> dict[str, Any]:
        return dict([*self._owner.named_children(), *self._owner.named_buffers(recurse=False)])


class Cell(Holder):
    def __init__(self, cell: CellType) -> None:
        super().__init__()
        self._cell = cell

    def slots(self) -> dict[Any, Any]:
        with suppress(ValueError):  # it is not set yet
            return {"value": self._cell.cell_contents}
        return {}

    def set(self, key: Any, value: Any) -> None:
        self._cell.cell_contents = value


def holder_of(thing: Any, package: str) -> Holder | None:
    """How to look into something, or None. `package` is the user's, even where it is installed."""
    kind: Any = type(thing)
    if issubclass(kind, Holder):
        return thing  # type: ignore[no-any-return]
    if kind is FunctionType:
        return _of_function(thing, package)
    if kind is MethodType:
        return Holder(function=thing.__func__, owner=thing.__self__)
    if kind is partial:
        return Holder(function=thing.func, arguments=thing.args, keywords=thing.keywords)
    if kind in (staticmethod, classmethod):
        return Holder(function=thing.__func__)
    if issubclass(kind, dict):
        return Entries(thing)
    if issubclass(kind, type):
        return Attributes(thing, bases=thing.__bases__) if is_users(thing, package) else None
    if is_of_torch(thing, "nn.Module"):
        return ModuleAttributes(thing, is_users(kind, package))
    attributes = DatasetAttributes if is_of_torch(thing, "utils.data.Dataset") else Attributes
    if is_users(kind, package):
        return attributes(thing, **{"class": kind})
    return attributes(thing) if _is_of_an_open_library(kind) else None


def is_users(kind: type, package: str) -> bool:
    return is_users_class(kind) or str(kind.__module__).partition(".")[0] == package


@cache
def _is_of_an_open_library(kind: type) -> bool:
    """By any of its bases: Accelerate's loader is one of torch's."""
    prefixes = tuple(f"{name}." for name in _OPEN_LIBRARIES)
    return any(f"{base.__module__}.".startswith(prefixes) for base in kind.__mro__)


def _of_function(function: FunctionType, package: str) -> Holder | None:
    code, top = function.__code__, (function.__module__ or "").partition(".")[0]
    if top == "trialwatch":
        return None
    if top != package and is_library(code.co_filename):
        wrapped = vars(function).get("__wrapped__")  # as by @torch.no_grad()
        return Holder(wrapped=wrapped) if wrapped else None
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    parts = {f"closure {name}": Cell(cell) for name, cell in cells}
    used = Globals(function.__globals__, names_in(code))
    return Entries(vars(function), globals=used, defaults=function.__defaults__, **parts)


def _is_local_module(value: Any) -> bool:
    file = vars(value).get("__file__") if type(value) is ModuleType else None
    return file is not None and not is_library(file)


def _is_machinery(class_attribute: str) -> bool:
    is_dunder = class_attribute.startswith("__") and class_attribute != "__call__"
    return is_dunder or class_attribute == "_abc_impl"


def _is_a_number(value: Any) -> bool:
    return type(value) in (bool, int, float) or is_of_torch(value, "Tensor")


def _is_registered(module: Any, key: str) -> bool:
    """Whether it names a child or a buffer. Only torch knows those, and not Python's own lookup."""
    return inspect.getattr_static(module, key, module) is module and hasattr(module, key)


@cache
def _torchs_own_attributes() -> frozenset[str]:
    return frozenset(vars(sys.modules["torch"].nn.Module())) - {"training"}
