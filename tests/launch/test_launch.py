"""A launch of several phases: a search, and then reruns of what it has found."""

import signal
from functools import partial

import pytest

from trialwatch._commands.progress import LineProgress
from trialwatch._config import study_file
from trialwatch._core.errors import Interrupted
from trialwatch._launch.in_process import InProcess
from trialwatch._launch.launch import launch_on
from trialwatch._launch.messages import StopReason
from trialwatch._study.open import open_study
from trialwatch._study.reruns import RerunRequest, open_reruns
from trialwatch._study.results import Results

TWO_PHASES = """
from functools import partial
from pathlib import Path
from trialwatch._commands.progress import LineProgress
from trialwatch._config import study_file
from trialwatch._launch.launch import launch
from trialwatch._study.open import open_study
from trialwatch._study.reruns import RerunRequest, open_reruns
from trialwatch._study.results import Results

def phases():
    yield open_study
    results = Results(study)
    yield partial(open_reruns, RerunRequest(results.stored.id, results.ranked()[:2], 3))

study = study_file.load(Path("study.yaml"))
result = launch(study, LineProgress(study), phases())
assert result.signal is result.error is None, result
print(*(plan.study_name for plan in result.plans))
"""


def search_then_rerun(study):
    yield open_study
    results = Results(study)
    yield partial(open_reruns, RerunRequest(results.stored.id, results.ranked()[:2], 3))


def launch_both(folder, objective, backend=InProcess, **settings):
    usual = {"name": "study", "direction": "min", "trials": 3, "seed": 0, "output": folder}
    space = {"x": {"low": 0.0, "high": 1.0}}
    study = study_file.load(usual | {"objective": objective, "space": space} | settings)
    return launch_on(backend, study, LineProgress(study), search_then_rerun(study))


@pytest.mark.processes
@pytest.mark.parametrize("settings", [{"workers": 2}, {"ranks": 2}], ids=["workers", "ranks"])
def test_reruns_follow_a_search_in_one_launch(forked, settings):
    forked.write("def train(run, x): return x + run.seed / 1e12", trials=4, **settings)
    names = forked.finish(forked.start_python(TWO_PHASES)).stdout.split()
    search, reruns = map(forked.trials, names)
    assert len(search) == 4
    best = sorted(search, key=lambda trial: trial.value)[:2]
    assert [t.user_attrs["rerun_of"] for t in reruns] == [t.user_attrs["uid"] for t in best] * 3
    assert [trial.value for trial in reruns] == pytest.approx([t.value for t in best] * 3, abs=0.01)
    assert len({trial.value for trial in reruns}) == 6


def test_reruns_follow_a_search_that_has_used_up_its_space(tmp_path):
    trained = []
    result = launch_both(tmp_path, lambda run, x: trained.append(x) or x, space={"x": [1, 2]})
    assert (result.signal, result.error, len(result.plans)) == (None, None, 2)
    assert trained[2:] == [1, 2] * 3


@pytest.mark.parametrize("error", [Interrupted, ValueError])
def test_no_phase_follows_a_signal_or_an_error(tmp_path, error):
    def train(run, x):
        if run.trial.number == 2:
            raise error
        return x

    result = launch_both(tmp_path, train, max_failures=1)
    assert len(result.plans) == 1
    assert (result.signal == signal.SIGINT) if error is Interrupted else result.error


@pytest.mark.parametrize(("reason", "phases"), [(StopReason.DONE, 2), (StopReason.TIMEOUT, 1)])
def test_the_timeout_is_the_whole_launchs(tmp_path, reason, phases):
    deadlines = []

    class Timed(InProcess):
        def run(self, plan, database, deadline):
            deadlines.append(deadline)
            super().run(plan, database, deadline)
            return reason

    launch_both(tmp_path, lambda run, x: x, Timed, timeout=100)
    assert deadlines == [deadlines[0]] * phases
