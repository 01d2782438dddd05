"""Whether new seeds can change what a program trains."""

import pytest

from trialwatch._config.study_file import load
from trialwatch._objectives.prepare import prepare

OPTION = "import torch\nparser.add_argument('-s', '--random-seed', type=int, default={})\n"
USED = "torch.manual_seed(args.random_seed)"
HELPER = "import torch\ndef set_seed(seed):\n  {}\n  torch.manual_seed(seed)\nset_seed(0)"
IN_MAIN = "def main():\n  {}\nif __name__ == '__main__':\n  main()"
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
        (OPTION.format(None) + USED, "", {}),
        (OPTION.format(0), "", {}),
        (OPTION.format(0) + f"if args.random_seed: {USED}", "", {}),
        (OPTION.format(0) + USED, "--random-seed -1", {}),
        (OPTION.format(0) + f"if not args.random_seed: args.random_seed = now()\n{USED}", "", {}),
        ("import random\nif args.debug: random.seed(0)", "", {}),
        ("import random\nargs.debug and random.seed(0)", "", {}),
        ("import torch\ndef unused(): torch.manual_seed(0)", "", {}),
        (HELPER.format("if not seed: return"), "", {}),
        ("import random\nrandom.seed(0); split(); random.seed()", "", {}),
        (FIXED + "; split(); torch.manual_seed(int(time.time()))", "", {}),
        ("import random, numpy as np\nrandom.seed(0); np.random.rand()", "", {}),
        ("import torch", "--data.seed 0", {}),
        ("import torch", "", {"data.seed": 0}),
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
        (OPTION.format(0) + USED, "", {}, "is always 0. Add --random-seed {seed}"),
        (OPTION.format(1) + IN_MAIN.format(USED), "", {}, "is always 1"),
        (HELPER.format("pass"), "", {}, "train.py:4 calls torch.manual_seed(0)"),
        ("import torch", "--seed 3", {}, "Write --seed {seed}"),
        ("import torch", "train.seed=3", {}, "Write train.seed={seed}"),
        ("import torch", "--seed {seed}", {"seed": 3}, 'Write `seed: "{seed}"`'),
        (FIXED, "", {"name": "${seed}"}, "train.py:3 calls torch.manual_seed(7)"),
        ("import random; random.seed(1)", "", {}, "calls random.seed(1)"),
        ("import tyro\nclass Args:\n  seed: int = 1\nset_seed(args.seed)", "", {}, "Add --seed"),
        ("from transformers import HfArgumentParser, TrainingArguments", "", {}, "--seed {seed}"),
        ("import transformers; transformers.TrainingArguments('out')", "", {}, "the seed 42"),
        ("import lightning; LightningCLI(Model)", "", {}, "--seed_everything {seed}"),
    ],
)
def test_a_fixed_seed_is_named_with_its_mend(project, code, words, space, mend):
    assert mend in why(project, code, words, space=X | space)


def test_a_seed_in_the_config_or_in_an_imported_module(project):
    (project.folder / "base.yaml").write_text("x: 1\ntrain: {seed: 5}")
    code = "import torch; torch.manual_seed(config['train']['seed'])"
    said = why(project, code, "{config}", config="base.yaml")
    assert 'Add `train.seed: "{seed}"` to the space' in said
    assert "base.yaml sets train.seed to 5" in why(project, code, "--config base.yaml")
    (project.folder / "base.yaml").write_text("x: 1\ndata:\n  split:\n    seed: 0")
    assert why(project, code, "{config}", config="base.yaml") is None
    assert why(project, code, "--config base.yaml") is None
    (project.folder / "setup_run.py").write_text(FIXED)
    assert "setup_run.py:3" in why(project, "import setup_run")
