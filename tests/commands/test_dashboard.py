import json
import re
import socket
import threading
import urllib.error
import urllib.request
from xml.etree import ElementTree

import optuna
import optuna_dashboard
import pytest

from tests.support import NASTY, plain_storage
from trialwatch._commands import dashboard
from trialwatch._study.artifacts import chart
from trialwatch._study.locate import locate
from trialwatch._study.results import Results


def serve(project):
    process = project.start("dashboard", "study.yaml", "--port", "0")
    return next(word for word in process.stdout.readline().split() if word.startswith("http"))


@pytest.fixture
def address(finished):
    yield serve(finished)
    finished.stop_all()


@pytest.fixture
def api_in_a_thread():
    """Gives the address of a project's study in the API of a dashboard that runs in here."""
    servers = []

    def address_of(project):
        results = Results(locate(project.folder / "study.yaml"))
        server = dashboard._listen(0, dashboard._application(results))
        servers.append(server)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return f"http://{dashboard.HOST}:{server.server_port}/api/studies/{results.stored.id}"

    yield address_of
    for server in servers:
        server.shutdown()
        server.server_close()


def artifacts(project, trial):
    metas = optuna.artifacts.get_all_artifact_meta(trial, storage=plain_storage(project.location))
    return {m.filename: project.folder / "runs/study/artifacts" / m.artifact_id for m in metas}


@pytest.mark.lengthy
def test_each_finished_trial_has_its_artifacts(finished):
    for trial in finished.trials():
        files = artifacts(finished, trial)
        if trial.state.name == "FAIL":
            assert "Traceback" in files["output.log"].read_text()
            continue
        history = finished.directory(trial) / "history.csv"
        assert files["history.csv"].read_bytes() == history.read_bytes()
        picture = ElementTree.parse(files["curves.svg"])
        assert len(picture.findall(".//{*}polyline")) == 2
        assert {"train/loss", "val/loss"} <= {text.text for text in picture.findall(".//{*}text")}


@pytest.mark.slow
def test_in_a_browser(finished, address, browser):
    assert address.startswith("http://127.0.0.1:")
    page = browser.new_page(viewport={"width": 1600, "height": 1400})
    page.goto(address)
    page.wait_for_function("document.querySelector('#graph-intermediate-values')?.data?.length")
    names = page.evaluate(
        "document.querySelector('#graph-intermediate-values').data.map(t=>t.name)"
    )
    assert len(names) == 12  # pruned trials too

    page.goto(f"{address}/trials?numbers=2")
    page.wait_for_function(
        "[...document.images].some(i => i.src.includes('artifacts') && i.naturalWidth)"
    )
    page.get_by_label("show artifact table").click()
    page.get_by_text("train/loss/smooth").first.wait_for()

    page.goto(f"{address}/trials?numbers=1")
    page.get_by_text("Traceback").first.wait_for()
    assert "<img src=x" in page.inner_text("body")
    assert page.evaluate("window.hacked") is None

    page.goto(f"{address}/smartSelection")
    header = page.locator("th", has_text=re.compile(r"\bbest/val/loss"))
    header.locator(".MuiTableSortLabel-root").click()
    cells = page.locator(f"tbody td:nth-child({header.evaluate('th => th.cellIndex') + 1})")
    shown = [float(text) for text in cells.all_inner_texts() if text]
    assert len(shown) > 5 and shown in (sorted(shown), sorted(shown, reverse=True))


def test_deleting_an_artifact_leaves_the_trials_own_file(project):
    project.write(trials=1).run()
    (trial,) = project.trials()
    copy = artifacts(project, trial)["history.csv"]
    url = serve(project).replace("dashboard/studies", "api/artifacts") + f"/1/{copy.name}"
    with pytest.raises(urllib.error.HTTPError):  # the dashboard's answer for a finished trial
        urllib.request.urlopen(urllib.request.Request(url, method="DELETE"))
    assert not copy.exists()
    assert len(project.history(trial)) == 3


def test_a_failure_does_not_overwrite_a_note(forked):
    code = """
    import os
    def train(run, x):
        if run.trial.number == 0:
            import optuna_dashboard
            optuna_dashboard.save_note(run.trial, "mine")
            raise ValueError
        if run.trial.number == 1:
            os.abort()
        return x
    """
    forked.write(code, trials=1, max_failures=1).run(status=1)
    forked.launch(status=1)  # only the trial that aborts needs a process
    forked.run()
    study = forked.study()
    notes = [optuna_dashboard.get_note(optuna.Trial(study, t._trial_id)) for t in study.trials]
    assert notes[0].startswith("mine\n\n**Failed:** ValueError")
    assert "killed by SIGABRT" in notes[1]
    assert notes[2] == ""


def test_constraints_notes_and_a_trial_failed_by_hand(project, location, api_in_a_thread):
    code = """
    def train(run, x):
        run.log(size=-x)
        for epoch in run.epochs(6):
            run.log("val", loss=x + 1 / (epoch + 1))
        if run.trial.number == 3:
            from trialwatch._core.errors import Interrupted
            raise Interrupted
    """
    queue, limits = [{"x": x} for x in (0.1, 0.5, 1.0, 0.4)], {"size": {"max": -0.3}}
    median = {"name": "median", "n_startup_trials": 1}
    project.write(
        code, storage=location, enqueue=queue, constraints=limits, pruner=median, trials=4
    )
    project.run(status=130)
    url = api_in_a_thread(project)
    study = json.load(urllib.request.urlopen(url))
    assert [trial["number"] for trial in study["best_trials"]] == [1]
    infeasible, _, pruned, waiting = study["trials"]
    assert infeasible["constraints"][0] > 0 and "its max is -0.3" in infeasible["note"]["body"]
    assert "not good enough" in pruned["note"]["body"]
    assert "launch" not in str(study["user_attrs"])

    tell = f"{url.partition('studies')[0]}trials/{waiting['trial_id']}/tell"
    body, headers = b'{"state": "Fail"}', {"Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(tell, body, headers))
    assert "as in the dashboard" in project.run("status", "study.yaml").stdout


def test_a_long_traceback_keeps_the_users_line_and_the_message(project):
    code = "def train(run, x):\n  raise ValueError('the cause\\n' + 'more\\n' * 500)"
    shown = project.write(code, max_failures=1).run(status=1).stderr
    study = project.study()
    note = optuna_dashboard.get_note(optuna.Trial(study, study.trials[0]._trial_id))
    assert note.startswith("**Failed:** ValueError: the cause")
    for text in (shown, " ".join(note.split())):
        assert 'train.py", line 2' in text and "ValueError: the cause" in text
        assert "lines …]" in text and "The whole log is" in text


def test_a_port_in_use(finished):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        error = finished.run("dashboard", "study.yaml", "--port", port, status=2).stderr
    assert f"Port {port} is in use" in error


@pytest.mark.parametrize("values", [[1.0], [2.0, 2.0], [-1e308, float("nan"), 1e308]])
def test_the_picture_keeps_text_as_text_and_takes_any_numbers(values):
    rows = [{"epoch": epoch, NASTY: value} for epoch, value in enumerate(values)]
    picture = chart(rows, [NASTY])
    assert ElementTree.fromstring(picture).find(".//{*}img") is None
    assert "nan" not in picture and "inf" not in picture
