"""What a format of config files must offer, and the limits that hold for each."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from trialwatch._config.document_yaml_reader import MOST_DEPTH

MOST_VALUES = 500_000  # with every alias written out
TOO_DEEP = f"it is nested more than {MOST_DEPTH} levels deep."
TOO_MANY = f"with its aliases written out, it is over the limit of {MOST_VALUES:,} values."

# Is given a text and the dotted path at which it stands, and returns what to write in its place.
Relocate = Callable[[str, str], str]


class ConfigFormat(Protocol):
    """A parsed file. Its constructor raises `InputError` if the text is wrong or past a limit."""

    MOST_BYTES: int
    has_secrets: bool

    def __init__(self, text: str, relocate: Relocate) -> None: ...

    def has(self, name: str) -> bool: ...

    def single_values(self, names: list[str]) -> dict[str, Any]:
        """Those of these dotted names under which it has neither a list nor a mapping."""

    def paths(self) -> Iterator[str]:
        """The dotted path of each single value."""

    def with_params(self, params: dict[str, Any], masking: bool) -> str:
        """Its text with the parameters set. With `masking`, its own secrets are masked."""
