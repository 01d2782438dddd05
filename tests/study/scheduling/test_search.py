import pytest


def test_a_grid_tries_failed_points_again_at_the_next_launch(project):
    code = "import os\ndef train(run, x):\n  assert x != 2 or os.path.exists('mended')\n  return x"
    project.write(code, sampler="grid", trials=None, space={"x": [1, 2, 3]}).run()
    (project.folder / "mended").touch()
    project.run()
    seen = [(trial.params["x"], trial.state.name) for trial in project.trials()]
    assert seen == [(1, "COMPLETE"), (2, "FAIL"), (3, "COMPLETE"), (2, "COMPLETE")]


@pytest.mark.lengthy
def test_a_search_repeats_exactly_across_launches(project):
    code = """
    import random, numpy
    def train(run, x):
        return (x - 0.3) ** 2 + random.random() / 99 + numpy.random.rand() / 99
    """
    project.write(code, trials=14).run("study.yaml", "name=whole", "output=runs/study")
    project.run("study.yaml", "trials=11")
    project.run()
    assert [t.value for t in project.trials()] == [t.value for t in project.trials("whole")]


@pytest.mark.lengthy
def test_the_sampler_keeps_away_from_where_trials_fail(project):
    code = "def train(run, x):\n  assert x < 0.5\n  return 1 - x / 1000 if x > 0.1 else 0.5 + x"
    project.write(code, trials=40, max_failures=99).run()
    late = project.trials()[20:]
    assert sum(trial.state.name == "FAIL" for trial in late) < 0.35 * len(late)


def test_a_run_of_bad_points_does_not_block_a_grid(project):
    code = "def train(run, x):\n  assert x > 2\n  return x"
    project.write(code, sampler="grid", trials=None, max_failures=2, space={"x": [1, 2, 3]})
    project.run(status=1)
    project.run(status=1)
    assert [trial.params["x"] for trial in project.trials()] == [1, 2, 3, 1, 2]


def test_a_partly_enqueued_point_is_no_repeat(project):
    queue = [{"a": 1, "b": 1}, {"a": 1, "b": 2}, {"a": 1}]
    space = {"a": [1, 2], "b": [1, 2, 3]}
    project.write(
        "def train(run): return 0", sampler="grid", trials=None, enqueue=queue, space=space
    )
    project.run()
    points = [(trial.params["a"], trial.params["b"]) for trial in project.trials()]
    assert points == [(a, b) for a in (1, 2) for b in (1, 2, 3)]
