"""Masks the secrets in nested data: parameters, settings, attributes and command lines.

masked({"db": {"password": "x"}, "args": ["--token", "abcdef"]})
# {"db": {"password": "***"}, "args": ["--token", "***"]}
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from trialwatch._core.names import in_snake_case
from trialwatch._core.secrets import remember, without_secrets
from trialwatch._core.secrets_names import MASK, Meaning, is_secret, meaning_of

Mask = Callable[[str], str]

_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")
_WORD_WITH_A_VALUE = re.compile(r"([-+]*[\w.-]+)=(.*)", re.DOTALL)
_FORMS = ("value", "choices")  # in the long form of a parameter, these hold the parameter's values


def masked(value: Any, name: str = "") -> Any:
    """A copy with each secret masked. `name` is the name that the value stands under."""
    return _replaced(value, name, lambda secret: MASK)


def remember_secrets(value: Any, name: str = "") -> None:
    """From now on, mask the secrets that this value holds wherever they stand, as in an error."""

    def note(secret: str) -> str:
        remember(secret)
        return secret

    _replaced(value, name, note)


@lru_cache(maxsize=4096)
def name_within(outer: str, key: object) -> str:
    """The name that an entry of a mapping stands under, where the mapping's name is `outer`."""
    holds_secrets = in_snake_case(outer).endswith(("secrets", "credentials"))
    if key in _FORMS or holds_secrets:
        return outer if meaning_of(str(key)) is not Meaning.PASSWORD else str(key)
    return f"{outer.rpartition('.')[2]}.{key}"  # `wandb: {key: …}` is `wandb.key`


def name_of_word(outer: str, before: object, word: str) -> str:
    """The name that an item of a list stands under: the option before it, or else the list's."""
    follows_an_option = isinstance(before, str) and _OPTION.fullmatch(before)
    return str(before) if follows_an_option and not word.startswith("--") else outer


def _replaced(value: Any, name: str, mask: Mask) -> Any:
    if type(value) is float:  # the common case, for every attribute of every epoch
        return value
    if isinstance(value, dict):
        if value.keys() == {"name", "value"}:  # as Kubernetes lists an environment
            name = str(value["name"])
        return {
            _replaced(key, "", mask): _replaced(inner, name_within(name, key), mask)
            for key, inner in value.items()
        }
    if type(value) in (list, tuple):
        pairs = zip([None, *value], value, strict=False)
        return type(value)(_replaced_item(item, before, name, mask) for before, item in pairs)
    if is_secret(name, value):
        return mask(str(value))
    return without_secrets(value, mask) if isinstance(value, str) else value


def _replaced_item(item: Any, before: Any, name: str, mask: Mask) -> Any:
    """A list may be a command line, in which a word is named by the option before it."""
    if not isinstance(item, str):
        return _replaced(item, name, mask)
    name = name_of_word(name, before, item)
    word = _WORD_WITH_A_VALUE.fullmatch(item)
    if word and not is_secret(name, item) and is_secret(word[1], word[2]):
        return f"{word[1]}={mask(word[2])}"
    return _replaced(item, name, mask)
