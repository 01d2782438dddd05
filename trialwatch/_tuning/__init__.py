"""The tuning layer: from a study file to running workers."""
