"""Finds the code that trains a study, and gives each part a digest that tells when it has changed.

Nothing here imports or runs that code. A digest leaves out what cannot change a result, such as
comments, secrets and the ranges of a search.
"""
