"""No password is shown or stored, and text stays text."""

import pytest

from tests.support import SIMPLE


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
    files = [file for file in (project.folder / "runs").rglob("*") if file.is_file()]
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
