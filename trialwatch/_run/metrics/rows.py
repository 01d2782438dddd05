"""What observers get as `context`: an epoch's row, or a batch's values."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from trialwatch._core.text import did_you_mean
from trialwatch._run.metrics.rows_values import Scalar, leaves


class Row(dict[str, Any]):
    """A dict in which `KEY/mean` also finds `KEY`."""

    def resolve(self, key: str) -> str | None:
        """The name under which the row holds `key`, if it does."""
        if dict.__contains__(self, key):
            return key
        bare = str(key).removesuffix("/mean")
        return bare if dict.__contains__(self, bare) else None

    def __missing__(self, key: str) -> Any:
        if (bare := self.resolve(key)) is None:
            raise KeyError(key)
        return self[bare]

    def __contains__(self, key: Any) -> bool:
        return self.resolve(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        found = self.resolve(key)
        return default if found is None else self[found]


class BatchValues(Mapping[str, float]):
    """A batch's values by key. Only reading one waits for its device."""

    def __init__(self, phase: str, values: Mapping[str, Any]) -> None:
        self.scalars: dict[str, Scalar] = dict(leaves(phase, values))

    def __getitem__(self, key: str) -> float:
        if key not in self.scalars:
            raise KeyError(f"This batch has no '{key}'. {did_you_mean(key, self.scalars)}")
        return float(self.scalars[key])

    def __contains__(self, key: object) -> bool:
        return key in self.scalars

    def __iter__(self) -> Iterator[str]:
        return iter(self.scalars)

    def __len__(self) -> int:
        return len(self.scalars)


def constant_in(history: Iterable[Row], key: str) -> Any:
    """The value of a key that was logged only once, such as a size: it holds for every epoch."""
    logged = list(islice((row[key] for row in history if key in row), 2))
    return logged[0] if len(logged) == 1 else None
