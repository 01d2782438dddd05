"""The processes of one trial under torch.distributed. With one process, these do nothing."""

import sys
from typing import Any, TypeVar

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
