import ast

import pytest

from trialwatch._study.code.syntax import NormalizedTree

CODE = """
import trialwatch
SPACE = {"lr": [1, 2]}
API_KEY = "abcdef1"
def train(trial):
    writer = Writer(log_dir="logs/a")
    return trial.suggest_float("x", 0, 1) + 2
objective = trialwatch.watch(train, space=SPACE)
if __name__ == "__main__":
    data = load(5)
    study = trialwatch.search("study.yaml", trials=10)
    print(study.best_value)
"""


def tree(old="", new="", is_script=True):
    assert old in CODE
    return NormalizedTree(ast.parse(CODE.replace(old, new)), is_script)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import trialwatch", '"""A docstring."""\n# a comment\n\n\nimport trialwatch'),
        ("(trial):", "(\n  trial,\n):\n    'It trains.'"),
        ('"x"', "'x'"),
        ("abcdef1", "abcdef2"),
        ("logs/a", "logs/b"),
        ("0, 1)", "0, 9, step=1)"),
        ("[1, 2]", "[1, 2, 3]"),
        ("trials=10", "trials=99, workers=2"),
        ("best_value", "best_params"),
    ],
)
def test_what_cannot_change_a_result(old, new):
    assert tree(old, new).digest == tree().digest


@pytest.mark.parametrize(
    ("old", "new"),
    [("+ 2", "+ 2.0"), ("+ 2", "- 2"), ('"x"', '"y"'), ("load(5)", "load(6)"), ("+ 2", "+ True")],
)
def test_what_can(old, new):
    assert tree(old, new).digest != tree().digest


def test_the_main_guard_of_an_imported_module_does_not_run():
    assert tree("load(5)", "load(6)", is_script=False).digest == tree(is_script=False).digest


def test_ranges_have_a_digest_of_their_own():
    assert tree("0, 1)", "0, 9)").ranges != tree().ranges == tree("+ 2", "+ 3").ranges


def test_a_digest_is_stored_so_it_must_never_change():
    assert tree().digest == "6af9f1f66dcbe444"


def test_a_number_of_trials_is_no_change_but_data_of_that_name_is():
    def digest(value):
        return tree("data = load(5)", f"data['trials'] = {value}").digest

    assert digest("10") == digest("50") and digest("load(5)") != digest("load(6)")


def test_what_only_steers_the_search_is_no_change_but_data_of_that_name_is():
    def digest(added):
        script = f"import trialwatch\nstudy = {{}}\ncfg = read()\n{added}\ntrialwatch.search(study)"
        return NormalizedTree(ast.parse(script)).digest

    steering = "MINE = {'lr': 1}\nstudy['baseline'] = MINE\nstudy['confirm'] = 3"
    assert digest(steering) == digest("study['prune_after'] = 2") == digest("")
    assert digest("cfg['baseline'] = True") != digest("cfg['baseline'] = False")
