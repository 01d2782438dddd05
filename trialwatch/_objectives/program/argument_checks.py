"""Makes sure that the values which scripts easily misread arrive: false, null and lists.

`--augment=False` is true under argparse's `type=bool`, and a null that is left out is the script's
default. So the script's own parser is tried on each such value, and on words that might mend it.
"""

import difflib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from trialwatch._config.parameters import Range, values_of
from trialwatch._config.study_file import StudyFile
from trialwatch._core.errors import InputError
from trialwatch._core.masking import masked
from trialwatch._core.serialization import as_text
from trialwatch._core.text import printable
from trialwatch._objectives.program.argparse_probe import Answer, Parsed, ask
from trialwatch._objectives.program.arguments import apart, as_word
from trialwatch._objectives.program.command_line import (
    OPTION,
    CommandLine,
    TrialIdentity,
    key_of_words,
    last_word,
)

# Says why a value does not arrive in a script, and which words would mend that.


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


MOST_VALUES = 20  # of one parameter that are tried


@dataclass(frozen=True)
class Try:
    """One command line to parse: a parameter at a value, in the study's words or in others."""

    name: str = ""
    value: Any = None
    words: list[str] | None = None
    is_alone: bool = True  # the other parameters that are easily misread are left out

    @property
    def key(self) -> str:
        return json.dumps([self.name, key_of_words(self.value), self.words, self.is_alone])


def check_arrival(study: StudyFile, line: CommandLine) -> frozenset[str] | None:
    """Refuse a value that does not arrive. Return the script's flags, if it was asked for them."""
    if study.settings.arguments == "hydra":  # its grammar has a word for every value
        return None
    check = _Check(study, line)
    if not check.delicate and not check.needs_the_flags():
        return None
    check.ask()
    check.refuse_an_unknown_option()
    if findings := [finding for name in check.delicate for finding in check.findings(name)]:
        refuse(study, findings)
    return check.answer.flags


class _Check:
    def __init__(self, study: StudyFile, line: CommandLine) -> None:
        self._study, self._line = study, line
        self._values = {
            name: list(values_of(parameter))
            for name, parameter in study.space.parameters.items()
            if name in line.passed and not isinstance(parameter, Range)
        }
        delicate = {name: list(filter(_is_delicate, vs)) for name, vs in self._values.items()}
        self.delicate = {name: values[:MOST_VALUES] for name, values in delicate.items() if values}
        self.answer = Answer()
        self._results: dict[str, Parsed] = {}
        self._is_alone = True

    def needs_the_flags(self) -> bool:
        """Whether a placeholder follows an option, and may be left out or be an option itself."""
        for name in filter(self._line.follows_an_option, self._line.passed):
            texts = [value for value in self._values.get(name, ()) if isinstance(value, str)]
            if name in self._study.space.conditions or any(map(OPTION.match, texts)):
                return True
        return False

    def ask(self) -> None:
        tries = [each for is_alone in (True, False) for each in self._tries(is_alone)]
        self.answer = ask(self._line, lambda trial: [self._words(each, trial) for each in tries])
        self._results = {
            t.key: result for t, result in zip(tries, self.answer.results, strict=False)
        }
        # Where one of them is required, the others cannot be left out.
        self._is_alone = not self.answer.results or not self.answer.results[0].error

    def refuse_an_unknown_option(self) -> None:
        """`weight_decay` is passed as --weight_decay, where the script may have --weight-decay."""
        for name in self._line.passed if self.answer.options else ():
            values = self._values.get(name, [0.0])
            plain = [value for value in values if not _is_delicate(value)]
            option = self._option(name)
            if not plain or option in self.answer.options:
                continue
            tries = [Try(), *(Try(name, value) for value in plain[:1])]
            errors = [self._results[each.key].error for each in tries if each.key in self._results]
            if any("nrecognized" in error and option in error for error in errors):
                said = f"the script has no option {option}."
                for near in difflib.get_close_matches(option, self.answer.options, n=1):
                    said += f" Did you mean {near}? Then write {near} {{{name}}} in the command."
                self._study.document.refuse(("space", name), said)

    def findings(self, name: str) -> list[Finding]:
        """The values that surely do not arrive; or else the unsure ones that need spelling out."""
        found = [finding for value in self.delicate[name] if (finding := self._find(name, value))]
        certain = [finding for finding in found if finding.doubt.is_certain]
        return certain or [each for each in found if not self._is_spelt_out(name, each.value)]

    def _tries(self, is_alone: bool) -> Iterator[Try]:
        yield Try(is_alone=is_alone)
        for name, values in self.delicate.items():
            for value in [*values, *(self._contrast(name, value) for value in values)]:
                yield Try(name, value, is_alone=is_alone)
            for value in values:
                for words in spellings_of(self._option(name), value):
                    yield Try(name, value, words, is_alone)

    def _words(self, tried: Try, trial: TrialIdentity) -> list[str]:
        params = self._line.first_point()
        if tried.is_alone:
            params = {name: value for name, value in params.items() if name not in self.delicate}
        own_words = dict(self._line.own_words)
        if tried.name:
            params[tried.name] = tried.value
        if tried.words is not None:
            own_words[tried.name] = {key_of_words(tried.value): tried.words}
        return self._line.words(params, trial, own_words=own_words)

    def _result(self, name: str, value: Any, words: list[str] | None = None) -> Parsed:
        return self._results[Try(name, value, words, self._is_alone).key]

    def _contrast(self, name: str, value: Any) -> Any:
        """Another value, to see which of the script's values follow this parameter."""
        if isinstance(value, bool):
            return not value
        others = (other for other in self._values[name] if as_text(other) != as_text(value))
        return next(others, 1 if value is None else None)

    def _find(self, name: str, value: Any) -> Finding | None:
        passed = self._own_words(name, value)
        if self._line.has_config and not passed:
            return None  # the config has it
        if self.answer.problem:
            said = f"The script cannot be asked what it makes of that: {self.answer.problem}."
            return None if value is True else Finding(name, value, passed, Doubt(said, False))
        doubt = self._judge(name, value)
        if doubt is None:
            return None
        spellings = spellings_of(self._option(name), value)
        mend = next((words for words in spellings if self._arrives(name, value, words)), None)
        return Finding(name, value, passed, doubt, mend)

    def _judge(self, name: str, value: Any) -> Doubt | None:
        """What is wrong with a value, if anything is."""
        result, other = self._result(name, value), self._result(name, self._contrast(name, value))
        plain = self._results[Try(is_alone=self._is_alone).key]
        if result.error:
            spellings = spellings_of(self._option(name), value)
            parses = [plain, other, *(self._result(name, value, words) for words in spellings)]
            is_its_fault = not self.answer.was_hindered and any(not each.error for each in parses)
            return Doubt(f"The script refuses that: {result.error.rstrip('.')}.", is_its_fault)
        if set(result.left) - set(plain.left):
            return Doubt("The script's parser leaves that over, perhaps for another one.", False)
        keys = self._destinations(name, result, other)
        got = [result.values.get(key) for key in keys]
        if any(_is_equal(each, value) for each in got):
            return None
        if isinstance(value, bool):
            return self._judge_a_boolean(name, value, keys, result, other)
        if self._has_words(name, value):
            return None  # the script may have its own way to say it, such as 0 for no limit
        is_named = bool(self._named_destinations(name, result))
        if value is None and not keys:
            return None
        if value is None or any(_is_mangled(each, value) for each in got):
            return Doubt(f"The script makes {_shown(got)} of that.", is_named)
        return None  # it has parsed the list or the mapping into something of its own

    def _judge_a_boolean(
        self, name: str, value: bool, keys: list[str], result: Parsed, other: Parsed
    ) -> Doubt | None:
        """The script has not made the same boolean of it, under these names."""
        got = [result.values.get(key) for key in keys]
        said = f"The script makes {_shown(got)} of that"
        if not other.error and got == [other.values.get(key) for key in keys]:
            has_both = any(each is (not value) for each in self._values[name])
            said += f", as it does of {as_text(not value)}."
            return Doubt(said, True) if has_both or got else None
        if self._has_words(name, value):
            return None
        if any(isinstance(each, str | list) for each in got):
            return Doubt(f"{said}.", False)  # it may parse that text later
        # Under another name, as `cuda` is for `no_cuda`, it may rightly be the opposite.
        has_its_name = any(last_word(key) == last_word(name) for key in keys)
        return Doubt(f"{said}.", True) if has_its_name else None

    def _has_words(self, name: str, value: Any) -> bool:
        return key_of_words(value) in self._line.own_words.get(name, ())

    def _arrives(self, name: str, value: Any, words: list[str]) -> bool:
        result = self._result(name, value, words)
        if result.error or set(result.left) & set(words):
            return False
        keys = self._named_destinations(name, result)
        return bool(keys) and all(_is_equal(result.values[key], value) for key in keys)

    def _destinations(self, name: str, result: Parsed, other: Parsed) -> list[str]:
        """Under which of its names the script keeps a parameter."""
        named = self._named_destinations(name, result)
        if named or other.error:
            return named
        return [key for key, value in result.values.items() if other.values.get(key) != value]

    def _named_destinations(self, name: str, result: Parsed) -> list[str]:
        options = [o for o in self._line.options_before(name) if self._is_its_own(o, name)]
        dests = [self.answer.options[o]["dest"] for o in options if o in self.answer.options]
        for wanted in [*dests, *(option.lstrip("-") for option in options), name]:
            ending = "." + wanted.replace("-", "_")
            found = [k for k in result.values if f".{k}".replace(".init_args", "").endswith(ending)]
            if found:
                return [min(found, key=len)]
        return []

    def _is_its_own(self, option: str, name: str) -> bool:
        """A flag before a placeholder has nothing to do with it."""
        return option not in (self.answer.flags or ()) or option == f"--{name}"

    def _option(self, name: str) -> str:
        return next(iter(self._line.options_before(name)), f"--{name}")

    def _is_spelt_out(self, name: str, value: Any) -> bool:
        """Whether the study file says how the value is to be passed."""
        settings = self._study.settings
        has_words = self._has_words(name, value)
        return has_words or name in settings.switches or settings.arguments is not None

    def _own_words(self, name: str, value: Any) -> list[str]:
        """The words that a value adds to the command."""
        trial = TrialIdentity(self._study.trials_folder, 0, "")
        without, words = (self._words(each, trial) for each in (Try(), Try(name, value)))
        for word in without:
            if word in words:
                words.remove(word)
        return words


def _is_delicate(value: Any) -> bool:
    return value is None or isinstance(value, bool | list | tuple | dict)


def _is_equal(got: Any, value: Any) -> bool:
    """The items of a list may arrive as text, as any plain number does without a `type`."""
    if isinstance(value, list | tuple):
        is_as_long = isinstance(got, list) and len(got) == len(value)
        return is_as_long and all(map(_is_equal, got, value))
    if isinstance(value, dict):
        has_its_keys = isinstance(got, dict) and got.keys() == set(map(str, value))
        return has_its_keys and all(_is_equal(got[str(key)], value[key]) for key in value)
    if value is None or isinstance(value, bool):
        return bool(got == value)
    return bool(got == value or str(got) in (str(value), apart(value)))


def _is_mangled(got: Any, value: Any) -> bool:
    """Whether a list has become its own text in a list, or the letters of that, or nothing."""
    if not isinstance(value, list | tuple) or not isinstance(got, list):
        return got is None and value is not None
    return len(got) != len(value) or as_word(value) in got


def _shown(got: list[Any]) -> str:
    return ", ".join(map(repr, got))[:100] or "the same"
