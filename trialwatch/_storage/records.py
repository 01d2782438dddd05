"""Studies and trials as plain values, which cost far less to build than Optuna's own."""

import json
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any

from optuna.trial import TrialState

from trialwatch._core import keys
from trialwatch._core.curves import curve_of
from trialwatch._core.errors import InputError
from trialwatch._core.masking import masked
from trialwatch._core.names import nested


@dataclass(slots=True)
class StoredStudy:
    id: int
    name: str
    directions: list[str]  # MINIMIZE or MAXIMIZE
    user_attrs: dict[str, Any]
    system_attrs: dict[str, Any]

    @property
    def metrics(self) -> list[str] | None:
        return self.system_attrs.get(keys.METRIC_NAMES)

    @property
    def launches(self) -> list[dict[str, Any]]:
        found = {k: v for k, v in self.user_attrs.items() if k.startswith(keys.LAUNCH)}
        return [found[key] for key in sorted(found, key=lambda key: (len(key), key))]

    @property
    def settings(self) -> dict[str, Any]:
        """As at the latest launch. Plain Optuna's studies have none."""
        return launches[-1]["settings"] if (launches := self.launches) else {}

    def check_format(self) -> None:
        if (version := self.user_attrs.get(keys.FORMAT, 0)) > keys.FORMAT_VERSION:
            raise InputError(
                f"The study '{self.name}' is in format {version}, newer than this trialwatch "
                f"reads ({keys.FORMAT_VERSION}), and is left as it is. Upgrade trialwatch."
            )


@dataclass(slots=True)
class StoredTrial:
    id: int
    number: int
    state: TrialState
    started: datetime | None  # naive, in UTC
    ended: datetime | None
    drawn: dict[str, tuple[float, str]] = field(default_factory=dict)  # value, distribution JSON
    values: list[float] = field(default_factory=list)
    intermediate_values: dict[int, float] = field(default_factory=dict)
    user_attrs: dict[str, Any] = field(default_factory=dict)
    system_attrs: dict[str, Any] = field(default_factory=dict)

    @property
    def params(self) -> dict[str, Any]:
        """As they were written, by their flat names. An earlier release may not have masked all."""
        written = dict(self.system_attrs.get(keys.PARAMS, {}))
        for name, (value, distribution) in self.drawn.items():
            if name not in written:
                kind, attributes = parse_distribution(distribution)
                if "choices" in attributes:
                    written[name] = attributes["choices"][int(value)]
                else:
                    written[name] = int(value) if kind.startswith("Int") else value
        return {name: masked(value, name) for name, value in written.items()}

    @property
    def nested_params(self) -> dict[str, Any]:
        return nested(self.params, self.system_attrs.get(keys.GROUPS, {}))

    @property
    def curve(self) -> dict[int, list[float]]:
        """Its reports by step, for one objective or several."""
        return curve_of(self)

    @property
    def constraints(self) -> dict[str, float]:
        return keys.constraints_in(self.system_attrs)

    @property
    def own_attrs(self) -> dict[str, Any]:
        """Its user attributes, if trialwatch ran it: those of others may only look like ours."""
        return keys.own_attrs(self)

    @property
    def duration(self) -> timedelta | None:
        """From its start to its end, as `FrozenTrial.duration`."""
        return self.ended - self.started if self.started and self.ended else None

    @property
    def epochs(self) -> int:
        """Those closed. Of plain Optuna's trials, the reports."""
        return keys.closed_epochs(self)

    @property
    def uid(self) -> str:
        return str(self.own_attrs.get("uid", f"{self.number:04d}"))


@lru_cache(maxsize=4096)
def parse_distribution(text: str) -> tuple[str, dict[str, Any]]:
    parsed = json.loads(text)
    return parsed["name"], parsed["attributes"]
