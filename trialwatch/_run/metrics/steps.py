"""Ready evaluation steps."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from trialwatch._core.ranking import higher_is_better_by_name
from trialwatch._run.distributed import unwrapped
from trialwatch._run.metrics.rows import HigherIsBetter


def classification(model: Any, batch: Any) -> dict[str, Any]:
    """`loss`, `acc`, and `top5` with more than five classes, for an `(x, y)` batch.

    The model returns a logit for each class, or a single logit for two classes.
    """
    import torch
    from torch.nn import functional

    logits, labels = _forward(model, batch)
    if logits.numel() == labels.numel() == len(labels):
        logits, positive = logits.reshape(-1), labels.reshape(-1)
        logits = torch.stack([torch.zeros_like(logits), logits], 1)
        labels = (
            torch.stack([1 - positive, positive], 1) if labels.is_floating_point() else positive
        )
    if labels.ndim == logits.ndim and labels.shape[1] == 1:
        labels = labels.squeeze(1)
    soft = labels.shape == logits.shape
    if soft and ((labels.sum(1) - 1).abs() > 0.01).any():
        raise ValueError(
            "A sample has several labels, or none. For that, write your own eval_step."
        )
    loss_target = labels.to(logits.dtype) if soft else labels.long()
    labels = labels.argmax(1) if soft else loss_target
    predictions = logits.argmax(1)
    counted = labels != -100  # cross_entropy's mark for "no label"
    size = int(counted.sum())
    kept = slice(None) if labels.ndim == 1 and size == len(labels) else counted

    def share(hits: Any) -> dict[str, Any]:
        return {"value": int(hits.sum()) / max(size, 1), "higher_is_better": True}

    result = {
        "batch_size": size,
        "loss": functional.cross_entropy(logits, loss_target),
        "acc": share(predictions == labels),
        "output": {
            "probabilities": logits.softmax(1).movedim(1, -1)[kept],
            "predictions": predictions[kept],
            "labels": labels[kept],
        },
    }
    if logits.shape[1] > 5:
        result["top5"] = share((logits.topk(5, dim=1).indices == labels.unsqueeze(1)).any(1))
    return result


def regression(model: Any, batch: Any) -> dict[str, Any]:
    """`loss` (the mean squared error) and `mae`, for an `(x, y)` batch."""
    predictions, labels = _forward(model, batch)
    if predictions.squeeze().shape != labels.squeeze().shape:
        raise ValueError(
            f"The model's output has shape {tuple(predictions.shape)} and the targets "
            f"{tuple(labels.shape)}. They must hold the same values for each sample."
        )
    predictions = predictions.reshape(labels.shape)  # (N, 1) against (N,) would broadcast
    error = predictions - labels
    return {
        "batch_size": len(labels),
        "loss": error.square(),
        "mae": {"value": error.abs(), "higher_is_better": False},
        "output": {"predictions": predictions, "labels": labels},
    }


def own_step(model: Any, batch: Any) -> dict[str, Any]:
    """The step of a model that has its own `loss(batch)` or `inference(batch)`."""
    model = unwrapped(model)
    loss, inference = getattr(model, "loss", None), getattr(model, "inference", None)
    if not callable(loss) and not callable(inference):
        raise TypeError(
            f"{type(model).__name__} has no loss(batch) or inference(batch). Pass an eval_step, "
            "such as trialwatch.classification."
        )
    result: dict[str, Any] = {}
    if callable(loss):
        value = loss(batch)
        result |= value if isinstance(value, Mapping) else {"loss": value}
    if callable(inference):
        found = inference(batch)
        if not isinstance(found, Mapping):
            found = {"output": {"predictions": found}}
        for name, value in found.items():
            bare = name not in ("batch_size", "output", "loss") and not isinstance(value, Mapping)
            result[name] = (
                {"value": value, "higher_is_better": higher_is_better_by_name(name)}
                if bare
                else value
            )
    if "batch_size" not in result and (size := count_samples(batch)) is not None:
        result["batch_size"] = size
    return result


def count_samples(batch: Any) -> int | None:
    """The length of the first tensor or array in a batch."""
    if getattr(batch, "ndim", 0):
        return len(batch)
    parts = batch.values() if isinstance(batch, Mapping) else batch
    if isinstance(batch, (Mapping, list, tuple)):
        return next((size for part in parts if (size := count_samples(part)) is not None), None)
    return None


def _forward(model: Any, batch: Any) -> tuple[Any, Any]:
    import torch

    if not isinstance(batch, (list, tuple)) or len(batch) != 2:
        raise TypeError("This step takes (x, y) batches. For others, write your own eval_step.")
    inputs, labels = batch
    if isinstance(model, torch.nn.Module) and isinstance(inputs, torch.Tensor):
        first = next(chain(model.parameters(), model.buffers()), inputs)
        inputs = inputs.to(first.device)
    output = model(inputs)
    if output.element_size() < 4:
        output = output.float()
    return output, torch.as_tensor(labels).to(output.device)


# Recall between two sets of paired embeddings.

SCORES_AT_ONCE = 8_000_000  # 32 MB of similarities


def retrieval_recall(images: Any, texts: Any, k: int = 1) -> dict[str, float]:
    """The share of rows whose partner is among the `k` nearest, by cosine, in each direction.

    A tie counts against the partner, so a collapsed model scores 0 and not 1.
    """
    import torch

    images, texts = torch.as_tensor(images).detach(), torch.as_tensor(texts).detach()
    if images.ndim != 2 or images.shape != texts.shape or not len(images):
        raise ValueError(
            "retrieval_recall needs two (pairs, dimensions) arrays of one shape, with a pair or "
            f"more; got {tuple(images.shape)} and {tuple(texts.shape)}."
        )
    if k < 1:
        raise ValueError(f"k must be 1 or more, not {k}.")
    images = torch.nn.functional.normalize(images.float(), dim=1)
    texts = torch.nn.functional.normalize(texts.to(images), dim=1)
    return {
        "i2t_recall": HigherIsBetter(_recall(images, texts, k)),
        "t2i_recall": HigherIsBetter(_recall(texts, images, k)),
    }


def _recall(queries: Any, candidates: Any, k: int) -> float:
    import torch

    size = len(queries)
    rows = min(size, max(1, SCORES_AT_ONCE // size))
    buffer = queries.new_empty(rows, size)  # reused: fresh chunks fragment the heap
    found = 0
    for start in range(0, size, rows):
        chunk = queries[start : start + rows]
        scores = torch.mm(chunk, candidates.T, out=buffer[: len(chunk)])
        partner = scores.diagonal(start).clone().unsqueeze(1)
        beaten = scores.lt_(partner).sum(1)
        found += int(((size - beaten <= k) & partner[:, 0].isfinite()).sum())
    return found / size
