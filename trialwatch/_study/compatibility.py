"""Compares a study file with the stored study: some changes are carried over, some refused."""

import json
from dataclasses import dataclass, field
from typing import Any

from trialwatch._config.document import Keys
from trialwatch._config.study_file import StudyFile
from trialwatch._space.parameters import Choices, as_text
from trialwatch._storage import keys, leases, reads, writes
from trialwatch._storage.database import Sql
from trialwatch._storage.reads import StoredStudy, parse_distribution
from trialwatch._storage.writes import Changes, to_json

_IN_STUDY = "trial_id IN (SELECT trial_id FROM trials WHERE study_id = ?)"
_KINDS = {"FloatDistribution": "float", "IntDistribution": "int"}


@dataclass
class Edits:
    """Checks on creation, and writes only in `apply`."""

    sql: Sql
    study: StudyFile
    stored: StoredStudy
    findings: dict[str, Any]
    warnings: list[str] = field(default_factory=list)
    _rewrites: list[tuple[str, str, dict[int, int]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.stored.check_format()
        self._last = self.stored.launches[-1] if self.stored.launches else {}
        self._check_objectives()
        for name, text in self.sql.rows(
            f"SELECT DISTINCT param_name, distribution_json FROM trial_params WHERE {_IN_STUDY}",
            self.stored.id,
        ):
            self._check_parameter(name, text)
        self._warn()

    def apply(self) -> None:
        for name, old_text, moves in self._rewrites:
            attributes = {"choices": self.findings["labels"][name]}
            new_text = json.dumps({"name": "CategoricalDistribution", "attributes": attributes})
            cases = " ".join(f"WHEN {old} THEN {new}" for old, new in moves.items())
            self.sql.run(
                f"UPDATE trial_params SET distribution_json = ?, param_value = CASE param_value "
                f"{cases} END WHERE param_name = ? AND distribution_json = ? AND {_IN_STUDY}",
                *(new_text, name, old_text, self.stored.id),
            )
        self._relabel_queue()

    def _refuse(self, at: Keys, change: str) -> None:
        self.study.document.refuse(
            at,
            f"{change}, so the study's trials could not be compared with new ones. Change it "
            f"back, or start a new study with a new name, such as name={self.study.name}-2.",
        )

    def _check_objectives(self) -> None:
        directions = [word.lower() for word in self.stored.directions]
        if directions != self.study.settings.direction:
            self._refuse(("direction",), f"the stored study's is {', '.join(directions)}")
        old, new = self.stored.metrics or [], self.findings["metrics"]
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

    def _has_results(self) -> bool:
        """A study of failures alone may have its misspelt metric mended."""
        query = (
            "SELECT 1 FROM trials WHERE study_id = ? AND state IN ('COMPLETE', 'PRUNED') LIMIT 1"
        )
        return bool(self.sql.value(query, self.stored.id))

    def _check_parameter(self, name: str, text: str) -> None:
        form = self.findings["space"].get(name, {"value": None})
        if "value" in form:
            return
        kind, attributes = parse_distribution(text)
        was, now = _KINDS.get(kind, "choices"), form.get("type", "choices")
        if was != now:
            self._refuse(("space", name), f"its type was {was} and is now {now}")
        if was != "choices" and attributes["log"] != form.get("log", False):
            self._refuse(
                ("space", name), f"its scale was {'log' if attributes['log'] else 'linear'}"
            )
        if was == "choices" and as_text(attributes["choices"]) != as_text(
            self.findings["labels"][name]
        ):
            self._plan_rewrite(name, text, attributes["choices"], Choices(form["choices"]))

    def _plan_rewrite(self, name: str, text: str, old_labels: list[Any], new: Choices) -> None:
        moves = {}
        for (index,) in self.sql.rows(
            "SELECT DISTINCT param_value FROM trial_params "
            f"WHERE param_name = ? AND distribution_json = ? AND {_IN_STUDY}",
            *(name, text, self.stored.id),
        ):
            value = self._written(name, old_labels[int(index)])
            if (moved := new.index(value)) is None:
                self._refuse(("space", name), f"the choice {as_text(value)} was tried, and is gone")
            moves[int(index)] = moved or 0
        running = reads.running_trials(self.sql, self.stored.id)
        held = {t.id: t.hidden[keys.LEASE] for t in running if keys.LEASE in t.hidden}
        if len(leases.abandoned(self.sql, held)) < len(held):
            self.study.document.refuse(
                ("space", name), "another launch is running with the old choices. Stop it first."
            )
        self._rewrites.append((name, text, moves))

    def _written(self, name: str, label: Any) -> Any:
        """The choice that a stored label stood for."""
        for launch in reversed(self.stored.launches):
            if choices := launch["space"].get(name, {}).get("choices"):
                return Choices(choices).by_label.get(label, label)
        return label

    def _relabel_queue(self) -> None:
        for trial_id, text in self.sql.rows(
            "SELECT trial_id, value_json FROM trial_system_attributes "
            f"WHERE key = ? AND {_IN_STUDY}",
            *(keys.FIXED_PARAMS, self.stored.id),
        ):
            fixed = json.loads(text)
            for name in fixed.keys() & self.findings["labels"].keys():
                choices = Choices(self.findings["space"][name]["choices"])
                if (index := choices.index(self._written(name, fixed[name]))) is None:
                    del fixed[name]  # queued, and its choice removed before it ran
                else:
                    fixed[name] = self.findings["labels"][name][index]
            if to_json(fixed) != text:
                writes.apply(
                    self.sql, trial_id, Changes(hidden={keys.FIXED_PARAMS: to_json(fixed)})
                )

    def _warn(self) -> None:
        apart = "Earlier trials may not be comparable with new ones."
        for name, was in self._last.get("space", {}).items():
            now = self.findings["space"].get(name, {})
            if "value" in was and "value" in now and as_text(was["value"]) != as_text(now["value"]):
                change = f"from {as_text(was['value'])} to {as_text(now['value'])}"
                self.warnings.append(f"The constant {name} has changed {change}. {apart}")
        if self._last and self._last["source"] != self.findings["source"]:
            self.warnings.append(f"The objective's source has changed. {apart}")
