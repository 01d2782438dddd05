from tests.support import NASTY
from trialwatch._commands.check import settings_yaml
from trialwatch._config.document import parse_yaml


def test_the_settings_read_back_as_they_are_from_a_line_each():
    texts = ["true", "Null", "no", "1e3", "a b", "a: b", "", "é\u202e\n", NASTY, "long " * 99]
    others = [None, True, 1, 1.0, 1e-5, 1e22, float("inf"), [], {"a b": {}}]
    space = {"text": {"choices": texts}, "other": {"choices": others}}
    settings = {"objective": "train.py:train", "space": space, "enqueue": [{"other": others}]}
    shown = settings_yaml(settings)
    assert shown.startswith("objective: train.py:train\nspace:\n  text: {choices: [")
    assert len(shown.splitlines()) == 5 and shown.replace("\n", "").isprintable()
    assert repr(parse_yaml(shown, "check").data) == repr(settings)
