"""The two built-in observers that decide what becomes of a trial.

`Best` keeps each key's best value and its epoch, from which `value.py` later takes the trial's
value. `Pruning` reports the study's metrics to Optuna, and decides whether the trial goes on.

Both have a priority below 0, so that they see what a user's observer has added to the row.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import optuna

from trialwatch._core import keys
from trialwatch._core.ranking import as_loss
from trialwatch._run.metrics.rows import Row, bare_key, is_nan
from trialwatch._run.observer import ReportReader
from trialwatch._run.outcome import GO_ON, Decision, prune, stop
from trialwatch._run.reporting import Report
from trialwatch._run.scored_epochs import kept_epoch, mean_row, scored_epochs, scored_value
from trialwatch._run.sparing import is_spared, pass_over
from trialwatch._run.state import Score

if TYPE_CHECKING:
    from trialwatch._run.run import Run


class Best(ReportReader):
    """Keeps the best value of each key that has a direction, and the weights of the best epoch.

    It stores them as the trial's attributes `best/<key>` and `best_epoch/<key>`. One key leads: the
    study's first metric, or else the first key with a direction. Its best epoch is the run's, and
    all that was logged in that epoch is stored as `at_best/<key>`.

    Under `value: last` or `{last: N}`, the weights and `at_best/<key>` follow the metric's last
    reports instead. `at_best/<metric>` is then the value that the trial has reached.
    """

    priority = -10

    def begin_run(self, task: Run) -> None:
        self._removable_at_best: list[str] = []  # stored keys that the next best epoch may lack

    def on_new_epoch(self, task: Run, epoch: int, context: dict[str, Any]) -> None:
        state = self._run_state
        row = context if isinstance(context, Row) else Row(context)

        # The study's first metric is judged by its reports, which need not be the rows' means.
        reported_key = row.resolve(state.goal.metrics[0]) if state.goal.metrics else None
        if not state.lead:
            state.lead = reported_key
        super().on_new_epoch(task, epoch, row)

        considered = {reported_key}
        for directed_key, maximize in state.maximize.items():
            key = row.resolve(directed_key)
            if not key or key in considered:
                continue
            considered.add(key)
            if not state.lead and not state.goal.metrics:
                state.lead = key
            self._consider(key, row[key], maximize, epoch)

        if epoch == kept_epoch(state):
            self._store_at_best(row)

    def read_report(self, task: Run, report: Report) -> None:
        state = self._run_state
        value = report.values[0]
        if value is None:
            return
        if not state.lead:
            state.lead = bare_key(state.goal.metrics[0])
        maximize = state.goal.maximize[0]
        self._consider(state.lead, value, maximize, report.epoch, report.is_of_current_weights)
        is_of_a_closed_epoch = report.epoch < state.epoch
        if is_of_a_closed_epoch and report.epoch == kept_epoch(state):
            self._store_at_best(state.history[report.epoch])
        self._store_the_value_so_far()

    def _consider(
        self, key: str, value: Any, maximize: bool, epoch: int, is_of_current_weights: bool = True
    ) -> None:
        """Make `value` the key's best, if it is finite and better than the best so far."""
        state = self._run_state
        if isinstance(value, str) or not math.isfinite(value):
            return
        loss = as_loss(value, maximize)
        if key == state.lead and is_of_current_weights:
            state.stateful.offer(loss)
        window = state.goal.value_window
        if window and bare_key(key) == bare_key(state.goal.metric_of_epochs or ""):
            state.last_scores.append(Score(float(value), epoch))
            del state.last_scores[:-window]
        best = state.best.get(key)
        if best is None or loss < as_loss(best, maximize):
            state.best[key] = value
            state.best_epochs[key] = epoch
            state.record.set_user_attr(f"best/{key}", value)
            state.record.set_user_attr(f"best_epoch/{key}", epoch)

    def _store_the_value_so_far(self) -> None:
        """Store the mean of the last reports, which under `report_every` no row need have."""
        state = self._run_state
        if state.lead and state.last_scores:
            state.record.set_user_attr(f"at_best/{state.lead}", scored_value(state, state.lead))

    def _store_at_best(self, row: Row) -> None:
        """Store the user's values in this row, in place of those of the earlier best epoch."""
        state = self._run_state
        record = state.record
        closing = state.closing_epoch
        if state.last_scores:
            earlier_rows = [state.history[epoch] for epoch in scored_epochs(state)[:-1]]
            row = mean_row([*earlier_rows, row])
        finite_keys = [key for key in closing.logged if math.isfinite(row.get(key, math.nan))]
        for key in self._removable_at_best:
            if key not in finite_keys:
                record.remove_user_attr(f"at_best/{key}")
        for key in finite_keys:
            record.set_user_attr(f"at_best/{key}", row[key])
        # What was logged before the loop holds at every epoch, so it is never removed.
        constants = closing.defaults.by_key
        self._removable_at_best = [key for key in finite_keys if key not in constants]
        self._store_the_value_so_far()

    def state_dict(self) -> dict[str, Any]:
        return {
            "values": dict(self._run_state.best),
            "epochs": dict(self._run_state.best_epochs),
            "at_best": list(self._removable_at_best),
            "lead": self._run_state.lead,
            "last": [tuple(score) for score in self._run_state.last_scores],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._run_state.best = dict(state["values"])
        self._run_state.best_epochs = dict(state["epochs"])
        self._removable_at_best = list(state["at_best"])
        self._run_state.lead = state["lead"]
        self._run_state.last_scores = [Score(*score) for score in state.get("last", ())]


@dataclass
class _Plateau:
    """Counts the reports since the metric last improved. Each training loop starts afresh."""

    loop: int = 0  # which of the run's loops this count is of, from 1
    lowest_loss: float = math.inf
    reports: int = 0

    def observe(self, loss: float, loop: int) -> None:
        if loss < self.lowest_loss or loop != self.loop:
            self.loop = loop
            self.lowest_loss = loss
            self.reports = 0
        else:
            self.reports += 1


class Pruning(ReportReader):
    """Reports the study's metric, and ends a trial that is diverged, out of patience or pruned.

    It only requests the end. The loop acts on that when the epoch has been stored.
    """

    priority = -20

    def begin_run(self, task: Run) -> None:
        self._last_reported: list[float] = []  # a part of the checkpoint's format
        self._planned_last_step: int | None = None
        self._plateau = _Plateau()

    def on_new_epoch(self, task: Run, epoch: int, context: dict[str, Any]) -> None:
        state = self._run_state
        if state.goal.is_optuna_style or not state.goal.metrics:
            return
        self._store_the_planned_last_step()
        super().on_new_epoch(task, epoch, context)
        # Under `report_every` too, a NaN in the row ends the trial now, and not at the next report.
        means = [context.get(metric) for metric in state.goal.metrics]
        step = state.step if state.goal.report_every else epoch
        state.request(self._check_divergence(step, means))

    def read_report(self, task: Run, report: Report) -> None:
        self._run_state.request(self._report_and_decide(report))

    def _report_and_decide(self, report: Report) -> Decision:
        """Give a report to Optuna. Then divergence, patience and the pruner are asked in turn."""
        trial = self._run_state.record.trial
        divergence = self._check_divergence(report.step, report.values)
        if trial is None or None in report.values:
            return divergence
        self._report_to_optuna(trial, report)
        if divergence.prunes:
            return divergence
        patience = self._check_patience(report)
        if patience.stops:
            return patience
        return self._ask_the_pruner(trial, report)

    def _report_to_optuna(self, trial: optuna.Trial, report: Report) -> None:
        window = self._run_state.goal.value_window
        if window and self._reporter.last_reported_step is None:
            self._run_state.record.set_system_attr(keys.VALUE_WINDOW, window)
        self._reporter.last_reported_step = report.step
        if len(report.values) == 1:
            self._last_reported = report.values
            trial.report(report.values[0], report.step)
        else:  # Optuna's samplers break on a multi-objective trial with reports
            self._run_state.record.set_system_attr(f"{keys.CURVE}{report.step}", report.values)

    def _check_divergence(self, step: int, values: list[Any]) -> Decision:
        """Prune if one of these values of the study's metrics is NaN or infinite."""
        goal = self._run_state.goal
        for metric, value in zip(goal.metrics, values, strict=True):
            is_skipped = value is None or (goal.skips_nan and is_nan(value))
            if not is_skipped and not math.isfinite(value):
                return prune("diverged", f"{self._position(step)}, {metric} is {value}")
        return GO_ON

    def _check_patience(self, report: Report) -> Decision:
        """Count this report, and stop after `patience` of them without a new best."""
        state = self._run_state
        loss = as_loss(report.values[0], state.goal.maximize[0])
        self._plateau.observe(loss, loop=len(state.span_starts))
        if state.goal.patience and self._plateau.reports >= state.goal.patience:
            return stop("patience")
        return GO_ON

    def _ask_the_pruner(self, trial: optuna.Trial, report: Report) -> Decision:
        state = self._run_state
        judge = state.judge
        if judge is None or not self._may_be_pruned(report):
            return GO_ON
        # An epoch's report is made while that epoch closes, before it is counted.
        closed_epochs = state.epoch if state.goal.report_every else state.epoch + 1
        if is_spared(state, closed_epochs):
            pass_over(state, report.step, lambda: judge(trial, report.values).prunes)
            return GO_ON
        decision = judge(trial, report.values)
        if not decision.prunes:
            return decision
        if not self._may_be_pruned(report):  # a program has trained on while the pruner thought
            return GO_ON
        return replace(decision, detail=f"{self._position(report.step)}, {decision.detail}")

    def _may_be_pruned(self, report: Report) -> bool:
        """Whether pruning at this report would be of use, unless the trial `is_spared`.

        It is not where it would save no training, or where the trial is ending anyway.
        Divergence, constraints and `trialwatch stop` end a trial whatever this says.
        """
        state = self._run_state
        is_the_last_report = report.is_last or report.step == self._planned_last_step
        is_ending = state.requested != GO_ON
        return not (is_the_last_report or is_ending or state.has_finished_training())

    def _store_the_planned_last_step(self) -> None:
        """Tell the pruner, in a system attribute, at which step this trial's curve will end."""
        end = self._run_state.planned_end()
        if not end:
            return
        last_step = self._reporter.planned_last_step(end)
        if last_step != self._planned_last_step:
            self._planned_last_step = last_step
            self._run_state.record.set_system_attr(keys.LAST_STEP, last_step)

    def _position(self, step: int) -> str:
        """Where the latest report was made, for a message. A program's own count is preferred."""
        state = self._run_state
        unit = "step" if state.goal.report_every else "epoch"
        count = state.program_position or f"{unit} {step}"
        return f"at {count}"

    def state_dict(self) -> dict[str, Any]:
        plateau = self._plateau
        return {
            "reports": self._last_reported,
            "window": self._reporter.save_unreported(),
            "steps": (self._reporter.last_reported_step, self._planned_last_step),
            "patience": (plateau.loop, plateau.lowest_loss, plateau.reports),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last_reported = state["reports"]
        self._reporter.restore_unreported(state["window"])
        self._reporter.last_reported_step, self._planned_last_step = state["steps"]
        self._plateau = _Plateau(*state["patience"])
