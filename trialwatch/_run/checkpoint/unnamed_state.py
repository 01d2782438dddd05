"""Notes what some variables lead to, saves what has changed since, and changes it again."""

import io
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from types import GeneratorType
from typing import Any

import numpy as np

from trialwatch._core.errors import StartOver, describe_error
from trialwatch._run.checkpoint.encoding import (
    LOST,
    SCALARS,
    Decoder,
    Encoder,
    LostOnResuming,
    is_of_torch,
    is_small,
    is_unchanged,
    refill,
)
from trialwatch._run.checkpoint.namespaces import Holder, Locals, PublicNumbers, holder_of, is_users
from trialwatch._run.checkpoint.savers import (
    Contents,
    PendingGradients,
    StateDictContents,
    Unresumable,
    contents_of,
    parameters_of,
)
from trialwatch._run.introspection import is_unpacking_loop, keeps_its_locals, user_frames
from trialwatch._run.state import RunState
from trialwatch._run.stateful.snapshot import is_plain_tensor

MOST_OBJECTS = 20_000  # the nearest to the variables come first
FEW_ITEMS = 20  # such as a list of callbacks
MOST_ITEMS = 200  # of a longer list or dict, which is data, only the order and the keys are watched


@dataclass
class Scope:
    """Where to look, and where not."""

    roots: dict[str, Any] = field(default_factory=dict)  # by the names that their paths start with
    saved_elsewhere: list[Any] = field(default_factory=list)  # of a module, only its tensors are
    numbers_only: list[Any] = field(default_factory=list)  # objects that a framework manages
    obstacle: str | None = None  # why the framework's loop cannot be resumed exactly


class Carried:
    """Each object is known by its path, such as `train.stopper.best`, the same in every attempt."""

    def __init__(self, scope: Scope, package: str) -> None:
        self._package = package
        self._elsewhere = {id(thing): thing for thing in _with_their_tensors(scope.saved_elsewhere)}
        self._numbers_only = {id(thing) for thing in scope.numbers_only}
        self._objects: dict[str, Any] = {}
        self._paths: dict[int, str] = {}
        self._holders: dict[
            str, tuple[Holder, dict[Any, Any]]
        ] = {}  # with their slots as they were
        self._collections: dict[str, list[Any]] = {}  # the items of each list, deque and set
        self._contents: dict[str, Contents] = {}
        self._iterators: set[int] = set()
        self._undo: list[tuple[Callable[[], None], bool]] = []  # with whether a part was lost
        self._is_open = True
        self.start_over: StartOver | None = None  # set once something that was lost has been used
        self._note_all(scope.roots)

    def state_dict(self) -> dict[str, Any]:
        """Raises `Unresumable` if there is state that can be neither saved nor stood in for."""
        encoder = Encoder(self._paths, self._live_memory())
        slots = {
            path: changes
            for path, (holder, before) in self._holders.items()
            if (changes := self._changed_slots(holder, before, encoder))
        }
        items = {
            path: changed
            for path, before in self._collections.items()
            if (changed := _changed_items(self._objects[path], before, encoder)) is not None
        }
        return {"slots": slots, "items": items, "contents": dict(self._changed_contents())}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for path in [path for part in saved.values() for path in part]:
            if path not in self._objects and path not in self._contents:
                raise ValueError(f"it holds {path}, which the function no longer has")
        decoder = Decoder(self._objects, lambda name: LostOnResuming(partial(self._used, name)))
        for path, changes in saved["slots"].items():
            self._restore_slots(path, changes, decoder)
        for path, items in saved["items"].items():
            before, collection, lost = self._collections[path], self._objects[path], decoder.lost
            if isinstance(items, np.ndarray):
                refill(collection, [before[index] for index in items])
            else:
                refill(collection, [decoder.decoded(item, path) for item in items])
            self._undo.append((partial(refill, collection, before), decoder.lost > lost))
        for path, contents in saved["contents"].items():
            self._contents[path].restore(contents)

    def close(self, starts_over: bool) -> None:
        """Let go of everything.

        A global or an observer outlives this attempt. It must keep no `LostOnResuming`; and where
        the trial `starts_over`, nothing else from the checkpoint either.
        """
        self._is_open = False
        while self._undo:
            put_back, has_a_lost_part = self._undo.pop()
            if starts_over or has_a_lost_part:
                put_back()
        for contents in self._contents.values():
            if isinstance(contents, PendingGradients):
                contents.hook.remove()
        for table in (
            self._elsewhere,
            self._objects,
            self._holders,
            self._collections,
            self._contents,
        ):
            table.clear()

    def _note_all(self, roots: Mapping[str, Any]) -> None:
        """The nearest first, and the items of long lists last, as they may be too many."""
        waiting, items = deque(roots.items()), deque[tuple[str, Any]]()
        while (waiting or items) and len(self._objects) < MOST_OBJECTS:
            path, thing = (waiting or items).popleft()
            if type(thing) not in SCALARS and id(thing) not in self._paths:
                parts = [(f"{path}.{key}", part) for key, part in self._note(path, thing)]
                is_data = type(thing) in (list, tuple, dict) and len(parts) > FEW_ITEMS
                (items if is_data else waiting).extend(parts)

    def _note(self, path: str, thing: Any) -> Iterable[tuple[Any, Any]]:
        """Take note of one object, and return its parts."""
        self._objects[path], self._paths[id(thing)] = thing, path
        kind = type(thing)
        if id(thing) in self._numbers_only:
            return self._note_holder(path, PublicNumbers(thing))
        if is_of_torch(thing, "optim.Optimizer"):
            return self._note_optimizer(path, thing)
        if id(thing) in self._elsewhere and not is_of_torch(thing, "nn.Module"):
            return ()
        if (contents := contents_of(thing)) is not None:
            self._contents[path] = contents
            return ()
        if issubclass(kind, (list, deque, set)):
            self._collections[path] = list(thing)
        if issubclass(kind, (list, deque, tuple)):
            return enumerate(thing) if len(thing) <= MOST_ITEMS else ()
        if _has_a_hidden_position(thing) and not is_users(kind, self._package):
            self._iterators.add(id(thing))
            return ()
        holder = holder_of(thing, self._package)
        return self._note_holder(path, holder) if holder else ()

    def _note_holder(self, path: str, holder: Holder) -> Iterable[tuple[Any, Any]]:
        slots = holder.slots()
        self._holders[path] = (holder, slots)
        is_data = len(slots) > MOST_ITEMS and not isinstance(holder, Locals)
        keys = [] if is_data else [key for key in slots if type(key) in (str, int)]
        parts = [(_as_a_step(key), slots[key]) for key in keys]
        return parts + [(f"<{name}>", part) for name, part in holder.parts.items()]

    def _note_optimizer(self, path: str, optimizer: Any) -> Iterable[tuple[Any, Any]]:
        optimizer = getattr(
            optimizer, "optimizer", optimizer
        )  # Accelerate's and Lightning's wrap one
        if not ({id(optimizer), id(self._objects[path])} & self._elsewhere.keys()):
            self._contents[path] = StateDictContents(self._objects[path])
        with suppress(AttributeError):  # a subclass may not have set its hooks up
            self._contents[f"{path}.<gradients>"] = PendingGradients(optimizer)
        parts: list[tuple[Any, Any]] = list(enumerate(parameters_of(optimizer)))  # one may be loose
        if is_users(type(optimizer), self._package):
            parts.append(("<attributes>", PublicNumbers(optimizer)))
        return parts

    def _changed_slots(
        self, holder: Holder, before: dict[Any, Any], encoder: Encoder
    ) -> list[list[Any]]:
        """`[key, value]` for each slot that is new or changed, and `[key]` for one that is gone."""
        now = holder.slots()
        if len(now) > MOST_ITEMS and _is_the_same(now, before):
            return []
        changes = [[encoder.encoded(key)] for key in before if key not in now]
        for key, value in now.items():
            is_new = key not in before
            if id(value) in self._iterators or (is_new and _is_a_temporary(holder, key, value)):
                changes.append([encoder.encoded(key), LOST])
            elif is_new or not is_unchanged(before[key], value):
                changes.append([encoder.encoded(key), encoder.encoded(value)])
        return changes

    def _changed_contents(self) -> Iterator[tuple[str, Any]]:
        for path, contents in self._contents.items():
            try:
                saved = contents.saved()
            except Unresumable as error:
                raise Unresumable(f"{path} {error}") from None
            except Exception as error:  # its own state_dict may raise anything
                raise Unresumable(f"the state of {path} cannot be saved ({error})") from None
            if saved is not None:
                yield path, saved

    def _restore_slots(self, path: str, changes: list[list[Any]], decoder: Decoder) -> None:
        holder, before = self._holders[path]
        for key, *value in changes:
            key, lost = decoder.decoded(key, path), decoder.lost
            if value:
                holder.set(key, decoder.decoded(value[0], f"{path}.{key}"))
            else:
                holder.delete(key)
            if not isinstance(holder, Locals):
                put_back = partial(holder.set, key, before.get(key))
                put_back = put_back if key in before else partial(holder.delete, key)
                self._undo.append((put_back, decoder.lost > lost))

    def _live_memory(self) -> set[int]:
        things = [*self._elsewhere.values(), *self._objects.values()]
        weights = (t for t in things if is_of_torch(t, "nn.Parameter") and is_plain_tensor(t))
        return {weight.untyped_storage().data_ptr() for weight in weights}

    def _used(self, name: str) -> None:
        if self._is_open:
            why = f"it uses {name}, which a checkpoint cannot hold"
            self.start_over = self.start_over or StartOver(why, on_every_rank=False)
            raise self.start_over


def _with_their_tensors(things: list[Any]) -> Iterator[Any]:
    for thing in things:
        yield thing
        if is_of_torch(thing, "nn.Module"):
            yield from thing.state_dict(keep_vars=True).values()


def _as_a_step(key: str | int) -> str:
    """In a path, where a key must not pass for two."""
    return key if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"


def _changed_items(collection: Any, before: list[Any], encoder: Encoder) -> Any:
    """None, the new order of the same items, or else all items."""
    if len(collection) == len(before):
        if all(map(operator.is_, collection, before)):
            return None
        places = {id(item): index for index, item in enumerate(before)}
        is_shuffled = not isinstance(collection, set) and len(places) == len(before)
        if is_shuffled and places.keys() == set(map(id, collection)):
            return np.array([places[id(item)] for item in collection])
    return list(map(encoder.encoded, collection))


def _is_the_same(now: dict[Any, Any], before: dict[Any, Any]) -> bool:
    """Without a loop in Python, as a vocabulary may have a million entries."""
    pairs = (chain(now, now.values()), chain(before, before.values()))
    return len(now) == len(before) and all(map(operator.is_, *pairs))


def _is_a_temporary(holder: Holder, name: Any, value: Any) -> bool:
    """A large local that the loop itself has made, such as a batch. A best model is kept."""
    return isinstance(holder, Locals) and "best" not in name.lower() and not is_small(value)


def _has_a_hidden_position(thing: Any) -> bool:
    """Whether it is an iterator, such as `iter(loader)`, of which nobody knows how far it is."""
    kind = type(thing)
    if kind is GeneratorType:
        return not thing.gi_running  # the running one is the loop itself
    is_ours = kind.__module__.startswith("trialwatch.")
    return hasattr(kind, "__next__") and not is_ours and not issubclass(kind, io.IOBase)


# The state that a checkpoint holds beside what `run.epochs` was given.


class UnnamedState:
    """That of the observers that have no `state_dict`, and that in the loop's frames."""

    def __init__(self) -> None:
        self._parts: dict[str, Carried] = {}
        self._obstacle: str | None = None
        self._is_restored = False

    def watch_observers(self, task: Any, observers: dict[str, Any], package: str) -> None:
        """Call this before their first hook, which a resumed trial does not call again."""
        if observers:
            self._watch("observers", Scope({"run": task} | observers), package)

    def watch_loop(self, state: RunState, more: Scope | None) -> None:
        """Call this as the loop begins. `more` is what a framework holds beyond the frames."""
        package = state.goal.function.package
        frames = user_frames(package)
        if frames and more is None and is_unpacking_loop(frames[0]):
            self._obstacle = "the place of an enumerate or a zip around run.epochs cannot be saved"
        if any(keeps_its_locals(frame.f_code) for frame in frames):
            self._obstacle = "the function keeps its locals(). Write dict(locals()) there"
        more = more or Scope()
        roots: dict[str, Any] = {}
        for frame in frames:
            name = frame.f_code.co_name
            roots[f"{name}#{len(roots)}" if name in roots else name] = Locals(frame)
        named = state.stateful.objects
        roots |= more.roots | {f"<{name}>": thing for name, thing in named.items()}
        elsewhere = [*named.values(), *more.saved_elsewhere, state.history]
        self._obstacle = self._obstacle or more.obstacle
        self._watch("loop", Scope(roots, elsewhere, more.numbers_only), package)

    def _watch(self, name: str, scope: Scope, package: str) -> None:
        try:
            self._parts[name] = Carried(scope, package)
        except Exception as error:  # an odd object must cost the checkpoints, and not the trial
            self._obstacle = f"its variables could not be looked into ({describe_error(error)})"

    def state_dict(self) -> dict[str, Any]:
        if self._obstacle:
            raise Unresumable(self._obstacle)
        return {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in sorted(saved.keys() & self._parts.keys()):
            self._parts[name].load_state_dict(saved[name])
            self._is_restored = True

    def check(self, error: BaseException | None = None) -> None:
        """Raise `StartOver` if resuming has brought the function to something that is not there.

        The function may have swallowed that, or C code may have raised an `error` of its own.
        """
        for part in self._parts.values():
            if part.start_over:
                raise part.start_over
        if not self._is_restored or error is None:
            return
        if LostOnResuming.__name__ in str(error):
            raise StartOver("it uses a value which a checkpoint cannot hold", on_every_rank=False)
        if isinstance(error, (FileNotFoundError, FileExistsError)):
            # Its variables have gone back to the checkpoint, and its own files have not.
            raise StartOver(
                f"it failed after resuming ({describe_error(error)})", on_every_rank=False
            )

    def close(self, starts_over: bool) -> None:
        while self._parts:
            self._parts.popitem()[1].close(starts_over)
