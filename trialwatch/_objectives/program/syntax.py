"""Small questions about a script's syntax tree."""

import ast
from collections.abc import Iterator, Mapping


def calls_in(trees: Mapping[str, ast.AST]) -> Iterator[tuple[ast.Call, ast.AST]]:
    """Every call in some files, with its file's tree."""
    for tree in trees.values():
        for node in ast.walk(tree):
            if isinstance(node, ast.Call):
                yield node, tree


def called_name(call: ast.Call) -> str:
    """The last part of the dotted name that is called."""
    return getattr(call.func, "attr", None) or str(getattr(call.func, "id", ""))


def is_main_block(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def text_of(node: ast.AST | None) -> str | None:
    """The value of a string literal."""
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def key_path(node: ast.AST | None) -> list[str]:
    """The names in a chain: `config["optim"].lr` gives `["config", "optim", "lr"]`."""
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.Attribute):
        return [*key_path(node.value), node.attr]
    if isinstance(node, ast.Subscript) and (key := text_of(node.slice)):
        return [*key_path(node.value), key]
    return []


def assignments_in(trees: Mapping[str, ast.AST]) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each target of a plain assignment, with the value. Those of a tuple share the whole value."""
    for tree in trees.values():
        for node in ast.walk(tree):
            if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    for each in target.elts if isinstance(target, ast.Tuple) else [target]:
                        yield each, node.value
