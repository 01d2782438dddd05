"""Tells the secrets among a program's literals from the words that it needs in order to run."""

import re

from trialwatch._core.names import in_snake_case
from trialwatch._core.secrets import MIN_KEY_LENGTH, Mask, Meaning, meaning_of
from trialwatch._study.copying.named_literals import Clue

MIN_RANDOM_LENGTH = 12  # characters. A shorter word may well be a name, such as `conv3x3a`.

_WORD = re.compile(r"[^\s{}]+")
_RUN = re.compile(r"[A-Za-z\d]{8,}")
_TWO_NUMBERS = re.compile(r"\d[A-Za-z]++\d")
_HEXADECIMAL = re.compile(r"(?=.*\d)[a-f\d-]{16,}", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z\d+/=_-]{32,}")
_CAMEL_CASE = re.compile(r"[a-z]{0,19}+(?:[A-Z]{1,4}+[a-z]{2,15}+\d?|To|Of|In)*+[A-Z]{0,4}")
_LETTERS_AND_DIGITS = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[^/\\()\[\]<>]+")  # no path or pattern
_TECHNICAL_TERM = re.compile(
    r"(?i:(utf|latin|iso|cp|sha|md|base|oauth|u?int|b?float)[-_]?[\d_-]+(sig|[lb]e)?)|"
    r"[a-z]{2}-[a-z]+-\d|"  # a cloud's region
    r"[A-Z][A-Z\d]*(_[A-Z\d]+)+|"  # an environment variable
    r".*\.[a-z]{2,5}"  # a file or a host
)
_VARIABLE = re.compile(r"[A-Z]+(_[A-Z]+)+")
# What a `token` is in a language model's code. Any other word may be a token that someone chose.
_TOKENIZER_WORDS = (
    "attention begin bos char character class cls embedding embeddings end eos feature features "
    "id ids index input inputs label labels length mask masked newline none number offset offsets "
    "oov output outputs pad padding piece position sentence sep separator sequence space special "
    "start string subword symbol target text token tokens type unk unknown vocab word words"
)
_MARKER = re.compile(r"\W*<[^<>]*>\W*")  # such as ▁<MID>


def with_odd_words_masked(text: str, clue: Clue, mask: Mask) -> str:
    """A literal that helps to make a secret, with a mask for each part that looks like no word."""

    def replacement(match: re.Match[str]) -> str:
        return mask(match[0]) if _is_odd(match[0], clue) else match[0]

    return _WORD.sub(replacement, text) if clue else text


def is_a_term_of_the_code(name: str, value: object) -> bool:
    """Whether a literal is harmless in spite of its name, as in `{"token": "input_ids"}`."""
    if not isinstance(value, str) or meaning_of(name) in (Meaning.NOTHING, Meaning.PASSWORD):
        return False
    if _VARIABLE.fullmatch(value) and value.endswith(("_KEY", "_TOKEN")):
        return True  # it says where the secret is
    own_name = in_snake_case(name.rpartition(".")[2])
    is_a_token = own_name == "token" or meaning_of(name) is Meaning.PERHAPS_A_TOKEN
    words = set(re.split(r"[-_ ]", value.lower()))
    is_of_a_tokenizer = words.issubset(_TOKENIZER_WORDS.split()) or _MARKER.fullmatch(value)
    return is_a_token and bool(is_of_a_tokenizer)


def _is_odd(word: str, clue: Clue) -> bool:
    if len(word) >= MIN_RANDOM_LENGTH and _looks_random(word):
        return True
    if clue is Clue.WEAK or len(word) < MIN_KEY_LENGTH:
        return False
    return bool(_LETTERS_AND_DIGITS.fullmatch(word)) and not _TECHNICAL_TERM.fullmatch(word)


def _looks_random(word: str) -> bool:
    rarer_case = min(sum(map(str.isupper, word)), sum(map(str.islower, word)))
    if "/" in word and _BASE64.fullmatch(word) and rarer_case > len(word) / 6:
        return True  # its slashes may part it into short runs
    return bool(_HEXADECIMAL.fullmatch(word)) or any(
        _TWO_NUMBERS.search(run) or (len(run) >= 20 and not _CAMEL_CASE.fullmatch(run))
        for run in _RUN.findall(word)
    )
