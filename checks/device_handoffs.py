"""Device tensors that are handed to another process or thread."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ddpdoctor.evidence.base import Frame, innermost_user_frame
from ddpdoctor.evidence.devices import (
    REFUSED_AFTER_FORK,
    Accelerator,
    DeviceInChild,
    DeviceInThread,
    HandOff,
)
from ddpdoctor.evidence.job import Crash
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix, Severity, check
from ddpdoctor.paths import place_text

from .common import listed, message_text

_ALLOWED = (
    "allowed",
    "CUDA: between spawned processes, while the sender keeps the tensor\n"
    "NPU: the same from torch_npu 7.2.0 on, but never share_memory_()\n"
    "XPU and MPS: not at all\n"
    "None of them works in a child forked after the device was used",
)
_THROUGH_THE_CPU = Fix(
    "Compute here, and post-process or save there: copy the result to shared CPU memory, and "
    "queue that. The other process then needs no device.",
    "queue.put(result.detach().cpu().share_memory_())",
)
# The first post-release of each line of torch_npu that has queue IPC; from 2.7.1 on all do.
_NPU_IPC_SINCE = {(2, 1, 0): 17, (2, 6, 0): 3}
_REAL_REFUSALS = re.compile(r"NpuStorage|is not supported in npu|only available on CPU")
_NO_CONTEXT = re.compile(r"\b107002\b|The context is empty")


def npu_can_share(version: str) -> bool | None:
    found = re.match(r"(\d+)\.(\d+)\.(\d+)(?:\.post(\d+))?", version)
    if not found:
        return None
    line = (int(found[1]), int(found[2]), int(found[3]))
    return line >= (2, 7, 1) or int(found[4] or 0) >= _NPU_IPC_SINCE.get(line, 1000)


def _crashes(evidence: Evidence, *patterns: re.Pattern[str]) -> list[Crash]:
    crashes = [crash for crash in evidence.of(Crash) if not crash.failure.attribution]
    return [c for c in crashes if any(p.search(c.failure.message) for p in patterns)]


def _judge(given: HandOff) -> tuple[Severity, str] | None:
    """The severity and effect of a hand-over on which no child failed; None if it is harmless."""
    if given.via == "share_memory_":
        return None if given.kind == "cuda" else ("error", "this device does not support it")
    if given.method == "fork" and given.via == "process":
        return "note", "the child was not seen to use it, and would fail if it did"
    if given.kind == "cuda":
        return "note", "it works, but the receiver takes a context and device memory of its own"
    if given.kind == "npu" and given.method != "fork":
        match npu_can_share(given.version):
            case True:
                return "note", "it works with CANN 8.3.RC1 and HDK 25.3.RC1 or later"
            case None:
                return (
                    "warning",
                    "it fails before torch_npu 7.2.0 (2.1.0.post17, 2.6.0.post3, 2.7.1)",
                )
    return "error", "this device cannot share it that way"


def _refused_child(
    evidence: Evidence, kind: str, simulated: bool, used_at: Frame | None, started_at: Frame | None
) -> Finding:
    forked = [h for h in evidence.of(HandOff) if h.tensors and h.method == "fork"]
    given = next((h for h in forked if h.place == started_at or h.via == "queue"), None)
    what = f"the {kind.upper()} tensor in {listed(given.tensors)}" if given else kind.upper()
    details = [("used at", place_text(used_at))] if used_at and given else []
    details += [("started at", place_text(started_at))] if started_at and not given else []
    fix = _THROUGH_THE_CPU
    if given is None:
        fix = Fix(
            "Spawn this process, so that it can take a context of its own; or keep its work on "
            "the CPU.",
            'multiprocessing.get_context("spawn").Process(...)',
        )
    return Finding(
        "error",
        f"a process that was forked after the device was initialised uses {what}",
        (given.place if given else None) or used_at or started_at,
        fix,
        [*details, ("effect", "it raises or hangs there"), _ALLOWED],
        {"device": kind, "tensors": given.tensors if given else [], "start_method": "fork"},
        simulated=simulated,
        explains=[crash.id for crash in _crashes(evidence, REFUSED_AFTER_FORK)],
        cause=str(started_at),
    )


@check("device-in-subprocess")
def device_in_subprocess(evidence: Evidence) -> Iterator[Finding]:
    """A device tensor is handed to a Process or Queue, or shared with share_memory_(); or a forked
    process uses the device."""
    children = [
        _refused_child(evidence, c.kind, c.simulated, innermost_user_frame(c.frames), c.started_at)
        for c in evidence.of(DeviceInChild)
    ]
    for crash in _crashes(evidence, REFUSED_AFTER_FORK) if not children else ():
        starts = [h for h in evidence.of(HandOff) if h.via == "process" and h.method == "fork"]
        if starts and not any(f.function == "_worker_loop" for f in crash.failure.frames):
            kind, started_at = starts[0].kind, starts[0].place
            children.append(_refused_child(evidence, kind, False, crash.failure.place, started_at))
    yield from children
    refusals = _crashes(evidence, _REAL_REFUSALS)
    for given in evidence.of(HandOff):
        is_told = bool(children) and given.method == "fork"
        verdict = _judge(given) if given.tensors and given.via != "thread" and not is_told else None
        if verdict is None:
            continue
        how = {"process": f"is handed to a {given.method}ed process", "queue": "is put on a queue"}
        name = f"{listed(given.tensors[:2])}, on {given.kind.upper()},"
        yield Finding(
            "error" if refusals else verdict[0],
            f"{name} {how.get(given.via, 'is shared with share_memory_()')}",
            given.place,
            _THROUGH_THE_CPU,
            [("effect", message_text(refusals[0].failure) if refusals else verdict[1]), _ALLOWED],
            {"device": given.kind, "tensors": given.tensors, "start_method": given.method},
            simulated=given.simulated,
            explains=[crash.id for crash in refusals],
            cause=str(given.place),
        )


def _choose_in_thread(index: int | None = None) -> Fix:
    return Fix(
        "Each thread has a device context of its own. Choose the device as the thread's first "
        "act; or hand the thread CPU tensors.",
        f"torch.npu.set_device({'device' if index is None else index})  # as the main thread did",
    )


@check("device-in-thread")
def device_in_thread(evidence: Evidence) -> Iterator[Finding]:
    """A thread uses an NPU without setting its device."""
    effect = (
        "effect",
        "torch_npu before 6.0.rc1 fails with error 107002 (the context is empty); later ones "
        "silently take device 0",
    )
    uses = [(innermost_user_frame(use.frames), use) for use in evidence.of(DeviceInThread)]
    for place, use in uses:
        yield Finding(
            "warning",
            f"the thread {use.thread} uses the NPU without calling set_device",
            place,
            _choose_in_thread(use.process_device),
            [("process", f"its main thread is on npu:{use.process_device}"), effect],
            {"thread": use.thread, "process_device": use.process_device},
            simulated=use.simulated,
            cause=str(place),
        )
    for crash in _crashes(evidence, _NO_CONTEXT):
        if crash.kind == "thread":
            yield Finding(
                "error",
                "a thread uses the NPU without calling set_device",
                crash.failure.place,
                _choose_in_thread(),
                [("error", message_text(crash.failure))],
                explains=[crash.id],
                cause=str(crash.failure.place),
            )
    is_real_npu = any(
        seen.kind == "npu" and not seen.simulated for seen in evidence.of(Accelerator)
    )
    for given in evidence.of(HandOff) if is_real_npu else ():
        if given.via == "thread" and given.tensors:
            yield Finding(
                "note",
                f"{listed(given.tensors[:2])}, on NPU, is handed to a thread",
                given.place,
                _choose_in_thread(),
                [effect],
                cause=str(given.place),
            )
