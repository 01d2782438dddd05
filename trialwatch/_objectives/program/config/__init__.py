"""Writes `{config}`: a copy of the user's config file with a trial's parameters set."""
