"""Callbacks for trainers that own the loop: `lightning`, `transformers` and `ignite`."""
