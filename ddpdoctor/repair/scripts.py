"""Patches to a script's own flow: its main guard, its loaders' seeds and its epochs."""

from __future__ import annotations

import itertools
import re
from typing import Any

import libcst as cst

from .editing import NoSafePatch, Source, descendants

_RESEEDING = {
    "numpy": "{owner} = {numpy}.random.default_rng(seed)",
    "legacy": "{owner}.seed(seed % 2**32)",
    "python": "{owner}.seed(seed)",
    "torch": "{owner}.manual_seed(seed)",
}


def _is_definition(source: Source, statement: Any) -> bool:
    """A worker needs these when it imports the script."""
    if isinstance(statement, cst.SimpleStatementLine):
        return all(isinstance(part, (cst.Import, cst.ImportFrom)) for part in statement.body)
    is_guard = isinstance(statement, cst.If) and "__name__" in source.code(statement.test)
    return is_guard or isinstance(statement, (cst.FunctionDef, cst.ClassDef))


def add_main_guard(source: Source, line: int) -> None:
    body = source.module.body
    first = next((n for n in source.at_line(line, cst.BaseStatement) if n in body), None)
    if first is None or _is_definition(source, first):
        raise NoSafePatch("the work is not a statement at the script's top level")
    moved = [not _is_definition(source, statement) for statement in body[body.index(first) :]]

    def guard(module: Any) -> Any:
        kept, rest = list(module.body[: -len(moved)]), module.body[-len(moved) :]
        for is_moved, run in itertools.groupby(zip(moved, rest, strict=True), lambda pair: pair[0]):
            head, *tail = [statement for _, statement in run]
            blank = list(itertools.takewhile(lambda x: not x.comment, head.leading_lines))
            inner = [head.with_changes(leading_lines=head.leading_lines[len(blank) :]), *tail]
            test = cst.parse_expression('__name__ == "__main__"')
            kept += (
                [cst.If(test, cst.IndentedBlock(inner), leading_lines=blank)]
                if is_moved
                else [head, *tail]
            )
        return module.with_changes(body=kept)

    source.shared["guard"] = True
    source.change(source.module, guard)


def loader_call(source: Source, line: int) -> cst.Call:
    calls = [
        call
        for call in source.at_line(line, cst.Call)
        if source.code(call.func).endswith("DataLoader")
    ]
    if len(calls) != 1:
        raise NoSafePatch("the loader is not built by a plain DataLoader(...) call")
    return calls[0]


def _with_argument(call: Any, keyword: str, value: str) -> Any:
    tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
    *earlier, last = call.args
    # The new one takes the last one's place, with its trailing comma and line break.
    new = cst.Arg(
        cst.Name(value),
        cst.Name(keyword),
        tight,
        last.comma,
        whitespace_after_arg=last.whitespace_after_arg,
    )
    comma = earlier[-1].comma if earlier else cst.MaybeSentinel.DEFAULT
    if isinstance(last.comma, cst.Comma) and "#" in cst.Module([]).code_for_node(last.comma):
        raise NoSafePatch("a comment stands where the new argument would go")
    if isinstance(comma, cst.Comma) and "#" in cst.Module([]).code_for_node(comma):
        comma = cst.MaybeSentinel.DEFAULT
    last = last.with_changes(comma=comma, whitespace_after_arg=cst.SimpleWhitespace(""))
    return call.with_changes(args=[*earlier, last, new])


def seed_each_worker(source: Source, line: int, generator: str, kind: str) -> None:
    call = loader_call(source, line)
    if any(arg.keyword and arg.keyword.value == "worker_init_fn" for arg in call.args):
        raise NoSafePatch("the loader has a worker_init_fn already; seed the generator there")
    if not re.fullmatch(r"dataset[\w.\[\]'\"]+", generator):
        raise NoSafePatch("the generator cannot be reached from the dataset")
    _with_argument(call, "worker_init_fn", "possible")
    torch = source.imported("torch")
    numpy = source.imported("numpy", "np") if kind == "numpy" else ""
    if call not in source.shared:
        name, source.shared[call] = source.fresh_name("seed_worker"), []
        head = [
            f"def {name}(worker_id):",
            f"dataset = {torch}.utils.data.get_worker_info().dataset",
            f"seed = {torch}.initial_seed()",
        ]
        source.define_before(
            call, lambda: source.statements("\n    ".join(head + source.shared[call]))[0]
        )
        source.change(call, lambda node: _with_argument(node, "worker_init_fn", name))
    lines = source.shared[call]
    lines += ["seed += 1 << 20  # or both would give the same numbers"] * bool(lines)
    lines.append(_RESEEDING[kind].format(owner=generator, numpy=numpy))


def iterated_loader(source: Source, loop: cst.For) -> cst.BaseExpression:
    """Inside `enumerate(...)` and progress bars."""
    iterable = loop.iter
    while (
        isinstance(iterable, cst.Call)
        and iterable.args
        and re.search(r"enumerate|tqdm|track|iter", source.code(iterable.func))
    ):
        iterable = iterable.args[0].value
    return iterable


def call_set_epoch(source: Source, line: int, sampler: str) -> None:
    loop = next((n for n in source.at_line(line, cst.For) if source.line_of(n) == line), None)
    loader = iterated_loader(source, loop) if loop else None
    if loop is None or not isinstance(loader, (cst.Name, cst.Attribute)):
        raise NoSafePatch("the loop does not name its loader")
    function = next(source.around(loop, cst.FunctionDef), None)
    parameters = [p.name.value for p in function.params.params] if function else []
    outer = next(source.around(loop, cst.For), None)
    if outer is not None and isinstance(outer.target, cst.Name):
        if outer.target.value == "_":
            raise NoSafePatch("the loop over epochs does not name its variable")
        epoch, where, name = outer.target.value, loop, source.code(loader)
    elif "epoch" in parameters:
        epoch, where, name = "epoch", loop, source.code(loader)
    else:
        epoch, where, name = _at_call_site(source, function, source.code(loader))
    source.insert_before(where, lambda: source.statements(f"{name}.{sampler}.set_epoch({epoch})"))


def _at_call_site(
    source: Source, function: cst.FunctionDef | None, loader: str
) -> tuple[str, Any, str]:
    """Where a loop over epochs calls the function that trains for one."""
    parameters = [p.name.value for p in function.params.params] if function else []
    for call in descendants(source.module, cst.Call) if function else ():
        outer = next(source.around(call, cst.For), None)
        if (
            function
            and source.code(call.func) == function.name.value
            and outer
            and isinstance(outer.target, cst.Name)
        ):
            given = {
                a.keyword.value if a.keyword else p: a.value
                for p, a in zip(parameters, call.args, strict=False)
            }
            name = source.code(given[loader]) if loader in given else loader
            return outer.target.value, next(source.around(call, cst.BaseStatement)), name
    raise NoSafePatch("no loop over epochs was found around it")
