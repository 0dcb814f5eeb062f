"""How the job is launched, and which device each rank takes."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ddpdoctor.evidence.devices import Accelerator
from ddpdoctor.evidence.job import Crash, Launched
from ddpdoctor.evidence.rehearsal import Collective, DeviceChosen, PortInUse
from ddpdoctor.evidence.units import counted, numbered
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix, check
from ddpdoctor.paths import place_text

from . import container, real_size
from .common import grouped, message_text
from .known_errors import crashes_of

_VARIABLE = r"(MASTER_ADDR|MASTER_PORT|RANK|LOCAL_RANK|WORLD_SIZE|LOCAL_WORLD_SIZE)"
_MISSING = re.compile(rf"environment variable {_VARIABLE} expected|^'{_VARIABLE}'$")
_MOST_DEVICES_ON_A_NODE = 8


@check("launch-config")
def launch_config(evidence: Evidence) -> Iterator[Finding]:
    """The launcher and the script disagree: over --local-rank, a port that is in use, a missing
    variable or the number of devices. Or the job fails only on its real number of ranks. Or a
    container contradicts its machine or the other nodes."""
    yield from container.findings(evidence)
    for crash in evidence.open_crashes():
        yield from _of_crash(evidence, crash)
    if not any(_by_global_rank(evidence)):
        yield from real_size.findings(evidence)
    for busy in evidence.of(PortInUse):
        yield Finding(
            "error",
            f"port {busy.port}, which the job asks for, is in use",
            busy.place,
            Fix("End what holds it, or take a free one: torchrun --standalone chooses its own."),
            [
                (
                    "effect",
                    "rank 0 fails with 'address already in use', or the ranks join another job",
                )
            ],
            {"port": busy.port},
        )
    real = next((seen for seen in evidence.of(Accelerator) if not seen.simulated), None)
    if real and evidence.of(DeviceChosen) and evidence.ranks_per_node > real.count:
        yield Finding(
            "warning",
            f"the job starts {evidence.ranks_per_node} ranks on a node, and this one has "
            f"{counted(real.count, 'device')}",
            None,
            Fix(f"If the job is to run here, start it with --nproc-per-node {real.count}."),
        )


def _of_crash(evidence: Evidence, crash: Crash) -> Iterator[Finding]:
    missing = _MISSING.search(crash.failure.message)
    if crash.kind == "launcher-argument":
        title = "torch.distributed.launch passes --local-rank, which the script rejects"
        fix = Fix(
            "Since torch 2.0 the launcher spells it with a hyphen. Accept both, or start with "
            "torchrun and read LOCAL_RANK from the environment.",
            'parser.add_argument("--local-rank", "--local_rank", type=int, default=0)',
        )
    elif missing and evidence.of(Launched):
        title = f"the ranks need {missing[1] or missing[2]}, which nothing sets"
        fix = Fix(
            "torchrun sets these variables, and mp.spawn does not. Set the address before "
            "spawning, and pass the rank and world size as arguments.",
            'os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")\n'
            "dist.init_process_group(backend, rank=rank, world_size=world_size)",
        )
    else:
        return
    details = [("error", message_text(crash.failure))]
    yield Finding("error", title, crash.failure.place, fix, details, explains=[crash.id])


def _bind_first(evidence: Evidence) -> Fix:
    kind = next((seen.kind for seen in evidence.of(Accelerator)), "cuda")
    return Fix(
        "Give each rank the device of its LOCAL_RANK, before the process group is made. "
        "Under mp.spawn, use the first argument of the rank's function in its place.",
        f'torch.{kind}.set_device(int(os.environ["LOCAL_RANK"]))\ndist.init_process_group(...)',
    )


@check("device-binding")
def device_binding(evidence: Evidence) -> Iterator[Finding]:
    """Ranks share a device, take it by their global rank, or choose it only after a collective."""
    simulated = any(seen.simulated for seen in evidence.of(Accelerator))
    found = [*_shared_or_late(evidence), *_by_global_rank(evidence)]
    explained = {name for finding in found for name in finding.explains}
    crashes = [crash for crash in evidence.open_crashes() if crash.id not in explained]
    for finding in (*found, *crashes_of(crashes, "device-binding", "it asks for a wrong device")):
        finding.simulated = finding.simulated or simulated
        yield finding


def _shared_or_late(evidence: Evidence) -> Iterator[Finding]:
    calls = [call for call in evidence.of(Collective) if call.device and len(call.members) > 1]
    choices = [choice for choice in evidence.of(DeviceChosen) if choice.is_explicit]
    # Leave out barriers: they guess a device if none was chosen, so theirs is not certain.
    definite = [call for call in calls if "barrier" not in call.kind]
    alike = grouped(definite, lambda c: (c.device, c.device_set, c.kind, str(c.place)))
    for (device, *_), same in alike.items():
        ranks = {call.rank for call in same}
        later = next((c for c in choices if c.rank == same[0].rank and c.time > same[0].time), None)
        if len(ranks) > 1:
            details = [
                ("effect", "NCCL refuses two ranks on one device ('Duplicate GPU detected')")
            ]
            details += [("too late", place_text(later.place))] if later and later.place else []
            yield Finding(
                "error",
                f"{numbered('rank', ranks)} all use {device} for {same[0].kind}",
                same[0].place,
                _bind_first(evidence),
                details,
                {"device": device, "ranks": sorted(ranks)},
                explains=[c.id for c in evidence.of(Crash) if "Duplicate GPU" in c.failure.message],
            )
            return
    early = next((call for call in calls if not call.has_chosen and not call.elements), None)
    if early is not None and choices and choices[0].place is not None:
        yield Finding(
            "warning",
            f"the ranks call {early.kind} before they have chosen their devices",
            early.place,
            _bind_first(evidence),
            [
                ("too late", place_text(choices[0].place)),
                ("effect", "NCCL guesses a device, which may hang, and leaves a context on it"),
            ],
        )


def _by_global_rank(evidence: Evidence) -> Iterator[Finding]:
    """On a later node, a rank's number is beyond that node's devices."""
    records = [*evidence.side_run("nodes"), *evidence.side_run("real-size")]
    choices = [*evidence.of(DeviceChosen), *(r for r in records if isinstance(r, DeviceChosen))]
    first = {c.index for c in choices if c.rank == 0}
    later = [c for c in choices if c.rank and (c.rank >= c.offered > 0 or c.rank > c.local_rank)]
    wrong = next(
        (c for c in later if c.index == c.rank >= c.offered and c.index not in first), None
    )
    if wrong is not None:
        is_sure = evidence.world_size > _MOST_DEVICES_ON_A_NODE or evidence.names_nodes
        yield Finding(
            "error" if is_sure else "warning",
            "the global rank is used as the device index",
            wrong.place,
            _bind_first(evidence),
            [
                ("seen", f"on a later node, rank {wrong.rank} asked for device {wrong.index}"),
                ("effect", "every node but the first fails with 'invalid device ordinal'"),
            ],
            explains=[c.id for c in evidence.crashes if c.failure.place == wrong.place],
        )
