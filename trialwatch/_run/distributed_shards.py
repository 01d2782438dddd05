"""Loaders that DistributedSampler splits between ranks."""

from collections.abc import Iterator
from typing import Any

from trialwatch._run.distributed import Ranks


def is_sharded(loader: Any, ranks: Ranks) -> bool:
    from torch.utils.data import DistributedSampler

    sampler = _sampler(loader)
    return isinstance(sampler, DistributedSampler) and 1 < sampler.num_replicas == ranks.size


def share_running_statistics(model: Any, ranks: Ranks) -> None:
    """As DDP's forward does: the ranks' BatchNorms drift apart, and rank 0's is the one saved."""
    named = model.named_buffers() if hasattr(model, "named_buffers") else ()
    if own := [buffer for name, buffer in named if name.endswith(("running_mean", "running_var"))]:
        for buffer, first in zip(own, ranks.share([b.cpu() for b in own]), strict=True):
            buffer.data.copy_(first)


def without_padding(loader: Any) -> Iterator[Any]:
    """The loader's batches, less the sample that the sampler repeats to even out the ranks."""
    sampler = _sampler(loader)
    real = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
    if len(sampler) <= real:
        yield from loader
        return
    groups = loader.batch_sampler or ([index] for index in sampler)
    for indices, batch in zip(groups, loader, strict=True):
        if len(indices) <= real:
            yield batch
        elif real > 0:  # built again, not sliced: only the loader knows how it collates
            yield loader.collate_fn([loader.dataset[index] for index in indices[:real]])
        real -= len(indices)


def _sampler(loader: Any) -> Any:
    batches = getattr(loader, "batch_sampler", None)
    return getattr(loader if batches is None else batches, "sampler", None)
