"""Stands in for a value that a checkpoint could not hold.

Most such values, like the last batch, are replaced before they are used again. Nothing is lost
then, so the trial starts over only when one is used.
"""

from collections.abc import Callable
from typing import Any, NoReturn


class LostOnResuming:
    """Any use of it calls `used`, which is expected to raise."""

    def __init__(self, used: Callable[[], None]) -> None:
        object.__setattr__(self, "used", used)

    def __getattribute__(self, name: str) -> Any:
        object.__getattribute__(self, "used")()
        return object.__getattribute__(self, name)


def _use(lost: LostOnResuming, *_: Any, **__: Any) -> NoReturn:
    object.__getattribute__(lost, "used")()
    raise TypeError("This value was lost when a trial resumed.")


# Python looks these up on the class, so `__getattribute__` does not see them.
_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow and or xor lshift rshift"
_PROTOCOLS = (
    "bool len iter next reversed contains getitem setitem delitem setattr call enter exit str "
    "format hash eq ne lt le gt ge int float index round neg pos abs invert fspath"
)
for _name in [*_PROTOCOLS.split(), *(side + op for op in _OPERATORS.split() for side in ("", "r"))]:
    setattr(LostOnResuming, f"__{_name}__", _use)
