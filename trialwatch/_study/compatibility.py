"""Compares a study file with the stored study: some changes are carried over, some refused."""

import json
from dataclasses import dataclass, field
from typing import Any

from optuna.trial import TrialState

from trialwatch._config.document import Keys
from trialwatch._config.parameters import Choices
from trialwatch._config.study_file import Definition, StudyFile
from trialwatch._core import keys
from trialwatch._core.errors import InputError
from trialwatch._core.masking import masked
from trialwatch._core.serialization import as_text, normalize_stored
from trialwatch._storage import leases, reads, writes
from trialwatch._storage.database import Sql
from trialwatch._storage.records import StoredStudy, parse_distribution
from trialwatch._storage.writes import Changes, to_json

_KINDS = {"FloatDistribution": "float", "IntDistribution": "int"}


class Incompatible(InputError):
    """The stored trials mean something else than new ones would."""


@dataclass
class Compatibility:
    """Checks on creation, and writes only in `apply`."""

    sql: Sql
    study: StudyFile
    stored: StoredStudy
    definition: Definition
    _rewrites: list[tuple[str, str, dict[int, int]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.stored.check_format()
        self._last = self.stored.launches[-1] if self.stored.launches else {}
        self._check_objectives()
        for name, text in reads.distributions(self.sql, self.stored.id):
            self._check_parameter(name, text)

    def apply(self) -> None:
        for name, old_text, moves in self._rewrites:
            attributes = {"choices": self.definition.labels[name]}
            new_text = json.dumps({"name": "CategoricalDistribution", "attributes": attributes})
            writes.move_choices(self.sql, self.stored.id, name, old_text, new_text, moves)
        self._relabel_queue()

    def _refuse(self, at: Keys, change: str) -> None:
        said = (
            f"{change}, so the study's trials could not be compared with new ones. Change it "
            "back, set those trials aside with changed=fresh, or start a new study with a new "
            f"name, such as name={self.study.name}-2."
        )
        raise Incompatible(self.study.document.describe(at, said))

    def _check_objectives(self) -> None:
        directions = [word.lower() for word in self.stored.directions]
        if directions != self.study.settings.direction:
            self._refuse(("direction",), f"the stored study's is {', '.join(directions)}")
        old, new = self.stored.metrics or [], self.definition.metrics
        same = [m.removesuffix("/mean") for m in old] == [m.removesuffix("/mean") for m in new]
        if self._has_results() and not same and (self._last or (old and new)):
            self._refuse(
                ("metric",), f"the stored study's is {', '.join(old) or 'a returned value'}"
            )
        every = self._last.get("settings", {}).get("report_every")
        if (
            self._last
            and self._has_results()
            and bool(every) != bool(self.study.settings.report_every)
        ):
            self._refuse(
                ("report_every",), f"the stored curves are by {'step' if every else 'epoch'}"
            )

        limits = self._last.get("settings", {}).get("constraints", {})
        if self._last and limits != self.study.settings.constraints and self._has_results():
            self._refuse(("constraints",), f"the stored study's are {as_text(limits or None)}")

    def _has_results(self) -> bool:
        """A study of failures alone may have its misspelt metric mended."""
        states = (TrialState.COMPLETE, TrialState.PRUNED)
        finished = reads.numbers_in(self.sql, self.stored.id, *states)
        return bool(finished) or reads.have_reported(self.sql, self.stored.id)

    def _check_parameter(self, name: str, text: str) -> None:
        form = self.definition.space.get(name, {"value": None})
        if "value" in form:
            return
        kind, attributes = parse_distribution(text)
        was, now = _KINDS.get(kind, "choices"), form.get("type", "choices")
        if was != now:
            mend = " (to keep whole numbers, add type: int)" if was == "int" else ""
            self._refuse(("space", name), f"its type was {was} and is now {now}{mend}")
        if was != "choices" and attributes["log"] != form.get("log", False):
            self._refuse(
                ("space", name), f"its scale was {'log' if attributes['log'] else 'linear'}"
            )
        if was == "choices" and as_text(attributes["choices"]) != as_text(
            self.definition.labels[name]
        ):
            self._plan_rewrite(name, text, attributes["choices"], Choices(form["choices"]))

    def _plan_rewrite(self, name: str, text: str, old_labels: list[Any], new: Choices) -> None:
        moves = {}
        for index in reads.indexes_tried(self.sql, self.stored.id, name, text):
            if (moved := self._place_of(old_labels[index], name, new)) is None:
                self._refuse(
                    ("space", name), f"the choice {old_labels[index]} was tried, and is gone"
                )
            moves[index] = moved or 0
        if leases.live(self.sql, self.stored.id):
            self.study.document.refuse(
                ("space", name), "another launch is running with the old choices. Stop it first."
            )
        self._rewrites.append((name, text, moves))

    def _place_of(self, label: Any, name: str, new: Choices) -> int | None:
        """Among the new choices, that of the one which a stored label stood for."""
        for launch in reversed(self.stored.launches):
            if old := launch["space"].get(name, {}).get("choices"):
                then = Choices(old)
                # Version 0.1 masked nothing, and had its own text for objects.
                texts = [json.dumps(choice, ensure_ascii=False) for choice in old]
                labels = next((each for each in (then.labels, old, texts) if label in each), None)
                for spelling in (
                    (then, Choices(normalize_stored(old)), _as_masked(old, name)) if labels else ()
                ):
                    value = spelling.written()["choices"][(labels or []).index(label)]
                    if (place := new.index(value)) is not None:
                        return place
                break
        return new.index(label)

    def _relabel_queue(self) -> None:
        for trial_id, old in reads.system_attr(self.sql, self.stored.id, keys.FIXED_PARAMS).items():
            fixed = dict(old)
            for name in fixed.keys() & self.definition.labels.keys():
                choices = Choices(self.definition.space[name]["choices"])
                if (index := self._place_of(fixed[name], name, choices)) is None:
                    del fixed[name]  # queued, and its choice removed before it ran
                else:
                    fixed[name] = self.definition.labels[name][index]
            if to_json(fixed) != to_json(old):
                writes.apply(
                    self.sql, trial_id, Changes(system_attrs={keys.FIXED_PARAMS: to_json(fixed)})
                )


def _as_masked(choices: list[Any], name: str) -> Choices:
    """Choices that an earlier release stored in the clear, as they are stored today."""
    return Choices(masked(choices, name))
