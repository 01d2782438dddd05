"""Finds the code that trains a study, and gives each part a digest that tells when it has changed.

Nothing here imports or runs that code. A digest leaves out what cannot change a result, such as
comments, secrets and the ranges of a search.

    fingerprint  The entry point: from a study file to the digests of all its code.
    local_files  Finds the user's files, by following imports and the names in commands and configs.
    objects      Follows an objective that is given as an object, as in a notebook.
    packages     The versions of the installed packages that the code imports.
    source_file  The digest of one file, and whether a file has been edited since.
    syntax       The digest of Python code, by its syntax tree.

The digests are stored with each study. If one of them came out differently here, every stored study
would seem to have changed.
"""
