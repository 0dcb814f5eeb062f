"""Inside a worker: record each sample and batch, and whatever goes wrong with them."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from ...evidence.loaders import (
    BatchLoaded,
    GlobalsRead,
    Seen,
    Stage,
    WorkerFailed,
    WorkerStarted,
)
from ...protocol import heartbeat, view
from ..core import attribution, events, stack_dumps
from ..core.patching import Call, Patch, wrap
from ..core.process import process
from ..devices import handoffs
from ..devices.context import HOLDER_OF
from ..guard import files
from ..introspect import descriptors, values
from . import batch_summary, generators, inspection, module_state, pickling, sharing
from .adapters import Adapter
from .datasets import loads_batches

_TRACED_SAMPLES = 3
_NOTHING = contextlib.nullcontext()
_DIGESTED = {"map": 2048, "stream": 20_000}


class _TrialOver(Exception):
    """Leaves a batch unfinished once the trial has all it needs."""


# The watch of the trial that this process is loading for, if there is one.
_current: list[Watch] = []


def begin(worker: int) -> Watch:
    _current[:] = [Watch(worker)]
    return _current[0]


def has_begun() -> bool:
    return bool(_current)


def end() -> None:
    _current.clear()


def start_worker(user_init: Call | None, worker: int) -> None:
    """Takes the place of `worker_init_fn`."""
    from multiprocessing.queues import Queue

    stack_dumps.arm()
    stack_dumps.dump_on_exit()
    watch = begin(worker)
    Queue._on_queue_feeder_error = staticmethod(watch.on_send_error)  # type: ignore[attr-defined]
    if user_init is not None:
        with watch.stage(heartbeat.INIT):
            user_init(worker)


def patch(module: str, adapter: Adapter) -> Patch:
    """For the module through which a framework's workers make their fetchers."""
    create = functools.partial(_create_fetcher, adapter)
    return wrap(module, "_DatasetKind.create_fetcher", create, "what loaders deliver")


def _create_fetcher(
    adapter: Adapter, real: Call, kind: int, dataset: Any, batched: bool, collate: Call, *rest: Any
) -> Any:
    watch = next(iter(_current), None)
    if watch is None or watch.dataset is not None:
        return real(kind, dataset, batched, collate, *rest)  # the job's own, or a nested loader
    watch.attach(adapter, dataset, collate, batched)
    if kind == 0:
        watch.inspect_if_asked()
        return real(kind, _WatchedMap(watch, dataset), batched, watch.collate, *rest)
    with watch.stage(heartbeat.INIT), watch.tracing():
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
        assert process.trial is not None
        self._trial, self._worker = process.trial, worker
        self._heartbeat = process.heartbeat()
        self._stop_flag = process.folder.stop_flag(self._trial.id)
        self._tracer: module_state.Tracer | None = module_state.Tracer()
        self._indexes: list[Any] = []
        self._seen: list[Seen] = []
        self._seconds = self._cpu_seconds = 0.0
        self._inherited = (
            sharing.Inherited(self._trial.id) if self._trial.method == "fork" else None
        )
        self.dataset: Any = None
        self._roots: dict[str, Any] = {}
        self.is_stream = False
        self.loaded = 0
        self._heartbeat.beat(heartbeat.IDLE)
        process.emit(WorkerStarted(self._trial.id, worker))

    def attach(self, adapter: Adapter, dataset: Any, collate: Call, batched: bool) -> None:
        self.dataset, self._collate, self._batched = dataset, collate, batched
        self._roots = {"dataset": dataset, "collate_fn": collate}
        if self._inherited is not None:
            self._inherited.roots = self._roots
        self._generators = generators.Follower(self._roots)
        self._adapter = adapter

    def inspect_if_asked(self) -> None:
        def collate(sample: Any) -> None:
            # It is tried because it may change the sample in place, which the default never does.
            if not self._adapter.is_default_collate(self._collate):
                self._collate([sample] if self._batched else sample)

        if self._trial.purpose == "inspect":
            self._generators.stop()  # it seeds them all anew
            inspection.run(self._trial.id, self._trial.loader, self.dataset, collate)

    def holder_of(self, tensor: Any) -> str:
        held = handoffs.on_device(self._roots)
        return next((entry.path for entry in held if entry.value is tensor), "")

    def note_file(self, path: str) -> None:
        if files.is_data(path):
            self._heartbeat.add_file(path)

    def tracing(self, always: bool = False) -> Any:
        if self._tracer is None or (self.loaded >= _TRACED_SAMPLES and not always):
            return _NOTHING
        return self._tracer.watching()

    @contextlib.contextmanager
    def stage(self, stage: int, samples: Any = None) -> Iterator[None]:
        self._heartbeat.beat(stage)
        try:
            yield
        except BaseException as error:
            self._fail(stage, error, None, samples)
            raise

    def _fail(self, stage: int, error: BaseException, index: Any, samples: Any = None) -> None:
        if not (self.is_stream and isinstance(error, StopIteration)):
            self._report(heartbeat.STAGES[stage], error, index, samples)
        self._heartbeat.beat(heartbeat.IDLE)

    def load(self, index: Any, call: Callable[[], Any]) -> Any:
        plain = values.plain_index(index)
        sample = self._fetch(plain, call)
        self._note(plain, sample)
        return sample

    def load_many(self, call: Call, indexes: Any) -> Any:
        plain = values.plain_index(indexes)
        samples = self._fetch(plain, lambda: call(indexes))
        if isinstance(samples, list) and len(samples) == len(plain):
            for index, sample in zip(plain, samples):
                self._note(index, sample)
        return samples

    def _fetch(self, index: Any, call: Callable[[], Any]) -> Any:
        # Unlike os.access, this costs no trap, and it is asked for every sample.
        if self._worker >= 0 and view.mode_of(self._stop_flag):
            self._heartbeat.beat(heartbeat.IDLE)
            raise _TrialOver
        # Few calls and context managers here, since tiny samples would mostly measure those.
        is_number = isinstance(index, int) and abs(index) < 1 << 62
        self._heartbeat.beat(heartbeat.SAMPLE, index if is_number else -1)
        started, cpu_before = time.perf_counter(), time.process_time()
        try:
            with self._inherited or _NOTHING, self.tracing():
                sample = call()
                self._seconds += time.perf_counter() - started
                self._cpu_seconds += time.process_time() - cpu_before
        except BaseException as error:
            self._fail(heartbeat.SAMPLE, error, index)
            raise
        self._generators.step(index)
        return sample

    def _note(self, index: Any, sample: Any) -> None:
        self.loaded += 1
        self._indexes.append(index)
        if self.loaded <= _DIGESTED["stream" if self.is_stream else "map"]:
            self._seen.append(
                batch_summary.seen(index, sample, self._heartbeat.files()[:4], self.is_stream)
            )

    def collate(self, samples: Any) -> Any:
        started = time.perf_counter()
        with self.stage(heartbeat.COLLATE, samples=samples), self.tracing(always=True):
            batch = self._collate(samples)
        seconds = time.perf_counter() - started
        self._generators.step(None)
        self._report_globals()
        self._report_batch(batch, seconds)
        self._heartbeat.beat(heartbeat.IDLE)
        return batch

    def _report_batch(self, batch: Any, collate_seconds: float) -> None:
        size, tensors = self._adapter.shared_size(batch)
        process.emit(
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
                *(batch_summary.digests(batch) if self.loaded == len(self._indexes) else (0, 0)),
            )
        )
        self._indexes, self._seen, self._seconds, self._cpu_seconds = [], [], 0.0, 0.0

    def _report_globals(self) -> None:
        if self._tracer is not None:
            process.emit(GlobalsRead(self._trial.id, self._worker, self._tracer.result()))
            self._tracer = None

    def _report(self, stage: Stage, error: BaseException, index: Any, samples: Any) -> None:
        self._report_globals()
        failure = attribution.failure_of(error)
        report = WorkerFailed(self._trial.id, stage, failure, index, self._heartbeat.files())
        if stage == "collate":
            report.index = self._indexes
            report.fields = batch_summary.differing_fields(
                self._indexes, samples if self._batched else [samples]
            )
            self._report_batch(samples, 0.0)
        process.emit(report)

    def on_send_error(self, error: BaseException, message: Any) -> None:
        """The queue's feeder thread could not pickle a batch; the loader would wait for ever."""
        batch = message[1] if isinstance(message, tuple) and len(message) == 2 else message
        report = WorkerFailed(self._trial.id, "send", attribution.failure_of(error))
        with contextlib.suppress(Exception):
            report.culprits = pickling.culprits({"batch": batch})
        process.emit(report)


def _on_read(path: str) -> None:
    for watch in _current:
        watch.note_file(path)


def install() -> None:
    events.file_read.add(_on_read)
    HOLDER_OF.add(lambda tensor: _current[0].holder_of(tensor) if _current else None)
