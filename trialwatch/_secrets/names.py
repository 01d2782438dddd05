"""Tells a secret by its name: `wandb_key` holds one, and `sort_key` and `max_tokens` do not."""

import enum
import re
from functools import lru_cache

MASK = "***"
SHORTEST_KEY = 6  # characters. A shorter value is more likely a word, such as `cls`.

_PASSWORD = re.compile(r"(^|_)(pg)?pass(word|wd|phrase)$")
_SERVICES = (
    "api|access|secret|private|auth|license|account|subscription|client|app|master|signing|"
    "encryption|ssh|wandb|comet|neptune|clearml|kaggle|openai|anthropic|aws|azure|gcp|google|hf"
)
_KEY = re.compile(
    rf"(^|_)(({_SERVICES})_?(key|token)(_id)?|token|secrets?|credentials?|authorization|"
    r"webhook(_url)?)$"
)
_TOKEN_OF_A_TEXT = re.compile(
    r"(^|_)(eos|bos|eot|pad|padding|unk|unknown|mask|cls|class|sep|start|end|stop|special|image|"
    r"audio|blank|placeholder|delimiter|pool|pooling|first|last|next|per|max|min)_token$"
)
# A marker such as <eos> or [CLS], a reference such as ${HF_TOKEN}, a path, a number or a word.
_NO_SECRET = re.compile(
    r"<.*>|\[.*\]|\$?\{.*\}|[~./].*\.\w{2,5}|\*\*\*.*|-?\d*\.\d+(e[-+]?\d+)?|none|null|true|false|",
    re.IGNORECASE | re.DOTALL,
)
_RANDOM = re.compile(r"(?=.*\d.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z\d]{16})[\w+/=-]{20,}")


class Meaning(enum.Enum):
    """What a name says of its value."""

    NOTHING = enum.auto()
    PASSWORD = enum.auto()
    KEY = enum.auto()
    PERHAPS_A_KEY = enum.auto()  # such as `foo_key`, which may be a key of a dict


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
    return meaning is Meaning.PASSWORD or len(value) >= SHORTEST_KEY


def looks_random(text: str) -> bool:
    return len(text) < 1000 and _RANDOM.fullmatch(text) is not None


@lru_cache(maxsize=4096)
def meaning_of(name: str) -> Meaning:
    words = in_snake_case(name)
    if _PASSWORD.search(words):
        return Meaning.PASSWORD
    if _KEY.search(words) and not _TOKEN_OF_A_TEXT.search(words):
        return Meaning.KEY
    return Meaning.PERHAPS_A_KEY if words.split("_")[-1] == "key" else Meaning.NOTHING


def in_snake_case(name: str) -> str:
    """`--wandb-key`, `wandb.key` and `wandbKey` are all `wandb_key`."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return "_".join(re.findall(r"[a-z\d]+", parted.lower()))
