import pytest

from trialwatch._text import without_passwords


@pytest.mark.parametrize("password", ["secret", "5432", "12/34", "a b@c"])
def test_a_password_is_masked(password):
    assert without_passwords(f"postgresql://me:{password}@host/db") == "postgresql://me:***@host/db"


@pytest.mark.parametrize(
    "text",
    [
        "https://host:80/a is down; write to me@example.org",
        "cannot reach http://localhost:5000, so recall@10 is missing",
        "models:/bert:v2@champion docker://trainer:v1@sha256:ab pwd=0.01",
    ],
)
def test_what_only_looks_like_a_password(text):
    assert without_passwords(text) == text
