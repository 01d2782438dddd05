"""Reads the keys of a study whose objective is a program."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from trialwatch._text import did_you_mean

FORMS = ("regex", "csv", "jsonl", "tensorboard")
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


def read_form(written: Any) -> str | dict[str, str]:
    if isinstance(written, str):
        return written
    if not isinstance(written, Mapping) or len(written) != 1:
        raise ValueError("write a pattern in quotes, or one form such as {csv: metrics.csv}.")
    ((form, text),) = written.items()
    if form not in FORMS:
        hint = "Put a pattern in quotes." if text is None else did_you_mean(form, FORMS)
        raise ValueError(f"{form!r} is not a form. {hint}")
    if not isinstance(text, str) or not text:
        raise ValueError(f"{form} takes text. Put it in quotes.")
    return {form: text}
