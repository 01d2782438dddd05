"""Saves and restores the state that a loop changes without having named it in `run.epochs`.

    scheduler = StepLR(optimizer, 2)
    best = math.inf
    for epoch in run.epochs(5, model=model, optimizer=optimizer):
        ...
        scheduler.step()
        best = min(best, loss)

1. When the loop begins, an `ObjectGraph` walks from the function's variables to all that they lead
   to. It knows each object by a *path*, such as `train.scheduler`.
2. A checkpoint holds the `GraphChanges` since then: `best` has a new value, and so has the
   scheduler's state. The data set has not changed, and costs nothing.
3. A resumed function builds the same objects, so the walk gives them the same paths, and the
   changes are made to them.

`UnnamedState` is what the rest of a run uses. It has one graph for the loop, and one for the
observers that have no `state_dict`.
"""

import io
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from types import FrameType, GeneratorType
from typing import Any, NamedTuple, TypedDict

import numpy as np

from trialwatch._core.errors import StartOver, describe_error
from trialwatch._run.checkpoint.encoding import LOST, Decoder, Encoder, LostOnResuming
from trialwatch._run.checkpoint.namespaces import (
    Locals,
    Namespace,
    PublicNumbers,
    is_users_own,
    namespace_of,
)
from trialwatch._run.checkpoint.savers import (
    GradientSaver,
    Saver,
    StateDictSaver,
    Unresumable,
    saver_for,
)
from trialwatch._run.introspection import is_unpacking_loop, keeps_its_locals, user_frames
from trialwatch._run.state import RunState
from trialwatch._run.stateful.objects import refill
from trialwatch._run.stateful.sharded import optimized_parameters
from trialwatch._run.stateful.snapshot import SCALAR_TYPES, is_plain_tensor, is_torch_instance

# These trade state that is missed against the time that each checkpoint takes.
MOST_OBJECTS = 20_000  # in one graph. Those nearest to the variables come first.
# The items of a list or dict up to this length, such as callbacks, are walked in their turn. Those
# of a longer one come after everything else, so that they do not use up MOST_OBJECTS.
FEW_ITEMS = 20
# A list or dict beyond this length is data. Its order and its keys are watched, but not its items.
MOST_ITEMS = 200
# A local that the loop itself has made is taken for a batch if it has more numbers than this.
MOST_NUMBERS_IN_A_NEW_LOCAL = 1000

# The objects that one object leads to, each with the step that it adds to the path.
Children = Iterable[tuple[str | int, Any]]


@dataclass
class Scope:
    """Where to look for unnamed state, and where not. A framework gives one for what it holds."""

    roots: dict[str, Any] = field(default_factory=dict)  # by the names that their paths start with
    # Not to be saved again. Of a module, that goes only for the tensors in its state_dict.
    saved_elsewhere: list[Any] = field(default_factory=list)
    # Objects that a framework manages, of which only the public numbers are saved.
    numbers_only: list[Any] = field(default_factory=list)
    obstacle: str | None = None  # why the framework's loop cannot be resumed exactly


class GraphChanges(TypedDict):
    """What has changed in one `ObjectGraph`, by each object's path. This is a stored format."""

    # Of a namespace: `[name, value]` for each name that is new or has a new value, and `[name]` for
    # each that is gone. Both are encoded.
    slots: dict[str, list[list[Any]]]
    # Of a list, a deque or a set: all its items, encoded. If they were only shuffled, an array with
    # each item's former index.
    items: dict[str, list[Any] | np.ndarray]
    # Of an object that changes in place: what its `Saver` gave.
    contents: dict[str, Any]


class UnnamedState:
    """The unnamed state of one attempt: that of the loop, and that of the observers."""

    def __init__(self) -> None:
        self._graphs: dict[str, ObjectGraph] = {}
        self._obstacle: str | None = None  # why no checkpoint can be saved
        self._is_restored = False

    def watch_observers(self, task: Any, observers: dict[str, Any], package: str) -> None:
        """Note the observers that have no `state_dict`, and the run `task` that they may refer to.

        Call this before their first hook, which a resumed trial does not call again.
        """
        if observers:
            self._watch("observers", Scope({"run": task} | observers), package)

    def watch_loop(self, state: RunState, framework: Scope | None) -> None:
        """Note all that the user's variables lead to. Call this as the loop begins.

        `framework` is what a trainer that owns the loop holds, beyond the user's frames.
        """
        package = state.goal.function.package
        frames = user_frames(package)
        if framework is None:
            framework = Scope()
            if frames and is_unpacking_loop(frames[0]):
                self._obstacle = (
                    "the place of an enumerate or a zip around run.epochs cannot be saved"
                )
        if any(keeps_its_locals(frame.f_code) for frame in frames):
            self._obstacle = "the function keeps its locals(). Write dict(locals()) there"
        if self._obstacle is None:
            self._obstacle = framework.obstacle

        # The named objects are roots too, since a module has state beyond its state_dict.
        named = state.stateful.objects
        named_roots = {f"<{name}>": thing for name, thing in named.items()}
        scope = Scope(
            roots=_roots_for(frames) | framework.roots | named_roots,
            saved_elsewhere=[*named.values(), *framework.saved_elsewhere, state.history],
            numbers_only=framework.numbers_only,
        )
        self._watch("loop", scope, package)

    def _watch(self, name: str, scope: Scope, package: str) -> None:
        try:
            self._graphs[name] = ObjectGraph(scope, package)
        except Exception as error:  # an odd object must cost the checkpoints, and not the trial
            self._obstacle = f"its variables could not be looked into ({describe_error(error)})"

    def state_dict(self) -> dict[str, GraphChanges]:
        """Return what has changed. Raise `Unresumable` if a trial could not resume from that."""
        if self._obstacle:
            raise Unresumable(self._obstacle)
        return {name: graph.changes() for name, graph in self._graphs.items()}

    def load_state_dict(self, saved: dict[str, GraphChanges]) -> None:
        for name in sorted(saved.keys() & self._graphs.keys()):
            self._graphs[name].apply(saved[name])
            self._is_restored = True

    def check(self, error: BaseException | None = None) -> None:
        """Raise `StartOver` if the resumed function has used something that was not restored.

        A `LostOnResuming` raises that itself, but the function may have swallowed it. `error` is
        what the function has failed with, if it has.
        """
        for graph in self._graphs.values():
            if graph.start_over:
                raise graph.start_over
        if not self._is_restored or error is None:
            return
        # C code refuses an argument by its type, without using it. Only its message tells.
        if LostOnResuming.__name__ in str(error):
            raise StartOver("it uses a value which a checkpoint cannot hold", on_every_rank=False)
        # The function's variables have gone back to the checkpoint, and its own files have not.
        if isinstance(error, (FileNotFoundError, FileExistsError)):
            why = f"it failed after resuming ({describe_error(error)})"
            raise StartOver(why, on_every_rank=False)

    def close(self, starts_over: bool) -> None:
        """Let go of the user's objects when the attempt ends. See `ObjectGraph.close`."""
        while self._graphs:
            _, graph = self._graphs.popitem()
            graph.close(starts_over)


def _roots_for(frames: list[FrameType]) -> dict[str, Any]:
    """Each frame's variables, under its function's name, which is numbered if it comes again."""
    roots: dict[str, Any] = {}
    for frame in frames:
        name = frame.f_code.co_name
        if name in roots:
            name = f"{name}#{len(roots)}"
        roots[name] = Locals(frame)
    return roots


class _NotedNamespace(NamedTuple):
    namespace: Namespace
    first_bindings: dict[Any, Any]


class _Undo(NamedTuple):
    """How to take back one change that was restored from a checkpoint."""

    put_back: Callable[[], None]
    has_a_lost_value: bool


class ObjectGraph:
    """The objects that some roots lead to, as they were when the graph was made.

    Each is known by its path, such as `train.stopper.best`, which is the same in every attempt.
    """

    def __init__(self, scope: Scope, package: str) -> None:
        """Walk from the scope's roots. `package` is the user's own, even where it is installed."""
        self._package = package
        self._saved_elsewhere = {id(thing): thing for thing in _with_tensors(scope.saved_elsewhere)}
        self._numbers_only_ids = {id(thing) for thing in scope.numbers_only}

        self._objects: dict[str, Any] = {}  # by path. It keeps them alive, so their ids stay valid.
        self._paths: dict[int, str] = {}  # by id
        self._iterator_ids: set[int] = set()
        # By path: what gives each of the three parts of `GraphChanges`.
        self._namespaces: dict[str, _NotedNamespace] = {}
        self._first_items: dict[str, list[Any]] = {}
        self._savers: dict[str, Saver] = {}

        self._undo_stack: list[_Undo] = []
        self._is_closed = False
        self.start_over: StartOver | None = None  # set once a lost value has been used
        self._walk(scope.roots)

    def _walk(self, roots: Mapping[str, Any]) -> None:
        """Note the objects breadth first, but the items of long lists and dicts last."""
        queue = deque(roots.items())
        later: deque[tuple[str, Any]] = deque()
        while (queue or later) and len(self._objects) < MOST_OBJECTS:
            path, thing = queue.popleft() if queue else later.popleft()
            if type(thing) in SCALAR_TYPES or id(thing) in self._paths:
                continue
            children = [(f"{path}.{step}", child) for step, child in self._note(path, thing)]
            if type(thing) in (list, tuple, dict) and len(children) > FEW_ITEMS:
                later.extend(children)
            else:
                queue.extend(children)

    def _note(self, path: str, thing: Any) -> Children:
        """Note one object as it is now, and return the objects that it leads to."""
        self._objects[path] = thing
        self._paths[id(thing)] = path
        if id(thing) in self._numbers_only_ids:
            return self._note_namespace(path, PublicNumbers(thing))
        if is_torch_instance(thing, "optim.Optimizer"):
            return self._note_optimizer(path, thing)
        if id(thing) in self._saved_elsewhere and not is_torch_instance(thing, "nn.Module"):
            return ()

        saver = saver_for(thing)
        if saver is not None:
            self._savers[path] = saver
            return ()

        cls = type(thing)
        if issubclass(cls, (list, deque, set)):
            self._first_items[path] = list(thing)
        if issubclass(cls, (list, deque, tuple)):
            return enumerate(thing) if len(thing) <= MOST_ITEMS else ()
        if _is_an_opaque_iterator(thing) and not is_users_own(cls, self._package):
            self._iterator_ids.add(id(thing))
            return ()
        namespace = namespace_of(thing, self._package)
        return () if namespace is None else self._note_namespace(path, namespace)

    def _note_namespace(self, path: str, namespace: Namespace) -> Children:
        bindings = namespace.bindings()
        self._namespaces[path] = _NotedNamespace(namespace, bindings)
        children = []
        is_data = len(bindings) > MOST_ITEMS and not isinstance(namespace, Locals)
        if not is_data:
            for name, value in bindings.items():
                if type(name) in (str, int):
                    children.append((_as_path_step(name), value))
        for label, thing in namespace.references.items():
            children.append((f"<{label}>", thing))
        return children

    def _note_optimizer(self, path: str, optimizer: Any) -> Children:
        inner = getattr(optimizer, "optimizer", optimizer)  # Accelerate's and Lightning's wrap one
        if id(optimizer) not in self._saved_elsewhere and id(inner) not in self._saved_elsewhere:
            self._savers[path] = StateDictSaver(optimizer)
        with suppress(AttributeError):  # a subclass may not have set its hooks up
            self._savers[f"{path}.<gradients>"] = GradientSaver(inner)
        # A parameter may belong to no module, and be reached only from here.
        children: list[tuple[str | int, Any]] = list(enumerate(optimized_parameters(inner)))
        if is_users_own(type(inner), self._package):
            children.append(("<attributes>", PublicNumbers(inner)))
        return children

    def changes(self) -> GraphChanges:
        """Return what has changed since the walk.

        Raise `Unresumable` for state that can be neither saved nor marked as lost.
        """
        encoder = Encoder(self._paths, self._addresses_of_parameters())
        changes = GraphChanges(slots={}, items={}, contents={})
        for path, noted in self._namespaces.items():
            bindings = self._changed_bindings(noted, encoder)
            if bindings:
                changes["slots"][path] = bindings
        for path, first_items in self._first_items.items():
            items = _changed_items(self._objects[path], first_items, encoder)
            if items is not None:
                changes["items"][path] = items
        for path, saver in self._savers.items():
            contents = _save(path, saver)
            if contents is not None:
                changes["contents"][path] = contents
        return changes

    def _addresses_of_parameters(self) -> set[int]:
        return {
            thing.untyped_storage().data_ptr()
            for thing in [*self._saved_elsewhere.values(), *self._objects.values()]
            if is_torch_instance(thing, "nn.Parameter") and is_plain_tensor(thing)
        }

    def _changed_bindings(self, noted: _NotedNamespace, encoder: Encoder) -> list[list[Any]]:
        """One namespace's entry in `GraphChanges.slots`."""
        before = noted.first_bindings
        now = noted.namespace.bindings()
        if len(now) > MOST_ITEMS and _has_the_same_entries(now, before):
            return []
        changes = [[encoder.encode(name)] for name in before if name not in now]
        for name, value in now.items():
            is_new = name not in before
            is_temporary = is_new and _is_a_temporary(noted.namespace, name, value)
            if is_temporary or id(value) in self._iterator_ids:
                changes.append([encoder.encode(name), LOST])
            elif is_new or not _is_the_same_value(before[name], value):
                changes.append([encoder.encode(name), encoder.encode(value)])
        return changes

    def apply(self, changes: GraphChanges) -> None:
        """Make an earlier attempt's changes to this attempt's objects. Raise if they do not fit."""
        for path in chain(changes["slots"], changes["items"], changes["contents"]):
            if path not in self._objects and path not in self._savers:
                raise ValueError(f"it holds {path}, which the function no longer has")
        # In the order of `changes`, which is the one that the decoder needs.
        decoder = Decoder(self._objects, self._stand_in_for)
        for path, bindings in changes["slots"].items():
            self._restore_bindings(path, bindings, decoder)
        for path, items in changes["items"].items():
            self._restore_items(path, items, decoder)
        for path, contents in changes["contents"].items():
            self._savers[path].restore(contents)

    def _restore_bindings(self, path: str, bindings: list[list[Any]], decoder: Decoder) -> None:
        namespace, before = self._namespaces[path]
        for binding in bindings:
            name = decoder.decode(binding[0], path)
            n_lost_before = decoder.n_lost
            is_gone = len(binding) == 1
            if is_gone:
                namespace.unbind(name)
            else:
                namespace.bind(name, decoder.decode(binding[1], f"{path}.{name}"))

            if isinstance(namespace, Locals):
                continue  # they end with the attempt, so there is nothing to undo
            if name in before:
                put_back = partial(namespace.bind, name, before[name])
            else:
                put_back = partial(namespace.unbind, name)
            self._undo_stack.append(_Undo(put_back, decoder.n_lost > n_lost_before))

    def _restore_items(self, path: str, items: list[Any] | np.ndarray, decoder: Decoder) -> None:
        collection = self._objects[path]
        before = self._first_items[path]
        n_lost_before = decoder.n_lost
        if isinstance(items, np.ndarray):
            refill(collection, [before[index] for index in items])
        else:
            refill(collection, [decoder.decode(item, path) for item in items])
        put_back = partial(refill, collection, before)
        self._undo_stack.append(_Undo(put_back, decoder.n_lost > n_lost_before))

    def _stand_in_for(self, path: str) -> LostOnResuming:
        return LostOnResuming(on_use=partial(self._start_over_for, path))

    def _start_over_for(self, path: str) -> None:
        """Raise `StartOver` for a lost value that is being used, and keep it for `check`."""
        if self._is_closed:
            return
        if self.start_over is None:
            why = f"it uses {path}, which a checkpoint cannot hold"
            self.start_over = StartOver(why, on_every_rank=False)
        raise self.start_over

    def close(self, starts_over: bool) -> None:
        """Let go of all the objects, and undo the changes that must not outlive this attempt.

        A global or an observer lives on. It must keep no `LostOnResuming`, and where the trial
        `starts_over`, nothing else from the checkpoint either.
        """
        self._is_closed = True
        while self._undo_stack:
            undo = self._undo_stack.pop()
            if starts_over or undo.has_a_lost_value:
                undo.put_back()
        for saver in self._savers.values():
            if isinstance(saver, GradientSaver):
                saver.remove_hook()
        self._saved_elsewhere.clear()
        self._objects.clear()
        self._namespaces.clear()
        self._first_items.clear()
        self._savers.clear()


def _with_tensors(things: list[Any]) -> Iterator[Any]:
    """Yield each object, and after a module the tensors in its state_dict."""
    for thing in things:
        yield thing
        if is_torch_instance(thing, "nn.Module"):
            yield from thing.state_dict(keep_vars=True).values()


def _as_path_step(name: str | int) -> str:
    """A name as it is written in a path. A key like "a.b" is quoted, or it would pass for two."""
    if isinstance(name, str) and name.isidentifier():
        return name
    return f"[{name!r}]"


def _is_an_opaque_iterator(thing: Any) -> bool:
    """Whether an object is an iterator, such as `iter(loader)`, whose position cannot be read."""
    cls = type(thing)
    if cls is GeneratorType:
        return not thing.gi_running  # the running one is the loop itself
    is_trialwatchs = cls.__module__.startswith("trialwatch.")
    return hasattr(cls, "__next__") and not is_trialwatchs and not issubclass(cls, io.IOBase)


def _save(path: str, saver: Saver) -> Any:
    """Call a saver, and turn any error into an `Unresumable` that names the object."""
    try:
        return saver.save()
    except Unresumable as error:
        raise Unresumable(f"{path} {error}") from None
    except Exception as error:  # a user's own state_dict may raise anything
        raise Unresumable(f"the state of {path} cannot be saved ({error})") from None


def _changed_items(
    collection: Any, before: list[Any], encoder: Encoder
) -> list[Any] | np.ndarray | None:
    """One collection's entry in `GraphChanges.items`, or None if it has not changed."""
    if len(collection) == len(before):
        if all(map(operator.is_, collection, before)):
            return None
        former_index = {id(item): index for index, item in enumerate(before)}
        are_distinct = len(former_index) == len(before)
        has_an_order = not isinstance(collection, set)
        if are_distinct and has_an_order and former_index.keys() == set(map(id, collection)):
            return np.array([former_index[id(item)] for item in collection])
    return [encoder.encode(item) for item in collection]


def _has_the_same_entries(now: dict[Any, Any], before: dict[Any, Any]) -> bool:
    """Compare two dicts by identity, with no loop in Python: a vocabulary may have a million."""
    return (
        len(now) == len(before)
        and all(map(operator.is_, now, before))
        and all(map(operator.is_, now.values(), before.values()))
    )


def _is_the_same_value(old: Any, new: Any) -> bool:
    """Whether two values are one object, or equal scalars of one type."""
    if old is new:
        return True
    return type(old) is type(new) and type(old) in SCALAR_TYPES and bool(old == new)


def _is_a_temporary(namespace: Namespace, name: Any, value: Any) -> bool:
    """Whether a new variable is a large local, such as a batch. A `best_state` is not one."""
    if not isinstance(namespace, Locals) or "best" in name.lower():
        return False
    return _has_more_numbers_than(MOST_NUMBERS_IN_A_NEW_LOCAL, value)


def _has_more_numbers_than(limit: int, value: Any) -> bool:
    """Count the elements of a value's tensors, arrays and containers, but only up to `limit`."""
    count = 0
    stack = [value]
    while stack and count <= limit:
        item = stack.pop()
        if is_torch_instance(item, "Tensor"):
            count += item.numel()
        elif type(item) is np.ndarray:
            count += item.size
        elif issubclass(type(item), (list, tuple, set, deque, dict)):
            count += len(item)
            if count <= limit:
                stack.extend(item.values() if isinstance(item, dict) else item)
    return count > limit
