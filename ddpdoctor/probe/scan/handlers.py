"""Rewrite the user's `except` clauses that hide a bad sample, so that the scan hears of it."""

from __future__ import annotations

import ast
import builtins
import re
from typing import Any

from ..core import frames, rewriting
from . import sample_output

_CAUGHT = "__ddpdoctor_caught__"
_TRIES_ANOTHER = re.compile(r"self\[|__getitem__|random|randint|randrange|\bcontinue\b")
_CATCHES_ALL = ("", "Exception", "BaseException")


def _hides_a_sample(handler: ast.ExceptHandler, parameters: set[str]) -> bool:
    """Catching KeyError to fill a cache, or a missing label file, hides nothing."""
    inside = [node for statement in handler.body for node in ast.walk(statement)]
    stored = {n.id for n in inside if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    caught = ast.unparse(handler.type) if handler.type else ""
    if caught == "StopIteration":
        return False
    text = "\n".join(map(ast.unparse, handler.body))
    gives_a_filler = caught in _CATCHES_ALL and any(
        isinstance(n, (ast.Return, ast.Assign)) for n in inside
    )
    return bool(stored & parameters or _TRIES_ANOTHER.search(text)) or gives_a_filler


def _rewrite(tree: ast.Module, path: str) -> ast.Module:
    functions: list[Any] = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    marked: set[int] = set()
    for function in filter(rewriting.is_interpreted, functions):
        parameters = {argument.arg for argument in function.args.args}
        for node in ast.walk(function):
            is_new = isinstance(node, ast.ExceptHandler) and id(node) not in marked
            if is_new and isinstance(node, ast.ExceptHandler) and _hides_a_sample(node, parameters):
                marked.add(id(node))
                call = ast.Expr(ast.Call(ast.Name(_CAUGHT, ast.Load()), [], []))
                node.body.insert(0, ast.copy_location(call, node))
    return tree


def install() -> None:
    setattr(builtins, _CAUGHT, sample_output.note_caught)
    rewriting.install(rewriting.Rewriter(_rewrite, frames.is_user_file))
