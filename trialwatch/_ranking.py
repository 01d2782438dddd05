"""Which trials are the best, for one objective or several."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Losses = tuple[float, ...]  # an item's values, signed so that lower is better


def losses(values: Sequence[float], maximize: Sequence[bool]) -> Losses:
    return tuple([-v if up else v for v, up in zip(values, maximize, strict=True)])


def covers(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether `one` is at least as good in every objective."""
    return all(ours <= theirs for ours, theirs in zip(one, other, strict=True))


def front(items: Iterable[Item], losses_of: Callable[[Item], Losses]) -> list[Item]:
    """The items that no other beats in every objective, by the first objective."""
    kept: list[tuple[Losses, Item]] = []
    for point, item in sorted(((losses_of(i), i) for i in items), key=lambda pair: pair[0]):
        if not any(other != point and covers(other, point) for other, _ in reversed(kept)):
            kept.append((point, item))
    return [item for _, item in kept]


def leaders(items: Iterable[Item], losses_of: Callable[[Item], Losses], most: int) -> list[Item]:
    """The `most` best; with several objectives, the whole front and then the best by the first."""
    ranked = sorted(items, key=losses_of)
    if not ranked or not most or len(losses_of(ranked[0])) == 1:
        return ranked[:most]
    best = front(ranked, losses_of)
    chosen = set(map(id, best))
    return best + [item for item in ranked if id(item) not in chosen][: max(0, most - len(best))]
