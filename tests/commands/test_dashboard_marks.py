"""Which trials the dashboard calls the best, and how it marks them: ours, and the stock one."""

import io
import json
import threading
from wsgiref.util import setup_testing_defaults

import optuna_dashboard
import pytest
from optuna.trial import TrialState

from tests.support import NASTY, plain_storage
from trialwatch._commands import dashboard
from trialwatch._core import keys
from trialwatch._run.outcome import Outcome
from trialwatch._storage.database import Database
from trialwatch._study import notes
from trialwatch._study.locate import locate
from trialwatch._study.results import Results

# By its value, trial 0 is the best. It is infeasible, and trial 1 leads the others.
CODE = """
def train(run, x):
    run.log(loss=x, size=x, speed={0.1: 9, 0.3: 8}.get(x, x))
"""
ONE = {"metric": "loss", "direction": "min"}
TWO = {"metric": ["loss", "speed"], "direction": ["min", "max"]}


def constrained(project, xs=(0.1, 0.3, 0.5, 0.7), **settings):
    queue = [{"x": x} for x in xs]
    limits = {"size": {"min": 0.2}}
    project.write(CODE, enqueue=queue, constraints=limits, trials=len(xs), **ONE | settings).run()


def ours(project):
    return dashboard._application(Results(locate(project.folder / "study.yaml")))


def stock(project):
    storage = plain_storage(project.location, skip_compatibility_check=True)
    return optuna_dashboard.wsgi(storage)


def ask(application, path="/api/studies/1", method="GET", body=None):
    path, _, query = path.partition("?")
    data = json.dumps(body).encode()
    environ = {
        "REQUEST_METHOD": method,
        "PATH_INFO": path,
        "QUERY_STRING": query,
        "CONTENT_TYPE": "application/json",
        "CONTENT_LENGTH": str(len(data)),
        "wsgi.input": io.BytesIO(data),
    }
    setup_testing_defaults(environ)
    statuses = []
    answer = b"".join(application(environ, lambda status, *_: statuses.append(status)))
    assert statuses[0].startswith("2"), answer
    return json.loads(answer or "null")


def best_numbers(study):
    return [trial["number"] for trial in study["best_trials"]]


def warning(study):
    figures = [json.loads(each["graph_object"]) for each in study["plotly_graph_objects"]]
    return " ".join(f["layout"]["annotations"][0]["text"].replace("<br>", " ") for f in figures)


def attrs(study_or_trial):
    return {attr["key"]: attr["value"] for attr in study_or_trial["user_attrs"]}


def type_into_note(project, edit, number=None):
    """Edit a trial's note, or the study's, as a person does in the stock dashboard."""
    application = stock(project)
    owner = ask(application) if number is None else ask(application)["trials"][number]
    path = "/api/studies/1" + ("" if number is None else f"/{owner['trial_id']}")
    note = {"version": owner["note"]["version"] + 1, "body": edit(owner["note"]["body"])}
    ask(application, f"{path}/note", "PUT", note)


@pytest.mark.parametrize(
    ("settings", "best", "truth"),
    [(ONE, [2], "The best is trial 2."), (TWO, [2, 3], "The Pareto front is trials 2, 3.")],
)
def test_an_infeasible_and_an_excluded_leader(project, settings, best, truth):
    constrained(project, **settings)
    assert "trial 0 (infeasible)" in warning(ask(stock(project)))
    project.run("exclude", "study.yaml", 1)

    study = ask(ours(project))
    assert best_numbers(study) == best and not warning(study)
    assert [max(trial["constraints"]) > 0 for trial in study["trials"]] == [1, 1, 0, 0]
    assert list(attrs(study)) == [keys.EXCLUDED]
    later = ask(ours(project), "/api/studies/1?after=4")
    assert best_numbers(later) == best and later["trials"] == []

    study = ask(stock(project))
    assert best_numbers(study) == [0] and truth in warning(study)
    infeasible, excluded, *_ = study["trials"]
    assert "**Infeasible:**" in infeasible["note"]["body"]
    assert attrs(infeasible)["feasible"] == "False"
    assert "**Excluded:**" in excluded["note"]["body"] and keys.EXCLUDED in attrs(excluded)


def test_the_warning_follows_the_search(project):
    constrained(project, xs=[0.3])
    project.run("exclude", "study.yaml", 0)
    study = ask(ours(project))
    assert best_numbers(study) == [] and "No trial is best" in warning(study)
    assert "0 (excluded)" in warning(ask(stock(project)))
    assert "Each complete trial is excluded" in warning(ask(stock(project)))

    constrained(project, xs=[0.3, 0.5])
    assert "The best is trial 1." in warning(ask(stock(project)))
    constrained(project, xs=[0.3, 0.5, 0.25])
    assert not warning(ask(stock(project)))


def test_undo_takes_the_marks_away_and_leaves_what_was_typed(project, location):
    constrained(project, xs=[0.3, 0.5], storage=location)
    long_text = "é" * 3000  # it takes two pieces
    type_into_note(project, lambda _: long_text, 0)
    project.run("exclude", "study.yaml", 0)
    type_into_note(project, lambda body: f"It leaked.\n\n{body}\n\nAsk Kim.", 0)
    project.run("exclude", "study.yaml", 0, "--undo")
    study = ask(stock(project))
    assert study["trials"][0]["note"]["body"] == f"It leaked.\n\n{long_text}\n\nAsk Kim."
    assert keys.EXCLUDED not in attrs(study["trials"][0]) and not warning(study)


def test_a_running_dashboard_sees_new_marks_and_a_renamed_study_keeps_them(project):
    constrained(project)
    application = ours(project)
    ask(application, "/api/studies/1/param_importances")
    project.run("exclude", "study.yaml", 1)
    application._shown._inmemory_cache.clear()  # the dashboard's own, which lasts two seconds
    assert keys.EXCLUDED in attrs(ask(application)["trials"][1])

    ask(application, "/api/studies/1/rename", "POST", {"study_name": "new"})
    assert [list(trial.constraints) for trial in project.trials("new")] == [["size"]] * 4
    project.run("exclude", project.location, "name=new", 1, "--undo")
    assert ask(stock(project), "/api/studies/2")["trials"][1]["note"]["body"] == ""


def test_the_verdict_replaces_only_itself_in_the_studys_note(project):
    constrained(project, xs=[0.3])

    def set_verdict(*lines):
        Database(project.location).write(lambda sql: notes.set_verdict_note(sql, 1, lines))
        return ask(ours(project))

    type_into_note(project, lambda _: "Mine.")
    study = set_verdict("Trial 1 beats it: top_1 is up.", "  lr 1 → 2", "  python train.py")
    assert study["note"]["body"] == (
        "Trial 1 beats it: `top_1` is up.\n\n~~~text\nlr 1 → 2\npython train.py\n~~~\n\nMine."
    )
    assert attrs(study) == {notes.VERDICT: "Trial 1 beats it: top_1 is up."}
    assert set_verdict("Unclear.")["note"]["body"] == "Unclear.\n\nMine."
    type_into_note(project, lambda body: body.replace("Unclear", "Unclear, I think"))
    study = set_verdict()
    assert study["note"]["body"] == "Unclear, I think.\n\nMine." and not attrs(study)


def test_the_baseline_is_marked_and_has_its_true_values(project):
    code = "def train(run, x): return x + run.seed % 7 / 1000"
    space = {"x": {"low": 0.1, "high": 1.0, "log": True}}

    def search(x):
        project.write(code, metric=None, space=space, sampler="random", baseline={"x": x}).run()
        study = ask(ours(project))
        return study, [trial["note"]["body"] for trial in study["trials"]]

    study, (first, *others) = search(0)
    assert first.startswith("**Baseline:**") and "trained with `x=0" in first and not any(others)
    assert float(study["best_trials"][0]["params"][0]["param_external_value"]) == 0
    assert "baseline" in study["note"]["body"]

    _, (first, *_, new) = search(0.5)
    assert first.startswith("**Outside the space:**") and new.startswith("**Baseline:**")
    assert "Outside" not in new
    project.run("rerun", "study.yaml", "--seeds", 3)
    headline = attrs(ask(ours(project)))[notes.VERDICT]
    assert "3 new seeds" in headline and headline in project.run("status", "study.yaml").stdout
    project.run("exclude", "study.yaml", 0)
    assert attrs(ask(ours(project)))[notes.VERDICT] != headline

    project.run("exclude", "study.yaml", 0, "--undo")
    _, (first, *_, former) = search(0)
    assert first.startswith("**Baseline:**") and former == ""


def test_a_failed_baseline_keeps_its_traceback(project):
    project.write("def train(run, x): 1 / 0", baseline={"x": 0.5}).run(status=1)
    note = ask(ours(project))["trials"][0]["note"]["body"]
    assert note.startswith("**Baseline:**") and "**Failed:** Zero" in note and "Traceback" in note


def test_a_trial_that_is_pruned_in_its_first_epoch_has_a_curve(project):
    code = """
    def train(run, x):
        for epoch in run.epochs(2):
            for step in range(20):
                run.batch("train", 4, loss=x + 1 / (20 * epoch + step + 1))
    """
    median = {"name": "median", "n_startup_trials": 1, "n_warmup_steps": 8}
    settings = {"metric": "train/loss", "report_every": 2, "pruner": median, "trials": 2}
    project.write(code, enqueue=[{"x": 0.1}, {"x": 0.9}], **settings).run()
    pruned = ask(ours(project))["trials"][1]
    (picture,) = (each for each in pruned["artifacts"] if each["filename"] == "curves.svg")
    svg = (project.folder / "runs/study/artifacts" / picture["artifact_id"]).read_text()
    assert f"step {pruned['intermediate_values'][-1]['step']}<" in svg and "train/loss" in svg


def test_every_pruned_trial_says_why(project):
    code = "import optuna\ndef train(run, x): raise optuna.TrialPruned"
    project.write(code, enqueue=[{"x": 0.25}], trials=1).run(status=1)
    project.run("retry", "study.yaml", 0)
    project.run("stop", "study.yaml", 1)
    bare, waiting = (trial["note"]["body"] for trial in ask(stock(project))["trials"])
    assert "raised TrialPruned" in bare
    assert "stopped by hand" in waiting and "queued with `x=0.25`" in waiting
    killed = Outcome(TrialState.PRUNED, "timeout")  # as a supervisor ends one that hangs
    assert notes.of_ending(killed, "", "", project.trials()[0]).text == "**Pruned:** timeout"


def test_plain_optuna_sees_each_constraint_once(project):
    constrained(project, xs=[0.1, 0.3])
    assert [list(trial.constraints) for trial in project.trials()] == [["size"], ["size"]]


BOX_OF_THE_TEXT = """element => {
    const range = document.createRange();
    range.selectNodeContents(element);
    return range.getBoundingClientRect().toJSON();
}"""


@pytest.mark.slow
def test_in_a_browser(project, browser):
    code = f"""
    import optuna
    def train(run, x):
        if run.trial.number == 2:
            print("chatter " * 50)
            raise ValueError("size mismatch " * 40 + {NASTY!r})
        if run.trial.number == 3:
            raise optuna.TrialPruned("long_" * 100)
        return x
    """
    project.write(code, metric=None, enqueue=[{"x": x / 10} for x in range(5)], trials=4).run()
    project.run("exclude", "study.yaml", 0)
    page = browser.new_page(viewport={"width": 1280, "height": 720})
    for application, text in ((ours, "(number=1)"), (stock, "The Best Trial card is wrong")):
        with dashboard._listen(0, application(project)) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            address = f"http://{dashboard.HOST}:{server.server_port}/dashboard/studies/1"
            page.goto(address)
            page.get_by_text(text).wait_for()
            for number, title in ((0, "Excluded:"), (2, "Failed:"), (3, "Pruned:")):
                page.goto(f"{address}/trials?numbers={number}")
                paragraph = page.locator("p", has_text=title)
                box = paragraph.evaluate(BOX_OF_THE_TEXT)
                assert box["right"] <= 1280 and box["bottom"] <= 720
                width = page.evaluate("document.documentElement.scrollWidth")
                assert width == 1280 or application is stock
                assert page.evaluate("window.hacked") is None
            server.shutdown()
