"""Runs a model over a loader. It knows nothing of runs or studies."""
