"""All of trialwatch's SQL. It uses Optuna's own tables, so plain Optuna can open any study.

Optuna's `RDBStorage` is not used, for three reasons. It spends several statements and a commit on
each report and attribute. On SQLite, two of its workers can take the same waiting trial. And it
retries a killed trial as a new one, where we resume the same trial.

From the bottom up:

    database        The connection to SQLite or PostgreSQL, its retries, and the schema.
    records         What is stored, as plain values: `StoredStudy`, `StoredTrial`, their JSON.
    reads, writes   Functions that each take an open `Sql`. The caller chooses the transaction:
                    `database.write(lambda sql: writes.rename_study(sql, study_id, name))`.
    cache           A study's trials as Optuna's `FrozenTrial`s, for samplers and pruners. A
                    refresh reads only the trials that are new or unfinished.
    notes           The dashboard's notes, to which we add without losing what people have typed.
    best_notice     The warning beside the dashboard's Best Trial card, while that card is wrong.
    leases          Which worker runs a trial, and how a killed trial is taken up again.

Two classes put Optuna's `BaseStorage` interface on top of those:

    storage         `Storage` makes each call its own transaction. The dashboard uses it, and so
                    does the study that `trialwatch.load` returns.
    worker_storage  `WorkerStorage` is a worker's. It claims one trial at a time, gathers the
                    writes to that trial in memory, and commits them together under the lease.

`loaded_study` has the `optuna.Study` that a user gets from `trialwatch.search` and `load`.
"""
