"""Tensors of two devices in one operation, or a tensor on the CPU in an NCCL collective."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.base import Misplaced
from ddpdoctor.evidence.job import Crash
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix, check
from ddpdoctor.paths import place_text, source_line
from ddpdoctor.summary.resuming import resuming_crash

from .known_errors import crash_finding, crashes_of

_ANY_TENSOR = "the job mixes tensors of two devices"


def _fix(tensor: Misplaced, advice: Fix) -> Fix:
    if tensor.is_loose_attribute:
        return Fix(
            "Module.to() moves parameters and buffers, and no other attribute. Register a tensor "
            "as a buffer, and keep layers in an nn.ModuleList.",
            f'self.register_buffer("{tensor.name.rpartition(".")[2]}", ..., persistent=False)'
            if "[" not in tensor.name
            else "",
        )
    if tensor.how == "delivered":
        return Fix("Move every part of the batch to the device, and assign the result of .to().")
    return advice


def _of_crash(crash: Crash, tensor: Misplaced, when: str) -> Finding:
    where = "the CPU" if tensor.device == "cpu" else tensor.device
    finding = crash_finding(crash, f"{tensor.name or 'a tensor'} is left on {where}{when}")
    origin = [("tensor", tensor.look)]
    if tensor.origin is not None:
        origin.append((tensor.how, f"{place_text(tensor.origin)}: {source_line(tensor.origin)}"))
    finding.details[:0] = origin
    finding.evidence.update(tensor=tensor.name, made_at=tensor.origin and place_text(tensor.origin))
    finding.fix = _fix(tensor, finding.fix)
    return finding


@check("device-mismatch")
def device_mismatch(evidence: Evidence) -> Iterator[Finding]:
    """An operation gets tensors on two devices, or an NCCL collective gets one on the CPU."""
    resumed = resuming_crash(evidence)
    crashes = [(crash, "") for crash in evidence.open_crashes()]
    crashes += [(resumed, " when the job resumes")] if resumed else []
    for crash, when in crashes:
        if crash.failure.misplaced is not None:
            yield _of_crash(crash, crash.failure.misplaced, when)
    unnamed = [crash for crash, _ in crashes if crash.failure.misplaced is None]
    yield from crashes_of(unnamed, "device-mismatch", _ANY_TENSOR)
