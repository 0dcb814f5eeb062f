"""Recognise crashes that the guard or the lack of a device caused, from a whole attempt."""

from __future__ import annotations

import os
import re

from ..evidence.base import Attribution, Failure
from ..evidence.devices import REFUSED_AFTER_FORK, Accelerator
from ..evidence.job import Crash, Refusal
from ..evidence.rehearsal import LoopEnded, Periodic, Reached
from ..paths import shown
from ..protocol.plan import Plan
from ..protocol.stacks import is_library_file
from ..protocol.view import is_within
from .attempt import Attempt

_LACKING_A_FILE = ("FileNotFoundError", "CalledProcessError")
_LACKING_A_PACKAGE = ("ImportError", "ModuleNotFoundError", "PackageNotFoundError")
_COMMAND_NOT_FOUND = "exit status 127"
_NEXT_LINES, _NEXT_SECONDS = 3, 2.0
_ABOUT_DEVICES = re.compile(r"cuda|cudnn|gpu|\bnpu|_npu|[nh]ccl|device|triton|accelerator", re.I)
_INSISTS = re.compile(r"SystemExit|Assertion|RuntimeError|ValueError|Exception|NotImplemented")


def _is_about_devices(crash: Crash) -> bool:
    failure = crash.failure
    inside = failure.frames[-1] if failure.frames else None
    in_device_code = inside is not None and not inside.user and "/torch/cuda/" in inside.file
    # The line alone says little: most lines that move data name a device.
    line = crash.source if failure.type in ("AssertionError", "AttributeError") else ""
    return in_device_code or bool(_ABOUT_DEVICES.search(f"{failure.message} {line}"))


def may_come_from_stand_in(attempt: Attempt) -> bool:
    crash = attempt.crash
    if crash is None or crash.kind in ("target", "arguments", "stdin"):
        return False
    failure = crash.failure
    if failure.simulated or REFUSED_AFTER_FORK.search(failure.message):
        return False
    if failure.attribution is not None:
        is_suspect = failure.attribution.cause in ("stand-in", "no-device")
    else:
        is_suspect = _is_about_devices(crash) or crash.kind == "signal"
    return is_suspect and any(seen.simulated for seen in attempt.of(Accelerator))


def blame_stand_in(failure: Failure) -> Attribution:
    failure.attribution = failure.attribution or Attribution(
        "stand-in",
        "guessed",
        f"it raised {failure.short_headline} on the stand-in accelerator, and might not on a "
        "real one",
    )
    return failure.attribution


def attribute_crash(attempt: Attempt, plan: Plan) -> None:
    crash = attempt.crash
    if crash is None or crash.failure.attribution or crash.kind in ("target", "arguments"):
        return
    refusal = next((r for r in attempt.of(Refusal)[::-1] if _follows_from(crash, r)), None)
    if (
        plan.accelerator == "none"
        and _INSISTS.match(crash.failure.type)
        and _is_about_devices(crash)
    ):
        crash.failure.attribution = Attribution(
            "no-device", "guessed", f"it needs a real accelerator ({crash.failure.short_headline})"
        )
    elif refusal is None and _lacks_work_of_earlier_stage(crash, attempt):
        crash.failure.attribution = Attribution(
            "shortening",
            "guessed",
            f"it needs {shown(crash.missing)}, which an earlier program of the shell script may "
            "write when it is not shortened",
        )
    elif refusal is not None:
        crash.failure.attribution = Attribution(
            "guard",
            "guessed",
            f"the guard refused `{refusal.what}`, and then came {crash.failure.short_headline}",
        )


def lacks_what_the_job_writes(crash: Crash, attempt: Attempt) -> bool:
    """Whether it misses a file in a folder that the job has made, or has written files to."""
    written, folder = attempt.end.diverted, os.path.dirname(crash.missing)
    return bool(crash.missing) and any(
        os.path.dirname(path) == folder or is_within(crash.missing, path) for path in written
    )


def _lacks_work_of_earlier_stage(crash: Crash, attempt: Attempt) -> bool:
    earlier = [record for record in attempt.records if record.script_stage < crash.script_stage]
    if not crash.missing or not any(isinstance(r, LoopEnded) and r.was_cut for r in earlier):
        return False
    tests = {r.site for r in earlier if isinstance(r, Periodic)}
    missed = tests - {r.site for r in earlier if isinstance(r, Reached)}
    return bool(missed) or lacks_what_the_job_writes(crash, attempt)


def _follows_from(crash: Crash, refusal: Refusal) -> bool:
    """Whether the job lacks what the command would have given it.

    No rerun can settle that, since the command must never run.
    """
    failure, there = crash.failure, refusal.place
    if refusal.time > crash.time or refusal.kind == "connection":
        return False
    if refusal.kind == "tracker":
        return any(f"/{refusal.tracker}/" in frame.file for frame in failure.frames) or bool(
            re.search(rf"\b{refusal.tracker}\.", crash.source)
        )
    is_about_a_program = bool(failure.frames) and failure.frames[-1].file.endswith("/subprocess.py")
    if crash.missing and not is_about_a_program:
        is_installed = refusal.withheld == "packages" and is_library_file(crash.missing)
        return is_installed or any(is_within(crash.missing, p) for p in refusal.destinations)
    is_of_the_shell = not failure.frames and crash.kind == "exit"
    is_next_door = there is not None and any(
        frame.file == there.file and 0 <= frame.line - there.line <= _NEXT_LINES
        for frame in (*failure.frames[-1:], failure.place)
        if frame
    )
    is_at_once = is_of_the_shell and crash.time - refusal.time < _NEXT_SECONDS
    if refusal.is_awaited and (is_next_door or is_at_once):
        return True
    if refusal.withheld == "packages":
        lacks_a_program = bool(crash.missing) or _COMMAND_NOT_FOUND in failure.message
        return lacks_a_program or failure.type in (_COMMAND_NOT_FOUND, *_LACKING_A_PACKAGE)
    lacks_a_file = is_of_the_shell or is_next_door or failure.type in _LACKING_A_FILE
    return refusal.withheld == "files" and lacks_a_file
