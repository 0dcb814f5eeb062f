"""Find the variables and attributes that a line uses, and the lines that fill or trim one."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ...evidence.base import Frame
from ..core import frames
from . import source

_FILLING_METHODS = (
    *("append", "extend", "add", "update", "insert", "setdefault", "put", "add_", "appendleft"),
    *("push", "process", "collect", "accumulate", "add_batch"),
)


def variable_of(node: ast.AST) -> str:
    """`log["loss"]` is log, and `self.log["loss"]` is self.log."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return ast.unparse(node) if isinstance(node, (ast.Name, ast.Attribute)) else ""


def variables_in(node: ast.AST) -> set[str]:
    return {variable_of(part) for part in ast.walk(node)} - {""}


def _name_of(node: ast.AST | None) -> str:
    return variable_of(node).rpartition(".")[2] if node else ""


def _called_on(node: ast.AST, methods: tuple[str, ...]) -> ast.AST | None:
    function = node.func if isinstance(node, ast.Call) else None
    is_one = isinstance(function, ast.Attribute) and function.attr in methods
    return getattr(function, "value", None) if is_one else None


def filled_in(node: ast.AST) -> list[ast.AST]:
    """What this statement or call adds to."""
    if isinstance(node, ast.AugAssign):
        return [node.target]
    if isinstance(node, ast.Assign):
        used = variables_in(node.value)
        return [t for t in node.targets if isinstance(t, ast.Subscript) or variable_of(t) in used]
    return list(filter(None, [_called_on(node, _FILLING_METHODS)]))


def _place(path: str, node: ast.AST) -> Frame:
    return frames.frame_at(path, getattr(node, "lineno", 0), "")


def filled_at(name: str, loop: Frame | None) -> Frame | None:
    """A line that adds to it; in this loop, if there is one."""
    nodes = source.user_nodes()
    lines = [_place(path, node) for path, node in nodes if name in map(_name_of, filled_in(node))]
    later = [at for at in lines if loop and at.file == loop.file and at.line >= loop.line]
    return min(later or lines, key=lambda at: at.line, default=None)


def changed_at(name: str) -> Iterator[Frame]:
    """Each line that assigns or adds to it."""
    for path, node in source.user_nodes():
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
        if _name_of(node if is_stored else _called_on(node, _FILLING_METHODS)) == name:
            yield _place(path, node)


def is_constant(name: str) -> bool:
    """Whether the source assigns only literals to it."""
    statements = [source.statement_at(at.file, at.line)[1] for at in changed_at(name)]
    assigned = [getattr(s, "value", None) if isinstance(s, ast.Assign) else s for s in statements]
    return bool(assigned) and all(isinstance(value, ast.Constant) for value in assigned)


def _trimmed_by(node: ast.AST) -> ast.AST | None:
    if isinstance(node, ast.Delete) and isinstance(node.targets[0], ast.Subscript):
        return node.targets[0]
    if isinstance(node, ast.Assign) and isinstance(getattr(node.value, "slice", None), ast.Slice):
        return node.targets[0]
    return _called_on(node, ("pop", "popleft", "popitem"))


def is_trimmed(name: str) -> bool:
    return any(_name_of(_trimmed_by(node)) == name for _, node in source.user_nodes())
