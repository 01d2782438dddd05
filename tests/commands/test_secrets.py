"""No secret is shown or stored, and text stays text."""

import gc
import json

import pytest

from tests.support import SIMPLE


def stored_files(project):
    gc.collect()  # a connection that closed later would remove study.db-wal from under the reader
    return [file for file in (project.folder / "runs").rglob("*") if file.is_file()]


def test_a_password_in_an_error_an_attribute_or_a_parameter(project):
    code = """
    def train(run, x, url):
        run.trial.set_user_attr("source", url)
        if not run.trial.number:
            raise ConnectionError(url + "\\x1b[2J")
        return x
    """
    space = {"x": [1, 2, 3], "url": "postgresql://me:s3cr3t@db/x"}
    shown = [project.write(code, space=space, trials=1).run()]
    shown += [project.run(command, "study.yaml") for command in ("status", "export", "report")]
    shown.append(project.run("best", "study.yaml", "--storage", space["url"], status=2))
    for text in [done.stdout + done.stderr for done in shown]:
        assert "s3cr3t" not in text and "\x1b" not in text
    files = stored_files(project)
    assert files and not [file for file in files if b"s3cr3t" in file.read_bytes()]


@pytest.mark.parametrize("start", ["postgresql//", "postgresql:/", "postgres:", "://", ""])
def test_a_mistyped_url_is_refused(project, start):
    done = project.write().run("study.yaml", f"storage={start}me:s3cr3t@127.0.0.1:1/x", status=2)
    assert "s3cr3t" not in done.stderr and not (project.folder / "runs").exists()


def test_errors_of_the_system_and_of_encoding_take_one_line(project):
    code = SIMPLE + "    run.trial.set_user_attr('\\ud800', 1)"
    assert "cannot be a key" in project.write(code, max_failures=1).run(status=1).stderr
    error = project.run("best", "study.yaml", f"output={'x' * 300}", status=1).stderr
    assert "too long" in error and error.count("\n") == 1


def leaks(project, secret, *shown):
    """The files and the outputs of commands that hold it."""
    words = [["check"], ["status"], ["best", "--json"], ["show", "0"], ["export"], ["report"]]
    done = [*shown, *(project.run(command, "study.yaml", *more) for command, *more in words)]
    files = stored_files(project)
    found = [each.args for each in done if secret in each.stdout + each.stderr]
    return found + [file for file in files if secret.encode() in file.read_bytes()]


def test_a_functions_secrets_reach_it_and_nothing_else(project, monkeypatch):
    code = """
    import os
    def train(run, x, token, db, cache_key, max_tokens):
        start = "H1D" + "DEN"  # in parts, as the study's folder keeps this code
        assert (token, db["password"], cache_key[:6]) == (start + "1", start + "2", start)
        url = run.trial.suggest_categorical("url", ["https://me:" + start + "3@a", "https://b"])
        assert "*" not in url
        run.trial.set_user_attr("api_key", "H1DDEN4")
        print("logging in with", token, os.environ["HF_TOKEN"])
        for epoch in run.epochs(2, state={}):
            header = f"key {token}"
            run.log("val", loss=x)
        if (run.trial.study.study_name, run.trial.number) == ("study", 0):
            raise PermissionError(f"{token} has expired")
    """
    monkeypatch.setenv("HF_TOKEN", "H1DDEN5")
    space = {"x": [1, 2, 3, 4], "token": "H1DDEN1", "db": {"password": "H1DDEN2"}, "max_tokens": 7}
    space["cache_key"] = ["H1DDEN" + "a1" * 8, "H1DDEN" + "b2" * 8]
    observers = ["trialwatch.observers:TensorBoard"]
    done = project.write(code, space=space, observers=observers).run()
    assert project.states() == {"FAIL": 1, "COMPLETE": 3}
    assert "*** has expired" in done.stderr
    tried = project.run("try", "study.yaml", "--trial", 1)
    assert "logging in with *** ***" in tried.stdout
    rerun = project.run("rerun", "study.yaml", "-n", 1, "--seeds", 1, "--json")
    assert not leaks(project, "H1DDEN", done, tried, rerun)
    params = json.loads(rerun.stdout)[0]["params"]
    assert (params["max_tokens"], params["db"]) == (7, {"password": "***"})


def test_a_programs_secrets_reach_it_and_nothing_else(project):
    code = """
    import json, os, sys
    config = json.load(open(sys.argv[1]))
    print(sys.argv, config)
    assert config["wandb"]["key"][:-1] == config["hf_token"][:-1] == sys.argv[3][:-1] != "**"
    assert os.stat(sys.argv[1]).st_mode & 0o077 == 0
    print("val/loss=1")
    """
    config = '{"x": 0.5, "hf_token": null, "wandb": {"key": "H2DDEN1"}}'
    (project.folder / "config.json").write_text(config)
    command = "python train.py {config} --aws_access_key H2DDEN2 https://s/d?sig=H2DDEN3"
    space = {"x": {"low": 0.0, "high": 1.0}, "hf_token": "H2DDEN4"}
    settings = {"command": command, "config": "config.json", "space": space, "resume": "--again"}
    done = project.write_script(code, trials=1, **settings).run()
    assert not leaks(project, "H2DDEN", done)
    kept = project.directory(project.trials()[0]) / "given-config.json"
    assert json.loads(kept.read_text())["wandb"] == {"key": "***"}


def test_a_copy_of_a_private_config_is_private(project):
    (config := project.folder / "config.yaml").write_text("x: 0.5\nsalaries: /hr/2026.csv\n")
    config.chmod(0o600)
    settings = {"command": "python train.py {config}", "config": "config.yaml", "trials": 1}
    project.write_script("print('val/loss=1')", **settings).run()
    (copy,) = project.folder.glob("runs/study/trials/*/given-config.yaml")
    assert copy.stat().st_mode & 0o077 == 0


def test_what_a_killed_worker_printed_last_is_masked(forked):
    code = """
    import os
    def train(run, token):
        print(token, flush=True)
        os.abort()
    """
    forked.write(code, space={"token": "H3DDEN1"}, max_failures=1).launch(status=1)
    (log,) = forked.folder.glob("runs/study/trials/*/output.log")
    assert log.read_text().startswith("*******\n")


def test_a_configs_lists_hold_secrets_too(project):
    config = "x: 0.5\nargs: [--api-key, Zq81xk2]\nenv: [{name: HF_TOKEN, value: Zq81xk3}]\n"
    (project.folder / "c.yaml").write_text(config)
    settings = {"command": "python train.py {config}", "config": "c.yaml", "trials": 1}
    project.write_script("print('val/loss=1')", **settings).run()
    (copy,) = project.folder.rglob("given-config.yaml")
    assert "Zq81" not in copy.read_text() and copy.read_text().count("***") == 2
