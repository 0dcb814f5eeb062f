"""How much of a model this machine runs with real values, and what follows where it runs none."""

from __future__ import annotations

import ast
import contextlib
import os
import threading
import traceback
from collections.abc import Callable
from typing import Any

from ...evidence.base import Cause
from ...evidence.full_size import ShapeOnly, TooLarge
from ..core import attribution, frames
from ..core.process import process
from ..core.progress import progress
from ..core.registry import Event
from ..introspect import source, values

# This process has become shape-only while it runs.
TURNED: Event[Callable[[], None]] = Event()
# Of one thread's time in heavy kernels, for one forward and backward pass.
SLOW_SECONDS = 2.0
# One core initialises and steps this much in a second or two.
_WEIGHTS_PER_CPU = 256 << 20
# No value of a tensor leads to these, though a branch that was taken on one may.
_NOT_ABOUT_VALUES = (AttributeError, ImportError, SyntaxError)


def most_weights() -> int:
    """Gradients, Adam's moments and their temporaries take five times as much again."""
    plan = process.plan
    return min(plan.free_memory // 8, plan.cpus * _WEIGHTS_PER_CPU) // process.ranks_sharing


def most_working_memory() -> int:
    return 2 * most_weights()


def most_to_load() -> int:
    """More than for weights, as the file may hold a dataset."""
    return process.plan.free_memory // 2 // process.ranks_sharing


def give_up(why: str) -> None:
    """A lone process goes on shape-only. Ranks must turn together, so the runner restarts them."""
    if process.is_examining():
        return
    is_alone = process.ranks_sharing == 1 and not process.has_group() and not process.is_a_child()
    is_alone &= not process.plan.side_run and "LOCAL_RANK" not in dict(os.environ)
    process.emit(TooLarge(why, goes_on=is_alone))
    if not is_alone:
        threading.Event().wait()
    process.plan.shape_only, process.plan.too_large = True, why
    # For the ranks that it may yet start.
    with contextlib.suppress(FileExistsError):
        os.symlink(why, process.folder.too_large)
    TURNED.emit()


def note_skipping() -> None:
    if not progress.has_made_up_values:
        progress.has_made_up_values = True
        process.emit(ShapeOnly(process.plan.too_large))


def _suspect(error: BaseException) -> Cause | None:
    is_plain = isinstance(error, _NOT_ABOUT_VALUES) or getattr(error, "simulated", False)
    return "made-up-values" if progress.has_made_up_values and not is_plain else None


def _is_measured(value: Any) -> bool:
    """Whether it is, or holds, the kind of number that a model's output becomes."""
    leaves = (leaf for _, leaf in values.leaves(value))
    return any(values.is_array(leaf) or values.number_type(leaf) is float for leaf in leaves)


def _tested_names(node: ast.AST) -> set[str]:
    """Of a tensor that is only asked for its shape, type or length, the values play no part."""
    if isinstance(node, ast.Attribute) and node.attr in ("shape", "size", "dim", "ndim", "dtype"):
        return set()
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("isinstance", "hasattr"):
        return set()
    inner = (_tested_names(child) for child in ast.iter_child_nodes(node))
    return {node.id} if isinstance(node, ast.Name) else set().union(*inner)


def _demands_values(error: BaseException) -> Cause | None:
    """It was raised by a test of such a number, as `assert accuracy > 0.9` is."""
    if not _suspect(error):
        return None
    if isinstance(error, ArithmeticError):
        return "needs-values"
    steps = [s for s in traceback.walk_tb(error.__traceback__) if not frames.is_own(s[0])]
    for frame, line in steps[-1:]:
        path = frame.f_code.co_filename
        statement = source.statement_at(path, line)[1]
        is_demand = isinstance(statement, (ast.Assert, ast.Raise)) or isinstance(error, SystemExit)
        tests = [source.statement_at(path, at)[1] for at in source.conditions_of(path, line)[-1:]]
        tested = [getattr(node, "test", None) for node in (statement, *tests)]
        names = {name for test in tested if test for name in _tested_names(test)}
        if is_demand and any(_is_measured(frame.f_locals.get(name)) for name in names):
            return "needs-values"
    return None


def install() -> None:
    attribution.SUSPICIONS.add(_suspect, _demands_values)
    if os.path.islink(process.folder.too_large):
        process.plan.shape_only = True
        process.plan.too_large = os.readlink(process.folder.too_large)
