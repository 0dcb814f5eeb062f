"""`ddpdoctor report`: render and merge saved reports, and diagnose saved evidence."""

from __future__ import annotations

import os

from .. import diagnosis, evidence_file
from ..documents import read_json
from ..errors import WrongUse
from ..finding import Check, Report
from ..report import merging, saved
from .reporting import Reporting


def run(files: list[str], reporting: Reporting) -> int:
    checks = diagnosis.load_checks()
    reporting.prepare(checks)
    if overwritten := set(map(os.path.realpath, reporting.paths())) & set(
        map(os.path.realpath, files)
    ):
        raise WrongUse(f"{overwritten.pop()} is to be read, and would be overwritten")
    return reporting.deliver(merging.merge([_report(name, checks, reporting) for name in files]))


def _report(name: str, checks: list[Check], reporting: Reporting) -> Report:
    document = read_json(name)
    if evidence_file.is_evidence(document):
        recording = evidence_file.decode(document, name)
        return recording.diagnose(checks, reporting.policy_over(recording.configuration))
    if reporting.fail_on or reporting.ignore or reporting.require_complete:
        raise WrongUse(
            f"{name} is not evidence, so its verdict stands",
            "--fail-on, --ignore and --require-complete apply to files saved with --evidence",
        )
    return saved.decode(document, name)
