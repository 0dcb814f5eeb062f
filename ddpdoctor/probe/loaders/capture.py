"""Note each loader when it is built, and examine it when the job first iterates it."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ...evidence.base import Frame
from ...evidence.job import Gap
from ...evidence.loaders import LoaderBuilt, LoaderTaken
from .. import adapters, blame, distributed, ending, frames, source, state, values
from ..hooks import when_imported, wrap
from ..scan import session
from . import generators, idle, matrix, naming, real_ranks, replay, watch
from .subject import TRAINERS, Subject, describe, is_stream, leaf_datasets, length_of, samplers

Call = Callable[..., Any]
_TICKET = "_ddpdoctor_ticket"
# One line may build a loader every epoch; only this many that look alike are examined.
_ALIKE_LIMIT = 3
# Frames between the code that builds a loader and ours: constructors, and a decorator of ours.
_BETWEEN = ("__init__", "inner")
_HOOK = re.compile(r"(get_)?(train|val|eval|test|predict)_dataloader")
_EPOCH_VARIABLE = re.compile(r"(\w+_)?(?<!start_)(?<!max_)epoch(_?(idx|id|index))?|ep")

_subjects: list[Subject] = []
_built_at: Counter[str] = Counter()
_alike: dict[tuple[Any, ...], list[Subject]] = {}
# In a worker that imports the script: its copies of the loader that is being tried.
_under_trial: set[int] = set()
_lock = threading.RLock()
# Set by a rehearsal: wraps what the job's loop iterates over.
feed: Call | None = None


class _Ticket:
    """Ties a loader to its subject, also after it has been copied or sent to a rank."""

    def __init__(self, key: str, name: str, place: Any, subject: Subject | None = None) -> None:
        self.identity, self.subject = (key, name, place), subject

    def __reduce__(self) -> Any:
        from multiprocessing.context import get_spawning_popen

        if get_spawning_popen() and not state.is_loading() and self.subject in _subjects:
            if self.subject.facts is None:
                _subjects.remove(self.subject)
            state.emit(LoaderTaken(self.identity[0]))
        return _Ticket, self.identity


def _is_job() -> bool:
    """False where the loader is ours, or is part of loading a sample."""
    if state.is_worker:
        return False
    with _lock:
        return not state.is_loading() and not state.scanning


def _user_callers(loader: Any) -> list[FrameType]:
    """Less the constructors of its subclasses."""
    return [
        frame
        for frame in frames.running_user_frames()
        if frame.f_code.co_name != "__init__" or frame.f_locals.get("self") is not loader
    ]


def _site(callers: list[FrameType]) -> str:
    """Names the lines that build a loader, the same in every process and attempt."""
    lines = [(os.path.basename(f.f_code.co_filename), f.f_lineno) for f in callers]
    return f"{zlib.crc32(ascii(lines).encode()):08x}"


def _register(loader: Any) -> Subject:
    callers, loader = _user_callers(loader), adapters.view_of(loader)
    site, dataset, hook = _site(callers), loader.dataset, _trainers_hook()
    builder = next((f.file for f in frames.stack()[::-1] if f.function not in _BETWEEN), "")
    original = _take_original(dataset) if any(f"/{name}/" in builder for name in TRAINERS) else None
    alike = _alike.setdefault(
        (site, type(dataset), length_of(dataset), type(loader.collate_fn)), []
    )
    alike[:] = [subject for subject in alike if subject in _subjects]
    # A trainer wraps the dataset anew each time that it asks for the loader.
    same_data = [s for s in alike if s.loader.dataset is dataset or s.name == hook]
    twin = next((subject for subject in same_data if _same_settings(subject, loader)), None)
    if twin is None and len(alike) >= _ALIKE_LIMIT:
        twin = alike[-1]
        why = f"that line builds more than {_ALIKE_LIMIT} loaders of the same kind and length"
        state.emit(Gap(f"further loaders like {twin.name}", why))
    if twin is not None:
        return twin

    _built_at[site] += 1
    name, holder = (hook, None) if hook else naming.name_of_result(callers)
    name = name or f"DataLoader({type(leaf_datasets(dataset)[0]).__name__})"
    place = frames.caller(callers[0]) if callers else None
    if original is not None:
        name, place, holder = original.name, original.place, None
    subject = Subject(f"{site}.{_built_at[site]}", name, place, loader, state.cut_short)
    subject.holder, subject.incidental = holder, state.is_reimporting()
    subject.built_in_epoch = any(_EPOCH_VARIABLE.fullmatch(n) for f in callers for n in f.f_locals)
    subject.split_later = "/accelerate/" in builder
    alike.append(subject)
    _add(subject)
    return subject


def _trainers_hook() -> str | None:
    """Where a trainer asks for the loader, no variable of the user's receives it."""
    stack = frames.stack()
    for caller, called in zip(stack, stack[1:]):
        if not caller.user and _HOOK.fullmatch(called.function):
            return called.function.removeprefix("get_") + "()"
    return None


def _same_settings(subject: Subject, loader: Any) -> bool:
    names = ("num_workers", "batch_size")
    same_collate = values.function_name(subject.loader.collate_fn) == values.function_name(
        loader.collate_fn
    )
    same_samplers = [*map(type, samplers(subject.loader))] == [*map(type, samplers(loader))]
    return (
        same_collate
        and same_samplers
        and all(getattr(subject.loader, n) == getattr(loader, n) for n in names)
    )


def _take_original(dataset: Any) -> Subject | None:
    """Lightning and accelerate build their own loader from the user's, which is never run."""
    inside = (dataset, values.attributes(dataset).get("dataset"))
    for original in reversed(_subjects):
        if original.facts is None and any(original.loader.dataset is d for d in inside):
            _subjects.remove(original)
            state.emit(LoaderTaken(original.key))
            return original
    return None


def _add(subject: Subject) -> None:
    _subjects.append(subject)
    if not subject.incidental:
        state.take_part()
        state.emit(LoaderBuilt(subject.key, subject.name, subject.place))
    replay.note_new_loader()


@blame.our_own_work()
def _subject_of(loader: Any) -> Subject:
    ticket = vars(loader).get(_TICKET)
    if ticket is None:
        subject = _register(loader)
    elif ticket.subject in _subjects and ticket.subject.pid == os.getpid():
        return ticket.subject  # type: ignore[no-any-return]
    else:
        key, name, place = ticket.identity
        subject = Subject(key, name, place, adapters.view_of(loader))
        _add(subject)
    vars(loader)[_TICKET] = _Ticket(subject.key, subject.name, subject.place, subject)
    return subject


@contextlib.contextmanager
def _examining(subject: Subject) -> Iterator[None]:
    with _lock, generators.global_states_kept():
        try:
            yield
        except Exception as error:
            subject.waiting.clear()
            state.emit(Gap(f"loader {subject.name}", blame.internal_error(error), blocking=True))


def _begin(subject: Subject) -> None:
    """Run all that leaves this process as it is."""
    if subject.facts is not None:
        return
    state.take_part()
    state.emit(LoaderTaken(subject.key))
    state.claim(f"examined-{subject.key}")
    # Processes that are not ranks may each run the same line.
    while not state.claim(f"examined-{subject.key}-{state.rank}"):
        subject.key += "'"
    with _examining(subject):
        subject.facts = describe(subject)
        if state.plan.side_run:
            return
        subject.facts.real_batches = real_ranks.batches(subject.loader)
        (session if state.plan.command == "scan-dataset" else matrix).begin(subject, subject.facts)


def _own() -> list[Subject]:
    return [subject for subject in _subjects if subject.pid == os.getpid()]


def examine_remaining() -> None:
    for subject in _own():
        is_unused_copy = subject.incidental and not state.takes_part()
        if not is_unused_copy and not _examined_by_a_rank(subject):
            _begin(subject)
    # Loading in this process may open handles or kill it, so it comes after all other trials.
    for subject in _own():
        with _examining(subject):
            matrix.run_waiting(subject)


def take_up_idle_datasets() -> None:
    """The script is stopped before it validates, say, and builds the loader for that."""
    try:
        found = idle.datasets(subject.loader.dataset for subject in _own()) if _own() else {}
        for name, dataset in found.items():
            if state.plan.command != "scan-dataset" or is_stream(dataset) or not length_of(dataset):
                why = "it had no loader by the first training step; `rehearse` goes further"
                state.emit(Gap(f"dataset {name}", why))
                continue
            subject = _subject_of(idle.loader_for(dataset))
            subject.name, subject.holder = name, None
            subject.place = source.class_place(type(leaf_datasets(dataset)[0]))
    except Exception as error:
        state.emit(Gap("datasets that have no loader", blame.internal_error(error)))


def examine_only(loader: Any, name: str, place: Frame | None) -> None:
    """Forget the other loaders that importing a `file.py:name` target built."""
    chosen = _subject_of(loader)
    chosen.name, chosen.place, chosen.holder = name, place or chosen.place, None
    for subject in _subjects:
        state.emit(LoaderTaken(subject.key))
    _subjects[:] = [chosen]


def _examined_by_a_rank(subject: Subject) -> bool:
    import multiprocessing

    is_launcher = multiprocessing.parent_process() is None and state.world_size == 1
    return is_launcher and os.path.exists(state.folder.note(f"examined-{subject.key}"))


def _on_init(real: Call, loader: Any, *args: Any, **kwargs: Any) -> None:
    real(loader, *args, **kwargs)
    if state.trial is not None and state.is_reimporting():
        if state.trial.loader.startswith(_site(_user_callers(loader))):
            _under_trial.add(id(loader))
    elif _is_job():
        subject = _subject_of(loader)
        is_due = state.plan.stop_at_built or subject.key in state.plan.examine_when_built
        if is_due and not subject.incidental:
            _begin(subject)


def _on_arrival(loader: Any, attributes: dict[str, Any]) -> None:
    vars(loader).update(attributes)
    if _TICKET in attributes and state.is_reimporting() and not state.is_worker:
        _subject_of(loader)


def _on_iter(real: Call, loader: Any) -> Any:
    if state.is_reimporting():
        if loader.num_workers or id(loader) in _under_trial:
            state.refuse_in_reimport("iterates the loader")
        return real(loader)
    if not _is_job():
        return real(loader)
    subject = _subject_of(loader)
    subject.iterated = True
    _begin(subject)
    if not loader.num_workers:
        # The job is about to load in this process, which it would not do if it had workers.
        for other in _own():
            if not other.loader.num_workers and not other.incidental:
                _begin(other)
    if feed is not None:
        return feed(subject, loader, _source_for_rehearsal(subject, lambda: real(loader)))
    return real(loader) if state.plan.real_batches else _replay(subject)


def _replay(subject: Subject) -> replay.Replay:
    with _examining(subject):
        matrix.get_batches(subject)
    if not subject.batches and not subject.batches_are_epoch:
        ending.stop("no-batches")
    return replay.Replay(subject)


def _source_for_rehearsal(subject: Subject, start_real: Call) -> Call:
    """The real loader, unless its trial failed: the rest of the job is still worth rehearsing."""
    # A stream may be used up by a trial in this process, so that one waits until the end.
    if subject.facts is not None and not subject.facts.stream:
        with _examining(subject):
            matrix.run_own(subject)
    return (lambda: _replay(subject)) if matrix.has_own_failed(subject) else start_real


def _on_iterator(real: Call, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    """fastai, for one, hands torch's iterators a loader of its own make."""
    kind = type(loader)
    is_torchs = isinstance(loader, sys.modules["torch.utils.data.dataloader"].DataLoader)
    if not is_torchs and _is_job():
        what = f"the loaders of {kind.__module__.partition('.')[0]} ({kind.__name__})"
        state.emit(Gap(what, "they are not torch's DataLoader"))
    real(iterator, loader, *args, **kwargs)


def _patch(cls: Any) -> None:
    wrap(cls, "__init__", _on_init)
    wrap(cls, "__iter__", _on_iter)
    cls.__setstate__ = _on_arrival


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


def install() -> None:
    for name in ("torch.utils.data.dataloader", "paddle.io.reader"):
        when_imported(name, lambda module: _patch(module.DataLoader))
    for name in ("torch.utils.data.dataloader", "paddle.io.dataloader.worker"):
        when_imported(name, watch.patch_fetchers)
    when_imported(
        "torch.utils.data.dataloader",
        lambda module: wrap(module._BaseDataLoaderIter, "__init__", _on_iterator),
    )
    # It calls neither of its base class's methods.
    when_imported("torchdata.stateful_dataloader", lambda module: _patch(module.StatefulDataLoader))
    os.register_at_fork(after_in_child=_new_lock)
    ending.examine_remaining = distributed.before_leaving = examine_remaining
    ending.take_up_idle_datasets = take_up_idle_datasets
    ending.has_loaders = lambda: bool(_own())
