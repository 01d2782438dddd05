from __future__ import annotations

from typing import TYPE_CHECKING, Any

from trialwatch._core import keys
from trialwatch._core.files import PARAMS, replacing
from trialwatch._core.names_groups import nested
from trialwatch._core.ownership import path_to_write
from trialwatch._core.serialization import as_stored, as_text
from trialwatch._run.observer_base import BuiltIn

if TYPE_CHECKING:
    from optuna.trial import TrialState

    from trialwatch._run.run import Run


class Parameters(BuiltIn):
    """Records a trial's parameters and uid, in the database and in `params.json`."""

    priority = 100

    def begin_run(self, task: Run) -> None:
        self._names: set[str] | None = None
        self._given = as_stored(self._run_state.params)  # the function may change its own

    def on_new_trial(self, task: Run, step: int, parameters: dict[str, Any], uid: str) -> None:
        self._names = set(parameters)
        groups = self._run_state.groups
        outer = {path[0] for path in groups.values()}
        parameters = {n: v for n, v in parameters.items() if n not in outer} | self._given
        shown = nested(parameters, groups)
        number = task.trial.number if task.trial else 0
        text = as_text({"uid": uid, "number": number, "params": shown, "seed": task.seed})
        record = self._run_state.record
        record.set("uid", uid)
        record.set_hidden(keys.PARAMS, as_stored(parameters))
        if groups:
            record.set_hidden(keys.GROUPS, {name: list(path) for name, path in groups.items()})
        if task.directory is not None:
            with replacing(
                task.directory / PARAMS, guard=record.guard, choose=path_to_write
            ) as file:
                file.write(f"{text}\n".encode(errors="backslashreplace"))

    def on_end_trial(self, task: Run, state: TrialState, value: Any) -> None:
        # suggest_* may have drawn more since.
        if self.frequency_new_trial == 1 and (parameters := task.params).keys() != self._names:
            Parameters.on_new_trial(self, task, task.step, parameters, task.uid)
