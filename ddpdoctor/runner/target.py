"""Turn what the user typed into the command that starts the job."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
import shutil
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from ..errors import WrongUse
from ..protocol import slurm
from . import batch
from .guard.wrappers import TASK_LAUNCHERS

_PYTHON = re.compile(r"python[\d.]*")
_OBJECT = re.compile(r"(.+):([^\W\d][\w.]*)")
_MODULE = re.compile(r"[^\W\d][\w.]*")
_TORCHRUN = ["-m", "torch.distributed.run"]
_FOLDER_ENTRY = ["-m", "ddpdoctor.probe.entry.folder"]
_LAUNCHERS = (
    *("torch.distributed.run", "torch.distributed.launch", "paddle.distributed.launch"),
    *("accelerate.commands.launch", "deepspeed.launcher.runner"),
)
# The probe takes a launcher's place before its module is looked for, so it need not be installed.
_PROGRAMS = ("torchrun", "accelerate", "deepspeed", "fleetrun")
_WRAPPERS = ("uv", "conda", "mamba", "micromamba", "pixi", "poetry", "pdm", "pipenv")
# They change how a command is scheduled or logged, and not what it does.
_PREFIXES = ("env", "nohup", "time", "exec")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
_PREFIX_OPTIONS_WITH_VALUE = ("-u", "--unset", "-C", "--chdir", "-f", "--format", "-o", "--output")


@dataclass(frozen=True)
class Target:
    python: str
    # What follows `python`; or, for a shell script, the whole command.
    arguments: list[str]
    label: str
    is_shell: bool = False
    has_launcher: bool = False
    is_object: bool = False
    package: str = ""
    folder: Path = Path()
    variables: tuple[tuple[str, str], ...] = ()
    unset: tuple[str, ...] = ()
    start_in: str = "."
    # Slurm's options, for a job that runs under it.
    batch: slurm.Options | None = None

    @property
    def is_folder(self) -> bool:
        return self.arguments[:2] == _FOLDER_ENTRY

    @property
    def can_add_launcher(self) -> bool:
        return not (self.is_shell or self.has_launcher or self.is_object)

    def command(self, adds_launcher: bool) -> list[str]:
        if self.is_shell:
            return self.arguments
        launcher = [*_TORCHRUN, "--nproc-per-node=unknown"] if adds_launcher else []
        return [self.python, *launcher, *self.arguments]


@dataclass
class _Setting:
    """What stands before the command, as in `nohup env -u DEBUG SEED=1 python train.py`."""

    variables: dict[str, str]
    unset: list[str]
    start_in: str = "."


def _without_prefixes(words: list[str]) -> tuple[_Setting, list[str]]:
    setting, prefix = _Setting({}, []), ""
    while words:
        word, is_file = words[0], Path(words[0]).is_file()
        if (found := _ASSIGNMENT.fullmatch(word)) and not is_file:
            setting.variables[found[1]] = found[2]
        elif Path(word).name in _PREFIXES and (os.path.isabs(word) or not is_file):
            prefix = Path(word).name
        elif prefix and word.startswith("-"):
            option, has_value, value = word.partition("=")
            if option in _PREFIX_OPTIONS_WITH_VALUE and not has_value:
                value, words = "".join(words[1:2]), words[1:]
            if option in ("-u", "--unset"):
                setting.unset.append(value)
            elif option in ("-C", "--chdir"):
                setting.start_in = value
            elif prefix == "env" and option != "--":
                raise WrongUse(f"ddpdoctor cannot follow `env {word}`", "Put the line in a script")
        else:
            break
        words = words[1:]
    return setting, words


def parse(
    words: list[str],
    python: str,
    module: str | None,
    collate: str | None,
    batch_size: int | None,
    scans: bool,
) -> Target:
    if module is not None:
        words = ["python", "-m", module, *words]
    setting, words = _without_prefixes(words)
    if not words:
        raise WrongUse("no target was given", "Name the script, as in: ddpdoctor check train.py")
    first, *rest = words
    if scans and Path(first).is_dir():
        if rest or collate or batch_size:
            raise WrongUse(
                f"{first} is a folder, which takes no arguments, --collate or --batch-size"
            )
        return Target(python, [*_FOLDER_ENTRY, first], first, is_object=True)
    named = _OBJECT.fullmatch(first)
    if named and not Path(first).exists():
        return _object(python, first, named[1], [collate or "", str(batch_size or ""), *rest])
    if collate or batch_size:
        raise WrongUse("--collate and --batch-size go with a target of the form file.py:name")
    if setting.start_in == ".":
        target = _command(python, first, rest)
    else:
        target = replace(_shell(python, words, _script_in(words)), start_in=setting.start_in)
    if not os.path.isdir(target.start_in):
        raise WrongUse(f"no such folder: {target.start_in}")
    return replace(target, variables=tuple(setting.variables.items()), unset=tuple(setting.unset))


def _object(python: str, target: str, location: str, rest: list[str]) -> Target:
    is_file = location.endswith(".py") or "/" in location
    if is_file:
        _require_file(location)
    package = "" if is_file else location.partition(".")[0]
    arguments = ["-m", "ddpdoctor.probe.entry.target", target, *rest]
    folder = Path(location).parent if is_file else Path()
    return Target(python, arguments, target, is_object=True, package=package, folder=folder)


def _command(python: str, first: str, rest: list[str]) -> Target:
    program = Path(first).name
    if program == "accelerate" and rest[:1] != ["launch"]:
        raise WrongUse("after `accelerate`, expected `launch`")
    if program in _PROGRAMS:
        return _launched(python, ["-m", program, *rest])
    if _PYTHON.fullmatch(program):
        return _python_line(find_python(first) if "/" in first else python, rest)
    is_program = not Path(first).is_file() or os.path.isabs(first)
    if program == "horovodrun" and is_program:
        hint = "Name the script itself, with --nproc 2 for several ranks"
        raise WrongUse(f"ddpdoctor cannot take the place of {program}", hint)
    if program == "sbatch" and is_program:
        options, words = slurm.split(rest)
        if not words:
            raise WrongUse("after `sbatch`, expected a script")
        _require_file(words[0])
        return _shell(python, ["bash", *words], words[0], options)
    if program in ("bash", "sh", "zsh") and is_program:
        return _shell(python, [first, *rest], " ".join([first, *rest[:1]]))
    if program in TASK_LAUNCHERS and is_program:
        return _shell(python, [program, *rest], _script_in(rest))
    if program in _WRAPPERS and "run" in rest:
        return _shell(python, [first, *rest], _script_in(rest))
    _require_file(first)
    if _is_shell_script(first):
        return _shell(python, ["bash", first, *rest], first)
    return Target(python, [first, *rest], first, folder=Path(first).parent)


def _python_line(python: str, words: list[str]) -> Target:
    while words and words[0] in ("-u", "-B"):  # both are in force anyway
        words = words[1:]
    if len(words) > 1 and words[0] == "-m":
        if words[1] in _LAUNCHERS:
            return _launched(python, words)
        return Target(python, words, f"-m {words[1]}", package=words[1].partition(".")[0])
    if not words or words[0].startswith("-"):
        raise WrongUse("after `python`, expected a script or -m MODULE")
    _require_file(words[0])
    return Target(python, words, words[0], folder=Path(words[0]).parent)


def _launched(python: str, words: list[str]) -> Target:
    package = _module_in(words).partition(".")[0]
    return Target(python, words, _script_in(words), has_launcher=True, package=package)


def _shell(
    python: str, words: list[str], label: str, submitted: slurm.Options | None = None
) -> Target:
    lines, options = [words], None
    if len(words) > 1 and words[0] not in TASK_LAUNCHERS and os.path.isfile(words[1]):
        with contextlib.suppress(OSError):
            text = Path(words[1]).read_text("utf-8-sig", "replace")
            options = batch.directives(words[1], text)
            joined = text.replace("\\\n", " ")
            lines = [line.partition("#")[0].split() for line in joined.splitlines()]
    if submitted is not None:
        options = {**(options or {}), **submitted}
    elif options is None and any("srun" in line for line in lines):
        options = batch.of_allocation(os.environ)
    # The job comes last, after whatever prepares it.
    module = next(filter(None, map(_module_in, reversed(lines))), "")
    target = Target(python, words, label, is_shell=True, package=module.partition(".")[0])
    if options is None:
        return target
    if "chdir" in options:
        target = replace(target, arguments=[words[0], os.path.abspath(words[1]), *words[2:]])
    return replace(target, batch=options, start_in=options.get("chdir", "."))


def _module_in(words: list[str]) -> str:
    """The job's own module in a launch line. It is the user's code, even where it is installed."""
    for word, following in pairwise(words):
        if word.endswith(".py"):
            break
        is_module = word in ("-m", "--module") and _MODULE.fullmatch(following)
        if is_module and following not in (*_LAUNCHERS, *_PROGRAMS, "pip"):
            return following
    return ""


def _script_in(words: list[str]) -> str:
    if module := _module_in(words):
        return f"-m {module}"
    return next((word for word in words if word.endswith(".py")), "the launched job")


def _is_shell_script(path: str) -> bool:
    with open(path, "rb") as file:
        return path.endswith((".sh", ".sbatch", ".slurm")) or bool(
            re.match(rb"#!.*\b(ba|z|da)?sh\b", file.readline(200))
        )


def _require_file(name: str) -> None:
    path = Path(name)
    if path.is_dir():
        raise WrongUse(f"{name} is a folder", "Name the training script, or file.py:name")
    if not path.is_file():
        there = [p.name for p in path.parent.glob("*.py")] if path.parent.is_dir() else []
        close = difflib.get_close_matches(path.name, there, n=1)
        hint = f"Did you mean {path.parent / close[0]}?" if close else ""
        raise WrongUse(f"no such file: {name}", hint)
    if not os.access(path, os.R_OK):
        raise WrongUse(f"cannot read {name}: permission denied")
    if path.suffix == ".ipynb":
        raise WrongUse(f"{name} is a notebook", "Export it: jupyter nbconvert --to script")


def find_python(name: str) -> str:
    found = shutil.which(name)
    if found is None:
        raise WrongUse(f"no such interpreter: {name}")
    return os.path.abspath(found)  # not resolved: a virtual environment's python is a link
