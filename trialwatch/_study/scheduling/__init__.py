"""Decides what a worker trains next, and whether a trial goes on.

    scheduler         the interface that a worker calls, and the `Plan` of a launch
    search            the scheduler of a search (that of reruns is in `_study/reruns.py`)
    starting_points   the points that come first: `retry`, `enqueue` and those of a warm start
    budget            what trials have spent, and what is left
    samplers          makes and seeds the Optuna sampler for each trial
    untried           corrects a sampler that repeats a point, or keeps running out of memory
    pruners           asks the Optuna pruner, and puts its answer into words

The default sampler and pruner themselves are in `trialwatch.pruning`.
"""
