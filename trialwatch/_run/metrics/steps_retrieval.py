"""Recall between two sets of paired embeddings."""

from typing import Any

from trialwatch._run.metrics.rows_values import HigherIsBetter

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
