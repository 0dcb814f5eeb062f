"""Decide whether a crash may come from a loop that we shortened, as `losses[-100]` would."""

from __future__ import annotations

import ast
import linecache
import re
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from ...evidence.base import Frame
from ..core import attribution, frames, rewriting
from ..core.process import process
from ..core.progress import progress
from ..introspect import source
from ..introspect.variables import variable_of, variables_in
from ..training import checkpoints
from ..training.counters import counters
from .rewriter import Site
from .syntax import own_nodes

_ABOUT_VALUES = (LookupError, ArithmeticError, ValueError, AssertionError, NameError, StopIteration)
_ABOUT_SIZES = re.compile(r"size|shape|empty|dimension|length|NoneType|out of (range|bounds)")
_COUNT = re.compile(r"(?<![\w.])\d+(?![\w]|\.\d)")
_ASSERTS_A_SIZE = re.compile(r"\bassert\b.*\b(len\(|shape|size)")
_EXCHANGES = re.compile(r"gather|broadcast|scatter|extend|append|copy_|update")
_MODULE = re.compile(r"dist|\w+\.distributed")
_QUALITY = re.compile(
    r"(?<![a-z])(loss|acc|accuracy|err|error|score|f1|auc|ppl|perplexity|bleu|m?iou|psnr|r?mse|mae"
    r"|reward|best|converged?)(es|s)?(?![a-z])",
    re.IGNORECASE,
)
_READS_A_FILE = {"open", "read_text", "read_csv", "read_json", "loadtxt", "genfromtxt", "load"}


@dataclass
class _Shortened:
    """The variables and places that shortened loops touched, where a failure may be our doing."""

    filled: set[str] = field(default_factory=set)
    counters: set[str] = field(default_factory=set)
    # The functions that were running them, and the loops' own lines.
    functions: set[str] = field(default_factory=set)
    lines: set[tuple[str, int]] = field(default_factory=set)
    # The count of backward passes when an evaluation was last cut short.
    evaluated_at: int = -1


_shortened = _Shortened()


def note_cut(is_evaluation: bool) -> None:
    progress.note_cut()
    if is_evaluation:
        _shortened.evaluated_at = counters.backwards


def note_shortened(loop: Site, inside: FrameType, is_evaluation: bool) -> None:
    note_cut(is_evaluation)
    _shortened.filled.update(loop.fills)
    _shortened.lines.add((loop.place.file, loop.place.line))
    _shortened.counters.update(loop.variables)
    _shortened.functions.update(
        frame.function for frame in frames.stack(inside) if _is_rewritten(frame)
    )


def _is_rewritten(frame: Frame) -> bool:
    return frame.user or rewriting.was_rewritten(frame.file)


def _depends(node: ast.AST, tainted: set[str], results: set[str]) -> bool:
    calls = [part for part in ast.walk(node) if isinstance(part, ast.Call)]
    called = {variable_of(call.func).rpartition(".")[2] for call in calls}
    return bool(variables_in(node) & tainted or called & results)


def _has_shortened_list(node: ast.AST, file: str) -> bool:
    lists = (part for part in ast.walk(node) if isinstance(part, ast.ListComp))
    return any((file, part.lineno) in _shortened.lines for part in lists)


def _spread(scope: ast.AST, file: str, tainted: set[str], results: set[str]) -> set[str]:
    """Add the variables that are computed from these, or from a list that was cut short."""
    flows: list[tuple[Any, set[str]]] = [
        (node, names) for node in own_nodes(scope) if (names := _receivers(node))
    ]
    for node, names in flows * 2:
        value = node.context_expr if isinstance(node, ast.withitem) else node.value
        if _depends(value, tainted, results) or _has_shortened_list(value, file):
            tainted = tainted | names
    return tainted


def _receivers(node: Any) -> set[str]:
    """What a statement assigns to, or fills as `all_gather(parts, mine)` does."""
    if isinstance(node, ast.Assign):
        return {name for target in node.targets for name in _targets(target)}
    if isinstance(node, ast.withitem):
        return set(_targets(node.optional_vars)) if node.optional_vars else set()
    call = node.value if isinstance(node, ast.Expr) else None
    if not isinstance(call, ast.Call) or not _EXCHANGES.search(ast.unparse(call.func)):
        return set()
    is_method = isinstance(call.func, ast.Attribute) and len(call.args) == 1
    filled = [call.func.value] if is_method else call.args  # type: ignore[attr-defined]
    # In `dist.all_gather(x)`, what looks like the receiver is a module.
    return {name for name in map(variable_of, filled) if name and not _MODULE.fullmatch(name)}


def _targets(target: ast.expr) -> Iterable[str]:
    return filter(None, map(variable_of, getattr(target, "elts", [target])))


def _header(statement: ast.stmt) -> ast.AST:
    parts = (getattr(statement, name, None) for name in ("test", "iter"))
    return next(filter(None, parts), statement)


def _is_about_a_count(error: BaseException, message: str) -> bool:
    """As in "got 48 predictions for 10784 features", or a bare `assert len(a) == len(b)`."""
    if _ABOUT_SIZES.search(message):
        return True
    if not isinstance(error, (ValueError, AssertionError)):
        return False
    raised = frames.frames_of(error)[-1:]
    lines = "".join(linecache.getline(frame.file, frame.line) for frame in raised)
    return len(set(_COUNT.findall(message))) > 1 or bool(_ASSERTS_A_SIZE.search(lines))


def _condition_of(scope: ast.AST, statement: ast.stmt | None) -> ast.expr | None:
    """The test of an `assert`, or of the `if` that the failing statement ends."""
    if isinstance(statement, ast.Assert):
        return statement.test
    guards = (node for node in own_nodes(scope) if isinstance(node, ast.If))
    return next((guard.test for guard in guards if guard.body[-1] is statement), None)


def _demands_quality(error: BaseException) -> bool:
    """As in `assert accuracy > 0.9`, which a few steps of training cannot meet."""
    raised = frames.frames_of(error)[-1:]
    if not raised or not raised[0].user or not counters.backwards:
        return False
    scope, statement = source.statement_at(raised[0].file, raised[0].line)
    is_failed_assert = isinstance(statement, ast.Assert) and isinstance(error, AssertionError)
    is_meant = is_failed_assert or isinstance(statement, ast.Raise) or isinstance(error, SystemExit)
    test = _condition_of(scope, statement) if is_meant else None
    return test is not None and any(
        isinstance(node, ast.Compare)
        and isinstance(node.ops[0], (ast.Lt, ast.LtE, ast.Gt, ast.GtE))
        and bool(_QUALITY.search(ast.unparse(node)))
        for node in ast.walk(test)
    )


def _names_a_checkpoint(message: str) -> bool:
    extensions = "|".join(map(re.escape, (*checkpoints.EXTENSIONS, ".bin", ".tar")))
    return bool(re.search(rf"({extensions})\b|checkpoint", message))


def may_be_artifact(error: BaseException) -> bool:
    message = frames.describe(error).message
    if process.plan.max_batch and _ABOUT_SIZES.search(message):
        return True
    if not progress.cut_short:
        return False
    if _demands_quality(error):
        return True
    if isinstance(error, OSError):
        return isinstance(error, FileNotFoundError) and _names_a_checkpoint(message)
    if not isinstance(error, _ABOUT_VALUES) and not _ABOUT_SIZES.search(message):
        return False
    # A shortened evaluation's results may be anywhere, so any wrong size right after it is suspect.
    if _shortened.evaluated_at == counters.backwards and _is_about_a_count(error, message):
        return True
    is_by_position = isinstance(error, IndexError) or (
        isinstance(error, KeyError) and message.isdigit()
    )
    # A log that a shortened loop wrote has fewer rows.
    readers = _READS_A_FILE if is_by_position and checkpoints.has_read_own_log() else set()
    is_passed_on = False
    for frame, line in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        if rewriting.was_rewritten(code.co_filename):
            scope, statement = source.statement_at(code.co_filename, line)
            tainted = _shortened.filled | (_shortened.counters if is_by_position else set())
            tainted |= set(code.co_varnames[: code.co_argcount]) if is_passed_on else set()
            if statement is not None:
                header, file = _header(statement), frames.frame_at(code.co_filename, line, "").file
                is_passed_on = _depends(
                    header, _spread(scope, file, tainted, _shortened.functions | readers), readers
                )
                is_passed_on |= _has_shortened_list(header, file)
    return is_passed_on


def install() -> None:
    attribution.SUSPICIONS.add(lambda error: "shortening" if may_be_artifact(error) else None)
