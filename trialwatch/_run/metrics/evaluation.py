"""Runs a model over a loader, and gets the numbers right.

result = trialwatch.evaluate(model, loader, trialwatch.classification)
result.metrics["acc"], result.outputs["probabilities"]
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from trialwatch._run.distributed import Ranks, is_sharded, share_running_statistics, without_padding
from trialwatch._run.metrics.meters import Meters
from trialwatch._run.metrics.rows import is_tensor, weight_of
from trialwatch._run.metrics.steps import own_step

EvalStep = Callable[[Any, Any], Mapping[str, Any]]
Outputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    higher_is_better: dict[str, bool]
    outputs: Outputs


def evaluate(
    model: Any,
    loader: Iterable[Any],
    eval_step: EvalStep | None = None,
    *,
    metrics: Mapping[str, Any] | None = None,
) -> Evaluation:
    """The means of `eval_step`'s metrics, weighted by `batch_size`, and its outputs joined.

    `metrics` maps names to `fn(outputs)` or torchmetrics objects, computed once on all outputs.
    """
    return measure(model, loader, eval_step, metrics, keep_outputs=True)[0]


def measure(
    model: Any,
    loader: Iterable[Any],
    eval_step: EvalStep | None,
    metrics: Mapping[str, Any] | None,
    keep_outputs: bool,
) -> tuple[Evaluation, Meters]:
    ranks = Ranks()
    sharded = is_sharded(loader, ranks)
    meters, chunks = Meters(), defaultdict(list)
    batches = 0
    if sharded:
        share_running_statistics(model, ranks)
    with _evaluating(model):
        for batch in without_padding(loader) if sharded else loader:
            weight, values, output = _split((eval_step or own_step)(model, batch))
            _meter(meters, values, weight)
            for name, array in output.items() if keep_outputs else ():
                chunks[name].append(_as_array(array))
            batches += 1
    if sharded:
        shards = ranks.gather((batches, meters, chunks), "evaluation")
        batches, meters, chunks = 0, Meters(), defaultdict(list)
        for their_batches, their_meters, their_chunks in shards:
            batches += their_batches
            meters.merge(their_meters)
            for name, arrays in their_chunks.items():
                chunks[name] += arrays
    if not batches:
        raise ValueError(
            "The loader is empty, so there is nothing to evaluate. A generator is used up after "
            "one pass, and drop_last=True drops a set that is smaller than a batch."
        )
    outputs = {name: np.concatenate(arrays) for name, arrays in chunks.items()}
    if metrics:
        meters.overwrite(_whole_set(metrics, outputs))
    means = meters.means()
    directions = {name: up for name, up in meters.higher_is_better.items() if name in means}
    return Evaluation(means, directions, outputs), meters


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    import torch

    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    modes = [module.training for module in modules]
    try:
        if modules:
            model.eval()
        with torch.no_grad():
            yield
    finally:
        # Through train(), which a module may override; parents come before their children.
        for module, mode in zip(modules, modes, strict=True):
            if module.training != mode:
                module.train(mode)


def _split(result: Any) -> tuple[Any, dict[str, Any], Mapping[str, Any]]:
    if not isinstance(result, Mapping):
        raise TypeError(
            f"eval_step returned a {type(result).__name__}. It must return a mapping, such as "
            "{'batch_size': len(y), 'loss': loss}."
        )
    values = dict(result)
    if "batch_size" not in values:
        raise ValueError("eval_step must return 'batch_size', the batch's weight, such as len(y).")
    output = values.pop("output", None)
    if output is not None and not isinstance(output, Mapping):
        raise TypeError("eval_step's 'output' must name its arrays, such as {'labels': y}.")
    return weight_of(values.pop("batch_size"))[0], values, output or {}


def _meter(meters: Meters, values: Mapping[str, Any], weight: Any, prefix: str = "") -> None:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            if "value" not in value or not value.keys() <= {"value", "higher_is_better"}:
                _meter(meters, value, weight, f"{key}/")
                continue
            if value.get("higher_is_better") is not None:
                meters.higher_is_better[key] = bool(value["higher_is_better"])
            value = value["value"]
        if key == "loss":
            meters.higher_is_better.setdefault(key, False)
        meters.add(None, {key: value}, weight)


def _as_array(values: Any) -> np.ndarray:
    if is_tensor(values):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()  # NumPy has no bfloat16
        values = values.numpy()
    return np.array(values, ndmin=1)  # a copy: a step may reuse its buffer


def _whole_set(metrics: Mapping[str, Any], outputs: Outputs) -> Meters:
    if not outputs:
        raise ValueError(
            "`metrics` are computed on outputs, and eval_step returned none. Add "
            "'output': {'predictions': …, 'labels': …} to what it returns."
        )
    meters = Meters()
    _meter(meters, {name: _compute(metric, outputs) for name, metric in metrics.items()}, 1)
    meters.whole_set = set(meters.by_key)
    return meters


def _compute(metric: Any, outputs: Outputs) -> Any:
    torchmetrics = sys.modules.get("torchmetrics")
    if torchmetrics and isinstance(metric, torchmetrics.MetricCollection):
        return {name: _compute(member, outputs) for name, member in metric.items()}
    if torchmetrics and isinstance(metric, torchmetrics.Metric):
        return _compute_torchmetric(metric, outputs)
    return metric(outputs)


def _compute_torchmetric(metric: Any, outputs: Outputs) -> Any:
    import torch

    scores = outputs.get("probabilities", outputs.get("predictions"))
    if scores is None or "labels" not in outputs:
        raise ValueError(
            f"{type(metric).__name__} needs the outputs 'labels' and 'probabilities' or "
            f"'predictions', and eval_step gave: {', '.join(outputs)}."
        )
    binary = any(kind.__name__.startswith("Binary") for kind in type(metric).__mro__)
    if binary and scores.shape == (*outputs["labels"].shape, 2):
        scores = scores[..., 1]
    fresh = metric.clone().cpu()  # the user's object keeps its own state
    fresh.sync_on_compute = False  # the outputs are gathered already
    fresh.reset()
    fresh.update(torch.as_tensor(scores), torch.as_tensor(outputs["labels"]))
    value = fresh.compute()
    if isinstance(value, Mapping):
        return value
    return {"value": value, "higher_is_better": metric.higher_is_better}
