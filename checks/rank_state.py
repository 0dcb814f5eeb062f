"""State that should be the same on all ranks, and is not."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.job import Subgroup
from ddpdoctor.evidence.rehearsal import (
    UNKNOWN,
    AveragesWeights,
    Collective,
    Joined,
    Unused,
    Weights,
    Wrapped,
)
from ddpdoctor.evidence.units import counted
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix, Severity, check

from .common import grouped, listed, some

# A collective with up to this many elements is taken for metrics. A larger one may pass
# activations or gradients between the parts of a model that is split among the ranks.
_STATISTICS = 16
_PASSING_OPTIMIZERS = 3
_CALL_THE_WRAPPER = "Call the DistributedDataParallel wrapper, not its .module, to train."


def _differing(first: Weights, second: Weights) -> list[int]:
    pairs = enumerate(zip(first.values, second.values, strict=True))
    return [n for n, pair in pairs if pair[0] != pair[1] and UNKNOWN not in pair]


def _exchanges_tensors(evidence: Evidence) -> bool:
    return any(c.elements > _STATISTICS and not c.automatic for c in evidence.of(Collective))


def _cause(evidence: Evidence, ours: Weights, theirs: Weights, row: int) -> tuple[Severity, str]:
    role = ours.roles[row]
    began_equal = ours.first_values[row] == theirs.first_values[row]
    if role == "broadcast-buffer":
        return "note", "DDP overwrites it with rank 0's, so the other ranks' updates are lost."
    if role == "buffer":
        return "error", "Update it from all-reduced values, or pass broadcast_buffers=True."
    if evidence.of(AveragesWeights):
        return "note", "That is right between the times at which the job averages them."
    if role == "wrapped" and ours.bypassed:
        return "error", _CALL_THE_WRAPPER
    if ours.gradients[row] == theirs.gradients[row]:
        if began_equal:
            return "error", "The gradients agree, so the learning rate or optimizer state differs."
        return "error", "It starts from other values on each rank. Broadcast it, or seed all alike."
    if role == "wrapped":
        return "error", (
            "Its gradient differs at the step. End each accumulation with a backward pass outside "
            "no_sync(), and do not change gradients by rank afterwards."
        )
    if evidence.of(Subgroup) or _exchanges_tensors(evidence):
        return "note", "That is right only if the model is split among the ranks."
    if not began_equal and not ours.is_of_a_model:
        return "note", "It is in no model and starts from other values: right if each has its own."
    return "error", "No DistributedDataParallel covers it. Make it part of a wrapped model."


def _shared_weights(evidence: Evidence) -> Iterator[Weights]:
    """The records of weights that should be equal on all ranks.

    This leaves out optimizers that one line makes anew for each batch, as an adversarial attack
    does. They optimize something that belongs to one rank.
    """
    has_ddp = any("wrapped" in record.roles for record in evidence.of(Weights))
    for records in grouped(evidence.of(Weights), lambda record: str(record.place)).values():
        lasting = {r.optimizer for r in records if r.spans_updates or "wrapped" in r.roles}
        passing = {record.optimizer for record in records} - lasting
        are_many = has_ddp and len(passing) >= _PASSING_OPTIMIZERS
        yield from (r for r in records if r.optimizer in lasting or not are_many)


def _swaps(ours: Wrapped, theirs: Wrapped) -> tuple[str, list[str], str] | None:
    """What is swapped, their names, and how that is known."""
    for kind in ("parameters", "buffers"):
        first, second = getattr(ours, kind), getattr(theirs, kind)
        if first != second and sorted(first) == sorted(second):
            pairs = [(a, b) for a, b in zip(first, second, strict=True) if a != b]
            source, target = pairs[0]
            seen = f"rank {theirs.rank}'s {target} gets the values of rank {ours.rank}'s {source}"
            return kind, [name for name, _ in pairs], seen
    if ours.from_a_set and ours.string_hash != theirs.string_hash:
        kind = "buffers" if ours.from_a_set[0] in ours.buffers else "parameters"
        names = listed(ours.from_a_set[:3])
        return kind, ours.from_a_set, f"{names} come from a set; these ranks agreed only by chance"
    return None


def _swapped(evidence: Evidence) -> Iterator[Finding]:
    by_rank = grouped(sorted(evidence.of(Wrapped), key=lambda m: m.rank), lambda m: m.rank)
    for ours, *others in zip(*by_rank.values(), strict=False):
        for kind, names, seen in filter(None, (_swaps(ours, theirs) for theirs in others)):
            yield Finding(
                "error",
                f"the ranks register their {kind} in different orders, so DDP swaps them",
                ours.place,
                Fix("Register them in one order. A set's order differs by process: use sorted()."),
                [("seen", seen)],
                {"names": names[:200], "step": 0},
            )


def _never_reduced(evidence: Evidence) -> Iterator[Finding]:
    """Where the values are made up, only this way of drifting apart can be seen."""
    if _exchanges_tensors(evidence) or evidence.of(AveragesWeights):
        return
    for last in [record for record in evidence.of(Weights) if "wrapped" in record.roles][-1:]:
        is_reduced = any(call.automatic == "gradients" for call in evidence.of(Collective))
        if last.bypassed and UNKNOWN in last.values and not is_reduced:
            yield Finding(
                "error",
                "the ranks never exchange their gradients, so their weights drift apart",
                last.place,
                Fix(_CALL_THE_WRAPPER),
                [("seen", f"DDP's wrapper had not been called by step {last.step}")],
                {"names": last.names[:200], "step": last.step},
            )


@check("ranks-diverge")
def ranks_diverge(evidence: Evidence) -> Iterator[Finding]:
    """After optimizer steps, the ranks' parameters or buffers differ, so each trains its own. Or
    the ranks register them in different orders."""
    if swapped := list(_swapped(evidence)):
        yield from swapped
        return
    if evidence.of(Joined) or any(unused.names for unused in evidence.of(Unused)):
        return
    yield from _never_reduced(evidence)
    by_optimizer = grouped(_shared_weights(evidence), lambda r: (r.script_stage, r.optimizer))
    for records in by_optimizer.values():
        steps = grouped(sorted(records, key=lambda r: (r.step, r.rank)), lambda r: r.step).values()
        pairs = [(s[0], other) for s in steps for other in s[1:] if s[0].names == other.names]
        # Judge by the last step: ranks that average their weights now and then differ in between.
        last = [pair for pair in pairs if pair[0].step == pairs[-1][0].step and _differing(*pair)]
        if not last:
            continue
        ours, theirs = next(pair for pair in pairs if _differing(*pair))
        rows = sorted(_differing(ours, theirs), key=lambda row: "buffer" in ours.roles[row])
        severity, advice = _cause(evidence, ours, theirs, rows[0])
        names = [ours.names[row] for row in rows]
        yield Finding(
            severity,
            f"the ranks' copies of {some(names, 2)} drift apart",
            ours.place,
            Fix(advice),
            [("seen", f"ranks {ours.rank} and {theirs.rank} differ after step {ours.step}")],
            {"names": names[:200], "step": ours.step},
        )


# From about this many samples on, batch norm loses little to noise.
_AMPLE_BATCH = 16


@check("unsynced-batchnorm")
def unsynced_batchnorm(evidence: Evidence) -> Iterator[Finding]:
    """A model under DDP has batch-norm layers that see one rank's small batch only."""
    sizes = [view.facts.batch_size or 0 for view in evidence.loaders if evidence.trains_on(view)]
    may_be_small = min(sizes, default=0) < _AMPLE_BATCH
    for model in evidence.of(Wrapped) if evidence.world_size > 1 and may_be_small else ():
        if model.batch_norms:
            layers = counted(len(model.batch_norms), "batch-norm layer")
            yield Finding(
                "note",
                f"the statistics of {layers} come from each rank's own batch",
                model.place,
                Fix(
                    "That is fine for large batches. For small ones, convert before wrapping.",
                    "model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)",
                ),
                evidence={"layers": model.batch_norms[:20]},
                cause=str(model.place),
            )
