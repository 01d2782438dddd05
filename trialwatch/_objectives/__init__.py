"""Runs the user's training as a trial, whether that is a function or a program.

    prepare      the way in for a study file: imports and checks what it names
    watch        the way in for plain Optuna: wraps a function for `study.optimize`
    objective    `Objective`, which runs one trial, and its two subclasses for functions
    signature    checks a function's arguments against the space
    components   builds the sampler, the pruner and the observers
    program/     the subclass for a `command`

Both ways in make an `Objective`. For each trial, its `run` makes a `Run`, trains, and returns an
`Outcome`. Which trial runs next, and how its outcome is stored, is decided elsewhere.
"""
