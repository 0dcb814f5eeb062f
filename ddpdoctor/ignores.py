"""`# ddpdoctor: ignore[CHECK]`, on a finding's statement or on the line above it."""

from __future__ import annotations

import ast
import contextlib
import io
import linecache
import re
import tokenize

from . import origin
from .errors import suggestion
from .evidence.base import Frame
from .finding import Finding

_COMMENT = re.compile(r"#\s*ddpdoctor:\s*ignore\[([^\]]*)\]")


def _lines_of_statement(text: str, line: int) -> range:
    """Of a compound statement, only the header."""
    span = range(line, line + 1)
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.stmt):
            body = getattr(node, "body", None)
            last = max(node.lineno, body[0].lineno - 1) if body else node.end_lineno or node.lineno
            if node.lineno <= line <= last:
                span = range(node.lineno, last + 1)
    return span


def _names_at(place: Frame) -> list[str]:
    text, names = "".join(linecache.getlines(place.file)), []
    with contextlib.suppress(SyntaxError, tokenize.TokenError, ValueError):
        span = _lines_of_statement(text, place.line) if _COMMENT.search(text) else range(0)
        for token in tokenize.generate_tokens(io.StringIO(text).readline) if span else ():
            is_above = token.start[0] == span.start - 1 and token.line.lstrip().startswith("#")
            found = _COMMENT.search(token.string) if token.type == tokenize.COMMENT else None
            if found and (token.start[0] in span or is_above):
                names += [name.strip() for name in found[1].split(",")]
    return names


def is_ignored(finding: Finding, known: list[str]) -> bool:
    """A comment that names no check is pointed out on the finding."""
    names = origin.ignores_at(finding.place, _names_at) if finding.place else []
    for name in (name for name in names if name not in known):
        hint = suggestion(name, known)
        finding.details.append(("comment", f"it ignores {name!r}, which is no check. {hint}"))
    return finding.check in names
