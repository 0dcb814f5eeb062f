"""Rewrite the user's loops, counters and periodic tests to call `loops` and `jumps`."""

from __future__ import annotations

import ast
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...evidence.base import Frame
from ..core import frames, rewriting
from . import library_loops

HELPERS = "__ddpdoctor__"
_FILLING_METHODS = (
    *("append", "extend", "add", "update", "insert", "setdefault", "put", "add_", "appendleft"),
    *("push", "process", "collect", "accumulate", "add_batch"),
)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COUNTS = re.compile(r"step|epoch|iter|\b(it?|ep?)\b|idx|batch")
_IS_THE_END = re.compile(r"max|total|patience|limit|(^|\.)(num_|n_)?(steps|iters|epochs)\b")
_STOPS_EARLY = re.compile(r"(?<!no_)stop|patience|early|improve|plateau|bad_epochs", re.I)
_ORDERS = {ast.Eq: "eq", ast.GtE: "ge", ast.Gt: "gt", ast.Lt: "lt", ast.LtE: "le"}


@dataclass
class Site:
    id: str
    place: Frame
    text: str = ""
    # For a loop: whether it has an exit of its own, and the variables that build up in it.
    may_break: bool = False
    fills: list[str] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    branches: list[Site] = field(default_factory=list)
    # The test by which it stops early, as when validation no longer improves.
    early_stop: Frame | None = None


SITES: dict[str, Site] = {}


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes inside this one, apart from nested functions and classes."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _SCOPES):
            yield child
            yield from own_nodes(child)


def variable_of(node: ast.AST) -> str:
    """`log["loss"]` is log, and `self.log["loss"]` is self.log."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return ast.unparse(node) if isinstance(node, (ast.Name, ast.Attribute)) else ""


def variables_in(node: ast.AST) -> set[str]:
    return {variable_of(part) for part in ast.walk(node)} - {""}


def _filled_by(loop: ast.AST) -> list[str]:
    found: list[ast.AST] = []
    for node in own_nodes(loop):
        if isinstance(node, ast.AugAssign):
            found.append(node.target)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _FILLING_METHODS:
            found.append(node.func.value)  # type: ignore[attr-defined]
        elif isinstance(node, ast.Assign):
            used = variables_in(node.value)
            found += [
                t for t in node.targets if isinstance(t, ast.Subscript) or variable_of(t) in used
            ]
        elif isinstance(node, ast.If):
            found += [t for n in node.body if isinstance(n, ast.Assign) for t in n.targets]
    return sorted({variable_of(node) for node in found} - {""})


def _is_modulo(node: ast.AST) -> bool:
    is_text = isinstance(getattr(node, "left", None), (ast.Constant, ast.JoinedStr))
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod) and not is_text


def _is_plain(node: ast.AST) -> bool:
    """Whether evaluating it twice does no harm."""
    return not any(
        isinstance(part, (ast.Call, ast.NamedExpr, ast.Await)) for part in ast.walk(node)
    )


def _tests_numbers(node: ast.If) -> bool:
    comparisons = [part for part in ast.walk(node.test) if isinstance(part, ast.Compare)]
    counts = _COUNTS.search(ast.unparse(node.test))
    is_numeric = any(isinstance(c.ops[0], (ast.Gt, ast.GtE, ast.Eq)) for c in comparisons)
    does_work = any(isinstance(part, ast.Call) for line in node.body for part in ast.walk(line))
    return bool(counts) and is_numeric and does_work


def _thresholds(node: ast.If) -> Iterator[ast.Compare]:
    """Tests such as `step >= warmup`. Those that end the job are left out: no jump goes there."""
    for test in (node.test, *getattr(node.test, "values", ())):
        if not isinstance(test, ast.Compare) or len(test.ops) > 1 or _is_modulo(test.left):
            continue
        later = node.orelse if isinstance(test.ops[0], (ast.Lt, ast.LtE)) else node.body
        exits = (ast.Break, ast.Return, ast.Raise)
        leaves = any(isinstance(part, exits) for line in later for part in ast.walk(line))
        leaves |= any("exit(" in ast.unparse(line) for line in later)
        is_end = leaves or _IS_THE_END.search(ast.unparse(test.comparators[0]))
        if type(test.ops[0]) in _ORDERS and _COUNTS.search(ast.unparse(test.left)) and not is_end:
            yield test


def _early_stop(loop: Any) -> ast.expr | None:
    tests = [loop.test] if isinstance(loop, ast.While) else []
    for node in own_nodes(loop):
        if isinstance(node, ast.If) and isinstance(node.body[-1], (ast.Break, ast.Return)):
            tests.append(node.test)
    return next((test for test in tests if _STOPS_EARLY.search(ast.unparse(test))), None)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, path: str) -> None:
        self._path = path
        self._loops: list[Site] = []
        self._thresholds: set[ast.Compare] = set()

    def _site(self, node: Any, kind: str, text: str = "") -> Site:
        place = frames.frame_at(self._path, node.lineno, "")
        where = f"{place.file}:{node.lineno}:{node.col_offset}:{kind}"
        site = Site(f"{zlib.crc32(ascii(where).encode()):08x}", place, text)
        SITES[site.id] = site
        return site

    def _call(self, helper: str, site: Site, like: ast.AST, *arguments: ast.expr) -> Any:
        function = ast.Attribute(ast.Name(HELPERS, ast.Load()), helper, ast.Load())
        return ast.copy_location(ast.Call(function, [ast.Constant(site.id), *arguments], []), like)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if not rewriting.is_interpreted(node) or node.name == "forward":
            return node  # a model's own loops are never shortened
        outer, self._loops = self._loops, []
        self.generic_visit(node)
        self._loops = outer
        return node

    def _loop(self, node: Any, header: ast.expr) -> Site | None:
        inside = list(own_nodes(node))
        site = self._site(node, "loop", ast.unparse(header))
        site.may_break = any(isinstance(n, (ast.Break, ast.Return)) for n in inside)
        site.fills = _filled_by(node)
        if (test := _early_stop(node)) is not None:
            site.early_stop = frames.frame_at(self._path, test.lineno, "")
        site.variables = sorted(variables_in(node.target)) if hasattr(node, "target") else []
        self._loops.append(site)
        self.generic_visit(node)
        self._loops.pop()
        # A generator's loop goes on for as long as its consumer wants.
        return None if any(isinstance(n, (ast.Yield, ast.YieldFrom)) for n in inside) else site

    def visit_For(self, node: ast.For) -> ast.AST:
        site = self._loop(node, node.iter)
        if site is not None:
            node.iter = self._call("loop", site, node.iter, node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        site = self._loop(node, node.test)
        if site is None or node.orelse:
            return node
        site.may_break = True
        leave = ast.copy_location(ast.If(node.test, [ast.Pass()], [ast.Break()]), node.test)
        turn = ast.Name("_ddpdoctor_turn", ast.Store())
        loop = ast.For(turn, self._call("loop", site, node.test), [leave, *node.body], [])
        return ast.copy_location(loop, node)

    def visit_ListComp(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        first = node.generators[0]
        if not first.is_async and any(isinstance(part, ast.Call) for part in ast.walk(node.elt)):
            first.iter = self._call("loop", self._site(node, "loop"), first.iter, first.iter)
        return node  # type: ignore[no-any-return]

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        by_one = isinstance(node.op, ast.Add) and ast.unparse(node.value) == "1"
        if by_one and not isinstance(node.target, ast.Subscript) and _is_plain(node.target):
            text = ast.unparse(node.target)
            current = ast.parse(text, mode="eval").body
            for part in ast.walk(current):
                ast.copy_location(part, node.target)
            node.value = self._call("count", self._site(node, "count", text), node.value, current)
        return node

    def _modulo(self, node: Any, remainder: ast.expr) -> Any:
        site = self._site(node, "modulo", ast.unparse(node.left))
        return self._call("modulo", site, node, node.left, node.right, remainder)

    def visit_Compare(self, node: ast.Compare) -> Any:
        text = ast.unparse(node.left)
        self.generic_visit(node)
        if node in self._thresholds:
            site, order = self._site(node, "threshold", text), _ORDERS[type(node.ops[0])]
            sides = node.left, node.comparators[0]
            return self._call("threshold", site, node, ast.Constant(order), *sides)
        is_equality = len(node.ops) == 1 and isinstance(node.ops[0], (ast.Eq, ast.NotEq))
        if is_equality and _is_modulo(node.left) and _is_plain(node.comparators[0]):
            node.left = self._modulo(node.left, node.comparators[0])
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not) and _is_modulo(node.operand):
            node.operand = self._modulo(node.operand, ast.Constant(0))
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        is_followed = bool(self._loops) and _tests_numbers(node)
        self._thresholds.update(_thresholds(node))
        self.generic_visit(node)
        if _is_modulo(node.test):
            node.test = self._modulo(node.test, ast.Constant(0))
        if is_followed:
            site = self._site(node, "branch")
            self._loops[-1].branches.append(site)
            node.test = self._call("branch", site, node.test, node.test)
        return node


def rewrite(tree: ast.Module, path: str) -> ast.Module:
    rewritten: ast.Module = _Rewriter(path).visit(tree)
    return rewritten


def _is_wanted(path: str) -> bool:
    return frames.is_user_file(path) or library_loops.holds_training_loop(path)


def install() -> None:
    rewriting.install(rewriting.Rewriter(rewrite, _is_wanted))
