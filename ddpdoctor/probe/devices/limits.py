"""Recognise failures that come from the lack of a real device, and so are not the user's."""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import takewhile

from ...evidence.base import Attribution, Failure
from ...evidence.devices import REFUSED_AFTER_FORK
from ...protocol.installed import within_packages
from ..core import frames
from ..core.process import process
from ..core.registry import Registry
from .context import context

# Patterns of the messages that say a real device is needed, and that the CPU will not do.
NEEDS_DEVICE: Registry[str] = Registry()
BEYOND_STAND_IN: Registry[str] = Registry()
# Each tells whether an error comes from something that its stand-in lacks.
LACKS: Registry[Callable[[BaseException], bool]] = Registry()
# Folders in site-packages, as patterns, whose code runs only on a real GPU.
KERNEL_FOLDERS: Registry[str] = Registry()


def explain(error: BaseException) -> Attribution | None:
    failure = frames.describe(error)
    headline = failure.short_headline
    if process.scanning and not context.simulated and REFUSED_AFTER_FORK.search(failure.message):
        return Attribution(
            "probe",
            "guessed",
            "it uses the device, which a scanning process cannot, as it is forked",
        )
    is_out_of_memory = isinstance(error, MemoryError) or "can't allocate memory" in failure.message
    if is_out_of_memory and not process.is_loading():
        return Attribution(
            "machine", "guessed", f"it needs more memory than this machine has ({headline})"
        )
    if failure.simulated or (context.kind and not context.simulated):
        return None
    is_beyond = any(lacks(error) for lacks in LACKS) or _says(BEYOND_STAND_IN, failure.message)
    if context.simulated and (is_beyond or _is_in_kernel_library(failure)):
        return Attribution(
            "stand-in", "guessed", f"the stand-in accelerator cannot do what it needs ({headline})"
        )
    if _says(NEEDS_DEVICE, failure.message):
        return Attribution("no-device", "guessed", f"it needs a real accelerator ({headline})")
    return None


def _says(patterns: Registry[str], message: str) -> bool:
    return any(re.search(pattern, message, re.I) for pattern in patterns)


def _is_in_kernel_library(failure: Failure) -> bool:
    below_user_code = takewhile(lambda frame: not frame.user, reversed(failure.frames))
    files = [frame.file for frame in below_user_code]
    return any(
        re.match(f"{folder}/", within_packages(file)) for folder in KERNEL_FOLDERS for file in files
    )


def resumes_stand_in(error: BaseException) -> bool:
    """If a sample failed because the stand-in was paused, turn it on and say so."""
    message = frames.describe(error).message
    needs_it = _says(NEEDS_DEVICE, message) or REFUSED_AFTER_FORK.search(message)
    return bool(needs_it) and context.resume_stand_in()
