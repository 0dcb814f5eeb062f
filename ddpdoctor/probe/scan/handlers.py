"""Rewrite the user's `except` clauses that hide a bad sample, so that the scan hears of it."""

from __future__ import annotations

import ast
import builtins
import re
import sys
from typing import Any

from ..core import frames, rewriting
from . import sample_output

_CAUGHT, _EXPECTED = "__ddpdoctor_caught__", "__ddpdoctor_expected__"
_TRIES_ANOTHER = re.compile(r"self\[|__getitem__|random|randint|randrange|\bcontinue\b")
_CATCHES_ALL = ("", "Exception", "BaseException")
_OF_A_PATH = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


def _listener_for(handler: ast.ExceptHandler, parameters: set[str]) -> str:
    """Empty unless it goes on with another sample, or with a filler."""
    inside = [node for statement in handler.body for node in ast.walk(statement)]
    stored = {n.id for n in inside if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    caught = ast.unparse(handler.type) if handler.type else ""
    if caught == "StopIteration":
        return ""
    if stored & parameters or _TRIES_ANOTHER.search("\n".join(map(ast.unparse, handler.body))):
        return _CAUGHT
    if not any(isinstance(node, (ast.Return, ast.Assign)) for node in inside):
        return ""
    return _CAUGHT if caught in _CATCHES_ALL else _EXPECTED


def _note_if_damage() -> None:
    """Catching KeyError to fill a cache, or a missing label file, hides nothing.

    A decoder raises an OSError that no system call gave, or a RuntimeError of its own.
    """
    error = sys.exc_info()[1]
    if isinstance(error, OSError):
        is_of_content = error.errno is None and not isinstance(error, _OF_A_PATH)
    elif isinstance(error, RuntimeError):
        is_of_content = type(error).__module__ != "builtins"
    else:
        is_of_content = isinstance(error, EOFError)
    if error and is_of_content and any(not f.user for f in frames.frames_of(error)[-1:]):
        sample_output.note_caught()


def _rewrite(tree: ast.Module, path: str) -> ast.Module:
    functions: list[Any] = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    marked: set[int] = set()
    for function in filter(rewriting.is_interpreted, functions):
        parameters = {argument.arg for argument in function.args.args}
        for node in ast.walk(function):
            if not isinstance(node, ast.ExceptHandler) or id(node) in marked:
                continue
            if listener := _listener_for(node, parameters):
                marked.add(id(node))
                call = ast.Expr(ast.Call(ast.Name(listener, ast.Load()), [], []))
                node.body.insert(0, ast.copy_location(call, node))
    return tree


def install() -> None:
    setattr(builtins, _CAUGHT, sample_output.note_caught)
    setattr(builtins, _EXPECTED, _note_if_damage)
    rewriting.install(rewriting.Rewriter(_rewrite, frames.is_user_file))
