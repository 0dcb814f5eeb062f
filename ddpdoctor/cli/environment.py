"""`ddpdoctor env`: from the options to a survey and a report."""

from __future__ import annotations

import sys

from .. import diagnosis
from ..evidence.survey import Peers, Surveyed
from ..runner import environment, target
from . import options
from .reporting import Reporting

_SECONDS = 30.0


def run(python: str | None, timeout: float | None, reporting: Reporting) -> int:
    options.require_positive(timeout=timeout)
    checks = diagnosis.load_checks()
    policy = reporting.prepare(checks)
    interpreter = target.find_python(python) if python else sys.executable
    evidence = environment.survey(interpreter, timeout or _SECONDS)
    # One rank speaks for all that reached each other.
    ranks = [node.rank for peers in evidence.of(Peers) for node in peers.nodes]
    if ranks and evidence.of(Surveyed)[0].node.rank != min(ranks):
        return 0  # or the launcher would end the rank that reports
    reporting.save_evidence(evidence, checks)
    return reporting.deliver(diagnosis.diagnose(evidence, checks, policy))
