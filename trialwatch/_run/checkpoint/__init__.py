"""Saves a run, and brings it back."""
