"""Checks that a study file's objectives and search space fit the trials that are stored.

Ranges may move, and parameters may come and go. Choices may be added or reordered, and the stored
rows are then migrated, because Optuna stores a choice as its index. Anything that would give the
stored trials another meaning is refused: another direction or metric, say, or a parameter's type.

    compatibility = Compatibility(sql, study, stored, definition)
    compatibility.check()  # raises `Incompatible`, and writes nothing
    compatibility.migrate()  # checks too

Changes to the code and the constants are the subject of `changes`.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from optuna.trial import TrialState

from trialwatch._config.document import Keys
from trialwatch._config.parameters import Choices
from trialwatch._config.study_file import Definition, StudyFile
from trialwatch._core import keys
from trialwatch._core.errors import InputError
from trialwatch._core.masking import masked
from trialwatch._core.serialization import as_text, normalize_stored
from trialwatch._run.metrics.rows import bare_key
from trialwatch._storage import leases, reads, writes
from trialwatch._storage.database import Sql
from trialwatch._storage.records import StoredStudy, parse_distribution
from trialwatch._storage.writes import Changes, to_json

# A study file's `type` for each of Optuna's classes. Any other class has choices.
_TYPE_OF_DISTRIBUTION = {"FloatDistribution": "float", "IntDistribution": "int"}


class Incompatible(InputError):
    """The stored trials mean something else than new ones would."""


class ChoiceMigration(NamedTuple):
    """How the rows of one stored categorical distribution move to the study file's choices."""

    name: str  # of the parameter
    old_distribution: str  # as JSON
    new_indexes: dict[int, int]  # by the old index of each choice that was tried


@dataclass(frozen=True)
class Compatibility:
    """Compares `study` and its `definition` with the `stored` study."""

    sql: Sql
    study: StudyFile
    stored: StoredStudy
    definition: Definition

    def check(self) -> list[ChoiceMigration]:
        """Refuse a study file that does not fit, and return the migrations that it needs."""
        self.stored.check_format()
        self._check_directions()
        self._check_metrics()
        if self.stored.launches:
            self._check_reports_and_constraints()
        migrations = []
        for name, distribution in reads.distributions(self.sql, self.stored.id):
            if migration := self._check_parameter(name, distribution):
                migrations.append(migration)
        return migrations

    def migrate(self) -> None:
        """Check, and then move the stored trials and the queued points to the new choices."""
        for name, old_distribution, new_indexes in self.check():
            attributes = {"choices": self.definition.labels[name]}
            distribution = json.dumps({"name": "CategoricalDistribution", "attributes": attributes})
            writes.replace_choices(
                self.sql, self.stored.id, name, old_distribution, distribution, new_indexes
            )
        self._migrate_queued_points()

    def _check_directions(self) -> None:
        directions = [direction.lower() for direction in self.stored.directions]
        if directions != self.study.settings.direction:
            self._refuse(("direction",), f"the stored study's is {', '.join(directions)}")

    def _check_metrics(self) -> None:
        old = self.stored.metrics or []
        new = self.definition.metrics
        if _without_mean(old) == _without_mean(new):
            return
        # Where only plain Optuna has run, a value with no name may well be the metric.
        is_certain = bool(self.stored.launches) or bool(old and new)
        if is_certain and self._has_results():
            described = ", ".join(old) or "a returned value"
            self._refuse(("metric",), f"the stored study's is {described}")

    def _check_reports_and_constraints(self) -> None:
        """Compare with the latest launch what reports and values mean, and the constraints."""
        old = self.stored.settings
        new = self.study.settings
        were_by_step = bool(old.get("report_every"))
        if were_by_step != bool(new.report_every) and self._has_results():
            unit = "step" if were_by_step else "epoch"
            self._refuse(("report_every",), f"the stored curves are by {unit}")
        value = old.get("value", "best")
        if value != new.value and self._has_results():
            written = value if isinstance(value, str) else f"{{last: {value['last']}}}"
            self._refuse(("value",), f"the stored study's is {written}")
        repeats = old.get("repeats", 1)
        if repeats != new.repeats and self._has_results():
            self._refuse(("repeats",), f"the stored study's is {repeats}")
        constraints = old.get("constraints", {})
        if constraints != new.constraints and self._has_results():
            self._refuse(("constraints",), f"the stored study's are {as_text(constraints or None)}")

    def _has_results(self) -> bool:
        """Whether any value is stored. If all trials failed, a misspelt metric may be mended."""
        if reads.numbers_in(self.sql, self.stored.id, TrialState.COMPLETE, TrialState.PRUNED):
            return True
        return reads.has_unfinished_curve(self.sql, self.stored.id)

    def _check_parameter(self, name: str, distribution: str) -> ChoiceMigration | None:
        """Compare a parameter with one distribution that it was drawn from."""
        form = self.definition.space.get(name)
        if form is None or "value" in form:
            return None  # it is no longer searched
        at = ("space", name)
        class_name, attributes = parse_distribution(distribution)
        old_type = _TYPE_OF_DISTRIBUTION.get(class_name, "choices")
        new_type = form.get("type", "choices")
        if old_type != new_type:
            hint = " (to keep whole numbers, add type: int)" if old_type == "int" else ""
            self._refuse(at, f"its type was {old_type} and is now {new_type}{hint}")
        if old_type != "choices":
            if attributes["log"] != form.get("log", False):
                self._refuse(at, f"its scale was {'log' if attributes['log'] else 'linear'}")
            return None
        if as_text(attributes["choices"]) == as_text(self.definition.labels[name]):
            return None
        return self._plan_migration(name, distribution, attributes["choices"])

    def _plan_migration(
        self, name: str, distribution: str, old_labels: Sequence[Any]
    ) -> ChoiceMigration:
        """Find the new index of each choice that was tried, or refuse."""
        at = ("space", name)
        choices = Choices(self.definition.space[name]["choices"])
        new_indexes = {}
        for old_index in reads.tried_choice_indexes(self.sql, self.stored.id, name, distribution):
            label = old_labels[old_index]
            new_index = self._find_label(label, name, choices)
            if new_index is None:
                self._refuse(at, f"the choice {label} was tried, and is gone")
            new_indexes[old_index] = new_index
        if leases.live_leases(self.sql, self.stored.id):
            self.study.document.refuse(
                at, "another launch is running with the old choices. Stop it first."
            )
        return ChoiceMigration(name, distribution, new_indexes)

    def _migrate_queued_points(self) -> None:
        """Give the choices that are fixed in enqueued trials their new labels."""
        queued = reads.system_attr_by_trial_id(self.sql, self.stored.id, keys.FIXED_PARAMS)
        for trial_id, old_point in queued.items():
            point = dict(old_point)
            for name in point.keys() & self.definition.labels.keys():
                choices = Choices(self.definition.space[name]["choices"])
                index = self._find_label(point[name], name, choices)
                if index is None:
                    del point[name]  # the choice was removed before the trial ran
                else:
                    point[name] = self.definition.labels[name][index]
            if to_json(point) != to_json(old_point):
                changes = Changes(system_attrs={keys.FIXED_PARAMS: to_json(point)})
                writes.apply(self.sql, trial_id, changes)

    def _find_label(self, label: Any, name: str, choices: Choices) -> int | None:
        """The index among the new `choices` of the value that a stored label stands for.

        A label is what Optuna stores for a choice: the value itself, or else a text for it.
        """
        for value in _values_behind(label, name, self._latest_choices(name)):
            index = choices.index(value)
            if index is not None:
                return index
        return choices.index(label)

    def _latest_choices(self, name: str) -> list[Any]:
        """A parameter's choices at the latest launch that gave it any."""
        for launch in reversed(self.stored.launches):
            if choices := launch["space"].get(name, {}).get("choices"):
                return list(choices)
        return []

    def _refuse(self, at: Keys, change: str) -> NoReturn:
        """Raise `Incompatible` about the study file's key `at`."""
        message = (
            f"{change}, so the study's trials could not be compared with new ones. Change it "
            "back, set those trials aside with changed=fresh, or start a new study with a new "
            f"name, such as name={self.study.name}-2."
        )
        raise Incompatible(self.study.document.describe(at, message))


def _without_mean(metrics: Sequence[str]) -> list[str]:
    """The metrics' short names: `val/loss` and `val/loss/mean` are one metric."""
    return [bare_key(metric) for metric in metrics]


def _values_behind(label: Any, name: str, old_choices: list[Any]) -> list[Any]:
    """The old choice that has this label, in each spelling that the new choices may give it.

    Version 0.1 masked no secret, and had its own text for objects.
    """
    position = _position_of_label(label, old_choices)
    if position is None:
        return []
    spellings = (old_choices, normalize_stored(old_choices), masked(old_choices, name))
    return [Choices(spelling).written()["choices"][position] for spelling in spellings]


def _position_of_label(label: Any, choices: list[Any]) -> int | None:
    """Which of the choices has this label: in this release, or else in version 0.1."""
    if not choices:
        return None
    as_json = [json.dumps(choice, ensure_ascii=False) for choice in choices]
    for labels in (Choices(choices).labels, choices, as_json):
        if label in labels:
            return labels.index(label)
    return None
