"""Take out of a run's records what is the user's own affair, before they are saved."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args, get_origin, get_type_hints

from .evidence.base import Record, Value
from .evidence.job import Culprit, JobEnded, Part, Refusal
from .evidence.loaders import Global, Loader, LoaderBuilt
from .evidence.measures import SharedHandle
from .evidence.rehearsal import StaleState
from .finding import Report
from .protocol.commands import REFUSABLE
from .redaction import Redactor, is_secret_name, string_literals

# Names in code and keys that link records. The checks decide on them, and they are never data.
_IDENTIFIERS = {
    *("function", "key", "last_loader", "spent_loaders"),
    *("loader", "method", "trial", "same_run_as"),
}
_PLAIN_WORD = re.compile(r"[A-Za-z][A-Za-z_./-]{0,24}\d?")
_SERVER = re.compile(r"(\w+://)(?:[^/\s]*@)?([\w.:-]+)")
_QUOTED_OUTPUT = 4000


def _within(item: Any) -> Iterator[Any]:
    """The item, and all that it holds."""
    yield item
    if isinstance(item, Value):
        item = list(vars(item).values())
    elif isinstance(item, dict):
        item = [*item, *item.values()]
    for part in item if isinstance(item, (list, tuple)) else ():
        yield from _within(part)


def shorten_output(records: list[Record], is_unchanged: Callable[[], bool]) -> None:
    """Keep no more of what the job printed than the diagnosis needs."""
    for end in (item for item in _within(records) if isinstance(item, JobEnded) and item.output):
        whole = end.output
        # From the start of a line, since half a secret would not be recognised.
        tail = whole[whole.rfind("\n", 0, max(0, len(whole) - _QUOTED_OUTPUT)) + 1 :]
        for end.output in ("", tail, whole):
            if is_unchanged():
                break


def withhold_values(records: list[Record], report: Report | None, redactor: Redactor) -> None:
    """Values of the job's variables stay only where a finding shows them under a harmless name."""
    findings = report.findings if report else []
    shown = {text for text in _within([f.evidence for f in findings]) if isinstance(text, str)}
    digests: dict[int, int] = {}

    def kept(name: str, text: str) -> str:
        if is_secret_name(name):
            redactor.learn(string_literals(text))
        elif text in shown:
            return text
        return text and redactor.placeholder(text)

    for item in _within(records):
        if isinstance(item, Global):
            item.text = kept(item.name, item.text)
            item.in_launcher = kept(item.name, item.in_launcher)
            # A digest would confirm a guess at a password. The checks only compare them.
            item.digest = digests.setdefault(item.digest, len(digests))
        elif isinstance(item, StaleState):
            item.old, item.new = kept(item.path, item.old), kept(item.path, item.new)
        elif isinstance(item, (Culprit, SharedHandle)) and is_secret_name(item.attribute):
            statements = [item.expression, *(item.setup if isinstance(item, Culprit) else ())]
            redactor.learn(string_literals("\n".join(statements)))
        elif isinstance(item, Refusal) and item.what.partition(" ")[0] in REFUSABLE:
            redactor.learn_from_text(item.what)
            item.what, item.destinations = _without_arguments(item.what, redactor), []


def _without_arguments(command: str, redactor: Redactor) -> str:
    """Any argument may be a password, so the program, its verb and a server are all that stays."""
    words = command.split()
    kept = words[:1]
    for word in words[1:2]:
        if server := _SERVER.match(word):
            kept.append(server[1] + server[2])
        elif _PLAIN_WORD.fullmatch(word):
            kept.append(word)
    return command if kept == words else f"{' '.join(kept)} {redactor.placeholder(command)}"


def redacted(whole: Any, redactor: Redactor) -> Any:
    """A copy, with the secrets that any of its texts shows hidden in all of them."""
    texts = dict.fromkeys(text for text in _within(whole) if isinstance(text, str))
    for text in texts:
        redactor.learn_from_text(text)
    hidden = functools.cache(redactor.redact)

    def rebuilt(item: Any) -> Any:
        if isinstance(item, str):
            return hidden(item)
        if isinstance(item, (list, tuple)):
            return [rebuilt(part) for part in item]
        if isinstance(item, dict):
            return {rebuilt(key): rebuilt(value) for key, value in item.items()}
        if isinstance(item, Value):
            kind: type = type(item)
            item, fixed = copy.copy(item), _fixed_fields(kind)
            vars(item).update({k: rebuilt(v) for k, v in vars(item).items() if k not in fixed})
        return item

    return rebuilt(whole)


@functools.cache
def _fixed_fields(kind: type) -> set[str]:
    """Those that stay as they are, even if someone's password is one of their words."""
    names = {name for name, hint in get_type_hints(kind).items() if _has_fixed_values(hint)}
    own = {Loader: {"name"}, LoaderBuilt: {"name"}, Part: {"command"}}
    return names | _IDENTIFIERS | own.get(kind, set())


def _has_fixed_values(hint: Any) -> bool:
    return get_origin(hint) is Literal or any(map(_has_fixed_values, get_args(hint)))
