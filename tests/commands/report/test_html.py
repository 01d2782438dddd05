import json

import pytest

from tests.support import SIMPLE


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
    assert winner.user_attrs["uid"] in page.inner_text("table tr:nth-child(2)")
    assert page.evaluate("progress.children[0].data[0].y.at(-1)") == winner.value
    assert page.evaluate("curves.data[0].name") == f"pruned ({states['PRUNED']})"
    assert page.evaluate("importances.children[0].data[0].y.at(-1)") == "lr"
    assert page.locator("#parameters .js-plotly-plot").count() == 2
    assert str(winner.system_attrs["trialwatch:seed"]) in page.inner_text(".facts")

    page.select_option("#key", "train/loss")
    assert page.evaluate("curves.data.at(-1).y.slice(0, 2)") == [0.5, 0.25]
    page.select_option(
        "#key", index=page.evaluate("[...key.options].findIndex(o=>/img/.test(o.text))")
    )
    page.click("details:not([id]) summary")
    assert "is likelier to beat" in page.text_content("#stopped")
    for place in ("details:not([id])", "#curves", "#parameters", ".wide"):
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
    phone = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
    page = opened(project, browser, **phone)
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


def test_it_does_not_overwrite_what_is_no_page(finished):
    assert "not a page" in finished.run("report", "study.yaml", "-o", "study.yaml", status=2).stderr
