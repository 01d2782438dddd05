"""The text of a kept study file: the user's own, with the launch's settings in effect.

A key that has another value than in the user's file is commented out, and written anew at the end.
So every comment stays, and a reader sees what the launch has overridden:

    # trials: 40  # about an hour
    space: …

    # Set by the launch, or for this copy:
    trials: 60
    output: "../.."
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trialwatch._config.document import parse_yaml
from trialwatch._config.document_writer import settings_as_yaml
from trialwatch._core.errors import InputError
from trialwatch._study.copying.masked_source import masked_files

_HEADING = "# Set by the launch, or for this copy:\n"
_HEADING_WITH_NO_FILE = "# The study was given from Python, with these settings.\n"


def study_text(original: str | None, settings: Mapping[str, Any]) -> str:
    """A text that gives these settings, and keeps what it can of the `original`.

    Secrets in the `settings` are left for the caller to mask.
    """
    if original is None:
        return _HEADING_WITH_NO_FILE + settings_as_yaml(settings)
    written = _data_of(original)
    rewritten = [key for key in {**written, **settings} if not _agree(written, settings, key)]
    if not rewritten:
        return original

    # In a comment, the name that a secret stands under would no longer be seen.
    path = Path("study.yaml")
    masked = masked_files({path: original.encode()})[path].decode()
    added = {key: settings[key] for key in rewritten if key in settings}
    ending = f"\n{_HEADING}{settings_as_yaml(added) if added else ''}"
    with suppress(InputError):  # as when an alias loses its anchor, or the file is JSON
        result = _data_of(_commented_out(original, rewritten) + ending)
        if all(_agree(result, settings, key) for key in {**result, **settings}):
            return _commented_out(masked, rewritten) + ending
    return f"{as_comment(masked)}\n{_HEADING}{settings_as_yaml(settings)}"


def as_comment(text: str) -> str:
    """Some lines, with a `#` before each."""
    return "".join(f"# {line}".rstrip() + "\n" for line in text.splitlines())


def _data_of(text: str) -> dict[str, Any]:
    data = parse_yaml(text, "the kept study file").data
    return data if isinstance(data, dict) else {}


def _agree(one: Mapping[str, Any], other: Mapping[str, Any], key: str) -> bool:
    """Whether both have a key with the same value. 1 and 1.0 differ, and NaN equals itself."""
    return key in one and key in other and repr(one[key]) == repr(other[key])


def _commented_out(text: str, keys: Collection[str]) -> str:
    """A study file's text, with the lines of some of its top-level keys made comments."""
    places = parse_yaml(text, "the kept study file").places
    key_by_line = {place.line: path[0] for path, place in places.items() if len(path) == 1}
    lines = []
    key = None
    for number, line in enumerate(text.removesuffix("\n").split("\n"), start=1):
        key = key_by_line.get(number, key)
        is_content = line.strip() and not line.startswith("#")
        lines.append(f"# {line}\n" if key in keys and is_content else f"{line}\n")
    return "".join(lines)
