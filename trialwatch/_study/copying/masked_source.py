r"""Masks the secrets in source files, and leaves all else in them as it was written.

    masked_files({Path("train.py"): b'token = tokenize(x)\nAPI_KEY = "abc123"  # mine'})
    # {Path("train.py"): b'token = tokenize(x)\nAPI_KEY = "***"  # mine'}

The rules for a log would take `tokenize(x)` for a secret, and a bare *** is not valid YAML. So in
Python and YAML only literals and comments are looked at, each literal by the name that it stands
under. A secret that is found in one file is then masked by its value in all of them.
"""

import ast
import io
import json
import re
import tokenize
import tomllib
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from trialwatch._core.masking import name_of_word, name_within, replace_secrets
from trialwatch._core.secrets import MASK, may_hold_a_secret, without_values
from trialwatch._study.code.source_file import PYTHON_SHEBANG, YAML_SUFFIXES
from trialwatch._study.code.syntax import last_name, try_parse

# What stands for a secret that is elsewhere: $TOKEN, ${token}, $(cat file), {token} or %s.
_REFERENCE = re.compile(r"\$[A-Z_\d]+|\$?\{[^{}]+\}|(\$\(|`)[a-z].*|%(\(\w+\))?s")
# Only such a secret is masked by its value too. A docstring's `password="password"` must not turn
# every use of that word into a mask.
_IS_NO_WORD = re.compile(r"(?=.*\d)(?=.*[A-Za-z]).*|[A-Za-z+/=]{20,}", re.DOTALL)
_CALL_OR_ITEM = re.compile(r"[A-Za-z_][\w.$]*[(\[].*")  # as in `token = words[i]`
_OTHER_LANGUAGES = (".r", ".jl", ".pl", ".rb", ".js")
_COMMENT = re.compile(r"#[^\r\n]*")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|$)")  # as Python counts lines; `splitlines` knows more
# Their first argument is the name of the second, as in `os.getenv("HF_TOKEN", "…")`.
_NAME_AND_VALUE_FUNCTIONS = (
    *("get", "getenv", "setdefault", "putenv"),
    *("set_user_attr", "suggest_categorical"),
)


class _Literal(NamedTuple):
    """A string or a scalar in a text."""

    start: int
    end: int
    replacement: str | None  # None if it holds no secret


def masked_files(contents: Mapping[Path, bytes]) -> dict[Path, bytes]:
    """The content of each file, with its secrets masked. A path tells the file's language."""
    secrets: set[str] = set()
    masked = {path: _Masker(secrets).file(path, raw) for path, raw in contents.items()}
    for path, raw in contents.items():
        if any(secret.encode(errors="replace") in raw for secret in secrets):
            masked[path] = _Masker(secrets).file(path, raw)
    return masked


class _Masker:
    """Masks one file. It masks the given `secrets` by their values, and adds those it finds."""

    def __init__(self, secrets: set[str]) -> None:
        self._secrets = secrets
        self._text = ""
        self._is_other_language = False

    def file(self, path: Path, raw: bytes) -> bytes:
        """A file's masked bytes. One that cannot be parsed is masked as a log is."""
        suffix = path.suffix.lower()
        is_python = suffix == ".py" or PYTHON_SHEBANG.match(raw) is not None
        text, encoding = _decode(raw, is_python)
        if not self._may_hold_a_secret(text):
            return raw
        self._text = text
        self._is_other_language = suffix in _OTHER_LANGUAGES
        try:
            masked = self._by_language(".py" if is_python else suffix)
        except (ValueError, YAMLError, RecursionError):
            masked = self._value(text)
        return raw if masked == text else masked.encode(encoding, "surrogateescape")

    def _may_hold_a_secret(self, text: str) -> bool:
        return may_hold_a_secret(text) or any(secret in text for secret in self._secrets)

    def _by_language(self, suffix: str) -> str:
        if suffix == ".py" and (tree := try_parse(self._text)):
            return self._with_replacements(self._python_literals(tree))
        if suffix in YAML_SUFFIXES:
            return self._with_replacements(self._yaml_literals())
        if suffix == ".json":
            return self._json()
        if suffix == ".toml":  # the text alone does not show that `key` is under `[wandb]`
            self._value(tomllib.loads(self._text))
        return str(self._value(self._text))

    # Values

    def _value(self, value: Any, name: str = "") -> Any:
        """A text, a number or nested data that stands under a name, masked."""
        masked = replace_secrets(value, name, self._mask)  # which may find new secrets
        without_known = self._without_known(value)
        if without_known == value:
            return masked
        # By value first: a shorter secret within one of these would leave the rest of it bare.
        return replace_secrets(without_known, name, self._mask)

    def _without_known(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._without_known(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._without_known(item) for item in value]
        return without_values(value, self._secrets) if isinstance(value, str) else value

    def _mask(self, secret: str) -> str:
        """The `Mask` for source, which spares code that only fetches a secret."""
        is_a_variable = secret.startswith("$") and f"{secret[1:]}=" in self._text
        is_an_expression = self._is_other_language and _CALL_OR_ITEM.fullmatch(secret)
        if is_a_variable or is_an_expression or _REFERENCE.fullmatch(secret):
            return secret
        if _IS_NO_WORD.fullmatch(secret):
            self._secrets.add(secret)
        return MASK

    def _with_replacements(self, literals: list[_Literal]) -> str:
        """The text with its literals replaced, and the comments between them masked."""

        def code(start: int, end: int | None) -> str:
            return _COMMENT.sub(lambda match: self._value(match[0]), self._text[start:end])

        pieces = []
        position = 0
        for start, end, replacement in sorted(literals, key=lambda literal: literal.start):
            pieces += [code(position, start), replacement or self._text[start:end]]
            position = end
        return "".join([*pieces, code(position, None)])

    def _json(self) -> str:
        data = json.loads(self._text)
        masked = self._value(data)
        if json.dumps(masked) == json.dumps(data):
            return self._text
        return json.dumps(masked, indent=2, ensure_ascii=False) + "\n"

    # Python

    def _python_literals(self, tree: ast.AST) -> list[_Literal]:
        lines = _LINE.findall(self._text)
        line_starts = [0, *accumulate(map(len, lines))]

        def offset(line: int, n_bytes: int) -> int:
            return line_starts[line - 1] + len(lines[line - 1].encode()[:n_bytes].decode())

        # Most of a large project has nothing like a secret, and need not be walked.
        n_suspect_lines = [0, *accumulate(map(self._may_hold_a_secret, lines))]

        def is_suspect(node: ast.AST) -> bool:
            if not isinstance(node, (ast.stmt, ast.expr)) or getattr(node, "decorator_list", None):
                return True  # it has no lines, or its own leave out its decorators
            return n_suspect_lines[node.end_lineno or -1] > n_suspect_lines[node.lineno - 1]

        literals = []
        for node, name in _named_literals(tree, is_suspect):
            start = offset(node.lineno, node.col_offset)
            end = offset(node.end_lineno or node.lineno, node.end_col_offset or 0)
            replacement = self._python_replacement(node, name, self._text[start:end])
            literals.append(_Literal(start, end, replacement))
        return literals

    def _python_replacement(self, node: ast.expr, name: str, written: str) -> str | None:
        """The masked text of a literal or an f-string, in its own layout if that can be kept."""
        original = getattr(node, "value", None)
        has_secrets = False
        for part, part_name in _constants_in(node, name):
            value = part.value.decode("latin-1") if isinstance(part.value, bytes) else part.value
            masked = self._value(value, part_name)
            if masked != value:
                has_secrets = True
                part.value = masked.encode("latin-1") if isinstance(part.value, bytes) else masked
        # A string in several parts may have comments between them.
        if not has_secrets and "#" not in written:
            return None
        as_a_whole = written.replace(str(original), MASK) if original else written
        for in_place in (self._value(written), self._without_known(written), as_a_whole):
            if in_place == written and not has_secrets:
                continue
            parsed = try_parse(f"_ = ({in_place})")
            if parsed and ast.unparse(parsed) == f"_ = {ast.unparse(node)}":
                return str(in_place)
        return ast.unparse(node) if has_secrets else None

    # YAML

    def _yaml_literals(self) -> list[_Literal]:
        with warnings.catch_warnings(action="ignore"):
            roots = list(YAML(typ="safe", pure=True).compose_all(self._text))
        by_start: dict[int, _Literal] = {}  # an alias leads to the same scalar again
        for node, name, previous in _named_scalars(roots):
            start = node.start_mark.index
            end = node.end_mark.index
            is_a_number = not node.style and node.value.isdecimal()
            value = int(node.value) if is_a_number else node.value
            _, masked = self._value([previous, value], name)
            if masked != value:
                replacement = _yaml_scalar(masked, node, self._text[start:end])
                by_start[start] = _Literal(start, end, replacement)
            elif start < end:
                by_start.setdefault(start, _Literal(start, end, None))
        return list(by_start.values())


def _decode(raw: bytes, is_python: bool) -> tuple[str, str]:
    """A file's text and its encoding."""
    with suppress(SyntaxError, ValueError):
        if is_python:
            encoding = tokenize.detect_encoding(io.BytesIO(raw).readline)[0]
        else:
            encoding = json.detect_encoding(raw)
        return raw.decode(encoding), encoding
    return raw.decode(errors="surrogateescape"), "utf-8"


def _named_literals(
    tree: ast.AST, is_suspect: Callable[[ast.AST], bool]
) -> Iterator[tuple[ast.expr, str]]:
    """Each string, f-string and named integer of a module, with the name that it stands under.

    A part of the tree is passed over if it has no name, and is not suspect.
    """
    to_visit: list[tuple[ast.AST, str]] = [(tree, "")]
    while to_visit:
        node, name = to_visit.pop()
        if not name and not is_suspect(node):
            continue
        if isinstance(node, ast.JoinedStr):
            yield node, name
        elif isinstance(node, ast.Constant):
            if isinstance(node.value, (str, bytes)) or (name and type(node.value) is int):
                yield node, name
        elif not isinstance(node, ast.Name):
            names = _names_of_children(node, name)
            to_visit += [(child, names.get(child, "")) for child in ast.iter_child_nodes(node)]


def _names_of_children(node: ast.AST, name: str) -> dict[ast.AST | None, str]:
    """The names that a node, which itself stands under `name`, gives to the values in it."""
    match node:
        case ast.Assign(targets=[target, *_], value=value) | ast.AnnAssign(target, _, value):
            return {value: last_name(target)}
        case ast.keyword(arg=argument, value=value):
            return {value: name or argument or ""}
        case ast.Dict(keys=keys, values=values):
            items = zip(keys, values, strict=True)
            return {value: name_within(name, last_name(key)) for key, value in items}
        case ast.List(elts=items) | ast.Tuple(elts=items):
            pairs = zip([None, *items], items, strict=False)
            return {
                item: name_of_word(name, last_name(previous), last_name(item))
                for previous, item in pairs
            }
        case ast.BoolOp(values=values):
            return dict.fromkeys(values, name)
        case ast.IfExp(body=body, orelse=other):
            return {body: name, other: name}
        case ast.arguments():
            positional = reversed([*node.posonlyargs, *node.args])
            defaults = [
                *zip(reversed(node.defaults), positional, strict=False),
                *zip(node.kw_defaults, node.kwonlyargs, strict=True),
            ]
            return {default: parameter.arg for default, parameter in defaults}
        case ast.Call():
            return _names_of_arguments(node)
    return {}


def _names_of_arguments(call: ast.Call) -> dict[ast.AST | None, str]:
    """The names of the defaults in `getenv("KEY", …)` and `add_argument("--key", default=…)`."""
    labels = [last_name(argument) for argument in call.args if isinstance(argument, ast.Constant)]
    if not labels:
        return {}
    options = [label for label in labels if label.startswith("--")]
    label = (options or labels)[0]
    names: dict[ast.AST | None, str] = {
        keyword: label for keyword in call.keywords if keyword.arg == "default"
    }
    if last_name(call.func) in _NAME_AND_VALUE_FUNCTIONS and len(call.args) == 2:
        names[call.args[1]] = last_name(call.args[0])
    return names


def _constants_in(literal: ast.expr, name: str) -> list[tuple[ast.Constant, str]]:
    """A literal with its name; or the parts of an f-string, none of which is the whole value."""
    if isinstance(literal, ast.Constant):
        return [(literal, name)]
    return [(node, "") for node in ast.walk(literal) if isinstance(node, ast.Constant)]


def _named_scalars(roots: list[Any]) -> Iterator[tuple[Any, str, str | None]]:
    """Each scalar of some YAML, with its name and, in a list, the item before it."""
    to_visit: list[tuple[Any, str, str | None]] = [(root, "", None) for root in roots]
    visited = set()  # so that aliases of aliases cost no more than their text
    while to_visit:
        node, name, previous = to_visit.pop()
        if isinstance(node, ScalarNode):
            yield node, name, previous
        elif (id(node), name) not in visited:
            visited.add((id(node), name))
            to_visit += _children_of(node, name)


def _children_of(node: MappingNode | SequenceNode, name: str) -> list[tuple[Any, str, str | None]]:
    def text_of(child: Any) -> str:
        return str(child.value) if isinstance(child, ScalarNode) else ""

    if isinstance(node, SequenceNode):
        pairs = zip([None, *node.value], node.value, strict=False)
        return [(item, name, text_of(previous)) for previous, item in pairs]
    by_key = {text_of(key): value for key, value in node.value}
    if by_key.keys() == {"name", "value"}:  # as Kubernetes lists an environment variable
        name = text_of(by_key["name"])
    children: list[tuple[Any, str, str | None]] = []
    for key, value in node.value:
        children += [(key, "", None), (value, name_within(name, text_of(key)), None)]
    return children


def _yaml_scalar(value: str, node: Any, written: str) -> str:
    """A quoted scalar to stand in place of a node, with its anchor and the line breaks after it."""
    anchor = f"&{node.anchor} " if node.anchor else ""
    return anchor + json.dumps(value, ensure_ascii=False) + written[len(written.rstrip()) :]
