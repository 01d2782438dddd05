"""A study's second week, on the digits example."""

import json
import shutil

from tests.support import ROOT, wait_for


def test_the_week(project):
    code = (ROOT / "examples/digits.py").read_text().replace("epochs(20", "epochs(epochs")
    code = code.replace("weight_decay: float)", "weight_decay: float, epochs: int)")
    code = code.replace("batch_size=32", "batch_size=512")  # fewer steps, for speed
    broken = code.replace("    model = make", "    assert width < 250\n    model = make")
    text = (ROOT / "studies/digits.yaml").read_text().replace("../examples/digits", "train")
    text = text.replace("trials: 40", "trials: 8\nenqueue: [{width: 256}]\nkeep_best: 2")
    (project.folder / "study.yaml").write_text(text + "  epochs: 6\n")
    (project.folder / "train.py").write_text(broken)

    def said(*words):
        return json.loads(project.run(*words, "--json").stdout)

    assert "val/acc" in project.run("try", "study.yaml", "space.width=32").stdout
    launch = project.start("study.yaml", "space.epochs=100000")
    wait_for(lambda: list(project.folder.glob("runs/study/trials/0001-*/history.csv")))
    project.run("stop", "runs/study", 1)
    wait_for(lambda: said("show", "runs/study", 1)["reason"] == "stopped by hand")
    wait_for(lambda: list(project.folder.glob("runs/study/trials/0002-*/history.csv")))
    launch.terminate()
    project.finish(launch, 143)
    project.run("stop", "runs/study", 2)
    project.run()

    assert "AssertionError" in project.run("show", "study.yaml", 0).stdout
    (project.folder / "train.py").write_text(code)
    project.run("retry", "study.yaml")
    project.run("study.yaml", "changed=same")
    again = next(trial for trial in project.trials() if "retry_of" in trial.user_attrs)
    assert again.params == project.trials()[0].params and again.state.name != "FAIL"

    leak = said("show", "study.yaml", "best")
    project.run("exclude", "study.yaml", "best")
    project.run("study.yaml", "trials=16")
    best = said("show", "study.yaml", "best")
    assert best["uid"] != leak["uid"] and len(best["history"]) == 6
    assert (
        f"complete: {best['value']};" in project.run("try", "study.yaml", "--trial", "best").stdout
    )

    finalists = ("rerun", "study.yaml", "-n", 1, "--seeds", 2)
    (short,), (long,) = said(*finalists), said(*finalists, "space.epochs=9")
    assert [t.user_attrs["epochs"] for t in project.trials("study.rerun")] == [6, 6, 9, 9]
    assert long["params"]["epochs"] == 9 and said(*finalists) == [short] != [long]

    project.run("study.yaml", "name=next", "warm_start=[runs/study]", "trials=2", "enqueue=[]")
    (project.folder / "study.yaml").unlink()
    shutil.move(project.folder / "runs/study", project.folder / "old")
    old, new = said("compare", "old", "runs/next/study.db")
    assert old["best"][0]["value"] == best["value"] and sum(new["counts"].values()) == 2
    assert "warm_start" in project.run("compare", "old", "runs/next").stdout
    project.run("clean", "old", "--yes")
    kept = {path.parent.name for path in project.folder.glob("old/trials/*/*.pt")}
    assert best["uid"] in kept and leak["uid"] not in kept
