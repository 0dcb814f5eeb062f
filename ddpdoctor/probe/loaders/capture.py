"""Note each loader when it is built, and examine it when the job first iterates it."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ...evidence.base import Frame
from ...evidence.job import FinishReason, NotExamined
from ...evidence.loaders import Loader, LoaderBuilt, LoaderTaken
from ...evidence.rehearsal import RealShares
from ...evidence.scan import IdleDataset
from ..core import attribution, events, frames
from ..core.patching import Call, Patch, wrap
from ..core.process import process
from ..core.progress import progress
from ..core.registry import Event
from ..introspect import source, values
from ..introspect.values import length_of
from ..lifecycle import stopping
from . import (
    adapters,
    cells,
    fork_server,
    generators,
    idle,
    matrix,
    naming,
    passes,
    pickling,
    real_ranks,
    replay,
)
from .datasets import identity_of, is_stream, leaf_datasets, sampler_counts_kept, samplers
from .describing import describe
from .tracked_loader import REBUILDERS, TrackedLoader

_LINK = "_ddpdoctor_link"
# One line may build a loader for every epoch or client. Of those that look alike, this many get the
# whole matrix, and the others a brief run as the job has them.
_ALIKE_LIMIT = 3
# Frames between the code that builds a loader and ours: constructors, and a decorator of ours.
_BETWEEN = ("__init__", "inner")
_HOOK = re.compile(r"(get_)?(train|val|eval|test|predict)_dataloader")
_EPOCH_VARIABLE = re.compile(r"(\w+_)?(?<!start_)(?<!max_)epoch(_?(idx|id|index))?|ep")

# How a loader is examined: by the matrix, or by a scan.
EXAMINERS: Event[Callable[[TrackedLoader, Loader], None]] = Event()
# In a scan, at the first step: a trainer is to build the loaders that it would build later.
LATER_LOADERS: Event[Callable[[], None]] = Event()
# The script is being stopped, and no loader that it has not iterated has been examined yet.
STOPPING: Event[Callable[[FinishReason], None]] = Event()
# In a rehearsal: the job is about to iterate this loader.
LOOKERS: Event[Callable[[TrackedLoader], None]] = Event()
# In a rehearsal: gets a loader and a function that starts it, and answers with an iterator for
# the job's loop.
FEEDS: Event[Callable[[TrackedLoader, Any, Call], Any]] = Event()

_loaders: list[TrackedLoader] = []
_built_at: Counter[str] = Counter()
_alike: dict[tuple[Any, ...], list[TrackedLoader]] = {}
# In a worker that imports the script: its copies of the loader that is being tried.
_under_trial: set[int] = set()
# Where a scan lets the job train: the datasets that had no loader then, by name.
_idle_at_first_step: list[dict[str, Any]] = []


@functools.cache
def _lock() -> threading.RLock:
    """Held while a loader is examined. A forked child makes a new one."""
    return threading.RLock()


class _Link:
    """Ties a loader to its TrackedLoader, also after it has been copied or sent to a rank."""

    def __init__(
        self, key: str, name: str, place: Any, tracked: TrackedLoader | None = None
    ) -> None:
        self.identity, self.tracked = (key, name, place), tracked

    def __reduce__(self) -> Any:
        from multiprocessing.context import get_spawning_popen

        if get_spawning_popen() and not process.is_loading() and self.tracked in _loaders:
            if self.tracked.facts is None:
                _loaders.remove(self.tracked)
            process.emit(LoaderTaken(self.identity[0]))
        return _Link, self.identity


def is_job() -> bool:
    """False where the loader is ours, or is part of loading a sample."""
    if process.is_worker:
        return False
    with _lock():
        return not process.is_examining()


def _user_callers(loader: Any) -> list[FrameType]:
    """The user's running frames, apart from the constructors of the loader's own subclasses."""
    return [
        frame
        for frame in frames.running_user_frames()
        if frame.f_code.co_name != "__init__" or frame.f_locals.get("self") is not loader
    ]


def _site(callers: list[FrameType]) -> str:
    """Names the lines that build a loader, the same in every attempt and process of a stage."""
    lines = [(os.path.basename(f.f_code.co_filename), f.f_lineno) for f in callers]
    return f"{zlib.crc32(ascii(lines).encode(), process.stage):08x}"


def _register(loader: Any) -> TrackedLoader:
    callers, loader = _user_callers(loader), adapters.view_of(loader)
    site, dataset, hook = _site(callers), loader.dataset, _trainers_hook()
    builder = next((f.file for f in frames.stack()[::-1] if f.function not in _BETWEEN), "")
    rebuilders = [known for known in REBUILDERS if f"/{known.package}/" in builder]
    original = _take_original(dataset) if rebuilders else None
    alike = _alike.setdefault(
        (site, type(dataset), length_of(dataset), type(loader.collate_fn)), []
    )
    alike[:] = [tracked for tracked in alike if tracked in _loaders]
    # A trainer wraps the dataset anew each time that it asks for the loader.
    is_asked_again = process.plan.command != "scan-dataset" and any(t.facts for t in alike)
    identity = identity_of(dataset)
    same_data = [
        t
        for t in alike
        if identity_of(t.loader.dataset) == identity or (is_asked_again and t.name == hook)
    ]
    twin = next((tracked for tracked in same_data if _same_settings(tracked, loader)), None)
    if twin is not None:
        return twin

    _built_at[site] += 1
    name, holder = (hook, None) if hook else naming.name_of_result(callers)
    is_unnamed = not name
    name = name or f"DataLoader({type(leaf_datasets(dataset)[0]).__name__})"
    place = frames.caller(callers[0]) if callers else None
    if original is not None:
        name, place, holder = original.name, original.place, None
        is_unnamed = original.is_unnamed
    tracked = TrackedLoader(f"{site}.{_built_at[site]}", name, place, loader, progress.cut_short)
    tracked.is_unnamed, tracked.is_one_of_many = is_unnamed, len(alike) >= _ALIKE_LIMIT
    tracked.holder, tracked.incidental = holder, process.is_reimporting()
    tracked.built_in_epoch = any(_EPOCH_VARIABLE.fullmatch(n) for f in callers for n in f.f_locals)
    tracked.split_later = any(known.splits_batches for known in rebuilders)
    alike.append(tracked)
    _add(tracked)
    return tracked


def _trainers_hook() -> str | None:
    """Where a trainer asks for the loader, no variable of the user's receives it."""
    stack = frames.stack()
    for caller, called in zip(stack, stack[1:]):
        if not caller.user and _HOOK.fullmatch(called.function):
            return called.function.removeprefix("get_") + "()"
    return None


def _same_settings(tracked: TrackedLoader, loader: Any) -> bool:
    names = ("num_workers", "batch_size")
    same_collate = values.function_name(tracked.loader.collate_fn) == values.function_name(
        loader.collate_fn
    )
    same_samplers = [*map(type, samplers(tracked.loader))] == [*map(type, samplers(loader))]
    if process.plan.command == "scan-dataset":  # as the folds of one dataset are
        same_samplers &= _given_indexes(tracked.loader) == _given_indexes(loader)
    return (
        same_collate
        and same_samplers
        and all(getattr(tracked.loader, n) == getattr(loader, n) for n in names)
    )


def _given_indexes(loader: Any) -> list[int]:
    chain = samplers(loader)
    held = [*chain[-1:], *(v for sampler in chain for v in values.attributes(sampler).values())]
    return [values.digest(v) for v in held if isinstance(v, (list, range)) or values.is_array(v)]


def _take_original(dataset: Any) -> TrackedLoader | None:
    """Forget the user's loader that a library has built its own from, since it is never run."""
    inside = (dataset, values.attributes(dataset).get("dataset"))
    for original in reversed(_loaders):
        if original.facts is None and any(original.loader.dataset is d for d in inside):
            _loaders.remove(original)
            process.emit(LoaderTaken(original.key))
            return original
    return None


def _add(tracked: TrackedLoader) -> None:
    _loaders.append(tracked)
    if not tracked.incidental:
        process.take_part()
        process.emit(LoaderBuilt(tracked.key, tracked.name, tracked.place))
    replay.note_new_loader()


@attribution.our_own_work()
def _tracked_of(loader: Any) -> TrackedLoader:
    link = vars(loader).get(_LINK)
    if link is None:
        tracked = _register(loader)
    elif link.tracked in _loaders and link.tracked.pid == os.getpid():
        return link.tracked  # type: ignore[no-any-return]
    else:
        key, name, place = link.identity
        tracked = TrackedLoader(key, name, place, adapters.view_of(loader))
        _add(tracked)
    vars(loader)[_LINK] = _Link(tracked.key, tracked.name, tracked.place, tracked)
    return tracked


@contextlib.contextmanager
def examining(tracked: TrackedLoader) -> Iterator[None]:
    ordering = [tracked.loader, *samplers(tracked.loader)]
    with _lock(), generators.states_kept(ordering), sampler_counts_kept(tracked.loader):
        try:
            yield
        except Exception as error:
            tracked.waiting.clear()
            why = attribution.internal_error(error).text
            process.emit(NotExamined(f"loader {tracked.name}", why, blocking=True))


def _begin(tracked: TrackedLoader) -> None:
    """Examine it as far as that can be done without loading samples in this process."""
    if tracked.facts is not None:
        return
    process.take_part()
    process.emit(LoaderTaken(tracked.key))
    process.claim(f"examined-{tracked.key}")
    # Processes that are not ranks may each run the same line.
    while not process.claim(f"examined-{tracked.key}-{process.rank}"):
        tracked.key += "'"
    with examining(tracked):
        facts = tracked.facts = describe(tracked)
        if process.plan.side_run == "resume":
            return
        facts.real_batches = real_ranks.batches(tracked.loader)
        if process.plan.side_run not in ("", "same-hashes"):
            own = None if facts.stream else facts.epoch_batches
            process.emit(RealShares(facts.key, facts.batch_size, facts.real_batches, own))
            return
        EXAMINERS.emit(tracked, tracked.facts)


def _of_this_process() -> list[TrackedLoader]:
    return [tracked for tracked in _loaders if tracked.pid == os.getpid()]


def has_loaders() -> bool:
    return bool(_of_this_process())


def has_other_data() -> bool:
    """Whether the script has built more than one loader or dataset so far."""
    return len(_of_this_process()) > 1 or bool(idle.datasets(_datasets_in_use()))


def _on_backward() -> None:
    if not _idle_at_first_step and has_loaders():
        found = idle.datasets(_datasets_in_use()).items()
        _idle_at_first_step.append({n: d for n, d in found if n in process.plan.awaited_datasets})


def _datasets_in_use() -> list[Any]:
    return [tracked.loader.dataset for tracked in _of_this_process()]


def _on_finishing(reason: FinishReason) -> None:
    is_at_first_step = reason in ("step", "slow-forward") and not process.plan.trains
    if is_at_first_step:
        passes.note_backward()
        _build_later_loaders()
    if (is_at_first_step and has_loaders()) or _idle_at_first_step:
        _take_up_idle_datasets(is_at_end=reason == "end")
    STOPPING.emit(reason)
    _examine_remaining()


def _build_later_loaders() -> None:
    try:
        LATER_LOADERS.emit()
    except Exception as error:
        why = f"building them early failed ({frames.describe(error).short_headline})"
        process.emit(NotExamined("the trainer's other loaders", why, blocking=True))


def _examine_remaining() -> None:
    for tracked in _of_this_process():
        is_unused_copy = tracked.incidental and not process.takes_part()
        if not is_unused_copy and not _examined_by_a_rank(tracked):
            _begin(tracked)
    # Loading in this process may open handles or kill it, so it comes after all other trials.
    for run in (matrix.run_with_workers, matrix.run_waiting):
        for tracked in _of_this_process():
            with examining(tracked):
                run(tracked)


def _take_up_idle_datasets(is_at_end: bool) -> None:
    """Those whose loader the script would only build later, as for validation."""
    is_scan = process.plan.command == "scan-dataset"
    try:
        for name, dataset in idle.datasets(_datasets_in_use(), *_idle_at_first_step).items():
            if is_scan and length_of(dataset) and not is_stream(dataset):
                tracked = _tracked_of(idle.loader_for(dataset))
                tracked.name, tracked.holder = name, None
                tracked.place = source.class_place(type(leaf_datasets(dataset)[0]))
            elif is_scan:
                process.emit(IdleDataset(name, is_at_end))
            else:
                why = "it had no loader by the first training step; `rehearse` goes further"
                process.emit(NotExamined(f"dataset {name}", why))
    except Exception as error:
        why = attribution.internal_error(error).text
        process.emit(NotExamined("datasets that have no loader", why, blocking=is_scan))


def examine_only(loader: Any, name: str, place: Frame | None) -> None:
    """Forget the other loaders that importing a `file.py:name` target built."""
    chosen = _tracked_of(loader)
    chosen.name, chosen.place, chosen.holder = name, place or chosen.place, None
    for tracked in _loaders:
        process.emit(LoaderTaken(tracked.key))
    _loaders[:] = [chosen]


def _examined_by_a_rank(tracked: TrackedLoader) -> bool:
    import multiprocessing

    is_launcher = multiprocessing.parent_process() is None and process.world_size == 1
    return is_launcher and os.path.exists(process.folder.note(f"examined-{tracked.key}"))


def _on_init(real: Call, loader: Any, *args: Any, **kwargs: Any) -> None:
    real(loader, *args, **kwargs)
    if process.trial is not None and process.is_reimporting():
        if process.trial.loader.startswith(_site(_user_callers(loader))):
            _under_trial.add(id(loader))
    elif is_job() and not progress.is_past_finish:
        tracked = _tracked_of(loader)
        is_due = process.plan.stop_at_built or tracked.key in process.plan.examine_when_built
        if is_due and not tracked.incidental:
            _begin(tracked)


def _on_unpickled(loader: Any, attributes: dict[str, Any]) -> None:
    vars(loader).update(attributes)
    if _LINK in attributes and process.is_reimporting() and not process.is_worker:
        _tracked_of(loader)


def _on_iter(real: Call, loader: Any) -> Any:
    if process.is_reimporting():
        if loader.num_workers or id(loader) in _under_trial:
            process.refuse_in_reimport("iterates the loader")
        return real(loader)
    if not is_job():
        return real(loader)
    if progress.is_past_finish and _LINK not in vars(loader):
        stopping.stop("step")
    tracked = _tracked_of(loader)
    tracked.iterated = True
    _begin(tracked)
    if not loader.num_workers:
        # The job is about to load in this process, which it would not do if it had workers.
        for other in _of_this_process():
            if not other.loader.num_workers and not other.incidental and not tracked.is_postponed:
                _begin(other)
    if process.plan.trains:
        start = _source_for_rehearsal(tracked, lambda: real(loader))
        with examining(tracked):
            LOOKERS.emit(tracked)
        return FEEDS.ask(tracked, loader, start)
    return real(loader) if process.plan.real_batches else _replay(tracked)


def _replay(tracked: TrackedLoader) -> replay.Replay:
    with examining(tracked):
        matrix.get_batches(tracked)
    if not tracked.batches and not tracked.batches_are_epoch:
        stopping.stop("no-batches")
    return replay.Replay(tracked)


def _source_for_rehearsal(tracked: TrackedLoader, start_real: Call) -> Call:
    """The real loader, unless its trial failed: the rest of the job is still worth rehearsing."""
    # A stream may be used up by a trial in this process, so that one waits until the end.
    is_served, loader = False, tracked.loader
    workers = loader.num_workers
    if tracked.facts is not None and not tracked.facts.stream:
        with examining(tracked):
            matrix.run_as_configured(tracked)
            is_served = cells.can_stand_for_own_spawning(tracked)
            workers = matrix.workers_for_training(tracked)

    def start() -> Any:
        with (
            fork_server.serving(tracked, is_served),
            adapters.of(loader).with_workers(loader, workers),
        ):
            return start_real()

    return (lambda: _replay(tracked)) if matrix.has_failed_as_configured(tracked) else start


def patches(module: str, name: str) -> list[Patch]:
    """For the loader class of this name."""

    def follow_into_ranks(imported: Any) -> None:
        getattr(imported, name).__setstate__ = _on_unpickled

    return [
        wrap(module, f"{name}.__init__", _on_init, f"each {name}"),
        wrap(module, f"{name}.__iter__", _on_iter, f"each {name}"),
        Patch(module, f"{module}.{name}.__setstate__", follow_into_ranks),
    ]


def install() -> None:
    _lock()  # before there are threads that could each make one
    os.register_at_fork(after_in_child=_lock.cache_clear)
    events.finishing.add(_on_finishing)
    if process.plan.awaited_datasets:
        events.after_backward.add(_on_backward)
    # Datasets may ask for their rank, which needs the group.
    events.leaving_group.add(_examine_remaining)
    events.child_not_pickled.add(pickling.culprits)
