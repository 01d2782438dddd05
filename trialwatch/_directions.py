"""Words that are understood in more than one spelling."""

from trialwatch._text import did_you_mean

_DIRECTIONS = {
    spelling: f"{stem}imize"
    for stem in ("min", "max")
    for spelling in (stem, f"{stem}imize", f"{stem}imise")
}


def direction(word: object) -> str:
    """`minimize` or `maximize`."""
    spelling = str(getattr(word, "name", word)).strip().lower()  # Optuna's enum has a name
    if spelling not in _DIRECTIONS:
        hint = did_you_mean(word, ["minimize", "maximize"])
        raise ValueError(f"{word!r} is not a direction. {hint}")
    return _DIRECTIONS[spelling]
