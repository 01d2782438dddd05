"""Watches a PyTorch-Ignite trainer.

    attach(run, trainer, evaluator, model=model, optimizer=optimizer)
    trainer.run(train_loader, max_epochs=20)

Each of the trainer's epochs is a row. You run the evaluator yourself, as is usual in Ignite.
"""

import inspect
from collections.abc import Mapping, Sized
from typing import Any

from trialwatch._core.errors import SearchError, optional_import
from trialwatch._run.checkpoint.unnamed_state import Scope
from trialwatch._run.evaluations import is_same_data
from trialwatch._run.metrics.steps import count_samples
from trialwatch._run.run import Run
from trialwatch.integrations._framework_loop import FrameworkLoop, as_evaluation, scalars

with optional_import("pytorch-ignite"):
    from ignite.engine import Engine, Events

__all__ = ["attach"]

_FIX_FOR_TWO_DATA_SETS = (
    "Run the other through an evaluator of its own, which is not given to attach."
)

_TRAINING_DATA_WAS_TAKEN = (
    "In earlier epochs the evaluator ran only over the training data, so their val/… are not of "
    "the validation set. Run the training data through an evaluator of its own, which is not given "
    "to attach."
)


def attach(run: Run, trainer: Engine, evaluator: Engine | None = None, **stateful: Any) -> None:
    """Meter the trainer's output as `train/…`, and the evaluator's metrics as `val/…`.

    An output that is no mapping is `train/loss`. Whatever is not a single number is left out.

    `stateful` is as for `run.epochs`: with it the trial gets its `best.pt`, and resumes if it is
    interrupted.
    """
    loop = FrameworkLoop(run)
    # When the evaluator first ran over the "training" data, and over the "validation" data.
    first_epoch_on: dict[str, int] = {}

    def on_started() -> None:
        state = trainer.state
        first_epoch = state.epoch
        first_iteration = state.iteration
        length = state.max_epochs - first_epoch if state.max_epochs else state.max_epochs
        loop.begin(length, stateful, _scope(trainer, evaluator, first_epoch_on))
        if loop.closed_epochs:  # the run has resumed, so the engine skips what was trained
            state.epoch = first_epoch + loop.closed_epochs
            state.iteration = first_iteration + run.step
        # Added only now, to come after the user's handlers: one of them runs the evaluator.
        if trainer.has_event_handler(on_epoch_completed, Events.EPOCH_COMPLETED):
            trainer.remove_event_handler(on_epoch_completed, Events.EPOCH_COMPLETED)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, on_epoch_completed)

    def on_iteration_completed() -> None:
        size = count_samples(trainer.state.batch) or 1
        loop.step(size, scalars(_as_mapping(trainer.state.output), "train/"))

    def on_epoch_completed() -> None:
        if not loop.is_active:
            return
        is_last = trainer.state.epoch == trainer.state.max_epochs or bool(trainer.should_terminate)
        goes_on = loop.close(last=is_last)
        if not goes_on and not is_last:
            trainer.terminate()

    def on_evaluated(engine: Engine) -> None:
        seconds = engine.state.times.get(Events.COMPLETED.name) or 0.0
        meters = as_evaluation(scalars(engine.state.metrics, "val/"))
        # One evaluator often runs over the training data too, before or after the validation set.
        if is_same_data(engine.state.dataloader, trainer.state.dataloader):
            if "validation" in first_epoch_on:
                return  # it must not stand in for the validation set's
            first_epoch_on.setdefault("training", loop.state.epoch)
        else:
            loop.check_data("val", engine.state.dataloader, meters, _FIX_FOR_TWO_DATA_SETS)
            first_epoch_on.setdefault("validation", loop.state.epoch)
            # This evaluation replaces one of the training data, unless that one's epoch has closed.
            epoch_of_training = first_epoch_on.get("training", loop.state.epoch)
            if epoch_of_training < loop.state.epoch and loop.is_active:
                raise SearchError(_TRAINING_DATA_WAS_TAKEN)
            first_epoch_on.pop("training", None)
        # It may have run another model than those in `stateful`, such as a moving average.
        unnamed_models = filter(loop.state.stateful.lacks, _objects_used_by(engine))
        loop.evaluated("val", meters, seconds, model=next(unnamed_models, None))

    trainer.add_event_handler(Events.STARTED, on_started)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, on_iteration_completed)
    trainer.add_event_handler(Events.TERMINATE | Events.COMPLETED, loop.end)
    if evaluator is not None:
        evaluator.add_event_handler(Events.COMPLETED, on_evaluated)


def _as_mapping(output: Any) -> Mapping[Any, Any]:
    """A train step's output by name. A single value is the loss, and so is a tuple's first."""
    if isinstance(output, Mapping):
        return output
    if isinstance(output, tuple) and output:
        return {"loss": output[0]}
    return {"loss": output}


def _scope(trainer: Engine, evaluator: Engine | None, first_epoch_on: dict[str, int]) -> Scope:
    """Where a checkpoint is to look for the state that the engines hold for the user.

    Schedulers and early stopping are handlers, and users keep counters on the trainer's state.
    """
    state = trainer.state
    roots: dict[str, Any] = {"<trainer>": _handlers_of(trainer), "<state>": state}
    if evaluator is not None:
        roots["<evaluator>"] = _handlers_of(evaluator)
        roots["<first_epoch_on>"] = first_epoch_on
    scope = Scope(roots, saved_elsewhere=[trainer, evaluator], numbers_only=[state])
    batches = len(state.dataloader) if isinstance(state.dataloader, Sized) else None
    if state.epoch_length not in (None, batches):
        scope.obstacle = "with this epoch_length, the place within the data cannot be saved"
    return scope


def _handlers_of(engine: Engine) -> list[Any]:
    by_event = vars(engine)["_event_handlers"]  # Ignite has no public list of them
    return [handler for handlers in by_event.values() for handler in handlers]


def _objects_used_by(engine: Engine) -> list[Any]:
    """What the engine's step function refers to, which includes its model."""
    step = vars(engine)["_process_function"]  # Ignite keeps that function private
    if not inspect.isfunction(step):
        return []
    try:
        variables = inspect.getclosurevars(step)
    except ValueError:  # a variable of its closure is not set
        return []
    return [*variables.nonlocals.values(), *variables.globals.values()]
