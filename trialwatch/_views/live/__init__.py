"""A launch's progress while it runs."""
