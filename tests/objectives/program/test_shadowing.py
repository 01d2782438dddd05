"""A command that sets a searched parameter itself."""

import pytest

SCRIPT = """
parser.add_argument("-l", "--lr")
parser.add_argument("--rate", dest="lr")
parser.add_argument("-d", "--lr-decay")
parser.add_argument("--name")
parser.add_argument("--wd")
config["optim"]["decay"] = args.wd
"""
SPACE = {"lr": [0.1, 0.2], "model.name": ["a", "b"], "optim.decay": [0.1, 0.2]}


def check(project, words, status):
    project.write_script(SCRIPT, command=f"python train.py {words}", space=SPACE)
    return project.run("check", "study.yaml", status=status)


@pytest.mark.parametrize(
    ("words", "mend"),
    [
        ("--config {config} --lr 0.05", "--lr {lr}"),
        ("--lr=0.05 {config}", "--lr={lr}"),
        ("{config} -l 0.05", "-l {lr}"),
        ("{config} -l0.05", "-l {lr}"),
        ("{config} --rate 0.05", "--rate {lr}"),
        ("{config} --wd 0.05", "--wd {optim.decay}"),
        ("{config} --set model.name=a", "model.name={model.name}"),
        ("{config} --opts MODEL.NAME a", "MODEL.NAME {model.name}"),
        ("{args} --lr 0.05", "--lr {lr}"),
    ],
)
def test_it_is_refused_with_the_mend(project, words, mend):
    assert f"Write {mend} there" in check(project, words, status=2).stderr


@pytest.mark.parametrize(
    "words",
    [
        "{config} --lr-decay 0.5 -d 1 --name first --head.lr 0.1 --tune lr",
        "{config} --lr {lr}",
        "--lr 0.05 {config} {args}",
        "--lr 0.05",
    ],
)
def test_other_options_pass(project, words):
    assert "train.py" in check(project, words, status=0).stdout
