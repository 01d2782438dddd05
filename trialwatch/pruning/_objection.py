"""Puts the forecast of a trial that is stopped into the metric's own unit, for the user."""

from dataclasses import dataclass

from trialwatch._core.ranking import as_loss
from trialwatch._core.text import format_value
from trialwatch.pruning._evidence import Evidence, TrialSummary
from trialwatch.pruning._gaussian_process import Prediction
from trialwatch.pruning._model import Model

# The 80% range, in the model's standard deviations below and above its forecast of the loss. A
# normal value would need 1.28 each way. But the model takes its own fit for certain, and it learns
# how curves go on from trials that were let go on, which gain more than most. These were set so
# that a tenth of stopped trials, trained on, end beyond each.
STDS_BELOW = 1.9
STDS_ABOVE = 3.1


@dataclass(frozen=True)
class Objection:
    """Why a trial is stopped. As text, it is the line that the trial keeps as its `detail`."""

    reached: float
    forecast: float
    low: float  # of the 80% range
    high: float
    rival_number: int
    rivals_value: float
    is_of_repeats: bool  # then `reached` is the first repeat's, and the rest are means of all

    def __str__(self) -> str:
        range_80 = f"{format_value(self.low)} to {format_value(self.high)}"
        forecast = "the forecast of its mean" if self.is_of_repeats else "its forecast"
        return (
            f"it has reached {format_value(self.reached)}, and {forecast} is "
            f"{format_value(self.forecast)} ({range_80}). A new point is likelier to beat "
            f"trial {self.rival_number}'s {format_value(self.rivals_value)}"
        )


def objection_from(
    forecast: Prediction, model: Model, loss_so_far: float, rival: TrialSummary, evidence: Evidence
) -> Objection:
    """The objection to a trial with this forecast, which does not beat the rival."""
    # The model knows the first repeat, and the user asks about the mean of all.
    to_mean_of_repeats = rival.final_loss - rival.loss if rival.repeat_losses else 0.0

    def as_value(loss: float) -> float:
        return as_loss(loss, evidence.ranking.maximize[0])  # the sign changes back

    def value_at(stds: float) -> float:
        loss = model.loss_of(forecast.mean[0] + stds * forecast.std[0])
        if evidence.value_is_best:
            loss = min(loss, loss_so_far)  # a best report cannot get worse
        return as_value(loss + to_mean_of_repeats)

    low, high = sorted([value_at(-STDS_BELOW), value_at(STDS_ABOVE)])
    return Objection(
        reached=as_value(loss_so_far),
        forecast=value_at(0),
        low=low,
        high=high,
        rival_number=rival.number,
        rivals_value=as_value(rival.loss + to_mean_of_repeats),
        is_of_repeats=bool(rival.repeat_losses),
    )
