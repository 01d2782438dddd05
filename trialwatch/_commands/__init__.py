"""The `trialwatch` command, and everything that it prints.

`main` parses the command line, and calls the function that its table `GROUPS` names. A new command
is one function in a module here, and one entry in that table.

The commands:
    run         `run`, which trains the search
    trying      `try`, which trains one trial in the foreground
    rerun       `rerun`, which trains the best trials again under new seeds
    steer       `stop`, `retry`, `exclude` and `clean`, which change a stored study
    status, best, show, compare, export, replay, report/
                the command of that name, which only reads a stored study
    check       `check`, which imports the objective and trains nothing
    dashboard   `dashboard`, which serves optuna-dashboard, where a study can be edited too
                (`dashboard_app` gives it our ranking, and `verdict_note` the verdict)
    api         `trialwatch.search` and `trialwatch.load`, for use from Python

What they share:
    formatting  the phrases and the JSON that several commands print
    tables      every table of text, laid out by rich
    progress    `ProgressView`, which shows a running launch, and its plain form for pipes
    terminal    the progress views that redraw in place, on a terminal or in a notebook

The commands read a study through `_study.results.Results`. Those that only read import neither
torch nor the user's code, and `--help` imports no module here but `main`.
"""
