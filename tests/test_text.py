import pytest

from trialwatch._text import without_passwords


@pytest.mark.parametrize("password", ["secret", "5432", "12/34", "a b@c"])
def test_a_password_is_masked(password):
    assert without_passwords(f"postgresql://me:{password}@host/db") == "postgresql://me:***@host/db"


def test_a_port_is_no_password():
    text = "https://host:80/a is down; write to me@example.org"
    assert without_passwords(text) == text
