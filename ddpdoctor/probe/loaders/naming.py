"""Find the name by which the user knows a loader."""

from __future__ import annotations

import ast
import re
import sys
from types import FrameType
from typing import Any

from ..core import frames
from ..introspect import source, values

_HOLDS_BATCHES = re.compile(r"load|batches|data|iter|fetch|(?<![a-z])(dls?|it)(?![a-z])", re.I)


def name_of_result(callers: list[FrameType]) -> tuple[str, FrameType | None]:
    """The variable that receives a call's result, following it out through `return`.

    `callers` run from the innermost outwards. Also returns the frame that holds the variable.
    """
    name, holder = "", None
    position: int | None = None  # of the result within a returned tuple
    is_passed_on = False
    for frame in callers:
        if frame.f_code.co_name.startswith("<") and frame.f_code.co_name != "<module>":
            continue  # a comprehension or lambda: its statement is the next frame's
        scope, on_line = source.statement_at(frame.f_code.co_filename, frame.f_lineno)
        statement = _running_statement(scope, frame) or on_line
        is_passed_on |= statement is not None and _is_argument(statement, frame)
        if isinstance(statement, ast.Return):
            position = _position_in(statement.value, frame) if position is None else position
            continue
        if not isinstance(statement, (ast.Assign, ast.AnnAssign)):
            break
        target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
        if isinstance(target, ast.Tuple):
            position = _position_in(statement.value, frame) if position is None else position
            if position is None or position >= len(target.elts):
                break
            target = target.elts[position]
        if is_passed_on and not _HOLDS_BATCHES.search(ast.unparse(target)):
            break  # `loss = evaluate(DataLoader(...))`, unlike `loader = prepare(DataLoader(...))`
        name, holder = ast.unparse(target), frame
        is_returned, position = _how_returned(name, scope)
        if not is_returned:
            break
    return name, holder


def variable_holding(value: Any) -> str:
    """The name of a variable that holds it, in the outermost of the user's running functions."""
    for frame in reversed(frames.running_user_frames()):
        named = dict(frame.f_locals)
        named.update({f"self.{n}": v for n, v in values.attributes(named.get("self")).items()})
        for name, held in named.items():
            if held is value:
                return name
    return ""


def _position_in(value: ast.expr | None, frame: FrameType) -> int | None:
    """Which element of a tuple display the frame is evaluating."""
    if not isinstance(value, ast.Tuple):
        return None
    point = _point(frame) or (frame.f_lineno, sys.maxsize)
    begun = [item for item in value.elts if (item.lineno, item.col_offset) <= point]
    return len(begun) - 1 if begun else None


def _point(frame: FrameType) -> tuple[int, int] | None:
    """The line and column where the running expression begins. Python 3.10 does not keep them."""
    if not hasattr(frame.f_code, "co_positions"):
        return None
    line, _, column, _ = list(frame.f_code.co_positions())[frame.f_lasti // 2]
    return None if line is None or column is None else (line, column)


def _spans(node: Any, point: tuple[int, int]) -> bool:
    return (node.lineno, node.col_offset) <= point < (node.end_lineno, node.end_col_offset)


def _running_statement(scope: ast.AST, frame: FrameType) -> ast.stmt | None:
    """The statement that the frame is running. Its column tells it from others on the line."""
    point = _point(frame)
    statements = (node for node in ast.walk(scope) if isinstance(node, ast.stmt))
    around = [node for node in statements if point and _spans(node, point)]
    return around[-1] if around else None


def _is_argument(statement: ast.stmt, frame: FrameType) -> bool:
    """Whether what the frame is evaluating goes into a further call, other than a container's."""
    point = _point(frame)
    return point is not None and any(
        _spans(argument, point)
        for call in ast.walk(statement)
        if isinstance(call, ast.Call) and ast.unparse(call.func) != "dict"
        for argument in (*call.args, *call.keywords)
    )


def _how_returned(name: str, scope: ast.AST) -> tuple[bool, int | None]:
    for node in () if isinstance(scope, ast.Module) else ast.walk(scope):
        if isinstance(node, ast.Return) and node.value is not None:
            if ast.unparse(node.value) == name:
                return True, None
            names = [ast.unparse(item) for item in getattr(node.value, "elts", [])]
            if name in names:
                return True, names.index(name)
    return False, None
