import os
import sqlite3
import time

import psutil
import pytest

from tests.support import wait_for

COUNTED = """
import os, time
def train(run, x):
    with open("ran", "a") as file:
        print(run.trial.number, os.getpid(), os.environ.get("OMP_NUM_THREADS"), file=file)
    for epoch in run.epochs(3):
        time.sleep(0.03)
        run.log("val", loss=x + 1 / (epoch + 1))
"""


def test_launches_that_start_together_share_an_exact_total(forked, location):
    queue = [{"x": index / 100} for index in range(20)]
    forked.write(COUNTED, storage=location, trials=50, workers=2, enqueue=queue, pruner="median")
    for process in [forked.start(), forked.start()]:
        forked.finish(process)
    forked.launch()
    trials = forked.trials()
    assert len(trials) == len({trial.params["x"] for trial in trials}) == 50
    assert set(forked.states()) == {"COMPLETE", "PRUNED"}
    ran = [line.split() for line in forked.lines("ran")]
    assert sorted(int(number) for number, _, _ in ran) == list(range(50))
    assert 2 <= len({pid for _, pid, _ in ran}) <= 4


def test_a_small_space_is_used_up_and_not_retrained(forked, location):
    forked.write(
        COUNTED, storage=location, trials=50, workers=3, space={"x": {"low": 1, "high": 14}}
    )
    assert "Every point" in forked.launch().stderr
    assert sorted(trial.params["x"] for trial in forked.trials()) == list(range(1, 15))


def test_torch_is_seeded_even_if_the_function_imports_it(project):
    code = "def train(run, x):\n  import torch\n  return float(torch.initial_seed() == run.seed)"
    project.write(code, trials=2).launch()
    assert [trial.value for trial in project.trials()] == [1, 1]


def test_every_kind_of_failure_stays_inside_its_trial(forked):
    code = """
    import ctypes, os, signal, sys, time
    def train(run, how):
        print("about to", how)
        for epoch in run.epochs(2):
            run.log("val", loss=5)
            if epoch:
                time.sleep(0.8)
                if how == "raise": raise ValueError("bad")
                if how == "exit": sys.exit(3)
                if how == "vanish": os._exit(0)
                if how == "segfault": ctypes.string_at(0)
                if how == "memory": bytearray(1 << 60)
                if how == "killed": os.kill(os.getpid(), signal.SIGKILL)
                if how == "deaf": signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                if how in ("hang", "deaf"): time.sleep(999)
    """
    expected = {
        "raise": ("FAIL", "ValueError: bad"),
        "exit": ("FAIL", "SystemExit: 3"),
        "vanish": ("FAIL", "its process exited with status 0"),
        "segfault": ("FAIL", "killed by SIGSEGV"),
        "memory": ("FAIL", "MemoryError"),
        "killed": ("FAIL", "killed by SIGKILL 3 times without progress (out of memory?)"),
        "hang": ("PRUNED", "timeout"),
        "deaf": ("PRUNED", "timeout"),
        "fine": ("COMPLETE", None),
    }
    options = {"sampler": "grid", "trials": None, "trial_timeout": "3s", "max_failures": 9}
    forked.write(code, space={"how": list(expected)}, workers=3, **options).launch()
    trials = {trial.params["how"]: trial for trial in forked.trials()}
    assert {h: (t.state.name, t.user_attrs.get("reason")) for h, t in trials.items()} == expected
    for how, trial in trials.items():
        assert trial.user_attrs["best/val/loss"] == 5
        assert f"about to {how}" in (forked.directory(trial) / "output.log").read_text()
    assert "train.py" in (forked.directory(trials["segfault"]) / "output.log").read_text()


def test_no_process_outlives_a_killed_supervisor(project):
    code = """
    import subprocess, time
    def train(run, x):
        subprocess.Popen(["sleep", "999"])
        print(file=open("started", "a"))
        time.sleep(999)
    """
    process = project.write(code, workers=2).start()
    wait_for(lambda: len(project.lines("started")) == 2)
    family = psutil.Process(process.pid).children(recursive=True)
    assert sum(child.name() == "sleep" for child in family) == 2
    process.kill()

    def is_gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(is_gone, family)), 10)


def test_a_slow_reader_does_not_stop_a_search(forked):
    forked.write(COUNTED, trials=1).launch()
    reader = sqlite3.connect(forked.location, isolation_level=None)
    reader.execute("BEGIN")
    assert reader.execute("SELECT count(*) FROM trials").fetchone() == (1,)
    forked.launch("study.yaml", "trials=6", "workers=2")
    reader.close()
    assert forked.states() == {"COMPLETE": 6}


@pytest.mark.slow
def test_a_postgres_crash_loses_nothing(forked, postgres, postgres_server):
    process = forked.write(COUNTED, storage=postgres, trials=30, workers=2).start()
    wait_for(lambda: len(forked.lines("ran")) > 5)
    postgres_server.stop()
    time.sleep(1)
    postgres_server.start()
    forked.finish(process)
    assert forked.states() == {"COMPLETE": 30}
    assert all(len(trial.intermediate_values) == 3 for trial in forked.trials())


@pytest.mark.parametrize("limit", [20_000, 400_000])
def test_a_full_disk_stops_cleanly_and_loses_nothing(forked, limit):
    code = f"""
    import os, resource
    def train(run, x):
        if run.trial.number == 2 and not os.path.exists("room"):
            resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
        run.trial.set_user_attr("bulk", "x" * 100_000)
        for epoch in run.epochs(400):
            run.log("val", loss=x)
    """
    error = forked.write(code, trials=9).launch(status=1).stderr
    assert "disk" in error
    assert "Traceback" not in error
    (forked.folder / "room").touch()
    forked.launch()
    assert forked.states() == {"COMPLETE": 9}
    assert all(len(forked.history(trial)) == 400 for trial in forked.trials())


def test_a_trial_ended_in_the_dashboard_is_let_go(forked):
    code = """
    import time
    def train(run, x):
        for epoch in run.epochs(1 if run.trial.number else 9999):
            print(file=open("started", "a"))
            time.sleep(0.05)
            run.log("val", loss=x)
    """
    process = forked.write(code).start()
    wait_for(lambda: forked.lines("started"))
    forked.study().tell(0, 7.0)
    assert "let go" in forked.finish(process).stderr
    assert (forked.states(), forked.trials()[0].value) == ({"COMPLETE": 3}, 7)


def test_threads_are_shared_out(forked, monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    forked.write(COUNTED, workers=2).launch()
    share = max(1, len(os.sched_getaffinity(0)) // 2)
    assert {line.split()[2] for line in forked.lines("ran")} == {str(share)}


@pytest.mark.parametrize("handler", ["", "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))"])
def test_a_function_that_hides_a_signal_gives_no_false_result(forked, handler):
    code = f"""
    import signal, sys, time
    def train(run, x):
        {handler}
        try:
            print(file=open("started", "a"))
            time.sleep(999)
        except:
            return 999
    """
    process = forked.write(code).start()
    wait_for(lambda: forked.lines("started"))
    process.terminate()
    forked.finish(process, 143)
    assert forked.states() == {"WAITING": 1}
    forked.launch("study.yaml", "trials=1", "trial_timeout=0.3", status=1)
    assert forked.trials()[0].user_attrs["reason"] == "timeout"


def test_study_stop_ends_every_worker(forked):
    code = COUNTED + "    if run.trial.number == 2: run.trial.study.stop()"
    assert "study.stop()" in forked.write(code, trials=500, workers=2).launch().stderr
    assert forked.states()["COMPLETE"] < 100


def test_trouble_outside_the_function_stops_the_launch_with_its_cause(forked):
    assert "keep dying" in forked.write("import os\nos._exit(0)").launch(status=1).stderr
    sampler = {"name": "tpe", "n_startup_trials": 1, "n_ei_candidates": 0}
    assert "(in the sampler)" in forked.write(sampler=sampler).launch(status=1).stderr
    for storage in ("train.py", "train.py/a.db", "postgresql:/me:hunter 2@host/db"):
        assert "hunter" not in forked.launch("study.yaml", f"storage={storage}", status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(("name", "n_failed"), [("SIGKILL", 6), ("SIGTERM", 1)])
def test_the_out_of_memory_killer_gets_five_more_tries(forked, name, n_failed):
    code = f"import os, signal\ndef train(run, x): os.kill(os.getpid(), signal.{name})"
    forked.write(code, max_failures=1).launch(status=1)
    assert forked.states() == {"FAIL": n_failed}
