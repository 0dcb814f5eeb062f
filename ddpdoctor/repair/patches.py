"""Choose the patch for a finding."""

from __future__ import annotations

import difflib
import io
import tokenize

from ..evidence.base import Frame
from ..finding import Finding, Report
from ..paths import shown
from . import device_moves, handles, lifting, scripts, training
from .editing import NoSafePatch, Project

_HANDLES = ("ctypes-library", "ctypes-pointer", "hdf5", "lmdb", "file", "database")
_DEFINITIONS = ("local-function", "local-class", "under-guard")


def _loaders(finding: Finding, report: Report) -> list[tuple[str, Frame]]:
    names = finding.evidence.get("loaders", [])
    return [(x.name, x.place) for x in report.loaders if x.name in names and x.place]


def edit(project: Project, finding: Finding, report: Report) -> None:
    """Raises NoSafePatch. A project that has raised it may be half edited."""
    place, evidence, check = finding.place, finding.evidence, finding.check
    kind = evidence.get("kind")
    if place is None:
        raise NoSafePatch("it has no line in your code")
    if check == "unpicklable-object" and kind == "lambda":
        lifting.lift_lambda(project.source(place.file), place.line, evidence["path"])
    elif check == "unpicklable-object" and kind in _DEFINITIONS:
        lifting.lift_definition(project.source(place.file), place.line)
    elif check == "shared-handle" or (check == "unpicklable-object" and kind in _HANDLES):
        handles.open_lazily(project.source(place.file), place.line)
    elif check == "missing-main-guard":
        scripts.add_main_guard(project.source(place.file), place.line)
    elif check == "missing-set-epoch" and "sampler" in evidence:
        scripts.call_set_epoch(project.source(place.file), place.line, evidence["sampler"])
    elif check == "stale-gradients":
        if evidence["has_others_gradients"]:
            raise NoSafePatch("only you know which backward passes belong to this step")
        mend = training.clear_gradients if kind == "carried" else training.clear_after_step
        mend(project.source(place.file), place.line, evidence["optimizer"])
    elif check == "trains-in-eval-mode":
        if not evidence["was_all_training"]:
            raise NoSafePatch("train() would also wake layers that were in eval mode before")
        lines = evidence["validates_to_line"], evidence["trains_at_line"]
        training.switch_back(project.source(place.file), place.line, *lines)
    elif check == "duplicate-randomness" and evidence["across"] != ["ranks"]:
        for _, built in _loaders(finding, report):
            scripts.seed_each_worker(
                project.source(built.file), built.line, evidence["generator"], kind or ""
            )
    elif check == "device-in-worker" and not evidence["path"]:
        source = project.source(place.file)
        device, calls, is_nested = device_moves.moves_at(source, place.line)
        for name, built in _loaders(finding, report):
            if not evidence["library_moves_batches"]:
                loop_source = project.source(built.file)
                device_moves.move_in_loop(loop_source, name, built.line, device, is_nested)
        device_moves.take_out(source, calls)
    else:
        raise NoSafePatch("there is no mechanical cure for this kind")


def unified(before: dict[str, bytes], after: dict[str, bytes]) -> bytes:
    """As `git apply` and `patch -p1` take it, in the files' own encodings."""
    lines = []
    for path in sorted(after):
        names = [f"{side}/{shown(path)}".encode("utf-8", "surrogateescape") for side in "ab"]
        names = [name + b"\t" * (b" " in name) for name in names]
        old, new = (io.BytesIO(files[path]).readlines() for files in (before, after))
        for line in difflib.diff_bytes(difflib.unified_diff, old, new, names[0], names[1]):
            lines.append(
                line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
            )
    return b"".join(lines)


def readable(before: dict[str, bytes], after: dict[str, bytes]) -> str:
    encodings = {p: tokenize.detect_encoding(io.BytesIO(after[p]).readline)[0] for p in after}
    texts = (unified(before, {p: after[p]}).decode(encodings[p], "replace") for p in sorted(after))
    return "".join(texts).replace("\r\n", "\n")
