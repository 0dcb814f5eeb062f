"""Read from a syntax tree how a loop ends, what it fills, and which of its tests to watch."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ..introspect.variables import filled_in, variable_of, variables_in

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_STOPS_EARLY = re.compile(r"(?<!no_)stop|patience|early|improve|plateau|bad_epochs", re.I)
ORDERS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.In: "in",
    ast.GtE: "ge",
    ast.Gt: "gt",
    ast.Lt: "lt",
    ast.LtE: "le",
}


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes inside this one, apart from nested functions and classes."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _SCOPES):
            yield child
            yield from own_nodes(child)


def filled_by(loop: ast.AST) -> list[str]:
    found: list[ast.AST] = []
    for node in own_nodes(loop):
        found += filled_in(node)
        if isinstance(node, ast.If):
            found += [t for n in node.body if isinstance(n, ast.Assign) for t in n.targets]
    return sorted({variable_of(node) for node in found} - {""})


def is_modulo(node: ast.AST) -> bool:
    is_text = isinstance(getattr(node, "left", None), (ast.Constant, ast.JoinedStr))
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod) and not is_text


def is_plain(node: ast.AST) -> bool:
    """Whether evaluating it twice does no harm."""
    return not any(
        isinstance(part, (ast.Call, ast.NamedExpr, ast.Await)) for part in ast.walk(node)
    )


def comparisons(test: ast.expr) -> Iterator[ast.Compare]:
    """Those that may be between a counter and a bound, such as `step >= warmup`."""
    if isinstance(test, (ast.BoolOp, ast.UnaryOp)):
        for part in test.values if isinstance(test, ast.BoolOp) else [test.operand]:
            yield from comparisons(part)
    elif isinstance(test, ast.Compare) and all(type(op) in ORDERS for op in test.ops):
        sides = [test.left, *test.comparators]
        constants = [side.value for side in sides if isinstance(side, ast.Constant)]
        is_numeric = all(type(constant) in (int, float) for constant in constants)
        if is_numeric and not is_modulo(test.left) and all(map(is_plain, sides[1:-1])):
            yield test


def leaves(lines: list[ast.stmt], flags: set[str]) -> bool:
    """Whether they end a loop, a function or the script, or set a flag that does."""
    parts = [part for line in lines for part in ast.walk(line)]
    targets = (target for part in parts if isinstance(part, ast.Assign) for target in part.targets)
    return (
        any(isinstance(part, (ast.Break, ast.Return, ast.Raise)) for part in parts)
        or any(isinstance(p, ast.Call) and ast.unparse(p.func).endswith("exit") for p in parts)
        or not flags.isdisjoint(map(variable_of, targets))
    )


def _stopping_tests(scope: ast.AST, nodes: Iterable[ast.AST]) -> list[ast.expr]:
    tests = [scope.test] if isinstance(scope, ast.While) else []
    for node in nodes:
        if isinstance(node, ast.If) and isinstance(node.body[-1], (ast.Break, ast.Return)):
            tests.append(node.test)
    return tests


def stop_flags(tree: ast.Module) -> set[str]:
    """The variables whose truth alone ends a loop, as in `while not done`."""
    loops = [node for node in ast.walk(tree) if isinstance(node, (ast.While, ast.For))]
    tests = [test for loop in loops for test in _stopping_tests(loop, own_nodes(loop))]
    return {variable_of(getattr(test, "operand", test)) for test in tests} - {""}


def early_stop(loop: Any) -> ast.expr | None:
    """A test that ends the loop by a variable which only some turns change, such as a patience."""
    inside = list(own_nodes(loop))
    branches = [node for node in inside if isinstance(node, ast.If)]
    changes = [line for node in branches for line in (*node.body, *node.orelse)]
    counted = {variable_of(line.target) for line in changes if isinstance(line, ast.AugAssign)}
    assigned = [t for line in changes if isinstance(line, ast.Assign) for t in line.targets]
    set_back = counted & set(map(variable_of, assigned))
    for test in _stopping_tests(loop, inside):
        if variables_in(test) & set_back or _STOPS_EARLY.search(ast.unparse(test)):
            return test
    return None


def bound_of(iterable: ast.expr) -> ast.expr | None:
    """The number or range that limits it, as in `islice(items, n)` and `zip(range(n), items)`."""
    if not isinstance(iterable, ast.Call) or not iterable.args:
        return None
    name, arguments = ast.unparse(iterable.func).rpartition(".")[2], iterable.args
    if name == "islice":
        return arguments[1] if len(arguments) == 2 and is_plain(arguments[1]) else None
    if name == "zip":
        ranges = (
            a for a in arguments if isinstance(a, ast.Call) and ast.unparse(a.func) == "range"
        )
        return next((found for found in ranges if all(map(is_plain, found.args))), None)
    return bound_of(arguments[0])  # as inside `enumerate` or a progress bar


def reads_back(value: ast.expr, target: ast.expr) -> bool:
    """Whether it is the target itself, or `table.get(key, 0)` for `table[key]`."""
    if isinstance(target, ast.Subscript) and isinstance(value, ast.Call):
        getter = f"{ast.unparse(target.value)}.get({ast.unparse(target.slice)}, "
        return ast.unparse(value).startswith(getter) and all(map(is_plain, value.args))
    return ast.unparse(value) == ast.unparse(target)
