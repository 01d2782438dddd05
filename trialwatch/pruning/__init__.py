"""Pruning and sampling that save epochs, for any Optuna study."""
