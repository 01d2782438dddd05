"""Reads the keys of a study whose objective is a program."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

_FOR_A_SHELL = re.compile(r"\|\|?|&&?|\S*;|<|\d?>[>&]?\S*|\S+\.(py|sh)[>|&]\S*")


def read_words(written: Any) -> list[str]:
    if isinstance(written, str):
        text = written.replace("\\\n", "")
        try:
            words, unquoted = shlex.split(text), re.sub(r"""'[^']*'|"[^"]*"|\\.""", "_", text)
        except ValueError as error:
            raise ValueError(f"it cannot be split into words: {error}.") from None
        if special := next(filter(_FOR_A_SHELL.fullmatch, unquoted.split()), None):
            raise ValueError(f"no shell runs it, so {special} would be a word. Write a script.")
    elif isinstance(written, (list, tuple)):
        words = list(map(_word, written))
    else:
        raise ValueError("write text, or a list of words.")
    if not words or any("\0" in word for word in words):
        raise ValueError("it needs a word or more, with no NUL in them.")
    return words


def _word(written: Any) -> str:
    if isinstance(written, Mapping) and list(written.values()) == [None]:
        return f"{{{next(iter(written))}}}"  # YAML took a placeholder for a mapping
    if type(written) not in (str, int, float) and not hasattr(written, "__fspath__"):
        raise ValueError(f"{written!r} is not a word. Put it in quotes.")
    return str(written)


def read_form(written: Any) -> str | dict[str, Any]:
    """A pattern, or a form's name with its text and any `where`. The reader knows the names."""
    if isinstance(written, str):
        return written
    forms = [key for key in written if key != "where"] if isinstance(written, Mapping) else []
    if len(forms) != 1:
        raise ValueError(
            "write a pattern in quotes, or one form such as {csv: metrics.csv}. "
            "Only `where` may stand beside a form."
        )
    (form,) = forms
    if written[form] is None:
        raise ValueError(f"{form!r} is not a form. Put a pattern in quotes.")
    if not isinstance(written[form], str) or not written[form]:
        raise ValueError(f"{form} takes text. Put it in quotes.")
    where = written.get("where") or {}
    if not isinstance(where, Mapping) or any(isinstance(v, list | dict) for v in where.values()):
        raise ValueError("`where` gives one value for each field, such as {phase: val}.")
    picks = {str(field): value for field, value in where.items()}
    return {form: written[form], "where": picks} if picks else {form: written[form]}


def read_value_words(written: Any) -> dict[Any, list[str]]:
    """One parameter's entry of `words`: the words for each of some values."""
    if not isinstance(written, Mapping) or not written:
        raise ValueError("write the words for each value, such as {true: --on, false: --off}.")
    return {value: _one_or_more_words(words) for value, words in written.items()}


def _one_or_more_words(written: Any) -> list[str]:
    if written is None:
        raise ValueError("a value has no words. For none, write [].")
    words = [_word(word) for word in (written if isinstance(written, list) else [written])]
    if any("\0" in word for word in words):
        raise ValueError("a word cannot hold a NUL.")
    return words
