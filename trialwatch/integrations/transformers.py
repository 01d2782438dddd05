"""Watches the `Trainer` of Hugging Face Transformers.

    watch = WatchCallback(run)
    Trainer(model, args, callbacks=[watch], …).train(resume_from_checkpoint=watch.checkpoint)

Each evaluation is a row. With `eval_strategy="no"`, each of the Trainer's epochs is.

The Trainer saves and restores the model and the optimizer itself. Whenever it saves, the run saves
a checkpoint of its own that names the Trainer's, and an interrupted trial resumes from that pair.

In the hooks, `args`, `state` and `control` are the Trainer's `TrainingArguments`, `TrainerState`
and `TrainerControl`.
"""

import hashlib
import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trialwatch._core import keys, optuna_private
from trialwatch._core.errors import Notice, SearchError, StartOver, optional_import
from trialwatch._run.checkpoint.checkpoints import FrameworkCheckpoint
from trialwatch._run.checkpoint.unnamed_state import Scope
from trialwatch._run.evaluations import Evaluated, refuse_a_second_data_set
from trialwatch._run.introspection import frames_of_the_trial, read_locals
from trialwatch._run.metrics.meters import Meters
from trialwatch._run.run import Run
from trialwatch.integrations._framework_loop import FrameworkLoop, as_evaluation, scalars

with optional_import("transformers accelerate"):
    from transformers import Trainer, TrainerCallback

__all__ = ["WatchCallback"]

_FIX_FOR_TWO_DATA_SETS = 'Give the other its own prefix, such as metric_key_prefix="test".'
_SPEED_SUFFIXES = ("_runtime", "_per_second", "_preparation_time")  # a row has times of its own
_ALREADY_IN_A_ROW = ("epoch", "step", "learning_rate")  # of the keys in the Trainer's logs
# For data with no length, the Trainer plans `sys.maxsize` epochs. No real plan is near this number.
_MOST_PLANNED_ROWS = 1e9
_DEFAULT_SEED = 42  # of TrainingArguments
# This file is added to each of the Trainer's checkpoints, and names the run that saved it.
_OWNER_FILE = "trialwatch-run.txt"


class WatchCallback(TrainerCallback):
    """Meters a Trainer. Each evaluation closes an epoch, and `eval_loss` becomes `val/loss`."""

    def __init__(self, run: Run) -> None:
        self._loop = FrameworkLoop(run)
        self._run = run
        self._is_training = False
        self._is_row_due = False  # whether the open row is whole, and closes at the next chance
        self._latest_evaluations: dict[str, Evaluated] = {}  # by the key of their runtime
        self._roll_back: Callable[[], None] = lambda: None  # to the beginning of the training

        # Each is a `global_step` of the Trainer.
        self._logged_at = 0
        self._resumed_at: int | None = None
        self._epoch_ended_at: int | None = None  # where an epoch's end was brought forward

    @property
    def checkpoint(self) -> str | None:
        """The folder of the Trainer's checkpoint that an interrupted trial goes on from, or None.

        Pass it as `resume_from_checkpoint`: a callback cannot make the Trainer resume.
        """
        checkpoints = self._loop.checkpoints
        if not checkpoints or not checkpoints.found or not checkpoints.found.get("partner"):
            return None
        folder = os.path.join(checkpoints.directory, checkpoints.found["partner"])
        digest = _digest_of_checkpoint(folder)
        if not digest:
            return None
        is_still_this_trials = checkpoints.found.get("partner_digest", digest) == digest
        return folder if is_still_this_trials else None

    # The beginning and the end

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._refuse_another_runs_checkpoint(args, state)
        self._warn_of_the_default_seed(args)
        self._start_over_unless_resumed(state)
        if self._is_training:  # again, with no end in between: auto_find_batch_size starts over
            self._roll_back()
            self._loop.state.stateful.set_objects(self._kept_at_best(args, kwargs["model"]), False)
        else:
            stateful = self._kept_at_best(args, kwargs["model"])
            self._loop.begin(None, stateful, _scope(kwargs), checkpointed=False)
            self._roll_back = self._loop.savepoint()
        self._loop.set_length(_planned_rows(args, state))

        # This serves only the row's `lr`, which as in the Trainer's own logs is the first group's.
        first_group = SimpleNamespace(param_groups=kwargs["optimizer"].param_groups[:1])
        self._loop.state.stateful.optimizers = {"optimizer": first_group}
        args.logging_nan_inf_filter = False  # it would show a diverged loss as 0

        self._is_training = True
        self._is_row_due = False
        self._latest_evaluations = {}
        self._logged_at = state.global_step
        self._resumed_at = state.global_step or None
        self._epoch_ended_at = None

    def _refuse_another_runs_checkpoint(self, args: Any, state: Any) -> None:
        """Raise `SearchError` if the Trainer has resumed what another run saved in `output_dir`."""
        owner = _checkpoint_folder(args, state) / _OWNER_FILE
        if self._run.trial is None or not state.global_step or not owner.exists():
            return
        if owner.read_text() != self._name_of_the_run():
            raise SearchError(
                f"The Trainer has resumed from {owner.parent}, which another trial or repeat "
                'saved. Give each its own folder: TrainingArguments(run.directory / "trainer").'
            )

    def _name_of_the_run(self) -> str:
        return f"{self._run.uid}, repeat {self._run.repeat}"

    def _warn_of_the_default_seed(self, args: Any) -> None:
        """Warn if a repeat or a rerun has the Trainer's default seed in place of its own.

        That is no error, since repeats may differ by their folds.
        """
        trial = self._run.trial
        if trial is None or args.seed != _DEFAULT_SEED or args.seed == self._run.seed:
            return
        if keys.is_rerun(optuna_private.frozen(trial)) or self._loop.state.goal.repeats > 1:
            message = (
                f"The Trainer seeds every run with {_DEFAULT_SEED}, so repeats and reruns have the "
                "same order of data and the same dropout. Give TrainingArguments seed=run.seed."
            )
            warnings.warn(message, Notice, stacklevel=2)

    def _start_over_unless_resumed(self, state: Any) -> None:
        """Raise `StartOver` if the run has a checkpoint, and the Trainer is at another step."""
        checkpoints = self._loop.checkpoints
        if not checkpoints or not checkpoints.found:
            return
        if self.checkpoint is None:
            raise StartOver("the Trainer's checkpoint is gone, or another trial has replaced it")
        if checkpoints.found["step"] != state.global_step:
            raise StartOver(
                "the Trainer did not resume. Pass resume_from_checkpoint=callback.checkpoint to "
                "its train()"
            )

    def _kept_at_best(self, args: Any, model: Any) -> dict[str, Any]:
        """The objects for `best.pt`. The Trainer deletes old checkpoints, the best one too."""
        is_sharded = args.deepspeed or args.fsdp
        if not is_sharded:
            return {"model": _Adapters(model) if hasattr(model, "peft_config") else model}
        goal = self._loop.state.goal
        needs_the_best = goal.metrics and not goal.value_window and self._loop.state.directory
        if needs_the_best and not args.load_best_model_at_end:
            name = goal.metrics[0].removeprefix("val/")
            raise SearchError(
                "Under DeepSpeed or FSDP, only the Trainer can keep the best weights. Give "
                f'TrainingArguments load_best_model_at_end=True and metric_for_best_model="{name}".'
            )
        return {}

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_training = False
        if args.eval_strategy != "no":  # else the last epoch waits for trainer.evaluate()
            self._loop.end()
        self._loop.state.open_epoch.stop_clock()

    # Steps and epochs

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close_row_if_due(control)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close_row_if_due(control)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loop.is_active:
            # A callback sees neither the batch nor its loss, which comes later, in `on_log`.
            self._loop.step(args.train_batch_size * args.gradient_accumulation_steps, {})

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        may_save_before_a_row = args.eval_strategy != "steps" and args.save_strategy == "steps"
        if may_save_before_a_row and control.should_save and float(state.epoch).is_integer():
            self._end_the_epoch_before_saving(args, state, control)
        if control.should_evaluate:
            control.should_log = True  # so that each row has its train/loss

    def _end_the_epoch_before_saving(self, args: Any, state: Any, control: Any) -> None:
        """Bring an epoch's end forward to its last step, at which the Trainer is about to save.

        Else the checkpoint would come before the epoch's evaluation, which a resumed Trainer skips.
        """
        if args.eval_strategy == "epoch" and args.eval_delay <= state.epoch:
            control.should_evaluate = True
        self.on_epoch_end(args, state, control)
        self._epoch_ended_at = state.global_step

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        has_its_row = state.global_step in (self._epoch_ended_at, self._resumed_at)
        if has_its_row:
            control.should_evaluate = False
            return
        is_a_row_an_epoch = args.eval_strategy == "no"
        if is_a_row_an_epoch and not control.should_training_stop:
            self._is_row_due = True
        if is_a_row_an_epoch or control.should_evaluate:
            control.should_log = True

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Meter the training loss, which is a mean over the steps since the Trainer last logged."""
        logs = kwargs["logs"]
        if "loss" in logs and self._loop.is_active:
            values = {key: value for key, value in logs.items() if key not in _ALREADY_IN_A_ROW}
            self._loop.meter(scalars(values, "train/"), weight=state.global_step - self._logged_at)
            self._logged_at = state.global_step

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close_row_if_due(control)
        folder = _checkpoint_folder(args, state)
        digest = _digest_of_checkpoint(folder)
        if digest and args.should_save and self._run.trial is not None:
            (folder / _OWNER_FILE).write_text(self._name_of_the_run())
        directory = self._loop.state.directory
        if directory and folder.is_relative_to(directory):  # the study's folder may be moved
            folder = folder.relative_to(directory)
        self._loop.save_checkpoint(FrameworkCheckpoint(str(folder), digest))

    def _close_row_if_due(self, control: Any) -> None:
        if self._is_row_due and self._loop.is_active:
            is_last = control.should_training_stop or not self._is_training
            goes_on = self._loop.close(last=is_last)
            control.should_training_stop = not goes_on
        self._is_row_due = False

    # Evaluations

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        metrics = kwargs["metrics"]
        if self._is_training:
            is_stopping = not self._loop.is_active
            repeats_the_checkpoint = state.global_step == self._resumed_at  # under eval_on_start
            if is_stopping or repeats_the_checkpoint:
                return
        elif not any(key.startswith("eval_") for key in metrics):  # so it is of a test set
            self.on_predict(args, state, control, metrics=metrics)
            return

        # Each prefix and data set has its own key for the runtime, which so names the evaluation.
        name = next((key for key in metrics if key.endswith("_runtime")), "")
        meters = as_evaluation(_with_our_keys(metrics))
        self._check_data(name, kwargs.get("eval_dataloader"), meters, state)
        seconds = metrics.get(name, 0.0)
        # Within the loop, the row closes before the weights change, so they need no copy.
        self._loop.evaluated(name, meters, seconds, hold_weights=not self._loop.is_active)
        self._is_row_due = True
        if name == "eval_runtime":  # else it is one of several data sets, and more may follow
            self._close_row_if_due(control)

    def _check_data(self, name: str, loader: Any, meters: Meters, state: Any) -> None:
        """Refuse a second data set under one name.

        The run's own check looks only within an epoch, and here the first has closed its epoch.
        """
        moment = (state.global_step, self._loop.is_active)
        evaluated = Evaluated(loader, moment, meters)
        earlier = self._latest_evaluations.get(name)
        if earlier is not None:
            refuse_a_second_data_set(self._loop.state, earlier, evaluated, _FIX_FOR_TWO_DATA_SETS)
        self._latest_evaluations[name] = evaluated

    def on_predict(self, args: Any, state: Any, control: Any, *more: Any, **kwargs: Any) -> None:
        """Keep a prediction's metrics as `final/` keys. A second one replaces the first."""
        meters = as_evaluation(_with_our_keys(kwargs["metrics"]))
        self._loop.state.after_loops.meters.overwrite(meters)


class _Adapters:
    """What a PEFT model trains. Its base is frozen, and far too large to copy at each best."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        """The trainable parameters, and BatchNorm's statistics, which move even when frozen."""
        trainable = {
            name: parameter.detach()
            for name, parameter in self._model.named_parameters()
            if parameter.requires_grad
        }
        statistics = {
            name: buffer.detach()
            for name, buffer in self._model.named_buffers()
            if ".running_" in name
        }
        return trainable | statistics

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._model.load_state_dict(state, strict=False)


def _scope(hook_arguments: dict[str, Any]) -> Scope:
    """Where the run's checkpoint is to look for state that the Trainer's own checkpoint lacks.

    The Trainer restores the model and the optimizer, but not what its callbacks have counted.
    """
    optimizer = hook_arguments["optimizer"]
    wrapped_optimizer = getattr(optimizer, "optimizer", None)  # within Accelerate's
    restored = [
        hook_arguments["model"],
        optimizer,
        hook_arguments["lr_scheduler"],
        wrapped_optimizer,
    ]
    trainer = _calling_trainer()
    if trainer is None:
        return Scope(saved_elsewhere=restored)
    callbacks = [
        callback
        for callback in trainer.callback_handler.callbacks
        if not isinstance(callback, WatchCallback)
    ]
    stock_callbacks = [
        callback for callback in callbacks if type(callback).__module__.startswith("transformers.")
    ]
    return Scope(
        {"<callbacks>": callbacks},
        saved_elsewhere=restored,
        numbers_only=[trainer, *stock_callbacks],
    )


def _calling_trainer() -> Trainer | None:
    """The Trainer that is calling a hook, found on the stack, since a callback is not given it."""
    for frame in frames_of_the_trial():
        caller = read_locals(frame).get("self")
        if isinstance(caller, Trainer):
            return caller
    return None


def _checkpoint_folder(args: Any, state: Any) -> Path:
    """Where the Trainer keeps the checkpoint of its present step."""
    return Path(args.output_dir, f"checkpoint-{state.global_step}").absolute()


def _digest_of_checkpoint(folder: str | Path) -> str:
    """A hash of the Trainer's log in a checkpoint, which differs between trials; or "" if none."""
    try:
        return hashlib.sha256(Path(folder, "trainer_state.json").read_bytes()).hexdigest()
    except OSError:
        return ""


def _with_our_keys(metrics: dict[str, Any]) -> dict[str, Any]:
    """The Trainer's metrics, with `eval_loss` as `val/loss` and `test_f1` as `test/f1`.

    Speeds and counters are left out.
    """
    renamed = {}
    for key, value in metrics.items():
        prefix, _, name = key.partition("_")
        if not name or key.endswith(_SPEED_SUFFIXES) or key == "num_input_tokens_seen":
            continue
        phase = "val" if prefix == "eval" else prefix
        renamed[f"{phase}/{name}"] = value
    return scalars(renamed)


def _planned_rows(args: Any, state: Any) -> int | None:
    """How many rows the training will have, or None if that cannot be told."""
    if args.eval_strategy == "steps":
        rows = math.ceil(state.max_steps / state.eval_steps)
    else:
        rows = state.num_train_epochs
    if args.eval_delay or rows > _MOST_PLANNED_ROWS:
        return None
    return int(rows) + 1 if args.eval_on_start else int(rows)
