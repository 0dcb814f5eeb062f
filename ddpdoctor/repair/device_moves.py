"""Take a device move out of a dataset or collate function, and into the training loop."""

from __future__ import annotations

import re
from typing import Any

import libcst as cst

from .editing import NoSafePatch, Source, descendants
from .scripts import iterated_loader

_DEVICE = re.compile(r"device|cuda|npu|gpu|rank", re.I)
_MOVER = """
    def {name}(batch, device):
        if isinstance(batch, dict):
            return {{key: {name}(value, device) for key, value in batch.items()}}
        if isinstance(batch, (list, tuple)):
            return [{name}(value, device) for value in batch]
        return batch.to(device) if hasattr(batch, "to") else batch
"""


def _move_in(source: Source, call: cst.Call) -> tuple[str, cst.Arg | None] | None:
    """The device that a call moves to or makes on, and the argument that names it."""
    method = call.func.attr.value if isinstance(call.func, cst.Attribute) else ""
    named = next((arg for arg in call.args if arg.keyword and arg.keyword.value == "device"), None)
    if method in ("cuda", "npu"):
        return f'"{method}"', None
    if named is None and method == "to" and call.args and not call.args[0].keyword:
        named = call.args[0]
    text = source.code(named.value) if named else ""
    return (text, named) if _DEVICE.search(text) else None


def _without(call: Any, position: int | None) -> Any:
    rest = [arg for n, arg in enumerate(call.args) if n != position]
    rest = [arg for arg in rest if not (arg.keyword and arg.keyword.value == "non_blocking")]
    method = call.func.attr.value if isinstance(call.func, cst.Attribute) else ""
    if position is None or (method == "to" and not rest):
        return call.func.value
    if rest and position == len(call.args) - 1:
        rest[-1] = rest[-1].with_changes(comma=call.args[-1].comma)
    return call.with_changes(args=rest)


def moves_at(source: Source, line: int) -> tuple[str, list[tuple[cst.Call, int | None]], bool]:
    """The device, the calls of this line's function that use it, and whether it returns a dict."""
    function = next(reversed(source.at_line(line, cst.FunctionDef)), None)
    found = (
        [(call, _move_in(source, call)) for call in descendants(function, cst.Call)]
        if function
        else []
    )
    moves = [(call, move) for call, move in found if move]
    if function is None or not moves or function.name.value == "__init__":
        raise NoSafePatch("the device is not named by a plain call in the code that loads")
    if re.search(r"\.cpu\(\)|\.numpy\(\)|\.item\(\)", source.code(function)):
        raise NoSafePatch("the code computes on the device, and would be slower without it")
    returned = [r.value for r in descendants(function, cst.Return)]
    is_nested = any(isinstance(value, (cst.Dict, cst.DictComp, cst.Tuple)) for value in returned)
    calls = [(call, call.args.index(arg) if arg else None) for call, (_, arg) in moves]
    return moves[0][1][0], calls, is_nested


def take_out(source: Source, calls: list[tuple[cst.Call, int | None]]) -> None:
    for call, position in calls:
        if call not in source.shared:
            source.shared[call] = True
            source.change(call, lambda node, position=position: _without(node, position))


def _loops_over(source: Source, name: str, line: int) -> list[cst.For]:
    def is_the_loader(node: cst.BaseExpression) -> bool:
        is_built_here = isinstance(node, cst.Call) and node in source.at_line(line, cst.Call)
        return is_built_here or source.code(node) == name

    return [
        f for f in descendants(source.module, cst.For) if is_the_loader(iterated_loader(source, f))
    ]


def move_in_loop(source: Source, name: str, line: int, device: str, is_nested: bool) -> None:
    """The proof may not reach every loop, so this must be sure by itself."""
    loops = _loops_over(source, name, line)
    if not loops and name.endswith("_dataloader()"):
        return  # a trainer moves each batch
    if not loops:
        raise NoSafePatch("the loop over this loader was not found, and must move the batch")
    for loop in (loop for loop in loops if loop not in source.shared):
        target: Any = loop.target
        if source.code(loop.iter).startswith("enumerate(") and isinstance(target, cst.Tuple):
            target = target.elements[1].value
        body = source.code(loop.body)
        names = [
            n.value for n in descendants(target, cst.Name) if re.search(rf"\b{n.value}\b", body)
        ]
        unmoved = [
            n for n in names if not re.search(rf"\b{n}\b(\[[^]]*\])?\.(to|cuda|npu)\(", body)
        ]
        if unmoved and (device.startswith("self.") or not isinstance(loop.body, cst.IndentedBlock)):
            raise NoSafePatch("the loop does not move the batch, and cannot name the device")
        lines = [f"{n} = {n}.to({device})" for n in unmoved]
        if unmoved and is_nested and isinstance(target, cst.Name):
            mover = source.fresh_name("to_device")
            source.define_before(
                loop, lambda mover=mover: source.statements(_MOVER.format(name=mover))[0]
            )
            lines = [f"{unmoved[0]} = {mover}({unmoved[0]}, {device})"]
        source.shared[loop] = True
        added = source.statements("\n".join(lines)) if lines else []
        source.change(
            loop.body, lambda block, added=added: block.with_changes(body=[*added, *block.body])
        )
