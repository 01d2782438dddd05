"""Meters, pruning, bests and history for trainers that own the training loop.

- `lightning`: a callback for Lightning's `Trainer`.
- `transformers`: a callback for Hugging Face's `Trainer`.
- `ignite`: handlers for an Ignite `Engine`.

Each translates its framework's events into calls on a `FrameworkLoop` (`_framework_loop.py`), which
does for it what `run.epochs` does for a plain loop. Only importing one imports its framework.
"""
