"""Training loops inside libraries: which to rewrite, and help for those that have settings."""

from __future__ import annotations

import re
from typing import Any

from ...protocol.installed import within_packages
from ..core.registry import Registry

# Packages, as patterns, whose loops are not rewritten: they are shortened by other means.
LEFT_ALONE: Registry[str] = Registry("ddpdoctor")
# Functions that evaluate, in libraries that have no setting for how many batches they take.
EVALUATION_FUNCTIONS: Registry[str] = Registry()
# A library's module can hold a training loop only if it mentions one of these.
FRAMEWORK_NAMES: Registry[str] = Registry()
_IN_PACKAGE = re.compile(r"^(\w+)/(?:.*/)?(\w+)\.py$")
_LOOP_MODULES = ("train", "trainer", "learner", "loops", "validator", "evaluator")
_TRAINER_CLASS = re.compile(rb"^class \w*Trainer\w*\b", re.M)


def holds_training_loop(path: str) -> bool:
    """Whether a library's module is to be shortened as the user's own are."""
    found = _IN_PACKAGE.search(within_packages(path))
    if found is None or any(re.fullmatch(name, found[1]) for name in LEFT_ALONE):
        return False
    try:
        with open(path, "rb") as file:
            text = file.read()
    except OSError:
        return False
    uses_framework = any(name.encode() in text for name in FRAMEWORK_NAMES)
    return uses_framework and (found[2] in _LOOP_MODULES or bool(_TRAINER_CLASS.search(text)))


def at_most(given: Any, most: int) -> Any:
    """Cap a trainer's setting. A fraction or -1 means many; 0 turns the loop off, and is kept."""
    if given == 0:
        return given
    return min(given, most) if type(given) is int and given > 0 else most
