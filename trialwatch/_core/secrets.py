"""Finds the secrets in a text: by their shape, and by the values that are known to be secret.

without_secrets("https://me:hunter2@host/x?sig=abc")  # "https://me:***@host/x?sig=***"
"""

import enum
import os
import re
import string
from collections.abc import Callable, Iterator
from functools import lru_cache

from trialwatch._core.names import in_snake_case

# Tells a secret by its name: `wandb_key` holds one, and `sort_key` and `max_tokens` do not.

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


Span = tuple[int, int]

_PORT = r"\d+(?:/[^\s@]*)?(?:\s|$)"
_IMAGE_SCHEME = r"(?<!docker://)(?<!oras://)(?<!oci://)(?<!library://)(?<!shub://)"
# Each pattern's first group is the secret. It is tried only on a text that has one of its hints.
_SHAPES = [
    (hints, re.compile(pattern))
    for hints, pattern in [
        # A database's URL is masked even with a slash missing, or with spaces in its password.
        (
            ["@"],
            rf"(?:postgres|sql)[\w+]{{0,20}}:/{{1,2}}[^:/\s]*:(?!{_PORT})(\S{{0,500}}|.{{0,500}})@",
        ),
        # In docker://image:tag@host, the part after the colon is a tag.
        (["@"], rf"//{_IMAGE_SCHEME}[\w.%+-]*:(?!\d+/)(\S{{1,2000}})@(?!sha256:)"),
        (["@"], r"(?<![\w./-])[\w.-]++:(?!//)([^\s:@]++)@(?!sha256:|\d+:)[\w.-]+:\d+(?!\.?\d)"),
        (["curl"], r"\bcurl\b.{0,300}? (?:-u|--user) ['\"]?[^\s:]+:([^\s'\"]+)"),
        (["wandb login"], r"wandb login (?:--relogin )?(\w{20,})"),
        # A token in place of the login. A short name in small letters is only a user's.
        (["@"], r"https?://(?![a-z][a-z._-]{0,14}@)([\w.%+-]+)(?::|:x-oauth-basic)?@"),
        (["sig"], r"(?i)[?&](?:x-amz-|x-goog-)?sig(?:nature)?=([^&\s'\"]+)"),
        ([";pwd="], r"(?i);pwd=([^;\s]+)"),
        (["bearer "], r"(?i)\bbearer (?=[a-z]*[^a-z\s.,:])([\w.~+/=-]{6,})"),
        (["authorization"], r"(?i)authorization\W{1,5}(?:basic|bearer|token) ([\w.~+/=-]+)"),
        (
            ["slack.com", "discord.com", "telegram.org"],
            r"(?:hooks\.slack\.com/services/|discord\.com/api/webhooks/|telegram\.org/bot)([\w/:-]+)",
        ),
        (
            ["hf_", "sk-", "ghp_", "gho_", "ghs_", "github_pat_", "akia", "aiza"],
            r"\b(hf_[A-Za-z\d]{30,}|sk-(?=[\w-]{0,99}?[A-Za-z\d]{16})[\w-]{20,}|"
            r"gh[pos]_[A-Za-z\d]{30,}|github_pat_\w{30,}|AKIA[A-Z\d]{16}\b|AIza[\w-]{35})",
        ),
    ]
]
_NAME_HINTS = ["key", "token", "secret", "pass", "credential", "webhook", "pwd", "auth"]
# The end of a name that may be a secret's, and what parts it from its value.
_NAME_AND_SIGN = re.compile(
    r"(?=[ktspcwa])(?:key|(?:token|auth)(?![a-z])|secret|pass|pwd|credential|webhook)[\w-]{0,30}+"
    r"""(?P<sign>(?:\\?['"]\]?)? {0,40}+[=:] {0,40}+| )(?!-?\d*\.\d)(?P<quote>\\?['"])?""",
    re.IGNORECASE,
)
_IN_A_NAME = string.ascii_letters + string.digits + "_.-"
_LOOK_BEHIND = 60  # characters: enough for a name, and it keeps the scan of a long line linear
_BARE_PASSWORD = re.compile(r"[^&\s]*")
_BARE_KEY = re.compile(r"""[^&\s'",;)]*""")
_A_WORD = re.compile(r"[A-Za-z][a-z]{0,15}[.:]?")
_END_OF_A_LINE = re.compile(r" *(?:[\r\n]|$)")
# In `password: required`, the word describes a password and is not one.
_ABOUT_A_PASSWORD = ("yes", "no", "on", "off", "required", "missing", "enabled", "disabled")
# The usual passwords of a test database. Masking them would garble our own keys and messages.
_OUR_WORDS = ("trialwatch", "optuna", "postgres", "postgresql")

_known: frozenset[str] = frozenset()  # replaced and never changed, as another thread reads it


def without_secrets(text: str, mask: Callable[[str], str] = lambda secret: MASK) -> str:
    """The text, with `mask(secret)` in place of each secret."""
    pieces, position = [], 0
    for start, end in secret_spans(text):
        pieces += [text[position:start], mask(text[start:end])]
        position = end
    return "".join([*pieces, text[position:]]) if pieces else text


def secret_spans(text: str) -> list[Span]:
    """Where the secrets are, in order. Those that overlap are joined."""
    joined: list[Span] = []
    for start, end in sorted([*_by_value(text), *_by_shape(text)]):
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        elif start < end:
            joined.append((start, end))
    return joined


def remember(secret: str) -> None:
    """From now on, mask this value wherever it stands. A short one would match other text."""
    global _known
    if len(secret) >= SHORTEST_KEY and secret not in _OUR_WORDS and secret.strip("*"):
        _known |= {secret}


def remember_the_environment() -> None:
    """Remember the values of variables such as HF_TOKEN and WANDB_API_KEY."""
    for name in list(os.environ):
        if meaning_of(name) is not Meaning.NOTHING:
            value = os.environ.get(name, "")
            if is_secret(name, value):
                remember(value)


def count_known() -> int:
    return len(_known)


def _by_value(text: str) -> Iterator[Span]:
    for secret in _known:
        if secret in text:
            # A password that is a word or a number may be a part of any other.
            is_plain = secret.isalpha() or secret.isdecimal()
            pattern = rf"(?<!\d\.)\b{secret}\b" if is_plain else re.escape(secret)
            yield from (match.span() for match in re.finditer(pattern, text))


def _by_shape(text: str) -> Iterator[Span]:
    if len(text) < 200 and not _ANY_HINT.search(text.lower()):
        return  # nearly every key and line ends here
    has = text.lower().__contains__
    for hints, pattern in _SHAPES:
        if any(map(has, hints)):
            yield from (match.span(1) for match in pattern.finditer(text))
    if any(map(has, _NAME_HINTS)):
        yield from _after_names(text)


def _after_names(text: str) -> Iterator[Span]:
    """The values in `api_key=…`, `"token": "…"` and `--wandb-key …`."""
    for match in _NAME_AND_SIGN.finditer(text):
        before = _text_before(match)
        name = before[len(before.rstrip(_IN_A_NAME)) :] + text[match.start() : match.start("sign")]
        is_named = match["sign"] != " " or name.startswith("--")
        if not is_named or meaning_of(name) is Meaning.NOTHING:
            continue
        value = _value_after(match, name)
        is_an_option = match["sign"] == " " and value.startswith("--")
        if not is_an_option and not _is_prose(match, name, value) and is_secret(name, value):
            yield match.end(), match.end() + len(value)


def _is_prose(match: re.Match[str], name: str, value: str) -> bool:
    """Whether the value is a word of a sentence, as in "unexpected token: newline"."""
    if ":" not in match["sign"] or match["quote"] or not _A_WORD.fullmatch(value):
        return False
    return not _is_a_printed_password(match, name, value)


def _is_a_printed_password(match: re.Match[str], name: str, value: str) -> bool:
    """Whether the line holds only `password: word`, as in a printed config."""
    if meaning_of(name) is not Meaning.PASSWORD or value.lower() in _ABOUT_A_PASSWORD:
        return False
    before_the_name = _text_before(match).rstrip(_IN_A_NAME)
    starts_its_line = not before_the_name.rpartition("\n")[2].strip()
    ends_its_line = _END_OF_A_LINE.match(match.string, match.end() + len(value)) is not None
    return starts_its_line and ends_its_line


def _text_before(match: re.Match[str]) -> str:
    return match.string[max(0, match.start() - _LOOK_BEHIND) : match.start()]


def _value_after(match: re.Match[str], name: str) -> str:
    rest = match.string[match.end() : match.end() + 4000].partition("\n")[0]
    if match["quote"]:
        return rest.partition(match["quote"])[0]
    bare = _BARE_PASSWORD if meaning_of(name) is Meaning.PASSWORD else _BARE_KEY
    found = bare.match(rest)
    return found[0] if found else ""


_ANY_HINT = re.compile(
    "|".join(map(re.escape, [*_NAME_HINTS, *(hint for hints, _ in _SHAPES for hint in hints)]))
)
remember_the_environment()
