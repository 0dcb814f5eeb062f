"""Scan each loader's dataset once: at the first training step, where that shows its limits."""

from __future__ import annotations

import zlib
from collections import Counter
from dataclasses import replace
from functools import partial

from ...evidence.extremes import Learnt, Limit, ScanPostponed
from ...evidence.job import FinishReason, NotExamined
from ...evidence.loaders import Loader
from ...evidence.scan import ScanEnded
from ...protocol.plan import scan_of
from ..core import events
from ..core.process import process
from ..introspect import values
from ..lifecycle import stopping
from ..loaders import adapters, capture, inventory, replay
from ..loaders.datasets import identity_of
from ..loaders.tracked_loader import TrackedLoader
from . import batches, fingerprints, forking, handlers, real_worker, trials
from .assignment import Assignment
from .dealer import dealer
from .learning import learning
from .range_sweep import Meanwhile, RangeSweep
from .selection import Selection, select
from .stream_sweep import StreamSweep
from .sweep import Sweep


class _State:
    def __init__(self) -> None:
        # By dataset and keys: the loader that it was scanned through, and that scan.
        self.scanned: dict[tuple[object, int], tuple[TrackedLoader, Sweep]] = {}
        # By id: each dataset, and its identity from before the job may change its settings.
        self.identities: dict[int, tuple[object, object]] = {}
        self.names: Counter[str] = Counter()
        self.postponed: dict[TrackedLoader, Selection] = {}
        # Those that were scanned before the model had shown anything.
        self.scanned_early: dict[TrackedLoader, Selection] = {}
        # Once the script has been stopped: the loaders that have fed the model, with their limits.
        self.teachers: list[tuple[Loader, list[Limit]]] | None = None

    @property
    def is_stopped(self) -> bool:
        return self.teachers is not None


_state = _State()


def begin(tracked: TrackedLoader, facts: Loader) -> None:
    process.emit(facts)
    process.emit(inventory.take(tracked))
    selection = select(tracked, facts)
    if selection is None:
        return
    if _postpone(tracked, selection):
        _state.postponed[tracked], tracked.is_postponed = selection, True
        process.emit(ScanPostponed(facts.key))
    elif _state.is_stopped:
        _deal_later(selection, _scan(tracked, selection))
    elif _scan(tracked, selection) is not None:
        _state.scanned_early[tracked] = selection


def _postpone(tracked: TrackedLoader, selection: Selection) -> bool:
    """That takes a model to learn from, and one batch for the script to go on with."""
    plan, job = process.plan, selection.job
    is_open = not (plan.scans_at_once or plan.real_batches or plan.trains or _state.is_stopped)
    is_watched = learning.has_model and adapters.of(job.loader).can_be_followed
    if not (is_open and is_watched and tracked.iterated) or scan_of(tracked.key) in plan.settled:
        return False
    if selection.drawn is None:
        made = batches.first(job, job.batch_size if job.loader._auto_collation else 1)
    else:
        first = selection.drawn[:1]
        made = batches.of_keys(job, first[0] if first and job.loader._auto_collation else first)
    if made is None or job.facts.epoch_batches == 0:
        return False
    tracked.batches = [made.batch]
    if selection.drawn is None and not job.facts.stream:
        tracked.epoch_length = job.facts.epoch_batches
    return True


def _on_stopping(reason: FinishReason) -> None:
    """Once a script has ended, it may have closed its data. The runner then starts it again."""
    if reason in ("end", "crash"):
        _state.teachers = []
        return
    if reason == "step":
        dealer.note_first_step()
    loaders = [
        tracked.facts for tracked in (*_state.postponed, *_state.scanned_early) if tracked.facts
    ]
    _state.teachers = [(f, found) for f in loaders if (found := learning.limits_of(f.key))]
    for tracked, selection in sorted(
        _state.postponed.items(), key=lambda p: not dealer.has_fed(p[0].key)
    ):
        with capture.examining(tracked):
            if _identity(selection.job) in _state.scanned and dealer.has_fed(tracked.key):
                _state.scanned_early[tracked] = selection  # through another loader
            _deal_later(selection, _scan(tracked, selection))
    for tracked, selection in _state.scanned_early.items():
        with capture.examining(tracked):
            _deal_later(selection, _scan_again(tracked, selection))


def _deal_later(selection: Selection, sweep: Sweep | None) -> None:
    is_reporting = not (process.plan.launch and process.plan.launch.rank)
    facts = selection.job.facts
    alike = [f for f, _ in _state.teachers or [] if f.collate == facts.collate]
    via = next(filter(dealer.can_deal, [facts.key, *(other.key for other in alike)]), "")
    if sweep and is_reporting and via and not facts.is_idle:
        dealer.add(trials.for_scan(selection, sweep, via, dealer.has_fed(facts.key)))


def _limits_for(facts: Loader) -> Learnt:
    """Its own; or else those of a loader that makes batches alike, and were seen to be exact."""
    teachers = _state.teachers or []
    if dealer.has_fed(facts.key):
        return Learnt(facts.key, next((found for f, found in teachers if f is facts), []))
    for teacher, found in teachers:
        if facts.collate == teacher.collate or facts.is_idle:
            # Until it is collated, only a field that goes by a name is known to be the same.
            is_same = facts.collate == teacher.collate or teacher.default_collate
            kept = [x for x in found if x.is_exact and (is_same or x.path.startswith("['"))]
            return Learnt(facts.key, kept, teacher.key)
    return Learnt(facts.key, [])


def _scan(tracked: TrackedLoader, selection: Selection) -> Sweep | None:
    """Then leave one good batch to a trial. Returns the sweep, if one was made for this loader."""
    facts = selection.job.facts
    sweep = _scan_once(tracked, selection)
    if not facts.trials:
        real_worker.plan_trial(tracked, selection, sweep, feeds_job=not _state.is_stopped)
    return sweep if sweep and sweep.facts is facts else None


def _identity(job: Assignment) -> tuple[object, int]:
    some_keys = [job.keys[n] for n in range(0, len(job.keys), len(job.keys) // 1000 + 1)]
    dataset = job.loader.dataset
    _, identity = _state.identities.setdefault(id(dataset), (dataset, identity_of(dataset)))
    return identity, zlib.crc32(ascii([len(job.keys), some_keys]).encode())


def _scan_once(tracked: TrackedLoader, selection: Selection) -> Sweep | None:
    job, plan = selection.job, process.plan
    dataset, facts, identity = tracked.loader.dataset, job.facts, _identity(job)
    if identity in _state.scanned:
        earlier, sweep = _state.scanned[identity]
        process.emit(ScanEnded(facts.key, 0, 0, 0.0, 0, same_as=earlier.name))
        _state.scanned_early.update({} if _state.is_stopped else {tracked: selection})
        return sweep
    if scan_of(facts.key) in plan.settled:
        return None  # by an earlier attempt
    if facts.stream and plan.launch and plan.launch.rank:  # the first node takes it whole
        process.emit(ScanEnded(facts.key, 0, selection.total, 0.0, 0, ScanEnded.OTHER_SHARDS))
        return None
    # Ranks that hold the same data share one scan. A stream may ask for its rank at any time.
    content = process.rank if facts.stream else values.digest(values.attributes(dataset) or dataset)
    if not process.claim(f"scan-{facts.key}-{identity[1]}-{content}"):
        process.emit(ScanEnded(facts.key, 0, 0, 0.0, 0, same_as=facts.name))
        return None
    # The name under which its progress is saved. Only ranks with data of their own get here twice.
    _state.names[facts.name] += 1
    name = facts.name + "'" * (_state.names[facts.name] - 1)
    name += "" if process.claim(f"first-scan-{facts.key}") else f" on rank {process.rank}"
    if facts.framework and capture.has_other_data():
        job.prints = fingerprints.name_for(job)
    sweep = _sweep(
        selection, _limits_for(facts), name, partial(real_worker.try_meanwhile, tracked, selection)
    )
    forking.clear_samples(tracked, job, sweep)
    _state.scanned[identity] = (tracked, sweep)
    return sweep


def _scan_again(tracked: TrackedLoader, selection: Selection) -> Sweep | None:
    """Where the script took batches before it had built its model, or its other datasets."""
    learnt, first = _limits_for(selection.job.facts), _state.scanned[_identity(selection.job)][1]
    is_compared = first.facts is tracked.facts and not selection.job.prints
    is_compared = is_compared and capture.has_other_data()
    if not (learnt.limits or is_compared) or (process.plan.launch and process.plan.launch.rank):
        return first
    prints = fingerprints.name_for(selection.job) if is_compared else ""
    selection.job = replace(selection.job, purpose="again", prints=prints)
    sweep = _sweep(selection, learnt, "")
    if first.is_whole and not sweep.is_whole:
        what = f"some samples of {tracked.name}, against the model and the other datasets"
        process.emit(NotExamined(what, "a second pass for that was cut short", blocking=True))
    return sweep


def _sweep(
    selection: Selection, learnt: Learnt, name: str, meanwhile: Meanwhile | None = None
) -> Sweep:
    job = selection.job
    job.limits = learnt.limits
    if learnt.limits:
        process.emit(learnt)
    with batches.scanning(job):
        sweep = (
            StreamSweep(job, name, selection.total)
            if job.facts.stream
            else RangeSweep(job, name, selection.total or 0, selection.asked_for, meanwhile)
        )
        sweep.run()
    return sweep


def install() -> None:
    capture.EXAMINERS.add(begin)
    capture.STOPPING.add(_on_stopping)
    events.finishing.add(lambda reason: dealer.begin())
    replay.SERVERS.add(dealer.serve)
    replay.PROLONGERS.add(dealer.wants_more)
    stopping.STOPPED_AGAIN.add(dealer.on_stop)
    handlers.install()
