"""Values that cannot change a result, so that a new one is no change of a study."""

import re
from collections.abc import Sequence
from typing import Any

from trialwatch._core.masking import masked, name_within
from trialwatch._core.names import in_snake_case
from trialwatch._core.secrets_names import MASK, is_secret

_LOG_FOLDER = re.compile(r"(^|_)(logs?|logging|tensorboard|tb|wandb)_?(dir|folder|path|file)$")


def is_incidental(name: str, value: object) -> bool:
    """Whether a value is a secret, or says where logs go."""
    return is_secret(name, value) or (isinstance(value, str) and _is_log_folder(name))


def without_incidentals(value: Any, name: str = "") -> Any:
    """A copy of nested data, or of a command line, with a mask in place of each such value."""
    if isinstance(value, dict):
        return {
            key: without_incidentals(inner, name_within(name, key)) for key, inner in value.items()
        }
    if isinstance(value, (list, tuple)):
        return _without_log_folders(masked(list(value), name))
    return MASK if is_incidental(name, value) else masked(value, name)


def _without_log_folders(words: Sequence[Any]) -> list[Any]:
    kept = []
    for before, word in zip([None, *words], words, strict=False):
        if not isinstance(word, str):
            word = without_incidentals(word)
        elif "=" in word and _is_log_folder(option := word.partition("=")[0]):
            word = f"{option}={MASK}"
        elif isinstance(before, str) and before.startswith("-") and "=" not in before:
            word = MASK if _is_log_folder(before) else word
        kept.append(word)
    return kept


def _is_log_folder(name: str) -> bool:
    return _LOG_FOLDER.search(in_snake_case(name)) is not None
