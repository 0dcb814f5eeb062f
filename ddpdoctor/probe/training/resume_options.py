"""Find the ways in which the job may be told to resume, and use one in the run that does.

Names only say what is worth a try. The runner goes by whether the checkpoint is then read.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import inspect
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from ...evidence.resuming import CHECKPOINT, ResumeOption
from ..core import events, patching
from ..core.patching import Call, wrap
from ..core.process import process
from ..introspect import source

_PLACE = "checkpoint|ckpt|snapshot|path|dir|folder|file|model|state|pth|last|latest"
_FILLER = f"{_PLACE}|auto|do|is|use|from|train|training|run"
_RESUMES = re.compile(rf"(({_FILLER})_?)*(resume|continue)(_?({_FILLER}))*", re.I)
_LOADS = re.compile(
    rf"(({_PLACE})_?)*(checkpoint|ckpt|snapshot|load|restore)(_?({_PLACE}|from))*", re.I
)
_SAYS_RESUME = re.compile(r"\bresum|\bcontinu(e|ing)\b", re.I)
_YES = ("resume", "auto", "latest", "last", "true", "1")
# The name of the running script.
_script: list[str] = []


class Option(NamedTuple):
    name: str
    spelling: str
    value: Any
    takes_value: bool = True
    help: str = ""
    choices: Collection[Any] = ()


def _word_for(option: Option, quote: str) -> str:
    """Empty if it takes nothing that could mean "resume"."""
    if not option.takes_value:
        return "" if option.value else option.spelling
    if option.choices:
        value = next((str(each) for each in option.choices if str(each).lower() in _YES), "")
    elif isinstance(option.value, int):
        value = "" if option.value > 0 else str(type(option.value)(1))
    else:
        value = quote + CHECKPOINT + quote
    return value and f"{option.spelling}={value}"


def ways_among(options: Iterable[Option], quote: str = "") -> Iterator[ResumeOption]:
    """The most likely first."""
    options = list(options)
    loading = [each for each in options if _LOADS.fullmatch(each.name)]
    resuming = [each for each in options if _RESUMES.fullmatch(each.name)]
    resuming += [each for each in loading if _SAYS_RESUME.search(each.help)]
    resuming += [each for each in options if "resume" in each.choices and each not in resuming]
    words = [(word, bool(each.value)) for each in resuming if (word := _word_for(each, quote))]
    unset = [_word_for(each, quote) for each in (*resuming, *loading) if not each.value]
    paths = [word for word in unset if CHECKPOINT in word][:1]
    for word, is_set in words:
        yield ResumeOption(words=[word], is_set=is_set and CHECKPOINT in word)
        if CHECKPOINT not in word and paths:  # a switch, beside an option for the path
            yield ResumeOption(words=[word, *paths])
    if paths and not resuming:
        yield ResumeOption(words=paths, is_guess=True)


def note(options: Iterable[Option], quote: str = "", at_front: bool = False) -> None:
    """`options` is lazy. A parser that is not built as expected must not fail the job."""
    if not _script or process.plan.side_run:
        return
    with contextlib.suppress(Exception):
        for way in ways_among(options, quote):
            way.script, way.at_front = _script[0], at_front
            process.emit(way)


def _described(action: argparse.Action, parsed: Any) -> Option:
    spelling, value = max(action.option_strings, key=len), getattr(parsed, action.dest, None)
    name = spelling[2:].replace("-", "_") if spelling.startswith("--") else action.dest
    if action.nargs == "?" and action.type in (None, str):  # alone it is True, yet it takes a path
        value = value or None
    choices = action.choices if isinstance(action.choices, (list, tuple, set)) else ()
    name = name.rpartition(".")[2]
    return Option(name, spelling, value, action.nargs != 0, action.help or "", choices)


def _parse(real: Call, parser: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = real(parser, *args, **kwargs)
    actions = (each for each in parser._actions if each.option_strings and each.const is not False)
    options = (_described(action, result[0]) for action in actions)
    takes_rest = any(a.nargs in (argparse.REMAINDER, argparse.PARSER) for a in parser._actions)
    note(options, at_front=takes_rest)
    return result


def _in_source(path: str) -> Iterator[Option]:
    """Of a script that reads its arguments itself, or has them assigned to its globals."""
    for test in source.comparisons_in(path):
        left, right = test.left, test.comparators[0]
        if isinstance(left, ast.Constant) and ast.unparse(right).startswith("sys.argv"):
            name = str(left.value).lstrip("-").replace("-", "_")
            yield Option(name, str(left.value), False, takes_value=False)
        elif isinstance(left, ast.Name) and getattr(right, "value", None) == "resume":
            yield Option(left.id, f"--{left.id}", None, choices=["resume"])


def _on_start(name: str, path: str) -> None:
    _script[:] = [name]
    option = process.plan.resume_option
    if option is not None and option.script == name:
        at = 1 if option.at_front else len(sys.argv)
        sys.argv[at:at] = option.words
        process.emit(ResumeOption(name, option.words, is_guess=option.is_guess))
    elif path:
        note(_in_source(path))


def call_trainer(name: str, keyword: str, real: Call, args: Any, kwargs: Any) -> Any:
    """A trainer resumes from what this argument names, unless the script gives one itself."""
    prefix, option = f"{name}({keyword}=", process.plan.resume_option
    given = inspect.signature(real).bind_partial(*args, **kwargs)
    if not given.arguments.get(keyword):
        if not process.plan.side_run:
            process.emit(ResumeOption(words=[CHECKPOINT], call=f"{prefix}{CHECKPOINT})"))
        elif option is not None and option.call.startswith(prefix):
            process.emit(ResumeOption(call=option.call, is_passed=keyword in given.arguments))
            given.arguments[keyword] = option.words[0]
    return real(*given.args, **given.kwargs)


def install() -> None:
    if process.plan.command == "rehearse":
        events.script_starting.add(_on_start)
        patching.install(wrap("argparse", "ArgumentParser.parse_known_args", _parse))
