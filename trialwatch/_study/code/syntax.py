"""The syntax tree of Python code, less all that cannot change what a training does."""

import ast
import hashlib
import re
import warnings
from collections.abc import Sequence
from typing import Any

from trialwatch._core.masking import masked, name_within
from trialwatch._core.names import in_snake_case
from trialwatch._core.secrets import MASK, is_secret, without_secrets

# Values that cannot change a result, so that a new one is no change of a study.

_LOG_FOLDER = re.compile(r"(^|_)(logs?|logging|tensorboard|tb|wandb)_?(dir|folder|path|file)$")


def is_incidental(name: str, value: object) -> bool:
    """Whether a value is a secret, or says where logs go."""
    return is_secret(name, value) or (isinstance(value, str) and _is_log_folder(name))


def without_incidentals(value: Any, name: str = "") -> Any:
    """A copy of nested data, or of a command line, with a mask in place of each such value."""
    if isinstance(value, dict):
        return {
            key: without_incidentals(inner, name_within(name, key)) for key, inner in value.items()
        }
    if isinstance(value, (list, tuple)):
        return _without_log_folders(masked(list(value), name))
    return MASK if is_incidental(name, value) else masked(value, name)


def _without_log_folders(words: Sequence[Any]) -> list[Any]:
    kept = []
    for before, word in zip([None, *words], words, strict=False):
        if not isinstance(word, str):
            word = without_incidentals(word)
        elif "=" in word and _is_log_folder(option := word.partition("=")[0]):
            word = f"{option}={MASK}"
        elif isinstance(before, str) and before.startswith("-") and "=" not in before:
            word = MASK if _is_log_folder(before) else word
        kept.append(word)
    return kept


def _is_log_folder(name: str) -> bool:
    return _LOG_FOLDER.search(in_snake_case(name)) is not None


_SUGGEST = ("float", "int", "categorical", "uniform", "loguniform", "discrete_uniform")
_SUGGESTIONS = {f"suggest_{kind}" for kind in _SUGGEST}
_UNTELLING_FIELDS = ("ctx", "kind", "type_comment")


def digest_of(content: bytes | str) -> str:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:16]


def parsed(source: bytes | str) -> ast.Module | None:
    """The tree, or None where there is a syntax error, which Python will report by itself."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


class Tree:
    """What counts of a module, or of one function.

    `digest` ignores layout, comments, docstrings, secrets, log folders, and the settings of a
    search: the arguments of `trialwatch.search`, the space of `watch`, and the ranges of
    `suggest_*`. Those ranges have a digest of their own, `ranges`.
    """

    def __init__(self, root: ast.AST, is_script: bool = True) -> None:
        """The tree is changed in place. Only in a script does `if __name__ == "__main__"` run."""
        pruner = _Pruner(is_script)
        self.root: ast.AST = pruner.visit(root)
        if pruner.searches:
            _drop_what_follows_the_search(self.root, pruner.searches)
            # An objective that is written among the settings, such as a lambda, is still code.
            objectives = _objectives_in([self.root, *pruner.settings])
            pruner.searches[-1].args = objectives
        ranges = pruner.ranges + _drop_unused_literals(self.root, pruner.ranges)
        _drop_unused_literals(self.root, pruner.settings)
        self.digest = _digest_of_nodes([self.root])
        self.ranges = _digest_of_nodes(ranges) if ranges else ""


class _Pruner(ast.NodeTransformer):
    def __init__(self, is_script: bool) -> None:
        self._is_script = is_script
        self._our_names = {"trialwatch": "trialwatch"}  # what each imported name stands for
        self.searches: list[ast.Call] = []
        self.ranges: list[ast.AST] = []  # the arguments that were taken out of suggest_*
        self.settings: list[ast.AST] = []  # and those of search and watch

    def visit_Import(self, node: ast.Import) -> ast.AST:
        self._our_names |= {
            a.asname: a.name for a in node.names if a.asname and a.name == "trialwatch"
        }
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if node.module == "trialwatch":
            self._our_names |= {alias.asname or alias.name: alias.name for alias in node.names}
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return node  # a third of all nodes, and nothing is in it

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if isinstance(node.value, str):
            node.value = without_secrets(node.value)
        return node

    def visit_If(self, node: ast.If) -> Any:
        is_guard = _is_main_guard(node.test) and not self._is_script
        if is_guard or last_name(node.test) == "TYPE_CHECKING":
            node.body = []
            self.generic_visit(node)
            return node.orelse
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        if isinstance(node.targets[0], ast.Subscript) and last_name(node.targets[0]) == "trials":
            return None
        node.value = _unless_incidental(last_name(node.targets[0]), node.value)
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.value = node.value and _unless_incidental(last_name(node.target), node.value)
        return self.generic_visit(node)

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        node.value = _unless_incidental(node.arg or "", node.value)
        return self.generic_visit(node)

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        pairs = zip(node.keys, node.values, strict=True)
        node.values = [_unless_incidental(last_name(key), value) for key, value in pairs]
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        called = self._our_function(node.func)
        if last_name(node.func) in _SUGGESTIONS:
            self.ranges += [*node.args[1:], *(k for k in node.keywords if k.arg != "name")]
            node.args = node.args[:1]
            node.keywords = [keyword for keyword in node.keywords if keyword.arg == "name"]
        elif called == "search":
            self.searches.append(node)
            self.settings += [*node.args, *node.keywords]
            node.args, node.keywords = [], []
        elif called == "watch":
            self.settings += [keyword for keyword in node.keywords if keyword.arg == "space"]
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "space"]
        return self.generic_visit(node)

    def _our_function(self, called: ast.expr) -> str | None:
        if isinstance(called, ast.Name):
            return self._our_names.get(called.id)
        if isinstance(called, ast.Attribute) and isinstance(called.value, ast.Name):
            return called.attr if self._our_names.get(called.value.id) == "trialwatch" else None
        return None


def last_name(node: ast.AST | None) -> str:
    """`c` in `c`, `a.b.c`, `a["c"]` and `"c"`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return name
        case ast.Subscript(slice=key):
            return last_name(key)
    return ""


def _objectives_in(roots: list[ast.AST]) -> list[ast.expr]:
    """The expressions in `objective=…` and `{"objective": …}`."""
    found = []
    for node in (node for root in roots for node in ast.walk(root)):
        if isinstance(node, ast.keyword) and node.arg == "objective":
            found.append(node.value)
        elif isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            found += [value for key, value in pairs if last_name(key) == "objective"]
    return [value for value in found if not isinstance(value, (ast.Constant, ast.Name))]


def _is_main_guard(test: ast.expr) -> bool:
    match test:
        case ast.Compare(left=left, ops=[ast.Eq()], comparators=[right]):
            return {last_name(left), last_name(right)} == {"__name__", "__main__"}
    return False


def _unless_incidental(name: str, value: ast.expr) -> ast.expr:
    if isinstance(value, ast.Constant) and is_incidental(name, value.value):
        return ast.Constant(MASK)
    return value


def _drop_what_follows_the_search(root: ast.AST, searches: list[ast.Call]) -> None:
    """What a script does with the results of its last search trains nothing."""
    for node in ast.walk(root):
        if isinstance(node, (ast.Module, ast.If, ast.FunctionDef)):
            for position, statement in enumerate(node.body):
                if getattr(statement, "value", None) is searches[-1]:
                    del node.body[position + 1 :]


def _drop_unused_literals(root: ast.AST, dropped: list[ast.AST]) -> list[ast.AST]:
    """Remove each `SPACE = {…}` that only the dropped arguments used, and return those values."""
    if not dropped:
        return []
    unused = _names_read(dropped) - _names_read([root])
    values: list[ast.AST] = []
    for node in ast.walk(root):
        block = getattr(node, "body", None)
        for statement in list(block) if isinstance(block, list) else ():
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value) if name in unused:
                    if _is_literal(value):
                        node.body.remove(statement)  # type: ignore[attr-defined]
                        values.append(value)
    return values + _drop_unused_literals(root, values)


def _is_literal(value: ast.expr) -> bool:
    is_dict = isinstance(value, ast.Call) and last_name(value.func) == "dict"
    return is_dict or isinstance(value, (ast.Dict, ast.List, ast.Tuple, ast.Constant))


def _names_read(roots: list[ast.AST]) -> set[str]:
    nodes = (node for root in roots for node in ast.walk(root))
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def _digest_of_nodes(roots: list[ast.AST]) -> str:
    """Empty fields are left out, as each version of Python adds some. `ast.dump` would not do."""
    parts: list[object] = []
    waiting: list[Any] = list(roots)
    for item in waiting:
        if not isinstance(item, ast.AST):
            parts.append(item)
            continue
        parts.append(type(item).__name__)
        for field, value in ast.iter_fields(item):
            if value is not None and value != [] and field not in _UNTELLING_FIELDS:
                children = value if isinstance(value, list) else [value]
                parts += [field, len(children)]
                waiting += children
    return digest_of(repr(parts))
