"""Says why a value does not arrive in a script, and which words would mend that."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from trialwatch._config.study_file import StudyFile
from trialwatch._core.errors import InputError
from trialwatch._core.masking import masked
from trialwatch._core.serialization import as_text
from trialwatch._core.text import printable
from trialwatch._objectives.program.arguments import apart, as_word
from trialwatch._objectives.program.command_line import OPTION
from trialwatch._objectives.program.command_line_checks import key_of_words


class Doubt(NamedTuple):
    said: str
    is_certain: bool  # else it is enough that the study file says how the value is passed


@dataclass
class Finding:
    """A value that may not arrive."""

    name: str
    value: Any
    words: list[str]  # in which it would be passed
    doubt: Doubt
    mend: list[str] | None = None  # words that do arrive


def spellings_of(option: str, value: Any) -> list[list[str]]:
    """The ways in which scripts take such a value, the plainest first."""
    spellings: list[list[str]] = []
    for each in dict.fromkeys([option, option.replace("_", "-")]):
        stem, dot, last = each.lstrip("-").rpartition(".")
        if value is True:
            spellings += [[each], [], [f"{each}=True"], [f"{each}=true"], [f"{each}=1"]]
        elif value is False:
            spellings += [[f"--{stem}{dot}no-{last}"], [f"--{stem}{dot}no_{last}"], []]
            spellings += [[f"{each}={word}"] for word in ("False", "false", "0", "")] + [[each]]
        elif value is None:
            spellings += [[f"{each}={word}"] for word in ("None", "null", "none")] + [[], [each]]
        elif isinstance(value, dict):
            spellings += [[f"{each}={as_word(value)}"], [f"{each}={value!r}"]]
        else:
            items = list(map(apart, value))
            spellings += [
                [each, *items],
                [f"{each}={','.join(items)}"],
                [f"{each}={as_word(value)}"],
            ]
            spellings += [[f"{each}={item}" for item in items], [f"{each}={value!r}"]]
    return spellings


def refuse(study: StudyFile, findings: list[Finding]) -> NoReturn:
    """A line for each parameter, and then one `words` that mends all that can be mended."""
    by_name: dict[str, list[Finding]] = {}
    for finding in findings:
        by_name.setdefault(finding.name, []).append(finding)
    lines, entries = [], []
    for name, found in by_name.items():
        first = found[0]
        how = f"passed as {' '.join(masked(first.words))}" if first.words else "left out"
        said = f"{as_text(first.value, name)} would be {how}. {first.doubt.said}"
        if all(finding.mend is not None for finding in found):
            mends = ", ".join(f"{_as_key(each.value)}: {_as_words(each.mend)}" for each in found)
            entries.append(f"{name}: {{{mends}}}")
        else:
            said += f" {_advice(first)}"
        lines.append(study.document.describe(("space", name), said))
    if entries:
        opening = "Add to" if study.settings.words else "Write"
        lines.append(printable(f"{opening} words: {{{', '.join(entries)}}}"))
    raise InputError("\n".join(lines))


def _advice(finding: Finding) -> str:
    """For a value of which no spelling is known to arrive."""
    name, value = finding.name, finding.value
    words = f"`words: {{{name}: {{{_as_key(value)}: [WORD, …]}}}}`"
    if finding.doubt.is_certain:
        meant = " To train the script's default, write no word: []." if value is None else ""
        return f"Give its exact words, as in {words}, or take it out of the space.{meant}"
    if isinstance(value, bool):
        other = f"`switches: [{name}]`"
    else:
        other = "`arguments: spaced`" if isinstance(value, list | tuple) else "`arguments: python`"
    return f"If that is right, write `arguments: equals`. If not, write {other}, or {words}."


def _as_key(value: Any) -> str:
    key = key_of_words(value)
    return json.dumps(key, ensure_ascii=False) if isinstance(value, list | tuple | dict) else key


def _as_words(words: list[str] | None) -> str:
    quoted = [w if OPTION.fullmatch(w) else json.dumps(w, ensure_ascii=False) for w in words or ()]
    return quoted[0] if len(quoted) == 1 else f"[{', '.join(quoted)}]"
