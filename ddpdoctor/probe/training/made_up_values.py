"""Recognise the errors that a shape-only run's values may have caused."""

from __future__ import annotations

import ast
import contextlib
import traceback
from types import FrameType
from typing import Any

from ...evidence.base import Cause
from ...evidence.full_size import ShapeOnly
from ..core import attribution, frames
from ..core.process import process
from ..core.progress import progress
from ..introspect import source, values, variables
from ..introspect.value_types import array_type

# No value of a tensor leads to these, though a branch that was taken on one may.
_NOT_ABOUT_VALUES = (AttributeError, ImportError, SyntaxError)
_DESCRIBING = ("shape", "size", "dim", "ndim", "dtype", "device")
_TYPE_TESTS, _CONTAINERS = ("isinstance", "hasattr"), (list, dict, set, tuple, str)
_UNKNOWN = object()
_NOT_BY_VALUE = (ast.In, ast.NotIn, ast.Is, ast.IsNot)


def note_skipping() -> None:
    if not progress.has_made_up_values:
        progress.note_made_up_values()
        process.emit(ShapeOnly(process.plan.too_large))


def _suspect(error: BaseException) -> Cause | None:
    is_of_none = isinstance(error, AttributeError) and getattr(error, "obj", ...) is None
    is_plain = isinstance(error, _NOT_ABOUT_VALUES) and not is_of_none
    is_plain |= bool(getattr(error, "simulated", False))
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
    return frame.f_locals.get(name, frame.f_globals.get(name, _UNKNOWN))


def _is_setting(node: ast.AST, frame: FrameType) -> bool:
    if isinstance(node, ast.Attribute):
        return type(_value_of(node.value, frame)).__module__ == "argparse"
    return frames.is_user_file(frame.f_code.co_filename) and variables.is_constant(
        ast.unparse(node)
    )


def _depends_on_results(test: ast.AST, frame: FrameType) -> bool:
    is_type_test = isinstance(test, ast.Call) and ast.unparse(test.func) in _TYPE_TESTS
    is_membership = isinstance(test, ast.Compare) and isinstance(test.ops[0], _NOT_BY_VALUE)
    if is_type_test or is_membership or getattr(test, "attr", "") in _DESCRIBING:
        return False
    if (value := _value_of(test, frame)) is not _UNKNOWN:
        return _is_measured(value) and not _is_setting(test, frame)
    return any(_depends_on_results(child, frame) for child in ast.iter_child_nodes(test))


def _is_guarded_by_results(path: str, line: int, frame: FrameType) -> bool:
    return any(_depends_on_results(test, frame) for test in source.tests_deciding(path, line))


def _is_demand(error: BaseException, frame: FrameType, line: int) -> bool:
    """It was raised by a test of the results, as by `assert accuracy > 0.9`."""
    path = frame.f_code.co_filename
    is_raised = isinstance(source.statement_at(path, line)[1], (ast.Assert, ast.Raise))
    return (is_raised or isinstance(error, SystemExit)) and (
        any(map(_has_nan, list(frame.f_locals.values())))
        or _is_guarded_by_results(path, line, frame)
    )


def _lacks_results(frame: FrameType, line: int) -> bool:
    """The line uses something that stays empty until a result is good enough."""
    statement = source.statement_at(frame.f_code.co_filename, line)[1]
    for node in ast.walk(statement) if statement and not hasattr(statement, "body") else ():
        is_masked = isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Compare)
        if is_masked and _depends_on_results(node, frame):
            return True
        if not isinstance(node, (ast.Name, ast.Attribute)) or isinstance(node.ctx, ast.Store):
            continue
        name, value = ast.unparse(node).rpartition(".")[2], _value_of(node, frame)
        if values.is_array(value) and 0 in value.shape:
            return True
        is_empty = value is None or value is _UNKNOWN or (type(value) in _CONTAINERS and not value)
        changes = variables.changed_at(name) if is_empty else ()
        if any(_is_guarded_by_results(at.file, at.line, frame) for at in changes):
            return True
    return False


def _needs_values(error: BaseException) -> Cause | None:
    if not _suspect(error):
        return None
    steps = [step for step in traceback.walk_tb(error.__traceback__) if not frames.is_own(step[0])]
    users = [step for step in steps if frames.is_user_file(step[0].f_code.co_filename)]
    is_needed = (
        isinstance(error, ArithmeticError)
        or any(_is_demand(error, *step) for step in steps[-1:])
        or any(_lacks_results(*step) for step in users)
    )
    return "needs-values" if is_needed else None


def install() -> None:
    attribution.SUSPICIONS.add(_suspect, _needs_values)
