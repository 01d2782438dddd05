"""Reads a study file into settings and a search space, and finds the objects that it names.

`study_file.load` is the way in. It takes these steps, and imports none of the user's code:

    document      Parses the YAML, applies the overrides, and keeps each value's place for errors.
    settings      Validates each key of the study file.
    space_reader  Reads what is written under `space` into a `Space`.
    study_file    Checks the keys against each other, and returns a `StudyFile`.

What that gives:

    space         A search space: its parameters, their conditions, and the points of a grid.
    parameters    One parameter: a `Range`, `Choices` or a `Constant`.

The user's code, later:

    imports       Imports what `file.py:name` names, and builds an object from its options.
    baseline      Completes the `baseline` with that code's defaults.
    packing       Collects the user's source files for workers on other hosts.

`document_writer` goes the other way, and writes settings as YAML.
"""
