"""Shares this machine's CPU threads and GPUs out among the workers."""

import math
import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from trialwatch._config.study_file import StudyFile
from trialwatch._core.text import counted

_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def environments(study: StudyFile, workers: int) -> list[dict[str, str]]:
    """The environment of each worker, set before it imports anything."""
    shared = dict(os.environ)
    processes = workers * study.settings.ranks
    if processes > 1 and not any(name in shared for name in _THREADS):
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        shared |= dict.fromkeys(_THREADS, str(max(1, (cpus or 1) // processes)))
    if (shares := gpu_shares(study, workers)) is None:
        return [shared] * workers
    return [shared | {"CUDA_VISIBLE_DEVICES": ",".join(share)} for share in shares]


def environment_of_slot(study: StudyFile, slot: int) -> dict[str, str]:
    """For one of the workers on this host, when it is not known how many there will be."""
    unsaid = study.settings.gpus_per_trial is None
    return environments(study, max(slot + 1, len(visible_gpus()) if unsaid else 0))[slot]


def gpu_shares(study: StudyFile, workers: int) -> list[list[str]] | None:
    """Each worker's GPUs, or None if there is nothing to share out."""
    wanted, ranks = study.settings.gpus_per_trial, study.settings.ranks
    if wanted == 0:
        return [[]] * workers
    if wanted is None and workers == 1:
        return None
    gpus = visible_gpus()
    if wanted is None:
        if not gpus:
            return None
        each = max(len(gpus) // workers, min(ranks, len(gpus)))
        each = 1 if gpus[0].startswith("MIG-") else each  # a process can use only one slice
    else:
        if wanted > 1 and wanted != int(wanted):
            study.document.refuse(("gpus_per_trial",), "above 1, it must be a whole number.")
        each = math.ceil(wanted)
        room = len(gpus) * int(1 / wanted + 1e-9) if wanted < 1 else len(gpus) // each
        if workers > room:
            study.document.refuse(
                ("gpus_per_trial",),
                f"{counted(workers, 'worker')} with {wanted:g} each need more than the "
                f"{counted(len(gpus), 'GPU')} visible here. Lower workers or gpus_per_trial.",
            )
    return [
        [gpus[(worker * each + i) % len(gpus)] for i in range(each)] for worker in range(workers)
    ]


def visible_gpus() -> list[str]:
    """Indices or UUIDs, found without creating a CUDA context."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = []
        for entry in map(str.strip, listed.split(",")):
            if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
                break  # as CUDA does, at -1 or any other invalid entry
            gpus.append(entry)
        return gpus
    # UUIDs, because the driver and CUDA may number the devices differently.
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, check=True, timeout=60
        )
        found = re.findall(r"\b(?:GPU|MIG)-[\w/-]+", listing.stdout)
        # A GPU is followed by its slices, and then cannot be used as a whole.
        return [a for a, b in pairwise([*found, ""]) if (a[:3], b[:3]) != ("GPU", "MIG")]
    return []


# Makes torch.distributed ready for the ranks of one trial.

RENDEZVOUS = "TRIALWATCH_RENDEZVOUS"


def rank_environment(rank: int, size: int, folder: Path, port: int) -> dict[str, str]:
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


def join_process_group() -> None:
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
