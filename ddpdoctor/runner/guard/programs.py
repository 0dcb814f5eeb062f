"""Judge each program that the job starts, however it is called."""

from __future__ import annotations

import contextlib
import os
import shlex
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...evidence.job import Refusal
from ...protocol.commands import REFUSABLE
from ...protocol.plan import FOLDER_VARIABLE, RunFolder
from ...protocol.view import View, is_within, mode_of
from .. import trackers
from . import interpreters, policy, wrappers
from .calls import CURRENT_FOLDER, Call, Outcome, Place, Process, Program, Rewrite, c_string
from .denials import Denials

_SHELL = "/bin/sh"
_RUNNABLE = stat.S_IXUSR | stat.S_IXGRP | stat.S_IXOTH
_NOT_INSTALLING = {"PIXI_FROZEN": "true", "PIXI_NO_INSTALL": "true"}


@dataclass
class Launch:
    place: Place
    words: list[str]
    environment: dict[str, str]


class Programs:
    def __init__(
        self,
        view: View,
        folder: RunFolder,
        denials: Denials,
        emit: Callable[[Refusal, Process], None],
    ) -> None:
        self._view, self._folder, self._denials, self._emit = view, folder, denials, emit
        # The processes that would have run a refused command.
        self.refused: set[int] = set()
        self._can_run_copies = not os.statvfs(folder.root).f_flag & os.ST_NOEXEC

    def start(self, call: Call) -> Outcome:
        place = self._program(call)
        real = self._view.locate(place.path)
        if not real or not (stat.S_ISREG(mode_of(real)) and mode_of(real) & _RUNNABLE):
            # The kernel has the right error.
            return None if place.is_plain else _executing(real or "", call.texts(1), {})
        first = 2 if call.name == "execveat" else 1
        pairs = (word.partition("=") for word in call.texts(first + 1))
        asked = Launch(place, call.texts(first) or [""], {key: value for key, _, value in pairs})
        direct = self._behind_script(call, asked, real)
        program = Program(
            os.path.basename(place.spelling), is_trusted=call.process.program.is_trusted
        )
        known = next(filter(None, (policy.known_as(*n) for n in _names(asked, direct))), None)
        if known is not None and not program.is_trusted:
            verdict = policy.verdict(*known)
            if verdict == "refuse":
                return self._refuse(call, asked, *known)
            program.is_tool, program.is_trusted = True, verdict == "reads"
        call.thread.next_program = program
        return self._adapted(call, asked, direct, program)

    def note_library(self, process: Process, real: str) -> None:
        """A file in the layer is opened. If it is code, it may be impossible to load."""
        if not self._can_run_copies and is_within(real, self._view.layer):
            with contextlib.suppress(OSError), open(real, "rb") as file:
                if file.read(4) == b"\x7fELF":
                    self._deny_running(process, real)

    def _deny_running(self, process: Process, real: str) -> None:
        self._denials.add(
            process,
            f"{self._view.seen_of(real)} was written to the guard's scratch folder, which is "
            "mounted noexec. Set TMPDIR to a folder where programs may run",
        )

    def _program(self, call: Call) -> Place:
        if call.name == "execve":
            return call.place(self._view, call.text(0), follow=True)
        if spelling := call.text(1):
            return call.place(self._view, spelling, True, call.integer(0))
        return call.place(self._view, f"/proc/self/fd/{call.integer(0)}", follow=True)

    def _behind_script(self, call: Call, asked: Launch, real: str) -> Launch:
        """What the kernel would start: for a script, its interpreter."""
        with contextlib.suppress(OSError), open(real, "rb") as file:
            line = file.readline(256)
            words = os.fsdecode(line[2:]).strip(" \t\n").replace("\t", " ").split(" ", 1)
            if line.startswith(b"#!") and words[0]:
                words = [*map(str.lstrip, words), asked.place.spelling, *asked.words[1:]]
                return Launch(call.place(self._view, words[0], True), words, asked.environment)
        return asked

    def _adapted(self, call: Call, asked: Launch, direct: Launch, program: Program) -> Outcome:
        words, environment = (
            direct.words,
            interpreters.as_the_job_set_it(asked.environment, self._folder),
        )
        real = self._view.locate(direct.place.path) or ""
        if program.is_tool or program.is_trusted:
            environment = {**environment, **_NOT_INSTALLING}
            environment.pop(FOLDER_VARIABLE, None)
        else:
            if _is_named_python(direct):
                arguments, environment = interpreters.without_isolation(words[1:], environment)
                words = [words[0], *arguments]
            environment = {**environment, **trackers.variables(self._folder.tmp)}
            # Not a shell, where it would change what `$PYTHONPATH:src` means.
            if _is_named_python(direct) or interpreters.is_python_program(real):
                environment = interpreters.with_probe(environment, self._folder)
        is_in_scratch = is_within(self._view.locate(asked.place.path) or "", self._folder.root)
        if asked.place.is_plain and direct.place.is_plain and not is_in_scratch:
            if words == direct.words:
                position = 3 if call.name == "execveat" else 2
                is_same = environment == asked.environment
                return None if is_same else Rewrite({position: _block(environment)})
        elif is_within(real, self._view.layer) and not self._can_run_copies:
            self._deny_running(call.process, real)
        return _executing(real, words, environment)

    def _refuse(self, call: Call, asked: Launch, name: str, arguments: list[str]) -> Outcome:
        process, inner = call.process, None
        folder = self._view.seen_of(call.handle(CURRENT_FOLDER))
        if name in wrappers.TASK_LAUNCHERS:
            inner = wrappers.as_tasks(name, arguments, os.path.join(self._folder.shims, "python"))
        elif name == "uv":
            inner = wrappers.from_uv(arguments, folder, asked.environment, self._view.exists)
        what = inner.remark if inner else policy.without_secrets(shlex.join([name, *arguments]))
        kind = REFUSABLE[name]
        refusal = Refusal(
            kind,
            what,
            process.place,
            name if kind == "tracker" else "",
            withheld=policy.withheld(name, arguments),
            destinations=policy.destinations(name, arguments, folder),
        )
        with contextlib.suppress(OSError):
            output, jobs_own = call.handle(1), os.readlink(f"/proc/{process.root}/fd/1")
            refusal.is_awaited = not inner and output.startswith("pipe:") and output != jobs_own
        self._emit(refusal, process)
        if inner is None:
            self.refused.add(process.pid)
            return Rewrite({0: 0}, "exit_group")  # it seems to succeed, so that the script goes on
        call.thread.next_program = Program(name)
        sourcing = "".join(f". {shlex.quote(os.path.join('.', file))}; " for file in inner.sourced)
        script = f'cd "$0" || exit; set -a; {sourcing}exec "$@"'
        words = [_SHELL, "-c", script, inner.folder, *inner.words]
        return _executing(_SHELL, words, {**asked.environment, **inner.variables})


def _own_names(launch: Launch) -> list[str]:
    return [os.path.basename(name) for name in (launch.place.spelling, launch.place.path)]


def _is_named_python(launch: Launch) -> bool:
    return any(map(interpreters.PYTHON.fullmatch, _own_names(launch)))


def _names(asked: Launch, direct: Launch) -> Iterator[tuple[str, list[str]]]:
    """By which it might be known: as it was called, behind links, and behind an interpreter."""
    for name in _own_names(asked):
        yield name, asked.words[1:]
    for name in _own_names(direct):
        yield from filter(None, [interpreters.what_it_runs(name, direct.words[1:])])


def _block(environment: dict[str, str]) -> list[bytes]:
    return [c_string(f"{name}={value}") for name, value in environment.items()]


def _executing(real: str, words: list[str], environment: dict[str, str]) -> Rewrite:
    return Rewrite(
        {0: c_string(real), 1: list(map(c_string, words)), 2: _block(environment)}, "execve"
    )
