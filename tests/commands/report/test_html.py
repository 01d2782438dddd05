import json

import pytest

from tests.support import SIMPLE

PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
RIGHTMOST_EDGE = """
Math.max(...[...document.querySelectorAll('td, dd, pre, p, summary, select')].map(
    (element) => element.getBoundingClientRect().left + element.scrollWidth))
"""


def opened(project, browser, *words, **device):
    file = project.run("report", "study.yaml", *words).stdout.strip()
    page, trouble = browser.new_page(**device), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("request", lambda request: request.url.startswith("http") and trouble.append(request))
    page.goto((project.folder / file).as_uri())
    page.wait_for_load_state()
    assert trouble == []
    return page


@pytest.mark.slow
def test_the_page(finished, browser, tmp_path):
    page = opened(finished, browser, "-o", tmp_path / "a page.html")
    winner, states = finished.study().best_trial, finished.states()
    assert winner.user_attrs["uid"] in page.inner_text("#leaders tbody tr")
    assert page.evaluate("progress.children[0].data[0].y.at(-1)") == winner.value
    assert page.evaluate("curves.data[0].name") == f"pruned ({states['PRUNED']})"
    assert page.evaluate("importances.children[0].data[0].y.at(-1)") == "lr"
    assert page.locator("#parameters .js-plotly-plot").count() == 2
    assert str(winner.system_attrs["trialwatch:seed"]) in page.inner_text("#recipe")

    page.select_option("#key", "train/loss")
    assert page.evaluate("curves.data.at(-1).y.slice(0, 2)") == [0.5, 0.25]
    page.select_option(
        "#key", index=page.evaluate("[...key.options].findIndex(o=>/img/.test(o.text))")
    )
    page.click("#failures summary")
    assert "is likelier to beat" in page.text_content("#stopped")
    for place in ("#failures", "#curves", "#parameters", "#leaders", "#space"):
        assert "<img src=x" in page.locator(place).text_content()
    assert page.evaluate("[window.hacked, document.images.length]") == [None, 0]


@pytest.mark.slow
def test_several_objectives(project, browser):
    code = SIMPLE + "        run.log(size=x)\n"
    project.write(code, metric=["val/loss", "size"], direction=["min", "min"], trials=8).run()
    page = opened(project, browser)
    assert page.evaluate("front.data.at(-1).x.length") == len(project.study().best_trials)
    assert "winner" not in page.inner_text("body")


@pytest.mark.slow
def test_a_study_in_which_every_trial_failed(project, browser):
    project.write("def train(run, x): 1 / 0", max_failures=1).run(status=1)
    page = opened(project, browser)
    assert "ZeroDivisionError" in page.inner_text("body")
    assert page.locator(".js-plotly-plot").count() == 0


@pytest.mark.slow
def test_on_a_phone_with_numeric_choices_and_constraints(project, browser):
    code = SIMPLE + "        run.log(size=x)\n"
    limits = {"size": {"max": 100}}
    project.write(code, space={"x": [128, 8, 16]}, constraints=limits).run()
    page = opened(project, browser, **PHONE)
    assert page.evaluate("[curves.layout.dragmode, curves.layout.xaxis.fixedrange]") == [
        False,
        True,
    ]
    assert page.locator("#curves .nsewdrag").bounding_box()["width"] > 250
    assert page.locator("#parameters .xtick").all_text_contents() == ["8", "16", "128"]
    assert page.evaluate("parameters.children[0].data[0].x") == ["128"]
    assert "The star is the winner. Crosses break" in page.inner_text("body")


@pytest.mark.lengthy
def test_the_page_keeps_text_as_text_without_a_browser(finished, tmp_path):
    finished.run("report", "study.yaml", "-o", file := tmp_path / "page.html")
    markup, _, rest = file.read_text().partition('<script type="application/json" id="data">')
    assert finished.study().best_trial.user_attrs["uid"] in markup
    assert "&lt;img src=x" in markup and "<img" not in markup
    data = json.loads(rest.partition("</script>")[0])
    assert len(data["trials"]) == 12
    assert data["progress"][0][-1][1] == finished.study().best_value


@pytest.mark.slow
def test_long_texts_stay_on_the_screen_of_a_phone(project, browser):
    code = """
    import optuna
    def train(run, x, path):
        run.log(**{"key" * 40: 1})
        if x == 1:
            raise optuna.TrialPruned("note" * 200)
        if x == 2:
            raise ValueError("error" * 200)
        for epoch in run.epochs(2):
            run.log("val", loss=x)
    """
    space = {"x": [1, 2, 3], "path": ["folder" * 40]}
    project.write(code, space=space, sampler="grid", name="name" * 20).run()
    page = opened(project, browser, **PHONE)
    page.click("#failures summary")
    assert page.locator("#stopped td", has_text="notenote").is_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.evaluate(RIGHTMOST_EDGE) <= 390


@pytest.mark.slow
def test_a_trial_that_is_pruned_within_its_first_epoch_has_a_curve(project, browser):
    code = """
    def train(run, x):
        for epoch in run.epochs(2):
            for batch in range(6):
                run.batch("train", 1, loss=x)
    """
    grid = {"sampler": "grid", "space": {"x": [1, 9]}, "trials": 2}
    pruner = {"name": "threshold", "upper": 5}
    project.write(code, metric="train/loss", report_every=2, pruner=pruner, **grid).run()
    page = opened(project, browser)
    pruned = page.evaluate("curves.data[0]")
    assert (pruned["name"], pruned["x"], pruned["y"]) == ("pruned (1)", [2, None], [9, None])
    assert page.evaluate("parameters.children[0].data[1].y") == [9]
    assert "at step 2" in page.inner_text("#stopped")


@pytest.mark.slow
def test_a_phone_shows_the_verdict_first_and_the_baseline_in_every_plot(project, browser):
    code = """
    def train(run, wd, clip, kind):
        for epoch in run.epochs(2):
            run.log("val", loss=(kind == "old") + run.seed % 7 / 100 * (1 + wd))
    """
    space = {
        "wd": {"low": 1e-4, "high": 0.1, "log": True},
        "clip": {"low": 0.5, "high": 2.0},
        "kind": ["a", "b"],
    }
    baseline = {"wd": 0, "clip": None, "kind": "old"}
    project.write(code, space=space, baseline=baseline, confirm=3).run()
    confirmation = json.loads(project.run("status", "study.yaml", "--json").stdout)["confirmation"]
    page = opened(project, browser, **PHONE)

    headline = page.locator(".headline")
    assert "beats your baseline" in headline.inner_text()
    assert headline.bounding_box()["y"] < 150
    assert page.evaluate(RIGHTMOST_EDGE) <= 390
    seeds = page.evaluate("seeds.data.slice(0, 2).map((trace) => trace.y)")
    assert seeds == [confirmation["finalist_values"], confirmation["rival_values"]]
    diamonds = """[...parameters.children].map((panel) => panel.data
        .filter((trace) => trace.marker.symbol === 'diamond-open').flatMap((trace) => trace.x))"""
    assert page.evaluate(diamonds) == [["0"], ["null"], ["old"]]
    assert page.locator("#parameters .x2tick").all_text_contents() == ["0", "null"]
    assert "(baseline)" in page.locator("#curves .legend").text_content()
    assert page.evaluate("progress.children[0].data[1].y[0]") == project.trials()[0].value


@pytest.mark.parametrize("name", ["study.yaml", "appendix.tex", "runs"])
def test_a_file_of_another_kind_is_refused(finished, name):
    assert ".html or in .md" in finished.run("report", "study.yaml", "-o", name, status=2).stderr


def test_a_page_of_the_users_is_kept_and_an_empty_file_is_filled(finished, tmp_path):
    file = tmp_path / "index.html"
    file.write_text("mine")
    assert "not a report" in finished.run("report", "study.yaml", "-o", file, status=2).stderr
    assert file.read_text() == "mine"
    file.write_text("")
    finished.run("report", "study.yaml", "-o", file)
    assert file.read_text().startswith("<!doctype html>")
