import itertools

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from tensorboard.summary.writer import event_file_writer

import trialwatch
from tests.support import interrupted_once, one_trial
from trialwatch.observers import TensorBoard


def train(run, interrupt=lambda: None):
    for epoch in run.epochs(4):
        if epoch == 3:
            interrupt()
        run.log("val", loss=[4, 1, 2, 3][epoch])


def curve(folder, key):
    return [
        (event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(key)
    ]


def test_tensorboard_reads_the_curves_and_the_hyperparameters(tmp_path):
    space = {"lr": 0.5, "layers": [[8, 8]]}
    options = {"metric": "val/loss", "observers": [TensorBoard], "directory": tmp_path}
    trial = one_trial(lambda run: train(run), space=space, **options)
    folder = tmp_path / trial.user_attrs["uid"] / "tensorboard"
    assert curve(folder, "val/loss") == [(0, 4), (1, 1), (2, 2), (3, 3)]
    assert curve(folder, "best/val/loss")[-1] == (3, 1)
    found = EventAccumulator(str(folder)).Reload().PluginTagToContent("hparams")
    start = metadata.parse_session_start_info_plugin_data(found[metadata.SESSION_START_INFO_TAG])
    assert (start.hparams["lr"].number_value, start.hparams["layers"].string_value) == (
        0.5,
        "[8, 8]",
    )
    experiment = metadata.parse_experiment_plugin_data(found[metadata.EXPERIMENT_TAG])
    assert [metric.name.tag for metric in experiment.metric_infos] == ["best/val/loss"]


def test_one_observer_keeps_runs_apart(tmp_path):
    observer = TensorBoard(tmp_path)
    for _ in range(2):
        train(run := trialwatch.Run(observers=[observer]))
        assert len(curve(tmp_path / run.uid, "val/loss")) == 4


def test_a_trial_that_starts_over_has_each_epoch_once(tmp_path, monkeypatch):
    # A file's name ends in a count, and ".10" sorts before ".9".
    monkeypatch.setattr(event_file_writer._global_uid, "get", itertools.count(9).__next__)
    _, again = interrupted_once(train, tmp_path, observers=[TensorBoard])
    assert [step for step, _ in curve(again.directory / "tensorboard", "val/loss")] == [0, 1, 2, 3]
