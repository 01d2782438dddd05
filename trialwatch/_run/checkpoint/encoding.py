"""Turns a variable's new value into data that `weights_only=True` can load, and back.

A value is a scalar, or a list that starts with its kind. Types come back exactly, and so does
sharing: two variables that held one list hold one list again.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from datetime import datetime, timedelta
from operator import attrgetter
from pathlib import PosixPath
from typing import Any, NoReturn

import numpy as np

from trialwatch._core.secrets import without_secrets
from trialwatch._run.metrics.evaluation import Evaluation
from trialwatch._run.metrics.rows import Row
from trialwatch._run.stateful.snapshot import is_plain_tensor

# Tells a value's kind by its type alone. `isinstance` would touch a `LostOnResuming`.

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})


def is_of_torch(thing: Any, name: str) -> bool:
    """`name` is a class within torch, such as "nn.Module"."""
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(thing), attrgetter(name)(torch))


def is_unchanged(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in SCALARS and old == new)


LOST = ["lost"]
_MAPPINGS: dict[str, Callable[[], Any]] = {
    kind.__name__: kind for kind in (dict, OrderedDict, Counter, Row)
}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, int, float, set)}


class Encoder:
    def __init__(self, known: Mapping[int, str], live_memory: Collection[int]) -> None:
        """`known` gives the path of each object that was there when the loop began, by its id.

        `live_memory` is where the models' tensors are: a view of one goes on changing with it.
        """
        self._known, self._live_memory = known, live_memory
        self._numbers: dict[int, int] = {}

    def encoded(self, value: Any) -> Any:
        kind = type(value)
        if kind is str and without_secrets(value) != value:
            return LOST
        if kind in SCALARS:
            return value
        if id(value) in self._known:
            return ["known", self._known[id(value)]]
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        if kind is tuple:
            return ["tuple", list(map(self.encoded, value))]
        if kind is PosixPath:
            return ["path", str(value)]
        if kind is datetime:
            return ["datetime", value.isoformat()]
        if kind is timedelta:
            return ["timedelta", value.days, value.seconds, value.microseconds]
        if kind is Evaluation:
            return ["evaluation", self.encoded(tuple(vars(value).values()))]
        if issubclass(kind, np.generic) and value.dtype.kind in "biufc":
            return ["number", np.array(value)]
        if is_of_torch(value, "device") or is_of_torch(value, "dtype"):
            return ["as it is", value]
        return self._mutable(value) if self._can_hold(value) else LOST

    def _can_hold(self, value: Any) -> bool:
        kind = type(value)
        if kind is defaultdict:
            return value.default_factory in _FACTORIES.values()
        if kind is np.ndarray:
            return bool(value.dtype.kind in "biufc")
        if is_plain_tensor(value):
            is_a_view = value.untyped_storage().data_ptr() in self._live_memory
            return not is_a_view and not is_of_torch(value, "nn.Parameter")
        return kind in (list, set, deque) or kind in _MAPPINGS.values()

    def _mutable(self, value: Any) -> list[Any]:
        self._numbers[id(value)] = len(self._numbers)
        if is_plain_tensor(value):
            return [
                "tensor",
                value.detach(),
                str(value.device),
                value.is_leaf and value.requires_grad,
            ]
        if type(value) is np.ndarray:
            return ["array", value]
        if isinstance(value, dict):
            pairs = [[self.encoded(key), self.encoded(inner)] for key, inner in value.items()]
            if type(value) is defaultdict:
                return ["defaultdict", pairs, getattr(value.default_factory, "__name__", "")]
            return [type(value).__name__, pairs]
        return [
            type(value).__name__,
            list(map(self.encoded, value)),
            getattr(value, "maxlen", None),
        ]


class Decoder:
    """It must be given the values in the order in which they were encoded."""

    def __init__(self, known: Mapping[str, Any], stand_in: Callable[[str], Any]) -> None:
        self._known, self._stand_in = known, stand_in
        self.lost = 0  # how many values a stand-in has been made for
        self._mutables: list[Any] = []

    def decoded(self, data: Any, name: str) -> Any:
        """`name` is that of the variable, for the message if something of it was lost."""
        match data:
            case ["lost"]:
                self.lost += 1
                return self._stand_in(name)
            case ["known", path]:
                return self._known[path]
            case ["again", number]:
                return self._mutables[number]
            case ["tuple", items]:
                return tuple(self.decoded(item, name) for item in items)
            case ["path", text]:
                return PosixPath(text)
            case ["datetime", text]:
                return datetime.fromisoformat(text)
            case ["timedelta", *parts]:
                return timedelta(*parts)
            case ["evaluation", fields]:
                return Evaluation(*self.decoded(fields, name))
            case ["number", array]:
                return array[()]
            case ["as it is", value]:
                return value
            case ["tensor", tensor, device, requires_grad]:
                return self._noted(tensor.to(device, copy=True).requires_grad_(requires_grad))
            case ["array", array]:
                return self._noted(array.copy())
            case ["defaultdict", pairs, factory]:
                return self._filled(defaultdict(_FACTORIES[factory]), pairs, name)
            case [kind, pairs]:
                return self._filled(_MAPPINGS[kind](), pairs, name)
            case [kind, items, maxlen]:
                made = self._noted({"list": [], "set": set(), "deque": deque(maxlen=maxlen)}[kind])
                refill(made, [self.decoded(item, name) for item in items])
                return made
        return data

    def _noted(self, value: Any) -> Any:
        self._mutables.append(value)
        return value

    def _filled(self, mapping: Any, pairs: list[list[Any]], name: str) -> Any:
        self._noted(mapping)
        for key, inner in pairs:
            key = self.decoded(key, name)
            mapping[key] = self.decoded(inner, name)
        return mapping


def refill(collection: Any, items: list[Any]) -> None:
    """Of a list, a deque or a set."""
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items)


def is_small(value: Any, room: int = 1000) -> bool:
    """Whether it has at most about `room` numbers in it."""
    waiting = [value]
    while waiting and room >= 0:
        item = waiting.pop()
        if is_of_torch(item, "Tensor"):
            room -= item.numel()
        elif type(item) is np.ndarray:
            room -= item.size
        elif issubclass(type(item), (list, tuple, set, deque, dict)):
            room -= len(item)
            waiting += (item.values() if isinstance(item, dict) else item) if room >= 0 else ()
    return room >= 0


# Stands in for a value that a checkpoint could not hold.
#
# Most such values, like the last batch, are replaced before they are used again. Nothing is lost
# then, so the trial starts over only when one is used.


class LostOnResuming:
    """Any use of it calls `used`, which is expected to raise."""

    def __init__(self, used: Callable[[], None]) -> None:
        object.__setattr__(self, "used", used)

    def __getattribute__(self, name: str) -> Any:
        object.__getattribute__(self, "used")()
        return object.__getattribute__(self, name)


def _use(lost: LostOnResuming, *_: Any, **__: Any) -> NoReturn:
    object.__getattribute__(lost, "used")()
    raise TypeError("This value was lost when a trial resumed.")


# Python looks these up on the class, so `__getattribute__` does not see them.
_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow and or xor lshift rshift"
_PROTOCOLS = (
    "bool len iter next reversed contains getitem setitem delitem setattr call enter exit str "
    "format hash eq ne lt le gt ge int float index round neg pos abs invert fspath"
)
for _name in [*_PROTOCOLS.split(), *(side + op for op in _OPERATORS.split() for side in ("", "r"))]:
    setattr(LostOnResuming, f"__{_name}__", _use)
