"""Recognise the errors that a shape-only run's values may have caused."""

from __future__ import annotations

import ast
import contextlib
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ...evidence.base import Cause
from ...evidence.full_size import ShapeOnly
from ..core import attribution, frames
from ..core.process import process
from ..core.progress import progress
from ..introspect import source, values
from ..introspect.value_types import array_type

# No value of a tensor leads to these, though a branch that was taken on one may.
_NOT_ABOUT_VALUES = (AttributeError, ImportError, SyntaxError)
_DESCRIBING = ("shape", "size", "dim", "ndim", "dtype", "device")
_NOT_BY_VALUE = (ast.In, ast.NotIn, ast.Is, ast.IsNot)


def note_skipping() -> None:
    if not progress.has_made_up_values:
        progress.note_made_up_values()
        process.emit(ShapeOnly(process.plan.too_large))


def _suspect(error: BaseException) -> Cause | None:
    is_plain = isinstance(error, _NOT_ABOUT_VALUES) or getattr(error, "simulated", False)
    return "made-up-values" if progress.has_made_up_values and not is_plain else None


def _is_measured(value: Any) -> bool:
    """Whether it is, or holds, the kind of number that a model's output becomes."""
    leaves = (leaf for _, leaf in values.leaves(value))
    return any(values.is_array(leaf) or values.number_type(leaf) is float for leaf in leaves)


def _has_nan(value: Any) -> bool:
    known = array_type(value)
    with contextlib.suppress(Exception), values.unobserved():  # it may be of any type
        return known is not None and known.non_finite(value)[0]
    return False


def _value_of(node: ast.AST, frame: FrameType) -> Any:
    """Of a variable or an attribute. A method stands for its object, as in `scores.std()`."""
    if isinstance(node, ast.Attribute):
        owner = _value_of(node.value, frame)
        return values.attributes(owner).get(node.attr, owner)
    name = getattr(node, "id", "")
    return frame.f_locals.get(name, frame.f_globals.get(name))


def _tested(node: ast.AST, frame: FrameType) -> Iterator[Any]:
    """The values on which a condition depends."""
    is_type_test = isinstance(node, ast.Call) and ast.unparse(node.func) in (
        "isinstance",
        "hasattr",
    )
    is_membership = isinstance(node, ast.Compare) and isinstance(node.ops[0], _NOT_BY_VALUE)
    if is_type_test or is_membership or getattr(node, "attr", "") in _DESCRIBING:
        return
    if (value := _value_of(node, frame)) is not None:
        yield value
    else:
        for child in ast.iter_child_nodes(node):
            yield from _tested(child, frame)


def _demands_values(error: BaseException) -> Cause | None:
    """It was raised by a test of such a number, as `assert accuracy > 0.9` is."""
    if not _suspect(error):
        return None
    if isinstance(error, ArithmeticError):
        return "needs-values"
    steps = [step for step in traceback.walk_tb(error.__traceback__) if not frames.is_own(step[0])]
    for frame, line in steps[-1:]:
        path = frame.f_code.co_filename
        statement = source.statement_at(path, line)[1]
        guards = [source.statement_at(path, at)[1] for at in source.conditions_of(path, line)[-1:]]
        tests = filter(None, (getattr(node, "test", None) for node in (statement, *guards)))
        is_demand = isinstance(statement, (ast.Assert, ast.Raise)) or isinstance(error, SystemExit)
        if is_demand and any(map(_has_nan, list(frame.f_locals.values()))):
            return "needs-values"
        if is_demand and any(_is_measured(v) for test in tests for v in _tested(test, frame)):
            return "needs-values"
    return None


def install() -> None:
    attribution.SUSPICIONS.add(_suspect, _demands_values)
