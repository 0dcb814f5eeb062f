"""Rewrite the user's loops, counters and tests to call `loops`, `counting` and `watching`."""

from __future__ import annotations

import ast
import copy
import zlib
from dataclasses import dataclass, field
from typing import Any, Literal

from ...evidence.base import Frame
from ..core import frames, rewriting
from ..introspect.variables import variable_of, variables_in
from . import library_loops, syntax

HELPERS = "__ddpdoctor__"
# True while a loop that has done some work runs. At other times, counters and tests cost nothing.
WATCHING = "__ddpdoctor_watching__"
_NO_INTEGERS = (ast.List, ast.ListComp, ast.Tuple, ast.JoinedStr)

# A "branch" is jumped to. The others end a loop, a "last branch" with some work of its own.
Role = Literal["branch", "last branch", "end"]


@dataclass
class Site:
    id: str
    place: Frame
    text: str = ""
    # For a comparison: its right side, what its turning leads to, and whether that alone does.
    right: str = ""
    role: Role = "branch"
    is_decisive: bool = True
    # For a counter: the line in its function that last gave it a constant.
    starts_at: int = 0
    # For a loop: whether it has an exit of its own, and the variables that build up in it.
    may_break: bool = False
    fills: list[str] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    # The test by which it stops early, as when validation no longer improves.
    early_stop: Frame | None = None


SITES: dict[str, Site] = {}


def _if_watching(call: ast.expr, plain: ast.expr) -> ast.expr:
    return ast.copy_location(ast.IfExp(ast.Name(WATCHING, ast.Load()), call, plain), plain)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, path: str, flags: set[str]) -> None:
        self._path, self._flags = path, flags
        self._watched: dict[ast.Compare, tuple[Role, bool]] = {}
        # Of the function at hand.
        self._starts: dict[str, int] = {}
        self._loop_depth = 0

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
        outer = self._starts, self._loop_depth
        self._starts, self._loop_depth = {}, 0
        self.generic_visit(node)
        self._starts, self._loop_depth = outer
        return node

    def _loop(self, node: Any, header: ast.expr) -> Site | None:
        inside = list(syntax.own_nodes(node))
        site = self._site(node, "loop", ast.unparse(header))
        site.may_break = any(isinstance(n, (ast.Break, ast.Return)) for n in inside)
        site.fills = syntax.filled_by(node)
        if (test := syntax.early_stop(node)) is not None:
            site.early_stop = frames.frame_at(self._path, test.lineno, "")
        site.variables = sorted(variables_in(node.target)) if hasattr(node, "target") else []
        self._loop_depth += 1
        self.generic_visit(node)
        self._loop_depth -= 1
        # A generator's loop goes on for as long as its consumer wants.
        return None if any(isinstance(n, (ast.Yield, ast.YieldFrom)) for n in inside) else site

    def visit_For(self, node: ast.For) -> ast.AST:
        bound = copy.deepcopy(syntax.bound_of(node.iter))
        site = self._loop(node, node.iter)
        if site is not None:
            node.iter = self._call("loop", site, node.iter, node.iter, *filter(None, [bound]))
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        is_either = isinstance(getattr(node.test, "op", None), ast.Or)
        self._watch(node.test, "end", is_decisive=not is_either)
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

    def _count(self, target: ast.expr, now: ast.expr, operation: Any, amount: ast.expr) -> ast.expr:
        """What to add to a variable, an attribute or an entry in the place of `amount`."""
        keys = [part.slice for part in ast.walk(target) if isinstance(part, ast.Subscript)]
        is_simple = syntax.is_plain(target) and all(
            isinstance(k, (ast.Constant, ast.Name)) for k in keys
        )
        is_other = isinstance(amount, ast.Constant) and type(amount.value) is not int
        if not is_simple or is_other or isinstance(amount, _NO_INTEGERS):
            return amount
        if not isinstance(operation, (ast.Add, ast.Sub)):
            return amount
        site = self._site(target, "count", ast.unparse(target))
        site.starts_at = self._starts.get(site.text, 0)
        sign = ast.Constant(1 if isinstance(operation, ast.Add) else -1)
        return _if_watching(self._call("count", site, amount, now, amount, sign), amount)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        now = copy.deepcopy(node.target)
        now.ctx = ast.Load()
        node.value = self._count(node.target, now, node.op, node.value)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        is_flag = variable_of(node.targets[0]) in self._flags
        self._watch(node.value, "end" if is_flag else "branch")
        self.generic_visit(node)
        target, value = node.targets[0], node.value
        if isinstance(value, ast.BinOp) and syntax.reads_back(value.left, target):
            value.right = self._count(target, value.left, value.op, value.right)
        for each in node.targets:
            for name, start in zip(getattr(each, "elts", [each]), getattr(value, "elts", [value])):
                if isinstance(start, ast.Constant):
                    self._starts[ast.unparse(name)] = node.lineno
        return node

    def _modulo(self, node: Any, remainder: ast.expr) -> Any:
        site = self._site(node, "modulo", ast.unparse(node.left))
        return self._call("modulo", site, node, node.left, node.right, remainder)

    def _watch(self, test: ast.expr, role: Role, is_decisive: bool = True) -> None:
        for comparison in syntax.comparisons(test):
            self._watched[comparison] = role, is_decisive

    def _threshold(self, node: ast.Compare, number: int, texts: list[str]) -> Any:
        """One link of a comparison, which may be a chain."""
        site = self._site(node, f"threshold {number}", texts[number])
        site.right, (site.role, site.is_decisive) = texts[number + 1], self._watched[node]
        sides = [node.left, *node.comparators][number : number + 2]
        order = ast.Constant(syntax.ORDERS[type(node.ops[number])])
        return self._call("threshold", site, node, order, *sides)

    def visit_Compare(self, node: ast.Compare) -> Any:
        texts = [ast.unparse(side) for side in (node.left, *node.comparators)]
        self.generic_visit(node)
        if node in self._watched:
            links = [self._threshold(node, n, texts) for n in range(len(node.ops))]
            return _if_watching(ast.BoolOp(ast.And(), links) if links[1:] else links[0], node)
        is_equality = len(node.ops) == 1 and isinstance(node.ops[0], (ast.Eq, ast.NotEq))
        if is_equality and syntax.is_modulo(node.left) and syntax.is_plain(node.comparators[0]):
            node.left = self._modulo(node.left, node.comparators[0])
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not) and syntax.is_modulo(node.operand):
            node.operand = self._modulo(node.operand, ast.Constant(0))
        return node

    def _role_of(self, node: ast.If, test: ast.Compare) -> Role | None:
        # The branch that a rising counter comes to. Its bound may stand on either side.
        is_below = isinstance(test.ops[0], (ast.Lt, ast.LtE)) != isinstance(test.left, ast.Constant)
        later = node.orelse if is_below else node.body
        if self._loop_depth and syntax.leaves(node.body, self._flags):
            later = node.body
        if not syntax.leaves(later, self._flags):
            return "branch"
        does_more = any(isinstance(part, ast.Call) for line in later for part in ast.walk(line))
        if isinstance(later[0], ast.Raise) or not does_more:
            return "end" if self._loop_depth else None
        is_helpers_answer = not self._loop_depth and isinstance(later[-1], ast.Return)
        return "branch" if is_helpers_answer else "last branch"

    def visit_If(self, node: ast.If) -> ast.AST:
        is_both = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And)
        for test in syntax.comparisons(node.test):
            if role := self._role_of(node, test):
                self._watch(test, role, not is_both or test is node.test.values[-1])  # type: ignore[attr-defined]
        self.generic_visit(node)
        if syntax.is_modulo(node.test):
            node.test = self._modulo(node.test, ast.Constant(0))
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self._watch(node.test, "branch")
        return self.generic_visit(node)

    def visit_Return(self, node: ast.Return) -> ast.AST:
        if node.value is not None:
            self._watch(node.value, "branch")
        return self.generic_visit(node)


def rewrite(tree: ast.Module, path: str) -> ast.Module:
    rewritten: ast.Module = _Rewriter(path, syntax.stop_flags(tree)).visit(tree)
    return rewritten


def _is_wanted(path: str) -> bool:
    return frames.is_user_file(path) or library_loops.holds_training_loop(path)


def install() -> None:
    rewriting.install(rewriting.Rewriter(rewrite, _is_wanted))
