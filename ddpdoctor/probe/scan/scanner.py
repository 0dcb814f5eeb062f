"""A forked process that loads samples. It says which comes next, in case that one kills it."""

from __future__ import annotations

import contextlib
import copy
import gc
import os
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...evidence.base import Failure
from ...evidence.scan import UNDECODED, FaultKind, topic_of
from ...protocol import guard, heartbeat
from ..core import attribution, events, stack_dumps
from ..core.process import process
from ..devices import limits
from ..devices.context import context
from ..guard import files
from ..introspect import descriptors, usage, values
from ..loaders import adapters, generators
from ..loaders.datasets import loads_batches
from . import labels, parcels, sample_output, uniform
from .assignment import Assignment, Findings
from .collating import Collator
from .fingerprints import Printer
from .limits import Breach, LimitCheck
from .results import Fault
from .rounds import REPEAT
from .signature import Signer, non_finite

# Samples that load faster than this are inspected a batch at a time.
_QUICK_SECONDS, _QUICK_BYTES, _QUICK_BATCH = 50e-6, 64 << 10, 512
# A pipe's reader makes room for all the rest of a message with each read.
_PIECE_BYTES = 100 << 10
FAILED = object()


class Scanner:
    """Takes `(method name, *arguments)` from its pipe, and answers with tuples, never tensors."""

    def __init__(self, assignment: Assignment, pipe: Any, beat: heartbeat.Heartbeat) -> None:
        self._job, self._pipe, self._heartbeat = assignment, pipe, beat
        self._dataset, self._keys = assignment.loader.dataset, assignment.keys
        self._is_batched = assignment.loader._auto_collation and loads_batches(self._dataset)
        self._signer, self._unobserved = Signer(), values.way_to_look_unobserved()
        self._collator = Collator(assignment.loader, self._get, beat, assignment.mixes)
        self._limits = LimitCheck(assignment, self._collator, beat)
        self._found = Findings(0)
        self._full_topics: list[str] = []
        self._is_quick = False
        self._stream: Any = None
        self._printer: Printer | None = None
        self._files_read = 0
        self._read_in_task: set[str] = set()
        self._read_until_swallowed: list[str] = []
        # Spent on fingerprints and limits, which is no reason to call the samples slow.
        self._own_seconds = 0.0

    def serve(self, number: int, of: int) -> None:
        leave = os._exit
        try:
            self._become_worker(number, of)
        except BaseException as error:
            self._pipe.send(("broken", attribution.failure_of(error)))
            leave(1)
        try:
            while True:
                self._heartbeat.beat(heartbeat.IDLE)
                task, *arguments = self._pipe.recv()
                getattr(self, task)(*arguments)
        except Exception as error:
            self._pipe.send(
                ("broken", Failure("", "", attribution=attribution.internal_error(error)))
            )
        finally:
            leave(1)

    def _become_worker(self, number: int, of: int) -> None:
        loader = self._job.loader
        guard.ask("own-tracer")
        gc.freeze()  # or each collection walks, and so copies, all that the parent holds
        usage.reuse_freed_memory()
        stack_dumps.arm()
        stack_dumps.dump_on_exit()
        descriptors.stop_sharing_positions()
        self._heartbeat.beat(heartbeat.INIT)
        seed = random.SystemRandom().getrandbits(32)
        seed = seed if self._job.seed is None else self._job.seed + number
        generators.reseed(seed)
        count = min(of, loader.num_workers)
        adapters.of(loader).become_worker(loader, number % (count or 1), count, seed)
        if count and loader.worker_init_fn is not None:
            loader.worker_init_fn(number % count)
        self._listener = sample_output.Listener()
        self._printer = Printer(self._job) if self._job.prints else None
        events.file_read.add(self._note_file)
        sample_output.SWALLOWING.add(self._note_swallowing)
        events.sample_progressed.add(self._heartbeat.go_on)
        context.pause_stand_in()
        events.became_worker.emit()

    def _note_file(self, path: str) -> None:
        if files.is_data(path):
            self._heartbeat.add_file(path)
            self._files_read += 1
            self._read_in_task.add(path)

    def _note_swallowing(self) -> None:
        """What it opens from here on is the good sample that takes the bad one's place."""
        self._read_until_swallowed = [*self._heartbeat.files(), *files.natively_opened(os.getpid())]

    def _get(self, position: int) -> Any:
        key = self._keys[position]
        if not self._is_batched:
            return self._dataset[key]
        loaded = self._dataset.__getitems__([key])
        return loaded[0] if isinstance(loaded, list) and len(loaded) == 1 else loaded

    def _send(
        self, position: int, kind: FaultKind, describe: Callable[[], Failure], detail: str = ""
    ) -> None:
        topic = topic_of(kind, detail)
        if topic in self._full_topics or kind in self._full_topics:
            self._found.unlisted[topic if topic in self._full_topics else kind] += 1
        else:
            read = self._read_until_swallowed if kind == "swallowed" else self._heartbeat.files()
            self._pipe.send(("fault", Fault(position, kind, describe(), read, detail)))

    def _send_error(self, position: int, error: BaseException) -> None:
        is_memory = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        self._listener.take()
        kind: FaultKind = "memory" if is_memory else "error"
        # Files that lack a decoder must not use up the room for those that are damaged.
        is_ours = not self._job.facts.framework and attribution.EXPLAINERS.ask(error)
        self._send(position, kind, lambda: attribution.failure_of(error), UNDECODED * bool(is_ours))

    def _send_findings(self, message: str, stop: int) -> None:
        self._heartbeat.beat(heartbeat.IDLE)
        if self._printer is not None:
            events.file_read.remove(self._note_file)  # it reads some, and for no sample
            self._printer.flush(self._found)
            events.file_read.add(self._note_file)
        found, self._found = self._found, Findings(stop)
        found.folders = {(p.rpartition("/")[0], os.path.splitext(p)[1]) for p in self._read_in_task}
        found.files, self._read_in_task = self._read_in_task, set()
        found.stop = stop
        self._pipe.send((message, found))

    def _inspect(self, position: int, load: Callable[[int], Any]) -> Any:
        """The sample, `FAILED` or `REPEAT`. A stream's end is left to the caller."""
        self._heartbeat.beat(heartbeat.SAMPLE, position)
        self._signer.suspicious, files_before = False, self._files_read
        try:
            sample = load(position)
            if sample is REPEAT:
                self._listener.take()
                return sample
            with self._unobserved():
                signature = self._signer.sign(sample)
                invalid = non_finite(sample) if self._signer.suspicious else []
                classes = list(labels.fields(sample)) if process.plan.num_classes else []
        except BaseException as error:
            if isinstance(error, StopIteration) and self._job.facts.stream:
                raise
            if limits.resumes_stand_in(error):
                self._stream = None
                return self._inspect(position, load)
            self._send_error(position, error)
            return FAILED
        self._found.forms.setdefault(signature, []).append(position)
        self._latest_signature = signature
        for kind, detail, failure in self._listener.take():
            self._send(position, kind, partial(copy.copy, failure), detail)
        for value, path in invalid:
            self._send(position, "nonfinite", partial(Failure, value, path), f"{value} in {path}")
        if classes:
            self._judge_labels(position, classes)
        if self._printer is not None or self._job.limits:
            self._compare(position, sample, files_before)
        return sample

    def _judge_labels(self, position: int, classes: list[tuple[str, Any]]) -> None:
        self._found.label_fields.update(path for path, _ in classes)
        if (wrong := labels.fault(classes)) is not None:
            self._send(position, "label", lambda: wrong)

    def _compare(self, position: int, sample: Any, files_before: int) -> None:
        """With the model's limits, and by its fingerprints with the other datasets."""
        began = time.perf_counter()
        if self._printer is not None:
            read = self._heartbeat.files() if self._files_read > files_before else []
            # A sample of a library's own class may refuse to be looked into.
            with contextlib.suppress(Exception), values.unobserved():
                self._printer.note(position, sample, read)
        for breach in self._limits.of_sample(position, sample):
            self._note_breach(position, breach)
        self._own_seconds += time.perf_counter() - began

    def _note_breach(self, position: int, breach: Breach) -> None:
        self._send(
            position, "limit", partial(Failure, breach.side, str(breach.value)), breach.detail
        )

    def _collate(self, positions: list[int], samples: list[Any]) -> None:
        """The default function fails only on forms, which the shape counts cover."""
        if self._job.facts.default_collate:
            return
        failures, batch = self._collator.try_batch(positions, samples)
        for position, failure in failures.items():
            self._pipe.send(("fault", Fault(position, "collate", failure, [])))
        if batch is not None and not self._job.facts.assumed:
            self._measure(positions, batch)
        self._listener.take()

    def _measure(self, positions: list[int], batch: Any) -> None:
        size, found = parcels.size_of(batch), self._found
        found.largest = max(found.largest, (size, positions))
        if len(positions) == self._job.batch_size:
            found.smallest = min(found.smallest or size, size)
        for position, breach in self._limits.of_batch(positions, batch):
            self._note_breach(position, breach)

    def _load_carefully(self, positions: Sequence[int], singly: bool = False) -> None:
        started, files_before = time.perf_counter() - self._own_seconds, self._files_read
        keeps = not self._job.facts.default_collate and not singly
        good, samples, sample = [], [], None
        for position in positions:
            # Before loading, so that the next one reuses memory which is still in the cache.
            del sample
            sample = self._inspect(position, self._get)
            if sample is not FAILED:
                good.append(position)
                samples += [sample] * keeps
                if singly and not self._job.facts.default_collate:
                    self._collator.try_alone(position)
        is_fast = time.perf_counter() - self._own_seconds - started < _QUICK_SECONDS * len(
            positions
        )
        is_plain = len(good) == len(positions) and not process.plan.num_classes
        # Only a careful load shows which file is whose.
        is_plain &= self._printer is None or self._files_read - files_before < len(positions)
        self._is_quick = (
            is_plain and (is_fast or self._is_batched) and parcels.size_of(sample) < _QUICK_BYTES
        )
        self._collate(good, samples)

    def _load_quickly(self, start: int, stop: int) -> None:
        dataset, keys, current = self._dataset, self._keys, self._heartbeat.position
        positions, samples = range(start, stop), None
        self._heartbeat.beat(heartbeat.COLLATE if self._is_batched else heartbeat.SAMPLE, start)
        started = time.perf_counter()
        try:
            if self._is_batched:
                samples = dataset.__getitems__([keys[position] for position in positions])
            elif keys == range(len(keys)):
                samples = [dataset[current[0]] for current[0] in positions]
            else:
                samples = [dataset[keys[current[0]]] for current[0] in positions]
        except BaseException as error:
            if not self._is_batched and not limits.resumes_stand_in(error):
                failed = current[0]
                self._send_error(failed, error)  # now, as it may not happen a second time
                self._load_carefully([position for position in positions if position != failed])
                return
        is_slow = time.perf_counter() - started > _QUICK_SECONDS * len(positions)
        is_whole = isinstance(samples, list) and len(samples) == len(positions)
        if (
            samples is None
            or not is_whole
            or self._listener.take()
            or not self._limits.are_kept_by(samples)
            or not self._sign_all(positions, samples)
        ):
            self._load_carefully(positions)
            return
        self._is_quick = self._is_batched or not is_slow
        self._collate(list(positions), samples)

    def _sign_all(self, positions: range, samples: list[Any]) -> bool:
        """False if one of them needs a closer look."""
        self._signer.suspicious = False
        with contextlib.suppress(Exception), values.unobserved():
            if uniform.is_uniform(samples):
                self._found.forms.setdefault(self._signer.sign(samples[0]), []).extend(positions)
                if self._printer is not None:
                    self._printer.note_alike(positions, samples)
                return True
            signatures = [self._signer.sign(sample) for sample in samples]
            if not self._signer.suspicious:
                for position, signature, sample in zip(positions, signatures, samples):
                    self._found.forms.setdefault(signature, []).append(position)
                    if self._printer is not None:
                        self._printer.note(position, sample, [])
                return True
        return False

    def load_range(
        self, start: int, stop: int, full_topics: list[str], singly: bool = False
    ) -> None:
        self._found.start, self._full_topics = start, full_topics
        while start < stop:
            is_quick = self._is_quick and not singly
            size = self._job.batch_size
            if self._job.facts.default_collate:
                size = _QUICK_BATCH if is_quick and not self._is_batched else max(size, 8)
            end = min(stop, start + size)
            if is_quick:
                self._load_quickly(start, end)
            else:
                self._load_carefully(range(start, end), singly)
            start = end
        self._send_findings("done", stop)

    def load_watched(self, position: int) -> None:
        guard.ask("watch")
        self._listener.takes_every_line, self._printer = True, None
        self.load_range(position, position + 1, [], singly=True)

    def load_again(self, positions: range, full_topics: list[str]) -> None:
        """For the sake of the files that they draw this time."""
        self._printer, self._full_topics = None, full_topics
        for position in positions:
            self._inspect(position, self._get)
        self._send_findings("done", 0)

    def load_in_turn(self, positions: list[int]) -> None:
        """Load them one after another, to see whether the process survives that."""
        for position in positions:
            self._heartbeat.beat(heartbeat.SAMPLE, position)
            with contextlib.suppress(Exception):
                self._get(position)
        self._send_findings("done", 0)

    def make_batch(self, size: int) -> None:
        """Of the first samples that load."""
        self._send_batch(size, range(len(self._keys)), self._get)

    def _send_batch(self, size: int, positions: range, load: Callable[[int], Any]) -> None:
        context.resume_stand_in()
        packed, files = self._collator.packed_batch(size, positions, load) or (b"", None)
        for start in range(0, len(packed), _PIECE_BYTES):
            self._pipe.send(("piece", packed[start : start + _PIECE_BYTES]))
        self._pipe.send(("made", files))

    def find_largest(self, positions: list[int]) -> None:
        self._pipe.send(("made", self._collator.largest_among(positions)))

    def try_collate(self, odd: int, usual: list[int]) -> None:
        context.resume_stand_in()
        self._pipe.send(
            ("collated", *self._collator.verdict_on(odd, usual, min(self._job.batch_size, 4)))
        )
