"""Whether new seeds can change what a program trains."""

import pytest

from trialwatch._config.study_file import load
from trialwatch._objectives.prepare import prepare

OPTION = "import torch\nparser.add_argument('-s', '--random-seed', type=int, default={})"
FIXED = "import torch\nSEED = 7\ntorch.manual_seed(SEED)"
X = {"x": {"low": 0.0, "high": 1.0}}


def why(project, code, words="", **settings):
    project.write_script(code, command=f"python train.py {words}", **settings)
    return prepare(load(project.folder / "study.yaml")).definition.ignores_seed


@pytest.mark.parametrize(
    ("code", "words", "space"),
    [
        (FIXED, "--seed {seed}", {}),
        (FIXED, "", {"seed": "{seed}"}),
        (FIXED, "", {"name": "run-{seed}"}),
        ("import os; print(os.environ['TRIALWATCH_SEED'])", "", {}),
        ("import torch", "--split-seed 0 --seed -1", {}),
        ("import random; random.random()", "", {}),
        ("import some_framework", "", {}),
        (OPTION.format(None), "", {}),
        ("import torch, numpy as np\nnp.random.seed(0)\ntorch.Generator().manual_seed(0)", "", {}),
        ("import torch, time\nseed = 0\nseed = time.time()\ntorch.manual_seed(seed)", "", {}),
    ],
)
def test_reruns_may_differ(project, code, words, space):
    assert why(project, code, words, space=X | space) is None


@pytest.mark.parametrize(
    ("code", "words", "space", "mend"),
    [
        ("import sys; print(sys.argv)", "", {}, "takes no seed. Add --seed {seed}"),
        (OPTION.format(0), "", {}, "is always 0. Add --random-seed {seed}"),
        ("import torch", "--seed 3", {}, "Write --seed {seed}"),
        ("import torch", "train.seed=3", {}, "Write train.seed={seed}"),
        ("import torch", "--seed {seed}", {"seed": 3}, 'Write `seed: "{seed}"`'),
        (FIXED, "", {"name": "${seed}"}, "train.py:3 calls torch.manual_seed(7)"),
        ("import random; random.seed(1)", "", {}, "calls random.seed(1)"),
        ("import tyro, torch\nclass Args:\n  seed: int = 1", "", {}, "Add --seed {seed}"),
        ("from transformers import HfArgumentParser, TrainingArguments", "", {}, "--seed {seed}"),
        ("import transformers; transformers.TrainingArguments('out')", "", {}, "the seed 42"),
        ("import lightning; LightningCLI(Model)", "", {}, "--seed_everything {seed}"),
    ],
)
def test_a_fixed_seed_is_named_with_its_mend(project, code, words, space, mend):
    assert mend in why(project, code, words, space=X | space)


def test_a_seed_in_the_config_or_in_an_imported_module(project):
    (project.folder / "base.yaml").write_text("x: 1\ntrain: {seed: 5}")
    said = why(project, "import torch", "{config}", config="base.yaml")
    assert 'Add `train.seed: "{seed}"` to the space' in said
    assert "base.yaml sets seed to 5" in why(project, "import torch", "--config base.yaml")
    (project.folder / "setup_run.py").write_text(FIXED)
    assert "setup_run.py:3" in why(project, "import setup_run")
