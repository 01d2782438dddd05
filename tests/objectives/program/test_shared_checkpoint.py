import pytest

pytestmark = pytest.mark.processes

RESUMES_BY_ITSELF = """
import argparse, json, pathlib
parser = argparse.ArgumentParser()
parser.add_argument("--x", type=float)
parser.add_argument("--out", type=pathlib.Path)
args = parser.parse_args()
saved = args.out / "checkpoint.json"
if saved.exists():
    print(f"epoch=3 val/loss={saved.read_text()}")
else:
    for epoch in (1, 2, 3):
        print(f"epoch={epoch} val/loss={args.x + 1 / epoch:.4}")
    saved.write_text(json.dumps(args.x + 1 / 3))
"""


def test_a_program_that_resumes_another_trials_training_stops_the_launch(project):
    project.write_script(RESUMES_BY_ITSELF, command="python train.py --out .", trials=3)
    assert "Give it {directory} as its output folder" in project.run(status=1).stderr
    assert [trial.state.name for trial in project.trials()].count("COMPLETE") == 1


def test_with_a_folder_of_its_own_each_trial_trains(project):
    command = "python train.py --out {directory}"
    project.write_script(RESUMES_BY_ITSELF, command=command, trials=3).run()
    assert [trial.user_attrs["epochs"] for trial in project.trials()] == [3, 3, 3]


def test_trials_that_tie_on_their_only_row_are_not_refused(project):
    project.write_script("print('epoch=3 val/loss=1')", trials=3).run()
    assert [trial.value for trial in project.trials()] == [1, 1, 1]
