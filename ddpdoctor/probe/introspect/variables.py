"""Find the lines of the user's source that fill or trim a variable or attribute, by its name."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ...evidence.base import Frame
from ..core import frames
from . import source

FILLING_METHODS = (
    *("append", "extend", "add", "update", "insert", "setdefault", "put", "add_", "appendleft"),
    *("push", "process", "collect", "accumulate", "add_batch"),
)


def _name_of(node: ast.AST | None) -> str | None:
    while isinstance(node, ast.Subscript):
        node = node.value
    return getattr(node, "attr", getattr(node, "id", None))


def _called_on(node: ast.AST, methods: tuple[str, ...]) -> ast.AST | None:
    function = node.func if isinstance(node, ast.Call) else None
    is_one = isinstance(function, ast.Attribute) and function.attr in methods
    return getattr(function, "value", None) if is_one else None


def _filled_by(node: ast.AST) -> ast.AST | None:
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Assign):
        target = node.targets[0]
        is_reused = ast.unparse(target) in map(ast.unparse, ast.walk(node.value))
        return target if is_reused or isinstance(target, ast.Subscript) else None
    return _called_on(node, FILLING_METHODS)


def _place(path: str, node: ast.AST) -> Frame:
    return frames.frame_at(path, getattr(node, "lineno", 0), "")


def filled_at(name: str, loop: Frame | None) -> Frame | None:
    """A line that adds to it; in this loop, if there is one."""
    lines = [_place(*pair) for pair in source.user_nodes() if _name_of(_filled_by(pair[1])) == name]
    later = [at for at in lines if loop and at.file == loop.file and at.line >= loop.line]
    return min(later or lines, key=lambda at: at.line, default=None)


def changed_at(name: str) -> Iterator[Frame]:
    """Each line that assigns or adds to it."""
    for path, node in source.user_nodes():
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
        if _name_of(node if is_stored else _called_on(node, FILLING_METHODS)) == name:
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
