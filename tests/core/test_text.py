from trialwatch._core.text import closest_match, did_you_mean


def test_the_closest_match_keeps_its_own_case():
    assert closest_match("adamw", ["SGD", "AdamW"]) == "AdamW"
    assert did_you_mean("adam", iter(["SGD", "AdamW"])) == "Did you mean 'AdamW'?"


def test_a_word_that_is_like_no_choice_has_no_match():
    assert closest_match("xyz", ["SGD", "AdamW"]) is None
    assert did_you_mean("xyz", iter(["SGD", "AdamW"])) == "Choose from: SGD, AdamW."
    assert did_you_mean("xyz", []) == ""
