"""Choose a loader's trials, and run them in an order in which none spoils the next."""

from __future__ import annotations

from collections.abc import Iterator

from ...evidence.job import NotExamined
from ...evidence.loaders import START_METHODS, Loader, Trial, TrialEnded
from ...evidence.measures import Inventory
from ..core.process import process
from . import adapters, cells, fork_server, inventory, sampling, trial
from .datasets import is_stream, stored_worker_count
from .tracked_loader import TrackedLoader

_WORKER_OVERHEAD = 300 << 20  # a fresh interpreter with a framework in it
_WORKERS_PER_CPU = 2


def begin(tracked: TrackedLoader, facts: Loader) -> None:
    """Announce the loader, and run its trials with workers."""
    stock = inventory.take(tracked)
    facts.trials = _plan(tracked, facts)
    process.emit(facts)
    process.emit(stock)
    drawn = sampling.walk(tracked, facts)
    if drawn is None:
        return
    if drawn and process.world_size > 1:
        sampling.report_for_ranks(tracked, drawn)
    for cell in facts.trials:
        if not fits_in_memory(cell, stock):
            reason = "a copy of the dataset for each worker would not fit in memory"
            process.emit(TrialEnded(cell, "skipped", reason=reason))
        else:
            tracked.waiting.append(cell)
    if not facts.stream and any(c.as_configured and c.method == "spawn" for c in tracked.waiting):
        fork_server.warm(tracked)
    if not _lets_training_go_first(tracked, facts):
        run_with_workers(tracked)
    for extra in _follow_ups(tracked, facts):
        if _is_due(extra):
            cells.run_follow_up(tracked, extra)


def fits_in_memory(cell: Trial, stock: Inventory) -> bool:
    """The parent holds the pickle while each worker holds it and what it unpacks to."""
    copied = sum(h.size for h in stock.holdings if h.kind in inventory.COPIED and h.is_pickled)
    needed = copied * (2 * cell.workers + 1)
    return not cell.workers or cell.method == "fork" or needed <= process.plan.free_memory


def _lets_training_go_first(tracked: TrackedLoader, facts: Loader) -> bool:
    """A rehearsal that is cut short should have done what matters, so the other cells wait.

    They cannot where training would change what they see: a stream moves on, and a job without
    workers opens the dataset's handles in this process.
    """
    own = next((cell for cell in facts.trials if cell.as_configured and cell.workers), None)
    if not process.plan.trains or facts.stream or own is None:
        return False
    run_as_configured(tracked)
    return tracked.outcome_of(own) == "ok"


def run_with_workers(tracked: TrackedLoader) -> None:
    waiting = [cell for cell in tracked.waiting if cell.workers]
    needs_server = any(cells.needs_fork_server(cell) and _is_due(cell) for cell in waiting)
    for cell in cells.in_order(waiting):
        if needs_server and cell.method != "fork":  # a spawned worker leaves a core idle
            fork_server.warm(tracked)
        run(tracked, cell)


def _follow_ups(tracked: TrackedLoader, facts: Loader) -> Iterator[Trial]:
    """Trials for the faults that raise no error, made with workers that are known to work."""
    working = [cell for cell in facts.trials if cell.workers and tracked.outcome_of(cell) == "ok"]
    own = next((cell for cell in working if cell.as_configured), None)
    if own and tracked.draws_randomness and not facts.persistent:
        yield Trial(tracked.key, process.rank, own.method, own.workers, "next-epoch")
    methods = sorted({cell.method or "" for cell in working})  # "fork" and "forkserver" are quick
    has_peers = process.rank or process.world_size > 1
    if has_peers and not facts.workers and not any(cell.workers for cell in facts.trials):
        methods = ["fork"]  # even without workers, the ranks' samples are compared
    if methods and tracked.index_batches:
        yield Trial(tracked.key, process.rank, methods[0], 1, "inspect")


def run_waiting(tracked: TrackedLoader) -> None:
    for cell in list(tracked.waiting):
        run(tracked, cell)


def run_as_configured(tracked: TrackedLoader) -> None:
    for cell in [cell for cell in tracked.waiting if cell.as_configured]:
        run(tracked, cell)


def has_failed_as_configured(tracked: TrackedLoader) -> bool:
    own = [cell for cell in tracked.facts.trials if cell.as_configured] if tracked.facts else []
    return any(tracked.outcome_of(cell) in ("error", "crash", "hang") for cell in own)


def get_batches(tracked: TrackedLoader) -> None:
    """Make sure that there are batches for the job's loop, if any trial can deliver them."""
    assert tracked.facts is not None
    for cell in list(tracked.waiting):
        if cell.as_configured or not tracked.batches:
            run(tracked, cell)
    for cell in tracked.facts.trials:
        if process.plan.settled.get(cell.id) == "ok" and cell.id not in tracked.results:
            if tracked.batches or tracked.batches_are_epoch:
                return
            trial.run(tracked, cell)


def _is_due(cell: Trial) -> bool:
    return cell.id not in process.plan.settled


def run(tracked: TrackedLoader, cell: Trial) -> None:
    tracked.waiting.remove(cell)
    if _is_due(cell):
        cells.run(tracked, cell)


def _share_of_cpus() -> int:
    """The workers that this rank can keep busy."""
    return max(2, process.plan.cpus * _WORKERS_PER_CPU // process.ranks_sharing)


def _most_for_cpus(method: str) -> int:
    """A forked worker costs only its batches. A spawned one imports all the libraries first."""
    return _share_of_cpus() if method == "spawn" else max(4, process.plan.cpus * _WORKERS_PER_CPU)


def workers_for_training(tracked: TrackedLoader) -> int:
    """Too many for this machine would all load batches that a shortened loop never takes."""
    count, loader = tracked.loader.num_workers, tracked.loader
    if count <= _share_of_cpus() or process.plan.workers or is_stream(loader.dataset):
        return int(count)
    return count if stored_worker_count(loader) else max(2, _share_of_cpus() // _WORKERS_PER_CPU)


def _plan(tracked: TrackedLoader, facts: Loader) -> list[Trial]:
    import multiprocessing

    plan = process.plan
    available = multiprocessing.get_all_start_methods()
    methods = plan.start_methods or START_METHODS
    for method in methods:
        if method not in available:
            process.emit(NotExamined(f"start method {method}", "this system does not have it"))
    stores_count = stored_worker_count(tracked.loader)
    most = max(2, plan.free_memory // (_WORKER_OVERHEAD * 2 * process.ranks_here))
    if not facts.stream and not stores_count:
        most = min(most, _most_for_cpus(facts.method))
    own_count = facts.workers if plan.workers else min(facts.workers, most)
    facts.capped = own_count != facts.workers
    counts = plan.workers or sorted({0, 1, max(own_count, 2)})
    if stores_count and not plan.workers:
        counts = [own_count]
        why = f"{stores_count} holds the job's own count, so another would be wrong by our doing"
        process.emit(NotExamined(f"{facts.name} with other worker counts", why))

    def cell(method: str | None, count: int) -> Trial:
        is_own = count == own_count and method in (None, facts.method)
        return Trial(tracked.key, process.rank, method, count, as_configured=is_own)

    planned = [cell(m, count) for m in methods if m in available for count in counts if count]
    planned += [cell(None, 0)] * (0 in counts)
    # Other ranks differ from the first in their data only. A datapipe talks to its peers.
    is_datapipe = adapters.is_a(tracked.loader.dataset, "IterDataPipe")
    if process.rank or tracked.is_one_of_many or (is_datapipe and process.world_size > 1):
        planned = [c for c in planned if c.as_configured] or planned[:1]
    return sorted(planned, key=lambda c: not c.as_configured)
