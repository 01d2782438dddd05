"""The objects that a loop names: their states, their best states, and their learning rates."""

import sys
from collections import deque
from typing import Any

import numpy as np

from trialwatch._run.distributed import Ranks, unwrapped
from trialwatch._run.metrics.rows import Scalar, is_tensor
from trialwatch._run.stateful import sharded
from trialwatch._run.stateful.best_weights import ScoredWeights, averages_among
from trialwatch._run.stateful.snapshot import Background, Snapshot, copied

States = dict[str, Any]


class Stateful:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._sharded = ranks, set[str]()
        self.writer = Background()  # it may be reading the best states
        self.objects: dict[str, Any] = {}
        self.optimizers: dict[str, Any] = {}
        self.models: dict[str, Any] = {}
        self.is_checkpointed = True
        self.has_loaded_best = False
        self.scored = ScoredWeights(self.models, self.weights)
        # Each is (score, states), lower being better. They differ once a loop names new objects
        # (k-fold): one fold's weights must not be loaded into the next.
        self.best: tuple[float, States] | None = None
        self._best_of_these: tuple[float, States] | None = None
        self._best_owners: dict[str, Any] = {}
        self.carried_over = False  # whether this loop names an object that the last one did
        self.last_offer: float | None = None  # for the other ranks to repeat
        self.held: States | None = None  # on those: the states that the next offer is about

    def name(self, objects: dict[str, Any], is_checkpointed: bool = True) -> None:
        """Take a loop's objects. Where a framework checkpoints them, only the best is kept."""
        for name, thing in objects.items():
            if _is_container(thing):
                _refuse_objects_in(thing, name)
            elif not (_has_state_dict(thing) or _is_generator(thing)) or isinstance(thing, type):
                raise TypeError(
                    f"run.epochs cannot save '{name}', a {type(thing).__name__}. Name only objects "
                    "with state_dict and load_state_dict, a torch.Generator, or a dict or list, "
                    f"such as state={{'{name}': {name}}}."
                )
        objects = {name: unwrapped(thing) for name, thing in objects.items()}
        self._sharded = sharded.sharded_among(objects, self._ranks)
        # Folds may well share a dict.
        telling = {n: thing for n, thing in objects.items() if not _is_container(thing)} or objects
        self.carried_over = any(self.objects.get(n) is thing for n, thing in telling.items())
        if not self.carried_over:
            self._best_of_these = None
        self.objects = objects
        self.optimizers = {n: o for n, o in objects.items() if hasattr(o, "param_groups")}
        self.models = {n: o for n, o in objects.items() if hasattr(o, "named_parameters")}
        self.is_checkpointed, self.has_loaded_best = is_checkpointed, False
        self.scored = ScoredWeights(self.models, self.weights)

    @property
    def is_sharded(self) -> bool:
        """If so, all ranks take and load states together."""
        return bool(self._sharded)

    def states(self) -> States:
        return {name: self._whole_state(name) for name in self.objects}

    def weights(self) -> States:
        """The states of the named models and of their named moving averages.

        Where no object is a torch module, these are the states of all but the optimizers.
        """
        names = [name for name in self.objects if name not in self.optimizers]
        if self.models:
            paths = averages_among(self.objects, self.models.values())
            averages = {path.partition(".")[0] for path in paths}
            names = [name for name in names if name in self.models or name in averages]
        return {name: self._whole_state(name) for name in names}

    def states_of_this_rank(self) -> States:
        """Those that may differ between ranks: generators, counters, samplers and the like."""
        if self._ranks.size == 1 or not self.is_checkpointed:
            return {}
        shared = {*self.models, *self.optimizers, *self._sharded}
        return {n: copied(_state_of(o)) for n, o in self.objects.items() if n not in shared}

    def refuse_shards_made_by_hand(self) -> None:
        trained = {
            n: o for n, o in (self.models | self.optimizers).items() if n not in self._sharded
        }
        sharded.refuse_unlike_copies(trained, self._ranks)

    def is_new_best(self, score: float) -> bool:
        return bool(self.objects) and not (self._best_of_these and score >= self._best_of_these[0])

    def lacks(self, model: Any) -> bool:
        """Whether a module has parameters that none of the named ones has."""
        if not self.models or not hasattr(type(model), "named_parameters"):
            return False
        named = {id(each) for own in self.models.values() for _, each in own.named_parameters()}
        return any(id(each) not in named for _, each in model.named_parameters())

    def _whole_state(self, name: str) -> Any:
        thing = self.objects[name]
        return (
            sharded.whole_state(thing, self._ranks) if name in self._sharded else _state_of(thing)
        )

    def load(self, states: States) -> None:
        for name, state in states.items():
            # A copy, because an optimizer goes on to train in the tensors that it is given.
            thing, state = self.objects[name], copied(state)
            state = sharded.own_part(thing, state) if name in self._sharded else state
            if _is_container(thing):
                _refilled(thing, state)
            else:
                (thing.set_state if _is_generator(thing) else thing.load_state_dict)(state)

    def hold(self) -> None:
        if self._ranks.rank or self.is_sharded:
            self.held = copied(self.states()) | self.scored.in_place_of_the_live_ones()

    def offer(self, score: float) -> None:
        """Keep a copy of the states if this score is the lowest so far."""
        self.last_offer = score
        if not self.is_sharded or self._ranks.size == 1:
            self._keep(score)

    def agree(self, score: float | None) -> None:
        """On every rank, with what rank 0 was offered."""
        if score is not None and (self._ranks.rank or self.is_sharded):
            self._keep(score)
        self.last_offer = self.held = None

    def _keep(self, score: float) -> None:
        if not self.is_new_best(score):
            return
        self.writer.wait()
        spare = self._best_of_these and self._best_of_these[1]
        states = (self.held or self.states()) | self.scored.in_place_of_the_live_ones()
        if self.best is self._best_of_these:
            self.best = None  # its tensors are about to change
        self._best_of_these = None
        self.restore_best(
            (score, states if self.held else Snapshot(overwrite=True).of(states, spare))
        )

    def restore_best(self, best: tuple[float, States] | None) -> None:
        self._best_of_these, self._best_owners = best, self.objects
        if best is not None and (self.best is None or best[0] < self.best[0]):
            self.best = best

    def forget_bests(self, but: tuple[float, States] | None) -> None:
        """For a loop that starts again. `but` is the best from before that loop."""
        self.best, self._best_of_these = but, None

    def load_best(self) -> None:
        if not self.objects:
            raise RuntimeError("There is nothing to load into: use run.epochs(n, model=model, …).")
        if self._best_of_these is None:
            raise RuntimeError(
                "No epoch is best yet. Log the study's metric in the loop, or name a key with "
                "best={'val/loss': 'minimize'}."
            )
        same = [n for n, thing in self.objects.items() if self._best_owners.get(n) is thing]
        states = {name: self._best_of_these[1][name] for name in same}
        states |= (
            self._ranks.share({n: states[n] for n in same if n in self._sharded})
            if self.is_sharded
            else {}
        )
        for name in states.keys() & self.optimizers.keys():  # one may have gained a group since
            if len(states[name].get("param_groups", ())) != len(self.objects[name].param_groups):
                del states[name]
        self.load(states)
        self.has_loaded_best = True

    def rates(self) -> list[Scalar]:
        return [
            rate.detach().clone() if type(rate) is not float and is_tensor(rate) else rate
            for optimizer in self.optimizers.values()
            for group in optimizer.param_groups
            for rate in (group.get("lr"),)
        ]

    def rate_keys(self) -> list[str]:
        keys = [
            f"lr/{name}" if len(optimizer.param_groups) == 1 else f"lr/{name}/{index}"
            for name, optimizer in self.optimizers.items()
            for index in range(len(optimizer.param_groups))
        ]
        return ["lr"] if len(keys) == 1 else keys


def _state_of(thing: Any) -> Any:
    if _is_container(thing):
        return thing
    return thing.get_state() if _is_generator(thing) else thing.state_dict()


def _has_state_dict(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def _is_container(thing: object) -> bool:
    return isinstance(thing, (dict, list)) and not _has_state_dict(thing)


def _refuse_objects_in(container: Any, name: str) -> None:
    for inner in container.values() if isinstance(container, dict) else container:
        if _has_state_dict(inner) or _is_generator(inner):
            kind = type(inner).__name__
            raise TypeError(f"'{name}' holds a {kind}. Give that to run.epochs by its own name.")
        if _is_container(inner):
            _refuse_objects_in(inner, name)


def _refilled(old: Any, new: Any) -> Any:
    """`old` with the content of `new`, where it can take it: others may hold it, or its parts."""
    if isinstance(old, dict) and isinstance(new, dict):
        content = {key: _refilled(old.get(key), inner) for key, inner in new.items()}
        old.clear()
        for key, inner in content.items():  # a Counter's update would add
            old[key] = inner
    elif isinstance(old, list) and isinstance(new, list):
        old[:] = map(_refilled, old + [None] * len(new), new)
    elif type(old) is tuple and type(new) is tuple and len(old) == len(new):
        return tuple(map(_refilled, old, new))
    elif isinstance(old, (deque, set)) and type(new) is type(old):
        old.clear()
        (old.extend if isinstance(old, deque) else old.update)(new)
    elif isinstance(old, np.ndarray) and isinstance(new, np.ndarray) and old.flags.writeable:
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            return new
        old[...] = new
    elif is_tensor(old) and is_tensor(new):
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            return new.to(old.device)
        old.detach().copy_(new)
    else:
        return new
    return old


def _is_generator(thing: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, torch.Generator)
