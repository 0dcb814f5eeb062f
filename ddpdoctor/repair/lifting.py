"""Lift a lambda, a local function or a local class to the top level, where pickle finds it."""

from __future__ import annotations

from typing import Any

import libcst as cst
from libcst.metadata import Assignment, GlobalScope

from .editing import NoSafePatch, Source, descendants

_NAMES = {"collate_fn": "collate", "worker_init_fn": "init_worker"}


def _is_under_guard(source: Source, node: cst.CSTNode) -> bool:
    top = source.top_level(node)
    return isinstance(top, cst.If) and "__name__" in source.code(top.test)


def _captured(source: Source, node: cst.CSTNode) -> list[str]:
    """What it uses that a spawned worker would not find at the top level."""
    inside = set(descendants(node, cst.CSTNode))
    scopes = {source.scopes.get(part) for part in inside} - {None}
    accesses = [a for scope in scopes if scope for a in scope.accesses if a.node in inside]
    names: dict[str, None] = {}
    for access in sorted(accesses, key=lambda a: (source.line_of(a.node), source.code(a.node))):
        bindings = [r for r in access.referents if isinstance(r, Assignment)]
        outside = [b for b in bindings if b.node not in inside]
        if any(
            not isinstance(b.scope, GlobalScope) or _is_under_guard(source, b.node) for b in outside
        ):
            name = outside[0].name
            everywhere = [b for b in outside[0].scope[name] if isinstance(b, Assignment)]
            is_late = any(source.line_of(b.node) > source.line_of(node) for b in everywhere)
            if is_late or any(
                isinstance(b.node, (cst.Import, cst.ImportFrom, cst.FunctionDef)) for b in outside
            ):
                raise NoSafePatch(f"it uses {name}, which cannot be bound to it as a plain value")
            names[name] = None
    if any(descendants(node, cst.Nonlocal)):
        raise NoSafePatch("it changes a variable of the function around it")
    return list(names)


def _with_leading(parameters: cst.Parameters, names: list[str]) -> cst.Parameters:
    defaults = [p.default for p in (*parameters.params, *parameters.kwonly_params) if p.default]
    used = {name.value for default in defaults for name in descendants(default, cst.Name)}
    if used & set(names) or (names and parameters.posonly_params):
        raise NoSafePatch("its default arguments come from the function around it")
    added = [cst.Param(cst.Name(name)) for name in names]
    return parameters.with_changes(params=[*added, *parameters.params])


def _reference(source: Source, name: str, captured: list[str]) -> str:
    return (
        f"{source.imported('functools')}.partial({name}, {', '.join(captured)})"
        if captured
        else name
    )


def lift_lambda(source: Source, line: int, path: str) -> None:
    found = [node for node in source.at_line(line, cst.Lambda) if source.line_of(node) == line]
    if not found:
        raise NoSafePatch("the lambda is not on the line that its code names")
    for node in (node for node in found if not any(source.around(node, cst.Lambda))):
        if node in source.shared:
            continue
        captured = _captured(source, node)
        parameters = _with_leading(node.params, captured)
        source.shared[node] = name = source.fresh_name(_NAMES.get(path, "transform"))
        is_multiline = "\n" in source.code(node.body) and not node.body.lpar
        is_bracketed = isinstance(node.body, (cst.Call, cst.List, cst.Dict, cst.ListComp))
        body = node.body
        if is_multiline and not is_bracketed:
            body = body.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        block = cst.IndentedBlock([cst.SimpleStatementLine([cst.Return(body)])])
        definition = cst.FunctionDef(cst.Name(name), parameters, block)
        source.define_before(node, lambda definition=definition: definition)
        source.replace(node, cst.parse_expression(_reference(source, name, captured)))


def lift_definition(source: Source, line: int) -> None:
    around: list[Any] = [
        *source.at_line(line, cst.FunctionDef),
        *source.at_line(line, cst.ClassDef),
    ]
    node = next((found for found in around if source.line_of(found) == line), None)
    if node is None or node.decorators or source.top_level(node) is node:
        raise NoSafePatch("it is decorated, or is not defined where its code says")
    if node in source.shared:
        return
    captured, name = _captured(source, node), node.name.value
    scope = source.scopes[node]
    assert scope is not None
    has_namesake = any(
        b.scope is not scope or getattr(b, "node", None) is not node for b in scope.globals[name]
    )
    if captured and isinstance(node, cst.ClassDef):
        raise NoSafePatch(f"the class uses {', '.join(captured)} of the function around it")
    lifted = node
    if isinstance(node, cst.FunctionDef):
        lifted = node.with_changes(params=_with_leading(node.params, captured))
    source.shared[node] = new_name = (
        source.fresh_name(f"{name}_at_top") if captured or has_namesake else name
    )
    source.define_before(node, lambda: lifted.with_changes(name=cst.Name(new_name)))
    if new_name == name:
        source.replace(node, cst.RemovalSentinel.REMOVE)
        return
    (binding,) = source.statements(f"{name} = {_reference(source, new_name, captured)}")
    source.replace(
        node, binding.with_changes(leading_lines=[x for x in node.leading_lines if not x.comment])
    )
