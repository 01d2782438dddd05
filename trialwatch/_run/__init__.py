"""The run layer: knows an Optuna trial, and nothing of study files or processes."""
