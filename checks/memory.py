"""Memory that each worker comes to hold a copy of, or that a loop keeps with each turn."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.measures import Holding, Inspected, Inventory
from ddpdoctor.evidence.rehearsal import Growth
from ddpdoctor.evidence.units import counted, size_text
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, Severity, check

_WORTH_A_WARNING = 512 << 20
_SHARE_OF_LIMIT = 0.1
_LASTING_TURNS = 30
_FIXES = {
    "objects": Fix(
        "Keep it in a few flat arrays, which have no reference counts: a NumPy structured or "
        "bytes array, an Arrow table, or a file that is mapped on first use.",
        'self.paths = np.array(paths, dtype="S")\nself.labels = np.array(labels)',
    ),
    "array": Fix("Store it as a tensor, which spawned workers share; or map it from a file."),
    "memmap": Fix("Pickle reads the whole mapped file. Keep the path, and map it on first use."),
    "cache": Fix("Bound the cache or remove it. The page cache keeps files in memory for all."),
}


def _how(view: LoaderView, holding: Holding) -> tuple[str, bool]:
    """Why each worker gets a copy, and whether that happens with the job's own start method."""
    if holding.kind == "cache":
        return "it grows with each sample that is loaded", True
    if view.facts.method != "fork":
        return f"{view.facts.method} pickles a copy for each worker", True
    if holding.kind == "objects":
        objects = counted(holding.count, "Python object")
        return (
            f"reading its {objects} changes their reference counts, which copies their pages",
            True,
        )
    return "forked workers share it, but spawn would pickle a copy for each", False


def _severity(holding: Holding, total: int, limit: int, applies: bool) -> Severity | None:
    if holding.kind == "cache":
        return "warning" if total > limit // 2 else None
    if total < min(_WORTH_A_WARNING, limit * _SHARE_OF_LIMIT):
        return None
    if not applies:
        return "warning" if holding.kind == "memmap" else "note"
    return "error" if total > limit else "warning"


def _of_loops(evidence: Evidence) -> Iterator[Finding]:
    machine, ranks = evidence.machine, evidence.ranks_per_node
    for growth in evidence.of(Growth):
        total = int(growth.per_turn * (growth.turns or 0) * ranks)
        # Memory also grows while the allocator warms up, so trust only long or steep growth.
        is_lasting = growth.turns_seen >= _LASTING_TURNS or growth.per_turn > 32 << 20
        if growth.resource == "memory" and is_lasting and total > machine.memory_limit:
            factors = [size_text(growth.per_turn), counted(growth.turns or 0, "turn")]
            factors += [f"{ranks} ranks on each node"] * (ranks > 1)
            yield Finding(
                "warning",
                f"this loop keeps {size_text(growth.per_turn)} more with each turn",
                growth.place,
                Fix("Keep numbers, not tensors and their graphs: .item(), or .detach().cpu()."),
                [
                    ("needs", f"{' x '.join(factors)} = {size_text(total)}"),
                    *[("fills", ", ".join(growth.fills))] * bool(growth.fills),
                    ("limit", f"{size_text(machine.memory_limit)} ({machine.memory_source})"),
                ],
                {"bytes_per_turn": int(growth.per_turn), "projected_bytes": total},
                cause=str(growth.place),
            )


@check("worker-memory-growth")
def worker_memory_growth(evidence: Evidence) -> Iterator[Finding]:
    """Each worker ends up with its own copy of something large: Python objects under fork, through
    their reference counts; arrays and memmaps under spawn; or a cache that loading fills. Or the
    training loop keeps more memory with each step."""
    machine, ranks = evidence.machine, evidence.ranks_per_node
    yield from _of_loops(evidence)
    for view in evidence.loaders:
        workers = view.facts.workers
        held = [h for stock in evidence.about(view, Inventory)[:1] for h in stock.holdings]
        caches = [h for record in evidence.about(view, Inspected)[:1] for h in record.caches]
        for holding in [h for h in held if h.kind in _FIXES and workers] + caches:
            # Workers that are not persistent each cache only their share: one copy in all.
            sees_all = holding.kind != "cache" or view.facts.persistent
            copies = max(workers, 1) if sees_all else 1
            total = holding.size * copies * ranks
            how, applies = _how(view, holding)
            severity = _severity(holding, total, machine.memory_limit, applies)
            is_read_in_place = holding.kind == "objects" and view.facts.method == "fork"
            if severity is None or not (holding.is_pickled or is_read_in_place):
                continue
            factors = [size_text(holding.size), *[counted(copies, "worker")] * sees_all]
            factors += [f"{ranks} ranks on each node"] * (ranks > 1)
            yield Finding(
                severity,
                f"each worker {'gets' if applies else 'may get'} its own copy of {holding.path}",
                holding.place or view.facts.dataset_place or view.facts.place,
                _FIXES[holding.kind],
                [
                    ("cause", how),
                    ("needs", f"{' x '.join(factors)} = {size_text(total)} more"),
                    ("limit", f"{size_text(machine.memory_limit)} ({machine.memory_source})"),
                ],
                {"path": holding.path, "bytes": holding.size, "projected_bytes": total},
                loader=view.name,
                cause=str(holding.place or holding.path) + holding.path.rpartition(".")[2],
                weight=1 + total / machine.memory_limit,
            )
