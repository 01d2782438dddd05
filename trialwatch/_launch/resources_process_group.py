"""Makes torch.distributed ready for the ranks of one trial."""

import os
import socket
import sys
from pathlib import Path

RENDEZVOUS = "TRIALWATCH_RENDEZVOUS"


def environment(rank: int, size: int, folder: Path, port: int) -> dict[str, str]:
    """torchrun's usual variables, for ranks that share this machine."""
    names = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "GROUP_RANK": 0,
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        RENDEZVOUS: f"file://{folder}/store",  # a file: torch's TCP store listens everywhere
    }
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        names[name] = os.environ.get(name, loopback)
    return {name: str(value) for name, value in names.items()}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def join() -> None:
    if (rendezvous := os.environ.pop(RENDEZVOUS, None)) is None:
        return
    import torch
    from torch import distributed

    rank, size, local = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(local % gpus)
    # NCCL needs a GPU for each rank.
    backend = "nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo"
    if rendezvous.startswith("file:"):
        distributed.init_process_group(backend, rendezvous, rank=rank, world_size=size)
    else:  # a part of torchrun's store
        store = distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        part = distributed.PrefixStore(rendezvous, store)
        distributed.init_process_group(backend, store=part, rank=rank, world_size=size)
