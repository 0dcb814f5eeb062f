"""The options that commands share, and the parsers of their values."""

from __future__ import annotations

import math
import re
import shlex
from enum import Enum
from typing import Annotated

import typer

from ..errors import WrongUse

START_METHODS = ("fork", "spawn", "forkserver")  # importing the records would delay the start
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*([KMGT]?)(?:i?B|i)?", re.I)
_MATRIX, _REHEARSAL, _SCAN, _VERDICT = "Matrix", "Rehearsal", "Scan", "Exit status"
_JOB, _LIMITS, _GUARD, _REPORT = "The job", "Limits", "Guard", "Report"


class FailOn(str, Enum):
    error = "error"
    warning = "warning"


class StopAt(str, Enum):
    step = "step"
    built = "built"


class AcceleratorKind(str, Enum):
    auto = "auto"
    cuda = "cuda"
    npu = "npu"
    none = "none"


def _option(*names: str, help: str, panel: str, metavar: str | None = None) -> object:
    return typer.Option(
        *names, help=help, rich_help_panel=panel, metavar=metavar, show_default=False
    )


def check_names(incomplete: str) -> list[str]:
    from ..diagnosis import load_checks

    return sorted(check.name for check in load_checks() if check.name.startswith(incomplete))


Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="TARGET [-- ARGS]",
        help="train.py, data.py:name, a folder to scan, or after -- a line such as torchrun ...",
        show_default=False,
    ),
]
Module = Annotated[
    str | None,
    _option(
        "-m", "--module", metavar="MODULE", help="Run a module, as python -m does.", panel=_JOB
    ),
]
Collate = Annotated[
    str | None,
    _option(
        "--collate",
        metavar="FILE.py:NAME",
        help="The collate function for a dataset target.",
        panel=_JOB,
    ),
]
BatchSize = Annotated[
    int | None,
    _option(
        "--batch-size", metavar="N", help="The batch size for a dataset target (8).", panel=_JOB
    ),
]
Python = Annotated[
    str | None,
    _option(
        "--python",
        metavar="PATH",
        help="The job's interpreter, if not ddpdoctor's own.",
        panel=_JOB,
    ),
]
Nproc = Annotated[
    int | None,
    _option(
        "--nproc",
        metavar="N",
        help="Ranks to start (2 where the script needs a launcher).",
        panel=_JOB,
    ),
]
WorldSize = Annotated[
    int | None,
    _option(
        "--world-size", metavar="N", help="The real job's ranks, where fewer run here.", panel=_JOB
    ),
]
Accelerator = Annotated[
    AcceleratorKind,
    _option(
        "--accelerator",
        metavar="KIND",
        help="cuda, npu, none, or auto: the real device if there is one, else a stand-in.",
        panel=_JOB,
    ),
]
Stop = Annotated[
    StopAt,
    _option(
        "--stop-at",
        metavar="WHERE",
        help="step, or built: examine loaders as they are built, and stop before the model.",
        panel=_JOB,
    ),
]
Workers = Annotated[
    str | None,
    _option(
        "--workers",
        metavar="0,1,8",
        help="Worker counts to try (0, 1, and the loader's own or 2).",
        panel=_MATRIX,
    ),
]
StartMethods = Annotated[
    str | None,
    _option(
        "--start-methods",
        metavar="fork,spawn",
        help="Start methods to try (all three).",
        panel=_MATRIX,
    ),
]
Timeout = Annotated[
    float | None,
    _option(
        "--timeout",
        metavar="S",
        help="Seconds for the whole run (3600; a scan has no limit).",
        panel=_LIMITS,
    ),
]
PeerTimeout = Annotated[
    float | None,
    _option("--timeout", metavar="S", help="Seconds to wait for other ranks (30).", panel=_LIMITS),
]
SampleTimeout = Annotated[
    float | None,
    _option(
        "--sample-timeout",
        metavar="S",
        help="Seconds for one sample (30; 90 while it computes).",
        panel=_LIMITS,
    ),
]
MaxMemory = Annotated[
    str | None,
    _option(
        "--max-memory",
        metavar="SIZE",
        help="How much one scanning process may grow, such as 2G.",
        panel=_LIMITS,
    ),
]
Limit = Annotated[
    int | None,
    _option(
        "--limit", metavar="N", help="Scan only the first N samples of each dataset.", panel=_LIMITS
    ),
]
Sample = Annotated[
    float | None,
    _option(
        "--sample",
        metavar="FRACTION",
        help="Scan an evenly spread part, such as 0.01.",
        panel=_SCAN,
    ),
]
Shard = Annotated[
    str | None,
    _option(
        "--shard",
        metavar="I/N",
        help="Scan part I of N, from 0; `report` merges them.",
        panel=_SCAN,
    ),
]
NumClasses = Annotated[
    int | None,
    _option(
        "--num-classes",
        metavar="N",
        help="Hold labels to 0 to N-1, whatever the loss takes.",
        panel=_SCAN,
    ),
]
IgnoreLabel = Annotated[
    list[int] | None,
    _option(
        "--ignore-label",
        metavar="N",
        help="A label that the loss ignores, such as 255.",
        panel=_SCAN,
    ),
]
State = Annotated[
    str | None,
    _option(
        "--state", metavar="PATH", help="Keep the progress there, not in the cache.", panel=_SCAN
    ),
]
Resume = Annotated[
    bool, _option("--resume", help="Go on where the last scan of this target ended.", panel=_SCAN)
]
BadList = Annotated[
    str | None,
    _option(
        "--bad-list", metavar="PATH", help="Write the bad indexes and files there.", panel=_REPORT
    ),
]
Steps = Annotated[
    int | None,
    _option("--steps", metavar="N", help="Turns of each training loop (12).", panel=_REHEARSAL),
]
Epochs = Annotated[
    int | None, _option("--epochs", metavar="N", help="Epochs (2).", panel=_REHEARSAL)
]
MaxBatch = Annotated[
    int | None,
    _option("--max-batch-size", metavar="N", help="Cut each batch to N samples.", panel=_REHEARSAL),
]
ShapeOnly = Annotated[
    bool | None,
    _option(
        "--shape-only/--no-shape-only",
        help="Skip the model's heavy kernels. By default, if it is too large or slow here.",
        panel=_JOB,
    ),
]
GpuMemory = Annotated[
    str | None,
    _option(
        "--gpu-memory",
        metavar="SIZE",
        help="The memory of one device of the real job, such as 80G.",
        panel=_REHEARSAL,
    ),
]
ResumeArgs = Annotated[
    str | None,
    _option(
        "--resume-args",
        metavar="ARGS",
        help="How the script resumes, if that is not found: '--from {checkpoint}'.",
        panel=_REHEARSAL,
    ),
]
AllowWrite = Annotated[
    list[str] | None,
    _option(
        "--allow-write",
        metavar="DIR",
        help="Let the job really write there, such as a cache. Its files are then unprotected.",
        panel=_GUARD,
    ),
]
Offline = Annotated[
    bool, _option("--offline", help="Refuse connections to other machines.", panel=_GUARD)
]
Json = Annotated[
    str | None,
    _option(
        "--json",
        metavar="PATH",
        help="Also write JSON; - prints it, and nothing else.",
        panel=_REPORT,
    ),
]
Sarif = Annotated[
    str | None, _option("--sarif", metavar="PATH", help="Also write SARIF 2.1.0.", panel=_REPORT)
]
Markdown = Annotated[
    str | None, _option("--markdown", metavar="PATH", help="Also write Markdown.", panel=_REPORT)
]
Html = Annotated[
    str | None, _option("--html", metavar="PATH", help="Also write one HTML file.", panel=_REPORT)
]
Evidence = Annotated[
    str | None,
    _option(
        "--evidence",
        metavar="PATH",
        help="Also save the run's records, without secrets; `report` diagnoses them.",
        panel=_REPORT,
    ),
]
Fail = Annotated[
    FailOn | None,
    _option(
        "--fail-on",
        metavar="LEVEL",
        help="What gives exit status 1: error (the default), or warning too.",
        panel=_VERDICT,
    ),
]
Ignore = Annotated[
    list[str] | None,
    typer.Option(
        "--ignore",
        metavar="CHECK",
        help="Leave out this check's findings.",
        rich_help_panel=_VERDICT,
        autocompletion=check_names,
        show_default=False,
    ),
]
RequireComplete = Annotated[
    bool, _option("--require-complete", help="Exit 3 if anything was not examined.", panel=_VERDICT)
]
Notes = Annotated[
    bool, _option("--notes", help="Print notes in full, with their advice.", panel=_REPORT)
]
Verbose = Annotated[
    bool,
    _option(
        "-v", "--verbose", help="Show the script's output, and patches that failed.", panel=_REPORT
    ),
]


def require_positive(**numbers: float | None) -> None:
    for name, number in numbers.items():
        if number is not None and not 0 < number < math.inf:
            raise WrongUse(f"--{name.replace('_', '-')} must be more than 0, not {number:g}")


def parse_workers(text: str | None) -> list[int] | None:
    if text is None:
        return None
    if not re.fullmatch(r"\s*[0-9]+\s*(,\s*[0-9]+\s*)*", text):
        raise WrongUse(f"--workers takes counts such as 0,1,8, not {text!r}")
    return sorted({int(part) for part in text.split(",")})


def parse_start_methods(text: str | None) -> list[str] | None:
    if text is None:
        return None
    methods = list(dict.fromkeys(part.strip() for part in text.split(",")))
    for method in methods:
        if method not in START_METHODS:
            raise WrongUse(f"--start-methods takes {', '.join(START_METHODS)}, not {method!r}")
    return methods


def parse_shard(text: str | None) -> list[int] | None:
    if text is None:
        return None
    found = re.fullmatch(r"([0-9]+)/([0-9]+)", text.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise WrongUse(f"--shard takes I/N with I from 0 to N-1, such as 0/4, not {text!r}")
    return [int(found[1]), int(found[2])]


def parse_words(text: str | None) -> list[str]:
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise WrongUse(f"--resume-args cannot be split into words: {error}") from error


def parse_size(text: str | None, option: str) -> int | None:
    if text is None:
        return None
    found = _SIZE.fullmatch(text.strip())
    size = int(float(found[1]) * 1024 ** " KMGT".index(found[2].upper() or " ")) if found else 0
    if size < 1 << 20:
        raise WrongUse(f"{option} takes a size of 1M or more, such as 512M or 2G, not {text!r}")
    return size
