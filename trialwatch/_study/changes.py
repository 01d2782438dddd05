"""Finds what has changed since a study's trials were trained: its code, or its constants.

The study stores the code that it stands for under one attribute, with a version that goes up at
each change. A trial stores the version under which it began, and resumes only under that one.
"""

import json
import os
import re
import shlex
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, NoReturn

from optuna.trial import TrialState

from trialwatch._config import packing
from trialwatch._config.study_file import Definition, StudyFile
from trialwatch._core import keys
from trialwatch._core.errors import InputError
from trialwatch._core.secrets import MASK
from trialwatch._core.serialization import as_text, normalize_stored
from trialwatch._storage import leases, reads, writes
from trialwatch._storage.database import Sql
from trialwatch._storage.records import StoredStudy
from trialwatch._study.code.fingerprint import OBJECTIVE, Fingerprint
from trialwatch._study.code.syntax import digest_of, without_incidentals

MOST_NAMED = 8  # changes, in a message
FRESH_RERUNS = "trains every repeat with today's code, apart from those of the search's code."
_SETTINGS = ("objective", "command", "config", "arguments", "switches", "words", "read")
_PLAIN_REFERENCE = re.compile(r"[^()]+[:.]\s*\w+")


@dataclass(frozen=True)
class CurrentSetup:
    """The study as this launch would train it."""

    study: StudyFile
    definition: Definition
    code: Fingerprint

    @property
    def digest(self) -> str:
        """Of the code as a whole."""
        return digest_of(as_text([self.code.digests, without_incidentals(self.settings)]))

    @property
    def settings(self) -> dict[str, Any]:
        """Those that say what is run, and how its numbers are read."""
        understood = self.study.as_understood()
        return {key: understood[key] for key in _SETTINGS if key in understood}


class Differences:
    """`of_code` and `of_constants` each hold a sentence for every change."""

    def __init__(self, stored: StoredStudy, today: CurrentSetup) -> None:
        self._today = today
        self._launch = stored.launches[-1] if stored.launches else {}
        self._record: dict[str, Any] = stored.user_attrs.get(keys.CODE, {})
        self.of_code = list(self._code_changes()) if self._launch else []
        self.of_constants = list(self._constant_changes()) if self._launch else []

    @property
    def all(self) -> list[str]:
        return self.of_code + self.of_constants

    @property
    def version(self) -> int:
        """Today's version of the code. It stays where the user has said that it is the same."""
        is_new = bool(self.all) and self._today.study.settings.changed != "same"
        return self.stored_version + is_new

    @property
    def stored_version(self) -> int:
        return int(self._record.get("version", 0))

    def record(self, version: int) -> dict[str, Any]:
        """Today's code, as it is stored. A file that is not used today may be used again."""
        earlier = self._record.get("digests", {}) if version == self.stored_version else {}
        return {
            "version": version,
            "digests": earlier | self._today.code.digests,
            "entry": self._today.code.entry,
            "settings": self._today.settings,
            "folder": str(self._today.study.folder),
        }

    def _code_changes(self) -> Iterator[str]:
        then = self._record or self._launch
        before, now = then["settings"], self._today.settings
        settings = list(self._setting_changes(before, now, then.get("folder")))
        yield from settings
        if not self._record:
            yield from () if settings else self._changes_by_old_hashes()
            return
        code = self._today.code
        stored = self._record["digests"]
        edited = [
            name
            for name in code.digests
            if stored.get(name, code.digests[name]) != code.digests[name]
        ]
        # A function may move to a file of another name, as long as that holds the same code.
        has_moved = _is_another(before.get("objective"), now.get("objective"))
        if OBJECTIVE in edited or (has_moved and code.entry != self._record["entry"]):
            yield f"the objective was {before.get('objective')}, and is {now.get('objective')}"
        yield from (f"{name} has changed" for name in edited if name != OBJECTIVE)

    def _setting_changes(
        self, before: Mapping[str, Any], now: Mapping[str, Any], folder: str | None
    ) -> Iterator[str]:
        old_command, new_command = before.get("command"), now.get("command")
        if (
            not self._record
            and old_command
            and new_command
            and len(old_command) == len(new_command)
        ):
            pairs = zip(old_command, new_command, strict=True)  # it masked more than secrets
            old_command = [new if old.endswith(MASK) else old for old, new in pairs]
        if not self._is_same(_on_any_host(old_command), _on_any_host(new_command), "", folder):
            yield f"it ran {_trainer(before)}, and now runs {_trainer(now)}"
            return
        if not self._is_same(before.get("config"), now.get("config"), "", folder):
            yield f"the config was {before.get('config')}, and is {now.get('config')}"
        if _forms_that_score(before, self._today) != _forms_that_score(now, self._today):
            yield "`read` has changed"
        if before.get("arguments", "equals") != now.get("arguments", "equals"):
            yield "`arguments` has changed"
        switched = set(before.get("switches", ())) ^ set(now.get("switches", ()))
        if switched & self._launch["space"].keys() & self._today.definition.space.keys():
            yield "`switches` has changed"
        for name in self._launch["space"].keys() & self._today.definition.space.keys():
            old, new = (settings.get("words", {}).get(name, {}) for settings in (before, now))
            if any(old.get(value) != new.get(value) for value in self._values_tried(name)):
                yield f"the `words` of {name} have changed"

    def _values_tried(self, name: str) -> list[str]:
        """As the keys of `words` are stored. A choice that is added today may bring its own."""
        form = self._launch["space"][name]
        if "low" in form:
            return [*self._today.settings.get("words", {}).get(name, ())]
        values = form.get("choices", [form.get("value")])
        return [value if isinstance(value, str) else json.dumps(value) for value in values]

    def _changes_by_old_hashes(self) -> Iterator[str]:
        """Earlier releases hashed the objective's file, and later also what it imports."""
        before = self._launch["settings"].get("objective")
        now = self._today.settings.get("objective")
        if _is_another(before, now) and _last_word(before) != _last_word(now):
            yield f"the objective was {before}, and is {now}"
        elif self._launch["source"] != self._today.definition.source:
            yield "the objective's source has changed"
        elif "code" in self._launch and self._launch["code"] not in self._old_checksums():
            yield "a module that it imports has changed"

    def _old_checksums(self) -> set[int]:
        """With and without the files that nothing imports, which may be logs that came later."""
        packed = packing.pack(self._today.study).files
        used = {file.path for file in self._today.code.files}
        choices = (packed.values(), [text for path, text in packed.items() if path in used])
        return {zlib.crc32(b"".join(sorted(texts))) for texts in choices}

    def _constant_changes(self) -> Iterator[str]:
        """A constant that is added or removed stands against the function's default."""
        before, now = self._launch["space"], self._today.definition.space
        defaults = self._today.definition.defaults
        seconds = self._launch["settings"].get("time_per_trial")
        if seconds != self._today.study.settings.time_per_trial:
            yield "`time_per_trial` has changed"
        for name in before | now:
            default = {"value": defaults[name]} if name in defaults else {}
            old, new = before.get(name, default), now.get(name, default)
            if any(form and "value" not in form for form in (old, new)):
                continue  # it is searched, or was, so each trial has its own value
            if not old and not _may_have_applied(new, before):
                continue
            if old and new:
                folder = self._launch.get("folder")
                if self._is_same(
                    normalize_stored(old["value"]), normalize_stored(new["value"]), name, folder
                ):
                    continue
            elif without_incidentals((old or new)["value"], name) == MASK:
                continue
            yield f"the constant {name} was {_shown(old, name)}, and is {_shown(new, name)}"

    def _is_same(self, old: Any, new: Any, name: str, old_folder: str | None) -> bool:
        """But for secrets, log folders, and where the checkout is."""
        old_text, new_text = (as_text(without_incidentals(value, name)) for value in (old, new))
        moved = old_text.replace(old_folder, str(self._today.study.folder)) if old_folder else ""
        return new_text in (old_text, moved)


def has_results_to_keep_apart(sql: Sql, study_id: int) -> bool:
    """Whether a trial has completed, or may yet complete in a launch that is running."""
    return bool(reads.numbers_in(sql, study_id, TrialState.COMPLETE) or leases.live(sql, study_id))


def doubted_trials(sql: Sql, study_id: int) -> list[str]:
    """A sentence for each ranked trial that may have read a file as it was during an edit."""
    doubted = reads.system_attr(sql, study_id, keys.DOUBTED)
    trials = [reads.read_trial(sql, trial_id) for trial_id in doubted]
    excluded = reads.excluded(sql, study_id)
    return [
        f"trial {trial.number} was starting while {doubted[trial.id]} was edited, and may have "
        "trained that edit (`trialwatch exclude` takes it out)"
        for trial in trials
        if trial.state == TrialState.COMPLETE and trial.number not in excluded
    ]


def forget_doubts(sql: Sql, study_id: int) -> None:
    for trial_id in reads.system_attr(sql, study_id, keys.DOUBTED):
        writes.apply(sql, trial_id, writes.Changes(system_attrs={keys.DOUBTED: None}))


def refuse(changes: list[str], fresh: str) -> NoReturn:
    """Stop the launch with the two ways on. `fresh` says what `changed=fresh` would do."""
    named = [f"  - {change}" for change in changes[:MOST_NAMED]]
    if len(changes) > MOST_NAMED:
        named.append(f"  - and {len(changes) - MOST_NAMED} more")
    lines = [
        "New trials could not be compared with the study's earlier ones:",
        *named,
        "Undo that, or run the command again with one of these:",
        f"  changed=fresh  {fresh}",
        "  changed=same   goes on as before. Say so only if this cannot change a result.",
    ]
    raise InputError("\n".join(lines))


def what_fresh_does(name: str, aside: str) -> str:
    return f"keeps the earlier trials as the study '{aside}', and starts '{name}' warm from it."


def _trainer(settings: Mapping[str, Any]) -> str:
    if "command" in settings:
        return f"`{shlex.join(settings['command'])}`"
    return str(settings.get("objective"))


def _on_any_host(command: list[str] | None) -> list[str] | None:
    """Python is the same program wherever it is installed."""
    if command and re.fullmatch(r"python[\d.]*", os.path.basename(command[0])):
        return ["python", *command[1:]]
    return command


def _forms_that_score(settings: Mapping[str, Any], today: CurrentSetup) -> list[Any]:
    """Of `read`, the forms that may give a metric or a constraint. Others only add columns."""
    needed = [*today.study.settings.metric, *today.study.settings.constraints]
    names = [key.removesuffix("/mean") for key in needed]
    return [
        form
        for form in settings.get("read", ())
        if not isinstance(form, str) or any(f"{{{name}" in form for name in names)
    ]


def _is_another(before: str | None, now: str | None) -> bool:
    """An object's text, such as that of a `partial`, tells nothing."""
    return before != now and all(_PLAIN_REFERENCE.fullmatch(text or "") for text in (before, now))


def _last_word(reference: str | None) -> str:
    return re.split("[:.]", reference or "")[-1].strip()


def _may_have_applied(form: Mapping[str, Any], space: Mapping[str, Any]) -> bool:
    """Whether a new constant's condition could hold in an earlier space."""
    for parent, allowed in form.get("when", {}).items():
        old = space.get(parent, {})
        values = old.get("choices", [old["value"]] if "value" in old else allowed)
        if not any(value in values for value in allowed):
            return False
    return True


def _shown(form: Mapping[str, Any], name: str) -> str:
    return as_text(form["value"], name)[:200] if form else "not set"


# `changed: fresh`: a study makes way for a new one of its name, and becomes `<name>.1`.
#
# That is one renaming, in the transaction that opens the new study, so a kill finds it done or not
# begun. No file moves: each trial's folder has a name of its own, and stays where it is.


def free_study_name(sql: Sql, study: StudyFile) -> str:
    """The first of `<name>.1`, `<name>.2`, … that names no study and no folder of one."""

    def is_free(name: str) -> bool:
        stored = reads.study_id(sql, name) or reads.study_id(sql, name + keys.RERUNS_SUFFIX)
        return not stored and not (study.folder / "runs" / name).exists()

    return next(filter(is_free, (f"{study.name}.{number}" for number in count(1))))


def refuse_while_running(sql: Sql, stored: StoredStudy) -> None:
    reruns = reads.study_id(sql, stored.name + keys.RERUNS_SUFFIX)
    for study_id in filter(None, [stored.id, reruns]):
        if running := leases.live(sql, study_id):
            raise InputError(
                f"changed=fresh cannot set '{stored.name}' aside while another launch trains it, "
                f"on {leases.host_of(running[0])}. Stop that launch, or wait for its end. One "
                f"that has vanished counts as running for {running[0]['seconds']:g} seconds."
            )


def set_study_aside(sql: Sql, stored: StoredStudy, new_name: str) -> None:
    """Rename a study, which must be locked, and its reruns with it."""
    reruns = reads.study_id(sql, stored.name + keys.RERUNS_SUFFIX)
    if reruns is not None:
        writes.lock_study(sql, reruns)
    refuse_while_running(sql, stored)
    writes.rename_study(sql, stored.id, new_name)
    marks: dict[str, Any] = {keys.SET_ASIDE: stored.name}
    writes.set_study_attrs(sql, stored.id, "user", marks)
    if reruns is not None:
        writes.rename_study(sql, reruns, new_name + keys.RERUNS_SUFFIX)
