"""A source file under repair. Edits refer to the original's nodes, and are applied together."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import libcst as cst
from libcst.metadata import MetadataWrapper, ParentNodeProvider, PositionProvider, ScopeProvider

N = TypeVar("N", bound=cst.CSTNode)
Change = Callable[..., Any]
_BLANK_LINES = (cst.EmptyLine(indent=False),) * 2


class NoSafePatch(Exception):
    """Says why."""


def descendants(node: cst.CSTNode, kind: type[N]) -> Iterator[N]:
    """Itself included, in the order of the source."""
    if isinstance(node, kind):
        yield node
    for child in node.children:
        yield from descendants(child, kind)


class Source:
    def __init__(self, path: str, content: bytes) -> None:
        self.path = path
        try:
            wrapper = MetadataWrapper(cst.parse_module(content))
        except (cst.ParserSyntaxError, SyntaxError, UnicodeDecodeError) as error:
            raise NoSafePatch(f"{Path(path).name} cannot be parsed for editing") from error
        self.module = wrapper.module
        if self.module.bytes != content:
            raise NoSafePatch(f"editing would change the layout of {Path(path).name}")
        self.scopes = wrapper.resolve(ScopeProvider)
        self._positions = wrapper.resolve(PositionProvider)
        self._parents = wrapper.resolve(ParentNodeProvider)
        self._changes: dict[cst.CSTNode, list[Change]] = defaultdict(list)
        self._imports: list[str] = []
        self._taken = {name.value for name in descendants(self.module, cst.Name)}
        # For edits that several findings share, such as a class's `__getstate__`.
        self.shared: dict[Any, Any] = {}

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def line_of(self, node: cst.CSTNode) -> int:
        return self._positions[node].start.line

    def at_line(self, line: int, kind: type[N]) -> list[N]:
        """The nodes that span it, from the outermost inwards."""
        spans = ((node, self._positions[node]) for node in descendants(self.module, kind))
        return [node for node, span in spans if span.start.line <= line <= span.end.line]

    def around(self, node: cst.CSTNode, kind: type[N]) -> Iterator[N]:
        """From the innermost outwards."""
        while node in self._parents:
            node = self._parents[node]
            if isinstance(node, kind):
                yield node

    def top_level(self, node: cst.CSTNode) -> Any:
        return [node, *self.around(node, cst.CSTNode)][-2]

    def fresh_name(self, wanted: str) -> str:
        name = next(
            n for k in range(1, 999) if (n := wanted + f"_{k}" * (k > 1)) not in self._taken
        )
        self._taken.add(name)
        return name

    def statements(self, code: str) -> list[Any]:
        """They take the file's own indentation and line ends."""
        parsed = cst.parse_module(textwrap.dedent(code).replace("\r\n", "\n"))
        first, *rest = parsed.body
        return [first.with_changes(leading_lines=[*parsed.header, *first.leading_lines]), *rest]

    def change(self, node: cst.CSTNode, change: Change) -> None:
        self._changes[node].append(change)

    def replace(self, node: cst.CSTNode, replacement: Any) -> None:
        self.change(node, lambda _: replacement)

    def insert_before(self, statement: cst.CSTNode, new: Callable[[], Sequence[Any]]) -> None:
        self.change(statement, lambda old: cst.FlattenSentinel([*new(), *_nodes(old)]))

    def insert_after(self, statement: cst.CSTNode, new: Callable[[], Sequence[Any]]) -> None:
        self.change(statement, lambda old: cst.FlattenSentinel([*_nodes(old), *new()]))

    def define_before(self, node: cst.CSTNode, definition: Change) -> None:
        """At the top level, above the statement that holds `node`."""

        def spaced(old: Any) -> Any:
            first, *rest = _nodes(old)
            comments = [line for line in first.leading_lines if line.comment]
            first = first.with_changes(leading_lines=[*_BLANK_LINES, *comments])
            new = definition()
            kept = [line for line in new.leading_lines if line.comment]
            return cst.FlattenSentinel(
                [new.with_changes(leading_lines=[*_BLANK_LINES, *kept]), first, *rest]
            )

        self.change(self.top_level(node), spaced)

    def imported(self, module: str, alias: str = "") -> str:
        """The name under which the file has a module; the import is added if it has none."""
        for statement in self.module.body:
            lines = statement.body if isinstance(statement, cst.SimpleStatementLine) else ()
            for entry in (e for line in lines if isinstance(line, cst.Import) for e in line.names):
                name = entry.evaluated_name
                if name == module or (name.startswith(f"{module}.") and not entry.asname):
                    return entry.evaluated_alias or module
        if (line := f"import {module}" + f" as {alias}" * bool(alias)) not in self._imports:
            self._imports.append(line)
        return alias or module

    def result(self) -> bytes:
        module = self.module.visit(_Applier(self._changes))
        body = list(module.body)
        is_preamble = [_is_preamble(self.module.code_for_node(s), n) for n, s in enumerate(body)]
        at = is_preamble.index(False) if False in is_preamble else len(body)
        added = [cst.parse_statement(line) for line in sorted(self._imports)]
        if added and at and at < len(body):  # the blank line after a docstring stays there
            added[0] = added[0].with_changes(
                leading_lines=[x for x in body[at].leading_lines[:1] if not x.comment]
            )
            if added[0].leading_lines and isinstance(body[at], cst.SimpleStatementLine):
                body[at] = body[at].with_changes(leading_lines=body[at].leading_lines[1:])
        return module.with_changes(body=[*body[:at], *added, *body[at:]]).bytes


def _is_preamble(code: str, position: int) -> bool:
    return "from __future__" in code or (
        position == 0 and code.lstrip().lstrip("rRuU")[:1] in "\"'"
    )


def _nodes(result: Any) -> list[Any]:
    return list(result.nodes) if isinstance(result, cst.FlattenSentinel) else [result]


class _Applier(cst.CSTTransformer):
    def __init__(self, changes: dict[cst.CSTNode, list[Change]]) -> None:
        self._changes = changes

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        for change in self._changes.get(original_node, ()):
            updated_node = change(updated_node)
        return updated_node


class Project:
    """The files that the findings of one round touch."""

    def __init__(self, contents: dict[str, bytes]) -> None:
        self._contents = contents
        self._sources: dict[str, Source] = {}
        self.originals: dict[str, bytes] = {}

    def source(self, path: str) -> Source:
        if path not in self._sources:
            try:
                content = self._contents.get(path) or Path(path).read_bytes()
            except OSError as error:
                raise NoSafePatch(f"{path} cannot be read: {error.strerror}") from error
            self._sources[path], self.originals[path] = Source(path, content), content
        return self._sources[path]

    def result(self) -> dict[str, bytes]:
        edited = {path: source.result() for path, source in self._sources.items()}
        return {
            path: content for path, content in edited.items() if content != self.originals[path]
        }
