"""Which uses of an outward-reaching program only read, and may run."""

from __future__ import annotations

import re

from ...evidence.job import RefusalKind
from ...protocol.commands import REFUSABLE
from ..core.registry import Registry

# Uses of a library's own program that only read, as the program's name and its verb.
READING_COMMANDS: Registry[tuple[str, str]] = Registry()
_READING_VERBS = {
    "git": "status log diff show describe rev-parse rev-list ls-files ls-tree ls-remote cat-file "
    "symbolic-ref show-ref for-each-ref name-rev merge-base diff-index check-ignore version "
    "blame grep clone",
    "scontrol": "show",
    "kubectl": "get describe version",
    "gsutil": "ls cat stat du",
    "rclone": "ls cat lsf",
    **dict.fromkeys(("pip", "pip3", "conda", "mamba", "micromamba"), "list show freeze info"),
}
_GIT_LISTING_FLAGS = {"-v", "-a", "-r", "--list", "--show-current", "--get", "--points-at"}
_SENDS_DATA = re.compile(
    r"-[a-zA-Z]*[TdF].*|--(upload-file|data.*|form.*|json|post-.*|body-.*)"
    r"|(-X|--request=|--method=)?(PUT|POST|PATCH|DELETE)"
)
_REMOTE = re.compile(r"[\w.@-]+:")


def refusal_kind(name: str, arguments: list[str]) -> RefusalKind | None:
    """Why the command must not run, or nothing."""
    kind = REFUSABLE.get(re.sub(r"^pip3\.\d+$", "pip", name))
    return None if not kind or _only_reads(name, arguments) else kind


def _only_reads(name: str, arguments: list[str]) -> bool:
    if arguments in (["--version"], ["--help"]):
        return True
    if name == "curl":
        return not any(_SENDS_DATA.fullmatch(word) for word in arguments)
    if name == "wget":
        return not any(word.startswith(("--post-", "--body-", "--method")) for word in arguments)
    words = _operands(arguments)
    if not words:
        return False
    if name == "git" and words[0] in ("branch", "tag", "remote", "config"):
        listing = _GIT_LISTING_FLAGS.intersection(arguments) or "get-url" in words
        return len(words) == 1 or bool(listing) or (words[0] == "config" and len(words) == 2)
    if name in ("aws", "gsutil") and "cp" in words[:2]:
        return arguments[-1] == "-" or not _REMOTE.match(words[-1])
    if name == "aws":
        return words[:2] == ["s3", "ls"]
    return words[0] in _READING_VERBS.get(name, "").split() or (name, words[0]) in READING_COMMANDS


def _operands(arguments: list[str]) -> list[str]:
    """The words that are neither options nor the values of git's global ones."""
    return [
        word
        for before, word in zip(["", *arguments], arguments)
        if not word.startswith("-") and before not in ("-C", "-c", "--git-dir", "--work-tree")
    ]
