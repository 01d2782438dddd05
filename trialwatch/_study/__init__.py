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
    reruns         Does the same for `trialwatch rerun`, whose trials go into a study of their own.

While it runs:

    scheduling/    Decides which trial a worker runs next, and whether a trial is pruned.
    finish         Stores a trial's outcome, and removes our files that are no longer needed.
    artifacts      Makes the chart, the files and the note that the dashboard shows of a trial.
    notes          Words the dashboard's notes: why a trial ended, its marks, and the verdict.

At any time:

    results        Reads the study for the commands that show it.
    steering       Stops and excludes trials.
"""
