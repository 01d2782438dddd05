"""Builds a trial's command line, and makes sure that the program gets the values as they are."""
