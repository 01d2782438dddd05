"""`{name}` in a command's words, in a constant and in a pattern. `{{` and `}}` are braces."""

import re
from collections.abc import Callable

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


def names_in(word: str) -> list[str]:
    return [match[1] for match in PLACEHOLDER.finditer(word) if match[1] is not None]


def filled(word: str, text_of: Callable[[str], str]) -> str:
    return PLACEHOLDER.sub(
        lambda match: match[0][0] if match[1] is None else text_of(match[1]), word
    )
