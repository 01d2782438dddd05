"""Finds moving averages of the weights that are kept as plain tensors, and not as a module.

A loop may swap one into its model, evaluate, swap it out and only then log the metric. That leaves
no trace, so the average is kept beside the model's own weights.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from trialwatch._metrics.values import is_tensor
from trialwatch._spelling import in_snake_case

_WORDS_FOR_AN_AVERAGE = {"ema", "swa", "polyak", "shadow", "avg", "average", "averaged"}
# Where an average parks the model's own weights during a swap.
_WORDS_FOR_A_BACKUP = {"backup", "collected", "stored", "original"}


def is_called_an_average(name: str, thing: Any) -> bool:
    """By its variable's name, or its class's. Its tensors alone look like any copy of the model."""
    return not _WORDS_FOR_AN_AVERAGE.isdisjoint(_words_of(name) | _words_of(type(thing).__name__))


def averages_among(variables: Mapping[str, Any], models: Iterable[Any]) -> dict[str, Any]:
    """The dicts and lists of averaged weights, under names such as `ema.shadow`."""
    candidates = dict(_candidates(variables))
    if not candidates:
        return {}
    trained_shapes = [
        {weight.shape for _, weight in model.named_parameters() if weight.requires_grad}
        for model in models
    ]
    return {
        name: tensors
        for name, tensors in candidates.items()
        if any(shapes and shapes <= _shapes_in(tensors) for shapes in trained_shapes)
    }


def _candidates(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, thing in variables.items():
        if not is_called_an_average(name, thing):
            continue
        attributes = getattr(thing, "__dict__", {})
        parts = {f"{name}.{key}": part for key, part in attributes.items()}
        for path, part in {name: thing, **parts}.items():
            is_a_backup = not _WORDS_FOR_A_BACKUP.isdisjoint(_words_of(path))
            is_a_modules_own = path.endswith(("._parameters", "._buffers"))
            if issubclass(type(part), (dict, list)) and not (is_a_backup or is_a_modules_own):
                yield path, part


def _shapes_in(container: Any) -> set[Any]:
    """None at all, unless it holds only tensors."""
    items = list(container.values()) if isinstance(container, dict) else container
    has_only_tensors = all(map(is_tensor, items))
    return {item.shape for item in items} if has_only_tensors else set()


@lru_cache(maxsize=4096)
def _words_of(name: str) -> frozenset[str]:
    return frozenset(in_snake_case(name).split("_"))
