"""Derives seeds, and seeds the global random generators of Python, NumPy and torch."""

import hashlib
import random
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import numpy as np


def derive_seed(*parts: object) -> int:
    """A 31-bit seed that depends on the parts alone, such as a study's seed and a number."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1


def seed_everything(seed: int) -> None:
    """Seed `random`, NumPy and torch. If torch is not imported yet, it is seeded when it is."""
    random.seed(seed)
    np.random.seed(seed)
    _TORCH_SEEDER.seed = seed
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
    elif _TORCH_SEEDER not in sys.meta_path:
        sys.meta_path.insert(0, _TORCH_SEEDER)


class _TorchSeeder(MetaPathFinder):
    """An import hook that seeds torch as soon as it has been imported.

    A training function may import torch in its body, after the trial was seeded. Importing torch
    beforehand would cost seconds in every worker, even for a function that never uses it.
    """

    seed = 0

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name)
        if spec is None or spec.loader is None:
            return spec
        exec_module = spec.loader.exec_module

        def exec_and_seed(module: ModuleType) -> None:
            exec_module(module)
            module.manual_seed(self.seed)

        spec.loader.exec_module = exec_and_seed  # type: ignore[method-assign]
        return spec


_TORCH_SEEDER = _TorchSeeder()
