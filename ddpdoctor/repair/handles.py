"""Turn a handle that `__init__` opens into a property that opens it in each process."""

from __future__ import annotations

import re
from typing import Any

import libcst as cst
from libcst.metadata import Assignment, FunctionScope

from .editing import NoSafePatch, Source, descendants

_FOR_WRITING = re.compile(r"""["'](w|a|x|r\+)[bt+]*["']|write\s*=\s*True""")


class _Renamer(cst.CSTTransformer):
    def __init__(self, replacements: dict[cst.CSTNode, str]) -> None:
        self._replacements = replacements

    def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> Any:
        text = self._replacements.get(original_node)
        return cst.parse_expression(text) if text else updated_node


def _find(source: Source, line: int) -> tuple[Any, cst.Assign, cst.FunctionDef, cst.ClassDef]:
    statement = next(iter(source.at_line(line, cst.SimpleStatementLine)), None)
    assignment = statement.body[0] if statement and len(statement.body) == 1 else None
    if not isinstance(assignment, cst.Assign) or not isinstance(
        assignment.value, (cst.Call, cst.Subscript)
    ):
        raise NoSafePatch("the handle is not opened on the line that stores it")
    function = next(source.around(assignment, cst.FunctionDef), None)
    owner = next(source.around(assignment, cst.ClassDef), None)
    is_plain = len(assignment.targets) == 1 and re.fullmatch(
        r"self\.\w+", source.code(assignment.targets[0].target)
    )
    if not (
        function
        and owner
        and is_plain
        and function.name.value == "__init__"
        and statement in function.body.body
    ):
        raise NoSafePatch("the handle is not stored by a plain statement of __init__")
    return statement, assignment, function, owner


def _set_up_lines(
    source: Source, function: cst.FunctionDef, statement: Any, target: str
) -> list[Any]:
    """Those that configure the handle, as `self.lib.cos.restype = ...` does."""
    later = function.body.body[function.body.body.index(statement) + 1 :]
    lines = [line for line in later if isinstance(line, cst.SimpleStatementLine)]
    return [line for line in lines if source.code(line.body[0]).startswith(f"{target}.")]


def _require_safe(source: Source, owner: cst.ClassDef, assignment: cst.Assign, target: str) -> None:
    if _FOR_WRITING.search(source.code(assignment.value)):
        raise NoSafePatch("it is opened for writing, and opening it again could destroy data")
    stores = [t for t in descendants(owner, cst.AssignTarget) if source.code(t.target) == target]
    methods = {function.name.value for function in descendants(owner, cst.FunctionDef)}
    if len(stores) > 1:
        raise NoSafePatch(f"{target} is assigned in more than one place")
    if methods & {"__getstate__", "__reduce__", "__reduce_ex__"} or "__slots__" in source.code(
        owner
    ):
        raise NoSafePatch(f"{owner.name.value} has its own way of being pickled")


def _locals_used(
    source: Source, function: cst.FunctionDef, nodes: list[Any]
) -> dict[cst.CSTNode, str]:
    inside = {part for node in nodes for part in descendants(node, cst.CSTNode)}
    scope = source.scopes[function.body]
    assert isinstance(scope, FunctionScope)
    used: dict[cst.CSTNode, str] = {}
    for binding in (b for b in scope.assignments if isinstance(b, Assignment) and b.name != "self"):
        references = [access.node for access in binding.references if access.node in inside]
        is_later = source.line_of(binding.node) >= source.line_of(nodes[0])
        if references and (is_later or isinstance(binding.node, (cst.Import, cst.ImportFrom))):
            raise NoSafePatch(f"opening it needs {binding.name}, which cannot be kept for later")
        used.update(dict.fromkeys(references, binding.name))
    return used


def open_lazily(source: Source, line: int) -> None:
    statement, assignment, function, owner = _find(source, line)
    if statement in source.shared:
        return
    target = source.code(assignment.targets[0].target)
    name = target.removeprefix("self.")
    _require_safe(source, owner, assignment, target)
    set_up = _set_up_lines(source, function, statement, target)
    used = _locals_used(source, function, [statement, *set_up])
    source.shared[statement] = True
    handle, pid = (source.fresh_name(f"_{name.lstrip('_')}{suffix}") for suffix in ("", "_pid"))
    kept = {local: source.fresh_name(f"{handle}_{local}") for local in sorted(set(used.values()))}
    renamer = _Renamer({node: f"self.{kept[local]}" for node, local in used.items()})

    stores = [f"self.{attribute} = {local}" for local, attribute in kept.items()]
    first, *rest = source.statements("\n".join([*stores, f"self.{handle} = self.{pid} = None"]))
    source.replace(
        statement,
        cst.FlattenSentinel([first.with_changes(leading_lines=statement.leading_lines), *rest]),
    )
    for moved in set_up:
        source.replace(moved, cst.RemovalSentinel.REMOVE)

    os = source.imported("os")
    (getter,) = source.statements(f"""
        @property
        def {name}(self):
            # Opened in each process, on first use.
            if self.{pid} != {os}.getpid():
                self.{pid} = {os}.getpid()
            return self.{handle}
    """)
    opening = statement.visit(renamer).with_changes(leading_lines=[])
    opening = opening.with_deep_changes(opening.body[0].targets[0].target, attr=cst.Name(handle))
    block = getter.body.body[0].body
    body = [opening, *block.body, *(moved.visit(renamer) for moved in set_up)]
    _add_to_class(source, owner, getter.with_deep_changes(block, body=body), [handle, pid])


def _add_to_class(source: Source, owner: cst.ClassDef, getter: Any, dropped: list[str]) -> None:
    def extend(block: Any) -> Any:
        getters, names = source.shared[owner]
        blanked = ", ".join(f'"{name}": None' for name in names)
        state = source.statements(
            f"def __getstate__(self):\n    return {{**self.__dict__, {blanked}}}"
        )
        blank = [cst.EmptyLine(indent=False)]
        return block.with_changes(
            body=[*block.body, *(m.with_changes(leading_lines=blank) for m in (*getters, *state))]
        )

    if owner not in source.shared:
        source.shared[owner] = ([], [])
        source.change(owner.body, extend)
    source.shared[owner][0].append(getter)
    source.shared[owner][1].extend(dropped)
