from optuna.samplers import TPESampler

from trialwatch._config import study_file
from trialwatch._objectives.components import build_samplers


def test_a_samplers_option_may_name_another_sampler():
    sampler = {"name": "qmc", "independent_sampler": "tpe"}
    settings = {"name": "s", "objective": "a.py:f", "direction": "min", "sampler": sampler}
    study = study_file.load(settings)
    built = build_samplers(study, study.settings.sampler).prototype
    assert type(built._independent_sampler) is TPESampler
