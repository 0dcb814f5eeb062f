"""Inside a worker: record each sample and batch, and whatever goes wrong with them."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from ...evidence import pulse
from ...evidence.loaders import (
    BatchLoaded,
    FieldShapes,
    GlobalsRead,
    Seen,
    WorkerFailed,
    WorkerStarted,
)
from .. import blame, descriptors, frames, state, values
from ..devices import context, handoffs, marks
from ..guard import files
from ..hooks import wrap
from . import generators, inspection, module_state, pickling, sharing
from .subject import loads_batches

Call = Callable[..., Any]
_TRACED_SAMPLES = 3
_DIGESTED = {"map": 2048, "stream": 20_000}
_MAX_FIELDS = 8
_current: Watch | None = None


class _TrialOver(Exception):
    """Leaves a batch unfinished once the trial has all it needs."""


def begin(worker: int) -> Watch:
    global _current
    _current = Watch(worker)
    return _current


def end() -> None:
    global _current
    _current = files.on_read = None


def start_worker(user_init: Call | None, worker: int) -> None:
    """Takes the place of `worker_init_fn`."""
    from multiprocessing.queues import Queue

    frames.arm_stack_dumps()
    frames.dump_on_exit()
    watch = begin(worker)
    Queue._on_queue_feeder_error = staticmethod(watch.on_send_error)  # type: ignore[attr-defined]
    if user_init is not None:
        with watch.stage(pulse.INIT):
            user_init(worker)


def patch_fetchers(dataloader: Any) -> None:
    wrap(dataloader._DatasetKind, "create_fetcher", _create_fetcher)


def _create_fetcher(
    real: Call, kind: int, dataset: Any, batched: bool, collate: Call, *rest: Any
) -> Any:
    watch = _current
    if watch is None or watch.dataset is not None:
        return real(kind, dataset, batched, collate, *rest)  # the job's own, or a nested loader
    watch.attach(dataset, collate, batched)
    if kind == 0:
        watch.inspect_if_asked()
        return real(kind, _WatchedMap(watch, dataset), batched, watch.collate, *rest)
    with watch.stage(pulse.INIT), watch.tracing():
        stream = _WatchedStream(watch, iter(dataset))
    return real(kind, stream, batched, watch.collate, *rest)


class _WatchedMap:
    def __init__(self, watch: Watch, dataset: Any) -> None:
        self._watch, self._dataset = watch, dataset
        if loads_batches(dataset):
            self.__getitems__ = lambda indexes: watch.load_many(dataset.__getitems__, indexes)

    def __getitem__(self, index: Any) -> Any:
        return self._watch.load(index, lambda: self._dataset[index])


class _WatchedStream:
    def __init__(self, watch: Watch, iterator: Iterator[Any]) -> None:
        self._watch, self._iterator = watch, iterator
        watch.is_stream = True

    def __iter__(self) -> _WatchedStream:
        return self

    def __next__(self) -> Any:
        return self._watch.load(self._watch.loaded, lambda: next(self._iterator))


class Watch:
    def __init__(self, worker: int) -> None:
        assert state.trial is not None
        self._trial, self._worker = state.trial, worker
        self._pulse = state.pulse()
        self._stop_flag = state.folder.stop_flag(self._trial.id)
        self._tracer: module_state.Tracer | None = module_state.Tracer()
        self._indexes: list[Any] = []
        self._seen: list[Seen] = []
        self._seconds = self._cpu_seconds = 0.0
        self._inherited = (
            sharing.Inherited(self._trial.id) if self._trial.method == "fork" else None
        )
        self.dataset: Any = None
        self.is_stream = False
        self.loaded = 0
        self._pulse.beat(pulse.IDLE)
        files.on_read = self._note_file
        state.emit(WorkerStarted(self._trial.id, worker))

    def attach(self, dataset: Any, collate: Call, batched: bool) -> None:
        self.dataset, self._collate, self._batched = dataset, collate, batched
        self._roots = {"dataset": dataset, "collate_fn": collate}
        self._generators = generators.Follower(self._roots)
        context.holder_of = self._holder_of

    def inspect_if_asked(self) -> None:
        def collate(sample: Any) -> Any:
            return self._collate([sample] if self._batched else sample)

        if self._trial.purpose == "inspect":
            inspection.run(self._trial.id, self._trial.loader, self.dataset, collate)

    def _holder_of(self, tensor: Any) -> str:
        held = handoffs.on_device(self._roots)
        return next((entry.path for entry in held if entry.value is tensor), "")

    def _note_file(self, path: str) -> None:
        if files.is_data(path):
            self._pulse.add_file(path)

    def tracing(self, always: bool = False) -> Any:
        if self._tracer is None or (self.loaded >= _TRACED_SAMPLES and not always):
            return contextlib.nullcontext()
        return self._tracer.watching()

    @contextlib.contextmanager
    def stage(self, stage: int, index: Any = None, samples: Any = None) -> Iterator[None]:
        self._pulse.beat(stage, index if isinstance(index, int) and abs(index) < 1 << 62 else -1)
        try:
            yield
        except BaseException as error:
            if not (self.is_stream and isinstance(error, StopIteration)):
                self._report(pulse.STAGES[stage], error, index, samples)
            self._pulse.beat(pulse.IDLE)
            raise

    def load(self, index: Any, call: Callable[[], Any]) -> Any:
        sample = self._fetch(values.plain_index(index), call)
        self._note(values.plain_index(index), sample)
        return sample

    def load_many(self, call: Call, indexes: Any) -> Any:
        plain = values.plain_index(indexes)
        samples = self._fetch(plain, lambda: call(indexes))
        if isinstance(samples, list) and len(samples) == len(plain):
            for index, sample in zip(plain, samples):
                self._note(index, sample)
        return samples

    def _fetch(self, index: Any, call: Callable[[], Any]) -> Any:
        if self._worker >= 0 and os.access(self._stop_flag, os.F_OK):
            self._pulse.beat(pulse.IDLE)
            raise _TrialOver
        handles = (
            self._inherited.watching(self._roots) if self._inherited else contextlib.nullcontext()
        )
        with self.stage(pulse.SAMPLE, index), handles:
            started, cpu_before = time.perf_counter(), time.process_time()
            with self.tracing():
                sample = call()
            self._seconds += time.perf_counter() - started
            self._cpu_seconds += time.process_time() - cpu_before
        self._generators.step(index)
        return sample

    def _note(self, index: Any, sample: Any) -> None:
        self.loaded += 1
        self._indexes.append(index)
        if self.loaded <= _DIGESTED["stream" if self.is_stream else "map"]:
            self._seen.append(_seen(index, sample, self._pulse.files()[:4], self.is_stream))

    def collate(self, samples: Any) -> Any:
        started = time.perf_counter()
        with self.stage(pulse.COLLATE, samples=samples), self.tracing(always=True):
            batch = self._collate(samples)
        seconds = time.perf_counter() - started
        self._generators.step(None)
        self._report_globals()
        self._report_batch(batch, seconds)
        self._pulse.beat(pulse.IDLE)
        return batch

    def _report_batch(self, batch: Any, collate_seconds: float) -> None:
        size, tensors = _shared_size(batch)
        state.emit(
            BatchLoaded(
                self._trial.id,
                self._worker,
                len(self._indexes),
                self._seen,
                self._seconds,
                collate_seconds,
                size,
                tensors,
                descriptors.count(),
                self._cpu_seconds,
                self._generators.drain(),
                *(_digests(batch) if self.loaded == len(self._indexes) else (0, 0)),
            )
        )
        self._indexes, self._seen, self._seconds, self._cpu_seconds = [], [], 0.0, 0.0

    def _report_globals(self) -> None:
        if self._tracer is not None:
            state.emit(GlobalsRead(self._trial.id, self._worker, self._tracer.result()))
            self._tracer = None

    def _report(self, stage: str, error: BaseException, index: Any, samples: Any) -> None:
        self._report_globals()
        failure = blame.failure_of(error)
        report = WorkerFailed(self._trial.id, stage, failure, index, self._pulse.files())
        if stage == "collate":
            report.index = self._indexes
            report.fields = _fields(self._indexes, samples if self._batched else [samples])
            self._report_batch(samples, 0.0)
        state.emit(report)

    def on_send_error(self, error: BaseException, message: Any) -> None:
        """The queue's feeder thread could not pickle a batch; the loader would wait for ever."""
        batch = message[1] if isinstance(message, tuple) and len(message) == 2 else message
        report = WorkerFailed(self._trial.id, "send", blame.failure_of(error))
        with contextlib.suppress(Exception):
            report.culprits = pickling.culprits({"batch": batch})
        state.emit(report)


def _seen(index: Any, sample: Any, read: list[str], in_detail: bool) -> Seen:
    fields = (values.parts(sample, _MAX_FIELDS) if in_detail else None) or []
    digests = [values.digest(sample), *(values.digest(field) for _, field in fields)]
    return Seen(index, digests, _level(sample) if in_detail else None, read)


def _digests(batch: Any) -> tuple[int, int]:
    form = [(path, values.look(leaf)) for path, leaf in values.leaves(batch)]
    return values.digest(batch), values.digest(form)


def _level(sample: Any) -> float | None:
    """A number that light augmentation leaves about the same."""
    for _, leaf in values.leaves(sample):
        with contextlib.suppress(Exception), values.plain_torch():
            if values.is_tensor(leaf):
                return float(leaf.detach().float().mean())
            if values.is_ndarray(leaf) or isinstance(leaf, float):
                return float(leaf if isinstance(leaf, float) else leaf.mean())
    return None


def _shared_size(batch: Any) -> tuple[int, int]:
    """The bytes and the number of storages that a batch takes in shared memory."""
    sizes = {}
    with values.plain_torch():
        for _, leaf in values.leaves(batch, limit=None):
            with contextlib.suppress(Exception):
                if "paddle" in sys.modules and not values.is_tensor(leaf):
                    array = leaf.numpy() if values.is_paddle_tensor(leaf) else leaf
                    sizes[id(leaf)] = array.nbytes  # Paddle shares arrays too
                elif values.is_tensor(leaf) and leaf.numel() and marks.device_of(leaf) is None:
                    storage = leaf.untyped_storage()
                    sizes[storage.data_ptr()] = storage.nbytes()
    return sum(sizes.values()), len(sizes)


def _fields(indexes: list[Any], samples: Any) -> list[FieldShapes]:
    """The fields in which the samples differ, or all of them if they do not."""
    if not isinstance(samples, list) or len(samples) != len(indexes):
        return []
    found: list[FieldShapes] = []

    def compare(path: str, items: list[Any], depth: int) -> None:
        looks = [values.look(item) for item in items]
        parts = [values.parts(item, 32) for item in items]
        if len(set(looks)) > 1 or depth > 5 or not all(parts):
            found.append(FieldShapes(path, indexes, looks))
            return
        for step, _ in parts[0] or []:
            compare(path + step, [dict(part or []).get(step) for part in parts], depth + 1)

    compare("sample", samples, 0)
    return ([field for field in found if len(set(field.looks)) > 1] or found)[:_MAX_FIELDS]
