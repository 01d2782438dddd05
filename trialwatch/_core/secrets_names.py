"""Tells a secret by its name: `wandb_key` holds one, and `sort_key` and `max_tokens` do not."""

import enum
import re
from functools import lru_cache

from trialwatch._core.names import in_snake_case

MASK = "***"
SHORTEST_KEY = 6  # characters. A shorter value is more likely a word, such as `cls`.

_SERVICES = (
    "api|access|secret|private|auth|license|account|subscription|client|app|master|signing|"
    "encryption|ssh|wandb|comet|neptune|clearml|kaggle|openai|anthropic|aws|azure|gcp|google|hf|"
    "hub|github|gh|slack|bot|refresh|bearer|huggingface|gitlab|mlflow|dagshub|swanlab|roboflow|"
    "langsmith|sentry|telegram"
)
_PASSWORD = re.compile(
    r"pass(words?|wd|phrase)(_|$)|(^|_)(db|pg|smtp|mail|user|admin|redis|mysql)_?(pass|pwd)$"
)
_KEY = re.compile(
    rf"(^|_)({_SERVICES})_?(keys?|token)(_|$)|secrets?(_|$)|^token$|"
    r"(^|_)(credentials?|authorization|hf_auth|webhook(_url)?)$"
)
_ABOUT_A_SECRET = re.compile(r"_(file|path|dir|name|env|var|type|len|length|size|dim|policy)$")
_TOKEN_OF_A_TEXT = re.compile(
    r"(^|_)(eos|bos|eot|pad|padding|unk|unknown|mask|cls|class|sep|start|end|stop|special|image|"
    r"audio|blank|placeholder|delimiter|pool|pooling|first|last|next|per|max|min)_token$"
)
# A marker such as <eos> or [CLS], a reference such as ${HF_TOKEN}, a path, a number or a word.
_NO_SECRET = re.compile(
    r"<.*>|\[.*\]|\$?\{.*\}|[~./].*\.\w{2,5}|\*\*\*.*|none|null|true|false|"
    r"-?\d*\.\d+(e[-+]?\d+)?(%|[mun]?s)?|",
    re.IGNORECASE | re.DOTALL,
)
_LIKE_A_PASSWORD = re.compile(
    r"(?!(?i:oauth|sigv|scram|kerberos|[\d.]+e[-+]))"  # no method of logging in, and no 1e-05
    r"(?=[^\s/\\(|]{6,200}+$)"  # one word, which is not a path or code
    r"(?=.*\d).*[A-Za-z].*"  # with a digit and a letter
)
_RANDOM = re.compile(r"(?=.*\d.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z\d]{16})[\w+/=-]{20,}")


class Meaning(enum.Enum):
    """What a name says of its value."""

    NOTHING = enum.auto()
    PASSWORD = enum.auto()
    KEY = enum.auto()
    PERHAPS_A_TOKEN = enum.auto()  # such as `foo_token`, which may be a word of a vocabulary
    PERHAPS_A_KEY = enum.auto()  # such as `foo_key`, which may be a key of a dict
    PERHAPS_A_PASSWORD = enum.auto()  # `pwd` may be a folder, and `auth` a method, such as `basic`


def is_secret(name: str, value: object) -> bool:
    """Whether a single value is a secret, given the name that it stands under."""
    meaning = meaning_of(name)
    if meaning is Meaning.NOTHING:
        return False
    if not isinstance(value, str):
        return meaning is Meaning.PASSWORD and type(value) is int
    if _NO_SECRET.fullmatch(value):
        return False
    if meaning is Meaning.PERHAPS_A_KEY:
        return looks_random(value)
    if meaning is Meaning.PERHAPS_A_PASSWORD and not _LIKE_A_PASSWORD.fullmatch(value):
        return False
    if meaning is Meaning.PERHAPS_A_TOKEN and re.fullmatch(r"[A-Za-z][a-z ]{0,15}|\d+", value):
        return False
    return meaning is Meaning.PASSWORD or len(value) >= SHORTEST_KEY


def looks_random(text: str) -> bool:
    return len(text) < 1000 and _RANDOM.fullmatch(text) is not None


@lru_cache(maxsize=4096)
def meaning_of(name: str) -> Meaning:
    group, _, own = name.rpartition(".")
    own_words = in_snake_case(own)
    words = own_words
    if words in ("key", "pass", "pwd", "auth"):  # it takes its group to tell, as in `wandb.key`
        words = in_snake_case(f"{group.rpartition('.')[2]}_{own}")
    if _ABOUT_A_SECRET.search(words) or _TOKEN_OF_A_TEXT.search(words):
        return Meaning.NOTHING
    if _PASSWORD.search(words):
        return Meaning.PASSWORD
    if _KEY.search(words):
        return Meaning.KEY
    if own_words in ("pwd", "auth"):
        return Meaning.PERHAPS_A_PASSWORD
    by_last_word = {"token": Meaning.PERHAPS_A_TOKEN, "key": Meaning.PERHAPS_A_KEY}
    return by_last_word.get(words.rpartition("_")[2], Meaning.NOTHING)
