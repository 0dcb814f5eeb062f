"""Read the user's source to say where a value was stored, and what is around a line."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from types import FunctionType, ModuleType
from typing import Any

from ...evidence.base import Frame
from ..core import frames
from . import object_graph
from .object_graph import Held

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_SKIPS = (ast.Return, ast.Continue)
_ENDLESS = re.compile(r"True|1|(itertools\.)?(count\(.*\)|repeat\(\w+\))")
_STARTS_ANEW = re.compile(r"\b(iter|__iter__|enumerate|_?reset\w*|_?restart\w*)\(")


@dataclass
class Store:
    """The statement that put a value into an attribute."""

    place: Frame
    owner: str
    attribute: str
    expression: str
    setup: list[str]


def _text(path: str) -> bytes:
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
        return file.read()
    return b""


@functools.cache
def _tree(path: str) -> ast.Module:
    try:
        return ast.parse(_text(path))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def comparisons_in(path: str) -> list[ast.Compare]:
    return [node for node in ast.walk(_tree(path)) if isinstance(node, ast.Compare)]


def file_of(name: str) -> str:
    path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return path if isinstance(path, str) else ""


class _Modules:
    """Each is looked at once. In a forked worker, a look at thousands copies all their pages."""

    def __init__(self) -> None:
        self._count, self._last = 0, ""
        self._of_no_library: list[str] = []

    def of_no_library(self) -> list[str]:
        count = len(sys.modules)
        *new, before = islice(reversed(sys.modules), max(0, count - self._count) + 1)
        if before != self._last or count < self._count:
            new, self._of_no_library = list(sys.modules)[::-1], []
        files = ((name, file_of(name)) for name in reversed(new))
        self._of_no_library += [n for n, file in files if not file or frames.is_user_file(file)]
        self._count, self._last = count, new[0] if new else before
        return self._of_no_library


_modules = _Modules()


def user_modules() -> list[tuple[str, Any]]:
    files = {name: file_of(name) for name in _modules.of_no_library()}
    return [
        (name, sys.modules[name])
        for name, file in files.items()
        if file.endswith(".py") and frames.is_user_file(file)
    ]


def _called(node: ast.AST) -> str:
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""


def _modules_with(word: str) -> Iterator[tuple[str, ast.Module]]:
    """The user's that have this text. Parsing all of a large project's takes seconds."""
    for _, module in user_modules():
        if word.encode() in _text(module.__file__) or not word.isascii():
            yield module.__file__, _tree(module.__file__)


def uses_of_hashes(cls: type, most: int) -> list[Frame]:
    """The user's lines that call `hash` or make a set whose order may matter; the nearest first."""
    own: list[tuple[str, ast.AST]] = list(_class_nodes(cls))
    files = dict.fromkeys([path for path, _ in own] + [m.__file__ for _, m in user_modules()])
    found: dict[tuple[str, int], None] = {}
    for path, scope in chain(own, ((path, _tree(path)) for path in files)):
        found.update(((path, line), None) for line in _hashing_lines(scope))
        if len(found) >= most:
            break
    return [frames.frame_at(path, line, "") for path, line in found][:most]


def _hashing_lines(scope: ast.AST) -> list[int]:
    return [
        node.lineno
        for parent in ast.walk(scope)
        if _called(parent) not in ("sorted", "len") and not isinstance(parent, ast.Compare)
        for node in ast.iter_child_nodes(parent)
        if isinstance(node, (ast.Call, ast.SetComp, ast.Set))
        if not isinstance(node, ast.Call) or _called(node) in ("hash", "set", "frozenset")
    ]


def _class_nodes(cls: type) -> Iterator[tuple[str, ast.ClassDef]]:
    for base in cls.__mro__:
        path = getattr(sys.modules.get(base.__module__), "__file__", None)
        if path and frames.is_user_file(path):
            for node in ast.walk(_tree(path)):
                if isinstance(node, ast.ClassDef) and node.name == base.__name__:
                    yield path, node


def class_place(cls: type, *methods: str) -> Frame | None:
    """The line of the first of these methods that the user's class has, or of the class."""
    found = list(_class_nodes(cls))
    for path, node in found:
        for member in node.body:
            if isinstance(member, _FUNCTIONS) and member.name in methods:
                return frames.frame_at(path, member.lineno, member.name)
    return frames.frame_at(found[0][0], found[0][1].lineno, "") if found else None


def class_digest(cls: type) -> int:
    """A digest of the user's source for this class. Comments and layout do not count."""
    return zlib.crc32(ascii([ast.unparse(node) for _, node in _class_nodes(cls)]).encode())


def _assignments(scope: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in ast.walk(scope):
        if isinstance(node, ast.Assign):
            for target in node.targets:
                if not isinstance(target, ast.Tuple):
                    yield target, node.value
                    continue
                paired = isinstance(node.value, ast.Tuple)
                made = (
                    getattr(node.value, "elts", []) if paired else [node.value] * len(target.elts)
                )
                yield from zip(target.elts, made)
        elif isinstance(node, ast.AnnAssign) and node.value:
            yield node.target, node.value


def stored_at(held: Held) -> Store | None:
    """The nearest attribute on the way to this object whose assignment can be found."""
    for link in held.lineage():
        if link.attribute and link.parent is not None:
            owner: type = type(link.parent.value)
            store = _find_store(owner, link.attribute)
            if store is not None:
                return store if link is held else replace(store, expression="", setup=[])
    return _global_store(list(held.lineage())[-1].path)


def place_of(held: Held) -> Frame | None:
    store = stored_at(held)
    return store.place if store else None


@functools.cache
def _global_store(name: str) -> Store | None:
    for _, module in user_modules() if name not in ("dataset", "collate_fn", "batch") else ():
        for target, _ in _assignments(_tree(module.__file__)):
            if isinstance(target, ast.Name) and target.id == name and name in vars(module):
                return Store(frames.frame_at(module.__file__, target.lineno, ""), "", "", "", [])
    return None


def in_place_change(cls: type) -> Frame | None:
    """The line in a dataset's `__getitem__` that most likely changes a value in place."""
    for path, node in _class_nodes(cls):
        for member in node.body:
            if isinstance(member, _FUNCTIONS) and member.name == "__getitem__":
                lines = [part.lineno for part in ast.walk(member) if _changes_in_place(part)]  # type: ignore[attr-defined]
                return frames.frame_at(path, min(lines, default=member.lineno), member.name)
    return None


def _changes_in_place(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return bool(re.fullmatch(r"[a-z]\w*[a-z]_|pop|append|sort|extend", node.func.attr))
    is_item_store = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
    return is_item_store or isinstance(node, ast.AugAssign)


@functools.cache
def _find_store(owner: type, attribute: str) -> Store | None:
    inside: list[tuple[str, ast.AST]] = list(_class_nodes(owner))
    outside = list(_modules_with(f".{attribute}"))
    candidates = [
        (isinstance(value, ast.Constant), not is_inside, path, scope, target, value)
        for is_inside, scopes in ((True, inside), (False, outside))
        for path, scope in scopes
        for target, value in _assignments(scope)
        if isinstance(target, ast.Attribute)
        and target.attr == attribute
        and (ast.unparse(target.value) == "self") == is_inside
    ]
    if not candidates:
        return None
    # Prefer an assignment that is no constant: `self.file = None` did not store the file.
    _, _, path, scope, target, value = min(candidates, key=lambda c: c[:2])
    name = ast.unparse(target)
    setup = [
        ast.unparse(node)
        for node in ast.walk(_function_around(scope, target.lineno) or scope)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).startswith(name + ".")
    ]
    place = frames.frame_at(path, target.lineno, "")
    return Store(place, owner.__name__, attribute, ast.unparse(value), setup)


def lambda_source(path: str, line: int) -> str:
    found = (n for n in ast.walk(_tree(path)) if isinstance(n, ast.Lambda) and n.lineno == line)
    return next(map(ast.unparse, found), "")


def _innermost(scope: ast.AST, kinds: tuple[type, ...], line: int) -> Any:
    around: list[Any] = [node for node in ast.walk(scope) if isinstance(node, kinds)]
    around = [node for node in around if node.lineno <= line <= node.end_lineno]
    return around[-1] if around else None


def _function_around(scope: ast.AST, line: int) -> Any:
    return _innermost(scope, _FUNCTIONS, line)


def statement_at(path: str, line: int) -> tuple[ast.AST, ast.stmt | None]:
    """The function or module around a line, and its statement."""
    tree = _tree(path)
    return _function_around(tree, line) or tree, _innermost(tree, (ast.stmt,), line)


def is_only_for_import(path: str, line: int) -> bool:
    """Whether the line is in the branch of a main guard that the script itself does not take."""
    return any(_holds(other, line) for _, other in _main_guards(path))


def is_only_for_main(path: str, line: int) -> bool:
    return any(_holds(taken, line) for taken, _ in _main_guards(path))


def _holds(block: list[Any], line: int) -> bool:
    return bool(block) and block[0].lineno <= line <= block[-1].end_lineno


@functools.cache
def _main_guards(path: str) -> list[tuple[list[ast.stmt], list[ast.stmt]]]:
    """Of each, the branch that the script takes and the other."""
    found = []
    for node in _tree(path).body:
        if isinstance(node, ast.If) and isinstance(test := node.test, ast.Compare):
            sides = set(map(ast.unparse, [test.left, *test.comparators]))
            if sides == {"__name__", "'__main__'"}:
                is_negated = isinstance(test.ops[0], ast.NotEq)
                found.append((node.orelse, node.body) if is_negated else (node.body, node.orelse))
    return found


@functools.cache
def conditions_of(path: str, line: int) -> list[int]:
    """The lines of the `if`s that decide whether this one runs, by a branch or an early exit."""
    found, scope = [], statement_at(path, line)[0]
    for parent in ast.walk(scope):
        for block in (getattr(parent, name, None) for name in ("body", "orelse")):
            if (
                isinstance(block, list)
                and block
                and block[0].lineno <= line <= block[-1].end_lineno
            ):
                found += [parent.lineno] if isinstance(parent, ast.If) else []
                earlier = (n for n in block if isinstance(n, ast.If) and (n.end_lineno or 0) < line)
                found += [n.lineno for n in earlier if isinstance(n.body[-1], _SKIPS)]
    return sorted(found)


def tests_deciding(path: str, line: int) -> list[ast.expr]:
    """That of an `assert` on this line, and of the nearest `if` that decides whether it runs."""
    lines = (line, *conditions_of(path, line)[-1:])
    nodes = (node for node in ast.walk(_tree(path)) if isinstance(node, (ast.If, ast.Assert)))
    return [node.test for node in nodes if node.lineno in lines]


def may_stop_running(path: str, line: int) -> bool:
    """Whether the line is in a `try`, is behind a test of size, or names what a loop changes."""
    scope, deciding = statement_at(path, line)[0], conditions_of(path, line)
    attempt = _innermost(scope, (ast.Try,), line)
    is_tried = attempt is not None and attempt.handlers and attempt.body[0].lineno == line
    nodes = list(ast.walk(scope))
    tests = [n.test for n in nodes if isinstance(n, ast.If) and n.lineno in deciding]
    calls = [n.func for n in nodes if isinstance(n, ast.Call) and n.lineno == line]
    parts = [part for expression in (*tests, *calls) for part in ast.walk(expression)]
    named = {ast.unparse(part) for part in parts if isinstance(part, (ast.Name, ast.Attribute))}
    is_changed = any(
        ast.unparse(target) in named
        for node in nodes
        if isinstance(node, ast.Assign) and is_in_loop(path, node.lineno)
        if not any(isinstance(part, ast.Mod) for part in ast.walk(node.value))  # as in accumulation
        for target in node.targets
    )
    is_bounded = any(isinstance(part, (ast.Lt, ast.LtE, ast.Gt, ast.GtE)) for part in parts)
    return bool(is_tried) or is_bounded or is_changed


@functools.cache
def is_in_loop(path: str, line: int) -> bool:
    return _innermost(statement_at(path, line)[0], (ast.For, ast.While), line) is not None


def _leaves(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).endswith(("exit", "quit"))
    return isinstance(node, (ast.Break, ast.Return, ast.Raise))


@functools.cache
def is_plain_loop(path: str, line: int) -> bool:
    """Whether the line begins a `for` that has no way out but the end of what it runs over."""
    loop = statement_at(path, line)[1]
    if not isinstance(loop, ast.For):
        return False
    is_bounded = any(name in ast.unparse(loop.iter) for name in ("zip(", "islice("))
    return not is_bounded and not any(map(_leaves, ast.walk(loop)))


def _endless_loops(scope: ast.AST) -> Iterator[ast.While | ast.For]:
    """The outer ones first."""
    for loop in ast.walk(scope):
        if isinstance(loop, (ast.While, ast.For)):
            header = loop.test if isinstance(loop, ast.While) else loop.iter
            if _ENDLESS.fullmatch(ast.unparse(header)):
                yield loop


def is_in_endless_loop(path: str, line: int) -> bool:
    return any(_holds([loop], line) for loop in _endless_loops(statement_at(path, line)[0]))


def loop_without_exit(path: str, line: int) -> ast.stmt | None:
    """That of the function which begins on this line, if nothing but an error ends it."""
    scope = statement_at(path, line)[0]
    loop = next(_endless_loops(scope), None) if isinstance(scope, _FUNCTIONS) else None
    if loop is None or any(isinstance(node, (ast.Break, ast.Return)) for node in ast.walk(loop)):
        return None
    attempt = _innermost(scope, (ast.Try,), loop.lineno)
    return None if attempt is not None and attempt.handlers else loop


@functools.cache
def starts_anew_at_the_end(path: str, line: int) -> bool:
    """Whether the line is a `next(...)` whose StopIteration is answered with a new iterator."""
    attempt = _innermost(_tree(path), (ast.Try,), line)
    return (
        attempt is not None
        and line <= attempt.body[-1].end_lineno
        and "next" in ast.unparse(statement_at(path, line)[1] or attempt)
        and any(_STARTS_ANEW.search(ast.unparse(handler)) for handler in attempt.handlers)
    )


@functools.cache
def is_in_try(path: str, line: int) -> bool:
    attempts = (n for n in ast.walk(statement_at(path, line)[0]) if isinstance(n, ast.Try))
    return any(attempt.handlers and _holds(attempt.body, line) for attempt in attempts)


@functools.cache
def demands_next(path: str, line: int) -> bool:
    """Whether the line calls `next` with no default."""
    statement = statement_at(path, line)[1]
    nodes = ast.walk(statement) if statement and not hasattr(statement, "body") else ()
    return any(_called(node) == "next" and len(getattr(node, "args", ())) == 1 for node in nodes)


def changed_at(held: Held) -> Frame | None:
    """Where this attribute or key is assigned outside `__init__`; or else where it was made."""
    made, step = stored_at(held), held.path.removeprefix(held.parent.path if held.parent else "")
    for _, module in user_modules():
        for target, _ in _assignments(_tree(module.__file__)):
            if ast.unparse(target).endswith(step):
                function = _function_around(_tree(module.__file__), target.lineno)
                if getattr(function, "name", "") != "__init__":
                    return frames.frame_at(module.__file__, target.lineno, "")
    return made.place if made else None


def user_nodes() -> Iterator[tuple[str, ast.AST]]:
    for _, module in user_modules():
        yield from ((module.__file__, node) for node in ast.walk(_tree(module.__file__)))


def reachable(roots: dict[str, Any]) -> Iterator[Held]:
    """All that loading can reach: what the roots hold, then the user's globals and classes'."""

    yield from object_graph.walk(roots)
    shared = {}
    for _, module in user_modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, type) and value.__module__ == module.__name__:
                shared.update({f"{name}.{k}": v for k, v in vars(value).items() if k[:2] != "__"})
            elif not name.startswith("__") and not isinstance(value, (ModuleType, FunctionType)):
                shared[name] = value
    yield from object_graph.walk(shared)
