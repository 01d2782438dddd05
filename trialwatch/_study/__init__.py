"""A study's life in the database: finding it, opening it, and ending its trials.

When a launch begins:

    locate         Finds the study from a file, a folder or a database, and reads the earlier
                   studies that it starts warm from.
    code/          Takes a fingerprint of the code that would train it.
    changes        Compares that code and the constants with the stored ones. After a change, the
                   user must say whether old and new trials may be ranked together.
    compatibility  Compares the objectives and the search space with the stored ones.
    open           Runs those checks, creates or joins the study, records the launch, and returns
                   the `Plan` that the workers follow.
    copying/       Makes the copy of the study file and the code that the study's folder keeps.
    kept           Writes that copy, and finds it again.

While it runs:

    scheduling/    Decides which trial a worker runs next, and whether a trial is pruned.
    finish         Stores a trial's outcome, and removes our files that are no longer needed.
    artifacts      Makes the chart, the files and the note that the dashboard shows of a trial.
    notes          Words the dashboard's notes: why a trial ended, its marks, and the verdict.

When trials are trained again, by `confirm` or `rerun`:

    finalists      Chooses the trials, and the two of them that get a verdict.
    looks          Stores each verdict that is asked for, before its seeds are trained.
    reruns         Queues the reruns in a study of their own, and schedules them.
    repeating      Works out the parameters with which a stored trial is trained again.
    significance   Has the statistics: the paired test, its confidence, and what a collapse is.
    standing       Sums up the baseline, the looks and the reruns, for the views.

At any time:

    results        Reads the study for the commands that show it.
    stored_runs    Shows each of a trial's repeats as if it were a trial.
    scored         Finds the figures and the weights that gave a trial its value.
    program_checkpoints  Finds which of a program's checkpoints holds those weights.
    steering       Stops and excludes trials.
"""
