"""A search space: its parameters, conditions and points."""
