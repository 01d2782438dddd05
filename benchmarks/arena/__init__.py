"""Real trainings of a tiny network, cheap enough to judge a search on: a millisecond an epoch.

    training = Training(TASKS["spirals_cosine"], {"lr": 0.01}, seed=0)
    for _ in range(training.task.epochs):
        value = training.epoch()  # lower is better; NaN once it has diverged

`training` drives the network of `mlp.c`, which is compiled with `cc` on first use. `tasks` has the
data and the search spaces. `baseline` has each task's scale of regret.
"""
