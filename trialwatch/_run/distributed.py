"""The processes of one trial under torch.distributed. With one process, these do nothing."""

import os
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any, TypeVar

from trialwatch._core.errors import SearchError

Thing = TypeVar("Thing")


class Ranks:
    def __init__(self) -> None:
        self._distributed: Any = sys.modules.get("torch.distributed")
        self.rank, self.size, self.is_grouped = 0, 1, False
        if (group := self._distributed) and group.is_available() and group.is_initialized():
            self.rank, self.size, self.is_grouped = group.get_rank(), group.get_world_size(), True

    def gather(self, own: Thing, occasion: str = "end") -> list[Thing]:
        """What each rank gave, on every rank."""
        everyone = [(occasion, own)] * self.size
        if self.size > 1:
            self._distributed.all_gather_object(everyone, (occasion, own))
        if len(occasions := {theirs for theirs, _ in everyone}) > 1:
            raise RuntimeError(
                f"The ranks are out of step, at: {', '.join(sorted(occasions))}. Each must run the "
                "same epochs and evaluations. To end early, call run.stop(), not break."
            )
        return [theirs for _, theirs in everyone]

    def share(self, own: Thing) -> Thing:
        """What rank 0 gave, on every rank."""
        box = [own]
        if self.size > 1:
            self._distributed.broadcast_object_list(box, src=0)
        return box[0]


# Refuses Lightning's way to more devices, which is to run the main script again.

ADVICE = (
    "Write Trainer(devices=1), or set `ranks` in the study file and write "
    "Trainer(devices=run.world_size)."
)


@cache
def refuse_relaunching() -> None:
    """No callback is called before it does so, and a worker has no script to run."""
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "subprocess.Popen" and "LOCAL_RANK" in (arguments[3] or ()):
        spec = getattr(sys.modules["__main__"], "__spec__", None)
        again = ["-m", spec.name] if spec else [os.path.abspath(sys.argv[0])]
        if list(arguments[1][1 : len(again) + 1]) == again:
            raise SearchError(f"Lightning would start a process for each device. {ADVICE}")


# Loaders that DistributedSampler splits between ranks.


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


# Looks through the wrappers that torch puts around a model.


def unwrapped(thing: Any) -> Any:
    """The model inside DistributedDataParallel, DataParallel and torch.compile."""
    if (torch := sys.modules.get("torch")) is None or not isinstance(thing, torch.nn.Module):
        return thing
    if isinstance(thing, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
        return unwrapped(thing.module)
    return thing if (compiled := getattr(thing, "_orig_mod", None)) is None else unwrapped(compiled)
