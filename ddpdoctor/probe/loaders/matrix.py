"""Choose a loader's trials, and run them in an order in which none spoils the next."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from ...evidence.job import Gap
from ...evidence.loaders import Loader, Trial, TrialEnded
from .. import adapters, state
from . import inventory, sampling, trial
from .subject import Subject, leaf_datasets, stored_worker_count

_WORKER_OVERHEAD = 300 << 20  # a fresh interpreter with torch in it
_WORKERS_PER_CPU = 2
# Datasets that have loaded samples in this process, and so may have opened their handles.
_used_here: dict[int, Any] = {}


def begin(subject: Subject, facts: Loader) -> None:
    """Announce the loader, and run its trials with workers."""
    stock = inventory.take(subject)
    facts.trials = _plan(subject, facts)
    state.emit(facts)
    state.emit(stock)
    drawn = sampling.walk(subject, facts)
    if drawn is None:
        return
    if drawn and state.world_size > 1:
        sampling.report_for_ranks(subject, drawn)
    copied = sum(h.size for h in stock.holdings if h.kind in ("objects", "array", "memmap"))
    for cell in facts.trials:
        # The parent holds the pickle while each worker holds it and what it unpacks to.
        needed = copied * (2 * cell.workers + 1)
        if cell.workers and cell.method != "fork" and needed > state.plan.free_memory:
            reason = "a copy of the dataset for each worker would not fit in memory"
            state.emit(TrialEnded(cell, "skipped", reason=reason))
        else:
            subject.waiting.append(cell)
    if any(cell.method == "forkserver" and _is_due(cell) for cell in subject.waiting):
        _warm_fork_server(facts.framework)
    for cell in [cell for cell in subject.waiting if cell.workers]:
        run(subject, cell)
    for extra in _follow_ups(subject, facts):
        if _is_due(extra):
            trial.run(subject, extra)


def _follow_ups(subject: Subject, facts: Loader) -> Iterator[Trial]:
    """Trials for the faults that raise no error, made with workers that are known to work."""
    outcomes = {**state.plan.settled, **subject.outcomes}
    working = [cell for cell in facts.trials if cell.workers and outcomes.get(cell.id) == "ok"]
    own = next((cell for cell in working if cell.own), None)
    if own and subject.draws_randomness and not facts.persistent:
        yield Trial(subject.key, state.rank, own.method, own.workers, "next-epoch")
    methods = sorted({cell.method or "" for cell in working})  # "fork" and "forkserver" are quick
    has_peers = state.rank or state.world_size > 1
    if has_peers and not facts.workers and not any(cell.workers for cell in facts.trials):
        methods = ["fork"]  # the ranks' samples are compared all the same
    if methods and subject.index_batches:
        yield Trial(subject.key, state.rank, methods[0], 1, "inspect")


def run_waiting(subject: Subject) -> None:
    for cell in list(subject.waiting):
        run(subject, cell)


def run_own(subject: Subject) -> None:
    for cell in [cell for cell in subject.waiting if cell.own]:
        run(subject, cell)


def has_own_failed(subject: Subject) -> bool:
    outcomes = {**state.plan.settled, **subject.outcomes}
    own = [cell for cell in subject.facts.trials if cell.own] if subject.facts else []
    return any(outcomes.get(cell.id) in ("error", "crash", "hang") for cell in own)


def get_batches(subject: Subject) -> None:
    """Make sure that there are batches for the job's loop, if any trial can deliver them."""
    assert subject.facts is not None
    for cell in list(subject.waiting):
        if cell.own or not subject.batches:
            run(subject, cell)
    for cell in subject.facts.trials:
        if state.plan.settled.get(cell.id) == "ok" and not subject.outcomes.get(cell.id):
            if subject.batches or subject.batches_are_epoch:
                return
            trial.run(subject, cell)


def _is_due(cell: Trial) -> bool:
    return cell.id not in state.plan.settled


def run(subject: Subject, cell: Trial) -> None:
    assert subject.facts is not None
    subject.waiting.remove(cell)
    if not _is_due(cell):
        return
    if cell.method == "forkserver":
        _warm_fork_server(subject.facts.framework)
    leaves = leaf_datasets(subject.loader.dataset)
    was_used_here = all(id(leaf) in _used_here for leaf in leaves)
    if not cell.workers:
        _used_here.update((id(leaf), leaf) for leaf in leaves)
    trial.run(subject, cell, opened_by_job=was_used_here and not subject.facts.workers)


def _plan(subject: Subject, facts: Loader) -> list[Trial]:
    import multiprocessing

    plan = state.plan
    available = multiprocessing.get_all_start_methods()
    methods = plan.start_methods or ["fork", "spawn", "forkserver"]
    for method in methods:
        if method not in available:
            state.emit(Gap(f"start method {method}", "this system does not have it"))
    stores_count = stored_worker_count(subject.loader)
    most = max(2, plan.free_memory // (_WORKER_OVERHEAD * 2 * state.world_size))
    if not facts.stream and not stores_count:
        most = min(most, max(4, plan.cpus * _WORKERS_PER_CPU))
    own_count = facts.workers if plan.workers else min(facts.workers, most)
    facts.capped = own_count != facts.workers
    counts = plan.workers or sorted({0, 1, max(own_count, 2)})
    if stores_count and not plan.workers:
        counts = [own_count]
        why = f"{stores_count} holds the job's own count, so another would be wrong by our doing"
        state.emit(Gap(f"{facts.name} with other worker counts", why))

    def cell(method: str | None, count: int) -> Trial:
        is_own = count == own_count and method in (None, facts.method)
        return Trial(subject.key, state.rank, method, count, own=is_own)

    cells = [cell(m, count) for m in methods if m in available for count in counts if count]
    cells += [cell(None, 0)] * (0 in counts)
    # Other ranks differ from the first in their data only. A datapipe talks to its peers.
    is_datapipe = adapters.is_a(subject.loader.dataset, "IterDataPipe")
    if state.rank or (is_datapipe and state.world_size > 1):
        cells = [c for c in cells if c.own] or cells[:1]
    return sorted(cells, key=lambda c: not c.own)


@functools.cache
def _warm_fork_server(framework: str) -> None:
    """It imports the framework once, while other trials run; its workers then start at once.

    The script is left to the workers: a server that fails to import it cannot say why.
    """
    from multiprocessing import forkserver

    with contextlib.suppress(Exception), trial.default_start_method_kept():
        if forkserver._forkserver._preload_modules == ["__main__"]:  # type: ignore[attr-defined]
            forkserver.set_forkserver_preload([framework])
        forkserver.ensure_running()
