import pytest

from trialwatch._objectives.program.file_readers import Files


def test_a_csv_that_appears_late_grows_and_is_written_again(tmp_path):
    files, path = Files("csv", "**/*.csv", tmp_path), tmp_path / "logs/metrics.csv"
    (tmp_path / "history.csv").write_text("ours\n1\n")
    assert not list(files.read(False))
    path.parent.mkdir()
    for text, new in [
        ("\ufeffstep,b\r\n1,0.5\r\n2,0.", [{"step": 1, "b": 0.5}]),
        ("\ufeffstep,b\r\n1,0.5\r\n2,0.25\r\n", [{"step": 2, "b": 0.25}]),
        ("", []),
        ("a,b,step\n,0.5,1\n", []),
        ('a,b,step\n,0.5,1\n,0.25,2\n7,,3\n"x\n1,2",4,', [{"a": 7, "step": 3}]),
    ]:
        path.write_text(text, newline="")
        assert list(files.read(False)) == new
    assert list(files.read(True)) == [{"b": 4}]


def test_json_lines_that_start_over(tmp_path):
    files, path = Files("jsonl", "log", tmp_path), tmp_path / "log"
    path.write_text('{"a": 1}\n[\n{"a": 1}\n')
    assert list(files.read(False)) == [{"a": 1}] * 2
    path.write_text('{"a": {"b": 2}}\n' * 3)
    assert list(files.read(False)) == [{"a/b": 2}] * 3


@pytest.mark.parametrize("glob", ["tb", "**/events*"])
def test_a_steps_scalars_are_one_record(tmp_path, glob):
    from torch.utils.tensorboard import SummaryWriter

    files = Files("tensorboard", glob, tmp_path)
    with SummaryWriter(tmp_path / "tb") as writer:
        for step in (1, 2):
            writer.add_scalar("val/loss", 0.1 * step, step)
            writer.add_text("note", "text", step)
            writer.add_scalar("val/acc", step, step)
            writer.flush()
            assert list(files.read(True)) == [
                {"val/loss": 0.1 * step, "val/acc": step, "step": step}
            ]


def test_a_csv_that_was_written_by_hand(tmp_path):
    (tmp_path / "log").write_text('# a run\nnote,a\n5" disk,1\n"x,",2,\nx,y,3\n')
    with pytest.warns(UserWarning, match="more cells"):
        assert list(Files("csv", "log", tmp_path).read(False)) == [{"a": 1}, {"a": 2}]
