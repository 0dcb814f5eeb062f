"""Recognise crashes that the guard or the lack of a device caused, from a whole attempt."""

from __future__ import annotations

import os
import re

from ..evidence.base import Attribution
from ..evidence.devices import REFUSED_AFTER_FORK, Accelerator
from ..evidence.job import Crash, Refusal
from ..protocol.plan import Plan
from .attempt import Attempt

# As coreutils, the shell and compilers word it. Python's own errors are judged in the probe.
_DENIED = re.compile(r"^(?!\w*Error\b|\s)(.*): Permission denied$", re.M)
_NOT_THERE = re.compile(
    r"^(?!\w*Error\b|\s).*?([^\s'\u2018]+)['\u2019]?"
    r": (Directory nonexistent|No such file or directory)$",
    re.M,
)
_FOLLOWS_A_COMMAND = re.compile(r"FileNotFound|CalledProcess|NotADirectory|OSError|exit|SystemExit")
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


def attribute_crash(attempt: Attempt, plan: Plan) -> None:
    crash = attempt.crash
    if crash is None or crash.failure.attribution or crash.kind in ("target", "arguments"):
        return
    denied = _DENIED.search(attempt.end.output) if plan.landlock else None
    denied = denied or _missed_in_scratch(attempt)
    refusal = next((r for r in attempt.of(Refusal) if _follows_from(crash, r)), None)
    if denied and (_FOLLOWS_A_COMMAND.match(crash.failure.type) or "system" in crash.source):
        crash.failure.attribution = Attribution(
            "guard",
            "guessed",
            f"the guard kept a file from another program ({denied[0].strip()}), and then came "
            f"{crash.failure.headline}. To let the job really write there, add --allow-write DIR",
        )
    elif (
        plan.accelerator == "none"
        and _INSISTS.match(crash.failure.type)
        and _is_about_devices(crash)
    ):
        crash.failure.attribution = Attribution(
            "no-device", "guessed", f"it needs a real accelerator ({crash.failure.short_headline})"
        )
    elif refusal is not None:
        crash.failure.attribution = Attribution(
            "guard",
            "guessed",
            f"the guard refused `{refusal.what}`, and then came {crash.failure.headline}",
        )


def _missed_in_scratch(attempt: Attempt) -> re.Match[str] | None:
    """Other programs see neither the files nor the folders that the job has made."""
    for found in _NOT_THERE.finditer(attempt.end.output):
        path = os.path.realpath(found[1])
        places = (path, os.path.dirname(path))
        if any(place in attempt.end.diverted and not os.path.exists(place) for place in places):
            return found
    return None


def _follows_from(crash: Crash, refusal: Refusal) -> bool:
    if refusal.kind == "tracker":
        return refusal.tracker in crash.source + crash.failure.message
    if refusal.kind == "installer" and "ImportError" in crash.failure.type.replace(
        "ModuleNotFound", "Import"
    ):
        return True
    here, there = crash.failure.place, refusal.place
    is_next_door = bool(
        here and there and here.file == there.file and 0 <= here.line - there.line <= 3
    )
    return is_next_door or bool(_FOLLOWS_A_COMMAND.match(crash.failure.type))
