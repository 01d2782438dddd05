"""States that are spread over the ranks: gathered whole on rank 0, and dealt out again.

Every rank must make the same calls.
"""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from trialwatch._core.errors import SearchError
from trialwatch._run.distributed import Ranks

COMPARED = 16  # values of each parameter
_ZERO = "ZeroRedundancyOptimizer"
_REFUSED = ("FullyShardedDataParallel", "DeepSpeedEngine", "DeepSpeedZeroOptimizer", "OSS")
_ADVICE = "Use fully_shard or ZeroRedundancyOptimizer, or do not give it to run.epochs."


def sharded_among(objects: dict[str, Any], ranks: Ranks) -> set[str]:
    """Their names. It refuses the kinds of which a part would be taken for the whole."""
    if not ranks.is_grouped:
        return set()
    found, shapes = set(), {}
    for name, thing in objects.items():
        parts = list(thing.modules()) if hasattr(thing, "named_parameters") else [thing]
        for kind in {type(part).__name__ for part in parts} & set(_REFUSED):
            raise TypeError(f"'{name}' has a {kind}, whose shards cannot be saved. {_ADVICE}")
        tensors = list(_leaves(_layout(thing)))
        for place in {place for t in tensors if _is_spread(t) for place in t.placements}:
            if type(place).__name__ not in ("Shard", "Replicate"):
                raise TypeError(f"'{name}' is placed as {place}, which cannot be saved. {_ADVICE}")
        if _is_zero(thing) or any(map(_is_spread, tensors)):
            found.add(name)
        elif hasattr(thing, "named_parameters"):
            shapes[name] = [key for key, _ in thing.named_parameters()]
    for theirs in ranks.gather(shapes, "naming what is saved"):
        for name in [name for name in shapes if theirs.get(name, shapes[name]) != shapes[name]]:
            raise TypeError(f"'{name}' has other parameters on other ranks. {_ADVICE}")
    return found


def refuse_unlike_copies(trained: dict[str, Any], ranks: Ranks) -> None:
    """Only rank 0's models and optimizers are saved, so the other ranks' must be copies of them."""
    own = {name: _summary(thing) for name, thing in trained.items()}
    first, *others = ranks.gather(own, "comparing what is saved")
    for name, ours in first.items():
        for theirs in (other.get(name, ours) for other in others):
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, 1e-3, 1e-6, True):
                raise SearchError(
                    f"'{name}' has other weights on other ranks, and only rank 0's would be saved. "
                    "If the ranks should train one model, wrap it in DistributedDataParallel. If "
                    f"these are shards: {_ADVICE}"
                )


def _summary(thing: Any) -> np.ndarray:
    """The size and some values of each parameter. Buffers may differ, as BatchNorm's do."""
    is_model = hasattr(thing, "named_parameters")
    parameters = [each for _, each in thing.named_parameters()] if is_model else _parameters(thing)
    numbers: list[float] = []
    for parameter in parameters:
        if type(parameter).__name__ in ("Parameter", "Tensor") and parameter.is_floating_point():
            flat = parameter.detach().flatten()
            numbers += [len(flat), *flat[:: len(flat) // COMPARED + 1].tolist()]
    return np.array(numbers)


def whole_state(thing: Any, ranks: Ranks) -> Any:
    """It is of use on rank 0 only."""
    if _is_zero(thing):
        thing.consolidate_state_dict(to=0)
        return None if ranks.rank else thing.state_dict()
    state: Any = thing if isinstance(thing, (dict, list)) else thing.state_dict()
    for index, parameter in enumerate(_parameters(thing)):
        for part in filter(_is_spread, _leaves(state["state"].get(index))):
            if (part.shape, part.placements) != (parameter.shape, parameter.placements):
                kind = type(thing).__name__
                raise TypeError(
                    f"{kind}'s state is not sharded as its parameters are, so it cannot be saved."
                )
    return _mapped(state, state, lambda tensor, _: _gathered(tensor, keep=not ranks.rank))


def own_part(thing: Any, whole: Any) -> Any:
    """Of a whole state, what this rank's object loads."""
    if parameters := _parameters(thing):
        like = {
            index: {key: parameters[index] for key, v in own.items() if getattr(v, "ndim", 0)}
            for index, own in whole["state"].items()
        }
        return _mapped(whole, {"state": like}, _dealt)
    return _mapped(whole, _layout(thing), _dealt)


def _gathered(tensor: Any, keep: bool) -> Any:
    whole = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return whole.cpu() if keep else None


def _dealt(whole: Any, like: Any) -> Any:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements).to(like.device)


def _mapped(state: Any, like: Any, change: Any) -> Any:
    """With `change` applied wherever `like` has a DTensor."""
    if _is_spread(like):
        return change(state, like)
    if isinstance(state, dict) and isinstance(like, dict):
        twin = copy.copy(state)
        for key, inner in state.items():
            twin[key] = _mapped(inner, like.get(key), change)
        return twin
    if type(state) in (list, tuple) and type(like) is type(state) and len(like) == len(state):
        return type(state)(_mapped(*pair, change) for pair in zip(state, like, strict=True))
    return state


def _layout(thing: Any) -> Any:
    if hasattr(thing, "named_parameters"):
        return thing.state_dict()
    return thing if isinstance(thing, (dict, list)) else _parameters(thing)


def _parameters(thing: Any) -> list[Any]:
    return [each for group in getattr(thing, "param_groups", ()) for each in group["params"]]


def _leaves(state: Any) -> Iterator[Any]:
    if isinstance(state, (dict, list, tuple)):
        for inner in state.values() if isinstance(state, dict) else state:
            yield from _leaves(inner)
    else:
        yield state


def _is_zero(thing: Any) -> bool:
    return any(kind.__name__ == _ZERO for kind in type(thing).__mro__)


def _is_spread(thing: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(thing, module.DTensor)
