"""Whatever a trial starts or leaks ends with it, and only its own time counts."""

import psutil

from tests.support import wait_for


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_what_a_trial_leaves_does_not_reach_the_next(project):
    code = """
    import os, subprocess, sys, time
    from concurrent.futures import ThreadPoolExecutor
    leaked = []
    def train(run, how):
        run.trial.set_user_attr("clean", not leaked and os.path.exists("study.yaml"))
        if how == "thread":
            ThreadPoolExecutor(1).submit(time.sleep, 3600).result()
        if how == "fork":
            if not (child := os.fork()):
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
        if how == "child":
            leaked.append(subprocess.Popen(["sleep", "999"], start_new_session=True))
            print(leaked[0].pid, file=open("pid", "w"))
        if how == "memory":
            leaked.append(1)
            raise MemoryError
        if how == "folder":
            os.chdir("/")
        return 1
    """
    space = {"how": ["thread", "fork", "child", "memory", "folder", "last"]}
    project.write(code, space=space, sampler="grid", trials=None, trial_timeout=1).launch()
    assert project.states() == {"PRUNED": 1, "FAIL": 1, "COMPLETE": 4}
    assert all(trial.user_attrs["clean"] for trial in project.trials())
    assert is_gone(*project.lines("pid"))


def test_a_child_in_its_own_session_ends_with_a_killed_launch(project):
    code = """
    import os, subprocess, time
    def train(run, x):
        child = subprocess.Popen(["sleep", "999"], start_new_session=True)
        print(child.pid, file=open("pid", "w"), flush=True)
        os.kill(os.getppid(), 9)
        time.sleep(999)
    """
    project.write(code).launch(status=-9)
    assert wait_for(lambda: is_gone(*project.lines("pid")), 10)


def test_the_samplers_and_the_pruners_time_is_not_the_trials(forked):
    code = """
    import optuna, time
    class Sampler(optuna.samplers.RandomSampler):
        def sample_independent(self, study, trial, name, kind):
            time.sleep(4.5 if name == "x" else 1.2)
            return 0.5
    class Pruner(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return time.sleep(1.2)
    def train(run, x):
        run.trial.suggest_float("y", 0, 1)
        for epoch in run.epochs(2):
            run.log("val", loss=x)
    """
    slow = {"sampler": "train.py:Sampler", "pruner": "train.py:Pruner"}
    forked.write(code, trials=1, trial_timeout=1, **slow).launch()
    assert forked.states() == {"COMPLETE": 1}


def test_workers_that_crash_between_trials_stop_the_launch(forked):
    code = """
    import os
    from trialwatch._launch.isolation import OwnProcess
    OwnProcess.clean_up = lambda *_: os.abort()
    def train(run, x): return x
    """
    assert "crashed between trials" in forked.write(code, trials=9).launch(status=1).stderr
