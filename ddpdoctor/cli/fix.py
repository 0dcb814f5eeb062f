"""`ddpdoctor fix`: examine, patch, examine again, and print or write what was proved."""

from __future__ import annotations

import copy
import io
import linecache
import os
import sys
from dataclasses import replace
from importlib.util import decode_source
from pathlib import Path

from .. import diagnosis
from ..errors import WrongUse
from ..evidence.units import counted
from ..paths import shown
from ..protocol.plan import Command
from ..repair import patches
from ..repair.proof import Cure, Files, Outcome, Prover
from ..report.text import harmless
from ..writing import write_atomically
from . import examine, output
from .planning import Settings
from .progress import Display
from .reporting import Reporting


def run(command: Command, apply: bool, settings: Settings, reporting: Reporting) -> int:
    job = examine.prepare(command, settings, reporting)
    job.plan.is_seeded = True
    with Display(output.console(stderr=True), job.target.label, settings.verbose) as display:

        def examine_with(files: Files) -> Outcome:
            if files:
                display.on_retry("trying a patch")
            plan = copy.deepcopy(job.plan)
            plan.patched = {
                os.path.realpath(p): text.decode("latin-1") for p, text in files.items()
            }
            evidence = replace(job, plan=plan).gather(display)
            _show_as(files)
            if not files:
                reporting.save_evidence(evidence, job.checks, arguments=settings.job_arguments)
            return Outcome(evidence, diagnosis.diagnose(evidence, job.checks, job.policy))

        prover = Prover(examine_with)
        cure = prover.cure()
    report = prover.before.report
    report.command, report.interrupted = "fix", display.interrupted
    if apply and cure.files and not report.interrupted:
        _apply(prover.originals, cure.files)
        report.run.append(("applied", f"to {', '.join(map(shown, cure.files))}"))
        report.verdict = cure.after.report.verdict
        report.run.append(("left", counted(len(cure.after.alarms), "finding")))
    elif not cure.files:
        report.run.append(
            ("patch", "none was proved" if prover.before.alarms else "none is needed")
        )
    status = reporting.deliver(report, to_stderr=True)
    if not reporting.takes_stdout():
        _print_patch(prover.originals, cure)
    return status


def _show_as(files: Files) -> None:
    """So that quoted lines and inline ignores are those of the patched files."""
    linecache.clearcache()
    for path, content in files.items():
        lines = io.StringIO(decode_source(content)).readlines()
        linecache.cache[path] = (len(content), None, lines, path)


def _apply(originals: Files, patched: Files) -> None:
    for path in patched:
        if not os.access(path, os.W_OK) or not os.access(
            os.path.dirname(os.path.realpath(path)), os.W_OK
        ):
            raise WrongUse(f"{shown(path)} cannot be written, so nothing was changed")
        if Path(path).read_bytes() != originals[path]:
            hint = "Run ddpdoctor fix again"
            raise WrongUse(f"{shown(path)} changed meanwhile, so nothing was written", hint)
    for path, content in patched.items():
        write_atomically(Path(path), content)


def _print_patch(originals: Files, cure: Cure) -> None:
    titles = [f"# verified: {harmless(f.title)}".replace("\n", " ") + "\n" for f in cure.findings]
    if sys.stdout.isatty():
        sys.stdout.write("".join(titles) + harmless(patches.readable(originals, cure.files)))
    else:
        output.save(
            output.STDOUT, "".join(titles).encode() + patches.unified(originals, cure.files)
        )
