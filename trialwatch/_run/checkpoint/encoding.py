"""Turns a variable's new value into data that `torch.load(weights_only=True)` accepts, and back.

A scalar stays as it is. Any other value becomes a list that starts with a tag:

    (1, "a")                    ["tuple", [1, "a"]]
    {"a": 1}                    ["dict", [["a", 1]]]
    an object of the graph      ["known", "train.model"]
    the first list, once more   ["again", 0]
    a new optimizer             ["lost"]

Types come back exactly, and so does sharing: two variables that held one list hold one list again.
A lost value comes back as a `LostOnResuming`. The tags are stored in checkpoints.

Code that may meet a `LostOnResuming` must go by `type(value)`, since even `isinstance` uses it.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from datetime import datetime, timedelta
from pathlib import PosixPath
from typing import Any, NoReturn

import numpy as np

from trialwatch._core.secrets import without_secrets
from trialwatch._run.metrics.evaluation import Evaluation
from trialwatch._run.metrics.rows import Row
from trialwatch._run.stateful.objects import refill
from trialwatch._run.stateful.snapshot import (
    NUMERIC_DTYPE_KINDS,
    SCALAR_TYPES,
    is_plain_tensor,
    is_torch_instance,
)

LOST = ["lost"]

_MAPPINGS: dict[str, type] = {
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": Counter,
    "Row": Row,
}
_TAGS_OF_MAPPINGS = {cls: tag for tag, cls in _MAPPINGS.items()}
_COLLECTIONS: dict[str, type] = {"list": list, "set": set}
# Those of a defaultdict that can be saved.
_DEFAULT_FACTORIES = {cls.__name__: cls for cls in (list, dict, int, float, set)}


class Encoder:
    """Encodes the values of one `GraphChanges`, and remembers them so as to keep sharing."""

    def __init__(self, paths: Mapping[int, str], parameter_addresses: Collection[int]) -> None:
        """`paths` has each object that was there when the loop began, by its id.

        `parameter_addresses` is where the models' weights are in memory. A view of one would go on
        changing with the model, which a restored copy would not, so it counts as lost.
        """
        self._paths = paths
        self._parameter_addresses = parameter_addresses
        self._indices: dict[int, int] = {}  # of the mutable values encoded so far, by their ids

    def encode(self, value: Any) -> Any:
        """Return a value as data. What cannot be saved is `LOST`, and so is text with a secret."""
        cls = type(value)
        if cls is str and without_secrets(value) != value:
            return LOST
        if cls in SCALAR_TYPES:
            return value
        if id(value) in self._paths:
            return ["known", self._paths[id(value)]]
        if id(value) in self._indices:
            return ["again", self._indices[id(value)]]
        if cls is tuple:
            return ["tuple", list(map(self.encode, value))]
        if cls is PosixPath:
            return ["path", str(value)]
        if cls is datetime:
            return ["datetime", value.isoformat()]
        if cls is timedelta:
            return ["timedelta", value.days, value.seconds, value.microseconds]
        if cls is Evaluation:
            return ["evaluation", self.encode(tuple(vars(value).values()))]
        if issubclass(cls, np.generic) and value.dtype.kind in NUMERIC_DTYPE_KINDS:
            return ["number", np.array(value)]
        if is_torch_instance(value, "device") or is_torch_instance(value, "dtype"):
            return ["as it is", value]
        if self._is_a_savable_mutable(value):
            return self._encode_mutable(value)
        return LOST

    def _is_a_savable_mutable(self, value: Any) -> bool:
        cls = type(value)
        if cls is defaultdict:
            return value.default_factory in _DEFAULT_FACTORIES.values()
        if cls is np.ndarray:
            return bool(value.dtype.kind in NUMERIC_DTYPE_KINDS)
        if is_plain_tensor(value):
            is_a_view = value.untyped_storage().data_ptr() in self._parameter_addresses
            return not is_a_view and not is_torch_instance(value, "nn.Parameter")
        return cls in (list, set, deque) or cls in _TAGS_OF_MAPPINGS

    def _encode_mutable(self, value: Any) -> list[Any]:
        self._indices[id(value)] = len(self._indices)  # before its items, one of which may be it
        cls = type(value)
        if is_plain_tensor(value):
            requires_grad = value.is_leaf and value.requires_grad
            return ["tensor", value.detach(), str(value.device), requires_grad]
        if cls is np.ndarray:
            return ["array", value]
        if cls is defaultdict:
            return ["defaultdict", self._encode_entries(value), value.default_factory.__name__]
        if cls in _TAGS_OF_MAPPINGS:
            return [_TAGS_OF_MAPPINGS[cls], self._encode_entries(value)]
        items = list(map(self.encode, value))
        return [cls.__name__, items, getattr(value, "maxlen", None)]

    def _encode_entries(self, mapping: dict[Any, Any]) -> list[list[Any]]:
        return [[self.encode(key), self.encode(value)] for key, value in mapping.items()]


class Decoder:
    """Rebuilds the values that one `Encoder` has encoded. It must get them in the same order."""

    def __init__(self, objects: Mapping[str, Any], stand_in_for: Callable[[str], Any]) -> None:
        """`objects` has this attempt's objects by path, and `stand_in_for` makes a lost value."""
        self._objects = objects
        self._stand_in_for = stand_in_for
        self._mutables: list[Any] = []  # those decoded so far, which "again" counts
        self.n_lost = 0

    def decode(self, data: Any, path: str) -> Any:
        """Return the value for some data. `path` names the variable, in case a part was lost."""
        match data:
            case ["lost"]:
                self.n_lost += 1
                return self._stand_in_for(path)
            case ["known", known_path]:
                return self._objects[known_path]
            case ["again", index]:
                return self._mutables[index]
            case ["tuple", items]:
                return tuple(self.decode(item, path) for item in items)
            case ["path", text]:
                return PosixPath(text)
            case ["datetime", text]:
                return datetime.fromisoformat(text)
            case ["timedelta", days, seconds, microseconds]:
                return timedelta(days, seconds, microseconds)
            case ["evaluation", fields]:
                return Evaluation(*self.decode(fields, path))
            case ["number", array]:
                return array[()]
            case ["as it is", value]:
                return value
            case ["tensor", tensor, device, requires_grad]:
                return self._remember(tensor.to(device, copy=True).requires_grad_(requires_grad))
            case ["array", array]:
                return self._remember(array.copy())
            case ["defaultdict", entries, factory]:
                return self._fill_mapping(defaultdict(_DEFAULT_FACTORIES[factory]), entries, path)
            case [tag, entries]:
                return self._fill_mapping(_MAPPINGS[tag](), entries, path)
            case ["deque", items, maxlen]:
                return self._fill_collection(deque(maxlen=maxlen), items, path)
            case [tag, items, _]:
                return self._fill_collection(_COLLECTIONS[tag](), items, path)
        return data  # a scalar

    def _remember(self, mutable: Any) -> Any:
        self._mutables.append(mutable)
        return mutable

    def _fill_mapping(self, mapping: Any, entries: list[list[Any]], path: str) -> Any:
        self._remember(mapping)
        for encoded_key, encoded_value in entries:
            key = self.decode(encoded_key, path)  # first, as it was encoded first
            mapping[key] = self.decode(encoded_value, path)
        return mapping

    def _fill_collection(self, collection: Any, items: list[Any], path: str) -> Any:
        self._remember(collection)
        refill(collection, [self.decode(item, path) for item in items])
        return collection


class LostOnResuming:
    """Stands in for a value that a checkpoint could not hold. Any use of it calls `on_use`.

    Most such values, like the last batch, are replaced before they are used again, and then nothing
    is lost. So the trial starts over only when one is used: `on_use` is expected to raise.
    """

    def __init__(self, on_use: Callable[[], None]) -> None:
        object.__setattr__(self, "on_use", on_use)

    def __getattribute__(self, name: str) -> Any:
        _call_on_use(self)
        return object.__getattribute__(self, name)


def _call_on_use(lost: LostOnResuming) -> None:
    object.__getattribute__(lost, "on_use")()


def _special_method(lost: LostOnResuming, *_: Any, **__: Any) -> NoReturn:
    _call_on_use(lost)
    raise TypeError("This value was lost when a trial resumed.")


# Python looks special methods up on the class, so `__getattribute__` does not see them.
_BINARY_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow and or xor lshift rshift"
_OTHER_SPECIAL_METHODS = (
    "bool len iter next reversed contains getitem setitem delitem setattr call enter exit str "
    "format hash eq ne lt le gt ge int float index round neg pos abs invert fspath"
)
for _name in _OTHER_SPECIAL_METHODS.split():
    setattr(LostOnResuming, f"__{_name}__", _special_method)
for _name in _BINARY_OPERATORS.split():
    setattr(LostOnResuming, f"__{_name}__", _special_method)
    setattr(LostOnResuming, f"__r{_name}__", _special_method)
