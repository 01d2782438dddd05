"""PyTorch-Ignite.

attach(run, trainer, evaluator, model=model, optimizer=optimizer)
"""

import inspect
from collections.abc import Mapping, Sized
from contextlib import suppress
from typing import Any

from trialwatch._core.errors import optional_import
from trialwatch._run.checkpoint.unnamed_state import Scope
from trialwatch._run.evaluations import is_same_data
from trialwatch._run.metrics.steps import count_samples
from trialwatch._run.run import Run
from trialwatch.integrations._framework_loop import FrameworkLoop, as_evaluation, scalars

with optional_import("pytorch-ignite"):
    from ignite.engine import Engine, Events

__all__ = ["attach"]

_ONE_SET = "Run the other through an evaluator of its own, which is not given to attach."


def attach(run: Run, trainer: Engine, evaluator: Engine | None = None, **stateful: Any) -> None:
    """Meter the trainer's output as `train/…`, and the evaluator's metrics as `val/…`.

    `stateful` is as for `run.epochs`: with it, an interrupted trial resumes.
    """
    loop = FrameworkLoop(run)

    def begin() -> None:
        state = trainer.state
        first_epoch, first_iteration = state.epoch, state.iteration
        length = state.max_epochs and state.max_epochs - first_epoch
        loop.begin(length, stateful, _scope(trainer, evaluator))
        if loop.closed:
            state.epoch, state.iteration = first_epoch + loop.closed, first_iteration + run.step
        # Added now, to come after the user's handlers: one of them runs the evaluator.
        if trainer.has_event_handler(close, Events.EPOCH_COMPLETED):
            trainer.remove_event_handler(close, Events.EPOCH_COMPLETED)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, close)

    def step() -> None:
        output: Any = trainer.state.output
        if not isinstance(output, Mapping):
            output = {"loss": output[0] if isinstance(output, tuple) and output else output}
        loop.step(count_samples(trainer.state.batch) or 1, scalars(output, "train/"))

    def close() -> None:
        last = trainer.state.epoch == trainer.state.max_epochs or bool(trainer.should_terminate)
        if loop.active and not loop.close(last=last) and not last:
            trainer.terminate()

    def evaluated(engine: Engine) -> None:
        seconds = engine.state.times.get(Events.COMPLETED.name) or 0.0
        meters = as_evaluation(scalars(engine.state.metrics, "val/"))
        # One evaluator often runs over the training data too, before or after the validation set.
        if not is_same_data(engine.state.dataloader, trainer.state.dataloader):
            loop.check_data("val", engine.state.dataloader, meters, _ONE_SET)
        elif "val" in loop.state.open.sources:
            return
        unnamed = filter(loop.state.stateful.lacks, _used_by(engine))  # such as a moving average
        loop.evaluated("val", meters, seconds, next(unnamed, None))

    trainer.add_event_handler(Events.STARTED, begin)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, step)
    trainer.add_event_handler(Events.TERMINATE | Events.COMPLETED, loop.end)
    if evaluator is not None:
        evaluator.add_event_handler(Events.COMPLETED, evaluated)


def _scope(trainer: Engine, evaluator: Engine | None) -> Scope:
    """Schedulers and early stopping are handlers, and users keep counters on the engine's state."""
    state = trainer.state
    roots: dict[str, Any] = {"<trainer>": _handlers_of(trainer), "<state>": state}
    roots |= {"<evaluator>": _handlers_of(evaluator)} if evaluator else {}
    scope = Scope(roots, saved_elsewhere=[trainer, evaluator], numbers_only=[state])
    batches = len(state.dataloader) if isinstance(state.dataloader, Sized) else None
    if state.epoch_length not in (None, batches):
        scope.obstacle = "with this epoch_length, the place within the data cannot be saved"
    return scope


def _handlers_of(engine: Engine) -> list[Any]:
    """Ignite has no public list of them."""
    by_event = vars(engine)["_event_handlers"]
    return [handler for handlers in by_event.values() for handler in handlers]


def _used_by(engine: Engine) -> list[Any]:
    """What its step function refers to, the model among it. Ignite keeps that function private."""
    step = vars(engine)["_process_function"]
    if not inspect.isfunction(step):
        return []
    with suppress(ValueError):  # a variable of its closure is not set
        used = inspect.getclosurevars(step)
        return [*used.nonlocals.values(), *used.globals.values()]
    return []
