"""Finds moving averages of the weights that are kept as plain tensors, and not as a module.

A loop may swap one into its model, evaluate, swap it out and only then log the metric. That leaves
no trace, so the average is kept beside the model's own weights.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any

from trialwatch._core.names import in_snake_case
from trialwatch._run.metrics.rows_values import is_tensor

_WORDS_FOR_AN_AVERAGE = {"ema", "swa", "polyak", "shadow", "avg", "average", "averaged"}
# Where the model's own weights are parked during a swap, and averages of something else.
_WORDS_FOR_OTHER_TENSORS = {"backup", "collected", "stored", "original", "grad", "grads", "sq"}


def averages_among(variables: Mapping[str, Any], models: Collection[Any]) -> dict[str, Any]:
    """The dicts and lists of averaged weights, under names such as `ema.shadow`."""
    # One container may be reached under several names, and should be stored once.
    by_identity = {id(part): (path, part) for path, part in _candidates(variables)}
    return {
        path: part
        for path, part in by_identity.values()
        if any(_has_weights_like(part, model) for model in models)
    }


def _candidates(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each dict or list that is named like an average, with its dotted path.

    Only a name, a variable's or a class's, tells an average from any other copy of the model.
    """
    for name, thing in variables.items():
        if not (_means_an_average(name) or _means_an_average(type(thing).__name__)):
            continue
        attributes = getattr(thing, "__dict__", {})
        parts = {f"{name}.{key}": part for key, part in attributes.items()}
        for path, part in {name: thing, **parts}.items():
            is_other = not _WORDS_FOR_OTHER_TENSORS.isdisjoint(_words_of(path))
            is_a_modules_own = path.endswith(("._parameters", "._buffers"))
            if issubclass(type(part), (dict, list)) and not (is_other or is_a_modules_own):
                yield path, part


def _has_weights_like(container: Any, model: Any) -> bool:
    """Whether the container holds its own tensors, shaped like the model's trainable parameters."""
    items = list(container.values()) if isinstance(container, dict) else container
    if not items or not all(map(is_tensor, items)):
        return False
    from torch.nn.parameter import is_lazy

    trained = [weight for _, weight in model.named_parameters() if weight.requires_grad]
    if not trained or any(map(is_lazy, [*trained, *items])):
        return False
    is_the_models_own = any(item is trained[-1] for item in items)
    shapes = {item.shape for item in items}
    return not is_the_models_own and all(weight.shape in shapes for weight in trained)


@lru_cache(maxsize=4096)
def _means_an_average(name: str) -> bool:
    return not _WORDS_FOR_AN_AVERAGE.isdisjoint(_words_of(name))


@lru_cache(maxsize=4096)
def _words_of(name: str) -> frozenset[str]:
    return frozenset(in_snake_case(name).split("_"))
