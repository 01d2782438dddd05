"""Starts, watches and replaces workers: here, under torchrun, or on Dask."""
