"""Stand in front of the programs that the job starts.

A shim on PATH catches them by name, in shells too; the patches here catch absolute paths.
"""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Callable
from typing import Any

from ...evidence.job import Refusal
from ...protocol.commands import FILE_COMMANDS, GUARDED
from ..core import frames, patching
from ..core.patching import wrap
from ..core.process import process
from ..core.registry import Registry
from . import files, policy

# Programs that start a job, and so may follow `srun`.
LAUNCHER_PROGRAMS: Registry[str] = Registry()
_REAL_PROGRAM = "DDPDOCTOR_PROGRAM"
_NAMES = "|".join(map(re.escape, GUARDED))
_PATH_IN_SHELL = re.compile(rf"(^|[;&|(`\n]\s*)([\w./~+-]*/({_NAMES}))(?=\s|$)")


def refuse(name: str, arguments: list[str]) -> bool:
    """Record and refuse a command that reaches outward."""
    kind = policy.refusal_kind(name, arguments)
    if kind:
        what = without_secrets(shlex.join([name, *arguments]))
        process.emit(Refusal(kind, what, frames.caller(), name if kind == "tracker" else ""))
    return bool(kind)


def without_secrets(command: str) -> str:
    command = re.sub(r"://[^/\s]*@", "://", command)
    command = re.sub(r"(https?://[^/\s']+)[^\s']*", r"\1/...", command)
    return re.sub(
        r"(?i)(login|token|key|password|secret|authorization|\s-u)\b.*", r"\1 ...", command
    )


def run_shim() -> None:
    """The body of every shim: `sys.argv` is `-c NAME ARGUMENTS`."""
    import shutil

    from . import shell_tools

    name, *arguments = sys.argv[1:]
    if name == "srun":
        _run_here(arguments)
    if refuse(name, arguments):
        return
    if name in FILE_COMMANDS:
        status = shell_tools.run(name, arguments)
        if status is not None:
            sys.exit(status)
        if not process.plan.landlock or shell_tools.may_change_a_cache(name, arguments):
            process.emit(Refusal("file command", shlex.join([name, *arguments])))
            return
    folders = [folder for folder in os.get_exec_path() if folder != process.folder.shims]
    real = os.environ.pop(_REAL_PROGRAM, "") or shutil.which(name, path=os.pathsep.join(folders))
    if not real:
        sys.exit(f"{name}: command not found")
    os.execv(real, [name, *arguments])


def _run_here(arguments: list[str]) -> None:
    """A batch script that ends in `srun python ...` runs its command, without the scheduler."""
    for position, word in enumerate(arguments):
        name = os.path.basename(word)
        if re.fullmatch(r"python[\d.]*|bash", name) or name in LAUNCHER_PROGRAMS:
            process.emit(Refusal("scheduler", "srun (its command was run here)"))
            os.execvp(word, arguments[position:])


def _through_shim(program: str) -> list[str]:
    shim = os.path.join(process.folder.shims, ".any")
    return ["/usr/bin/env", f"{_REAL_PROGRAM}={program}", shim, os.path.basename(program)]


def _guard_shell(line: Any) -> str:
    def reroute(found: re.Match[str]) -> str:
        return found[1] + shlex.join(_through_shim(os.path.expanduser(found[2])))

    guarded = _PATH_IN_SHELL.sub(reroute, os.fsdecode(line))
    return f'PATH={shlex.quote(process.folder.shims)}:"$PATH"; {guarded}'


def _popen(real: Callable[..., None], self: Any, args: Any, *rest: Any, **kwargs: Any) -> None:
    import shutil

    words = [args] if isinstance(args, (str, bytes, os.PathLike)) else list(args)
    if kwargs.get("cwd") is not None:
        kwargs["cwd"] = files.readable(kwargs["cwd"])
    path = (kwargs.get("env") or os.environ).get("PATH", os.defpath)
    if words and kwargs.get("shell"):
        words[0] = _guard_shell(words[0])
    elif words and os.path.basename(os.fsdecode(words[0])) in GUARDED:
        program = shutil.which(os.fsdecode(words[0]), path=path)
        if program and not program.startswith(process.folder.shims):
            words[:1] = _through_shim(program)
    real(self, words, *rest, **kwargs)
    self.args = args


def install() -> None:
    patching.install(
        wrap("subprocess", "Popen.__init__", _popen),
        wrap("os", "system", lambda real, command: real(_guard_shell(command))),
    )
