"""Patches to a training loop: clearing its gradients, and going back to train mode."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import libcst as cst

from .editing import NoSafePatch, Source, descendants


def _statement_calling(source: Source, line: int, method: str) -> tuple[Any, cst.Attribute]:
    """The statement that is only such a call, and that call's function."""
    for statement in source.at_line(line, cst.SimpleStatementLine):
        part = statement.body[0]
        call = part.value if isinstance(part, cst.Expr) and len(statement.body) == 1 else None
        function = call.func if isinstance(call, cst.Call) else None
        if isinstance(function, cst.Attribute) and function.attr.value == method:
            return statement, function
    raise NoSafePatch(f"the line is not a plain call of {method}()")


def _neighbours(source: Source, statement: Any) -> Sequence[Any]:
    blocks = source.around(statement, cst.IndentedBlock)
    return next(blocks, source.module).body


def _calls_backward(source: Source, statement: Any) -> bool:
    functions = (source.code(call.func) for call in descendants(statement, cst.Call))
    return any(function.endswith(".backward") for function in functions)


def clear_gradients(source: Source, line: int, optimizer: str) -> None:
    step, _ = _statement_calling(source, line, "step")
    if not optimizer:
        raise NoSafePatch("the optimizer has no name at that line")
    source.insert_after(step, lambda: source.statements(f"{optimizer}.zero_grad()"))


def clear_after_step(source: Source, line: int, optimizer: str) -> None:
    step, _ = _statement_calling(source, line, "step")
    body = _neighbours(source, step)
    before = body[: body.index(step)]
    passes = [n for n, statement in enumerate(before) if _calls_backward(source, statement)]
    pattern = rf"(?m)^({re.escape(optimizer)}|\w+)\.zero_grad\("
    early = [
        each
        for each in before[passes[-1] + 1 if passes else 0 :]
        if isinstance(each, cst.SimpleStatementLine) and len(each.body) == 1
        if re.match(pattern, source.code(each.body[0]))
    ]
    if len(early) != 1:
        raise NoSafePatch("no single zero_grad() stands just before the step")
    source.replace(early[0], cst.RemovalSentinel.REMOVE)
    source.insert_after(step, lambda: early)


def switch_back(source: Source, line: int, validates_to: int, trains_at: int) -> None:
    """The lines are of the function that calls `eval()`; 0 where that has none."""
    switch, function = _statement_calling(source, line, "eval")
    if not validates_to:
        raise NoSafePatch("the validation goes on outside the function that calls eval()")
    last = source.at_line(validates_to, cst.BaseStatement)
    outwards = [switch, *source.around(switch, cst.BaseStatement)]
    bodies = (_neighbours(source, statement) for statement in outwards)
    body = next(body for body in bodies if any(statement in last for statement in body))
    rest = list(body[next(n for n, statement in enumerate(body) if statement in last) :])
    training = source.at_line(trains_at, cst.BaseStatement) if trains_at > validates_to else []
    leaves = [each for each in rest if _may_leave(each) or each in training]
    if leaves[:1] == rest[:1]:
        raise NoSafePatch("the validation may return or train in the statement that runs the model")
    end = rest[rest.index(leaves[0]) - 1] if leaves else rest[-1]
    source.insert_after(end, lambda: source.statements(f"{source.code(function.value)}.train()"))


def _may_leave(statement: Any) -> bool:
    return any(True for _ in descendants(statement, cst.Return))
