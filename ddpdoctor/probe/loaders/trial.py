"""Run one cell of the matrix: a real DataLoader, built anew, in the script's own process."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from ...evidence import pulse
from ...evidence.base import Record
from ...evidence.leftovers import remove_shared_memory
from ...evidence.loaders import BatchLoaded, Stalled, Trial, TrialEnded, TrialStarted, WorkerFailed
from ...evidence.log import Reader
from ...evidence.measures import SharedHandle
from ...evidence.stacks import death
from .. import adapters, blame, holdings, state, values
from ..adapters.base import NothingYet, Running
from ..devices import choice, context
from . import pickling, replay, watch
from .subject import Subject

# How long a trial goes on after its first batch. Streams show their faults only at length.
_SECONDS, _OWN_SECONDS, _STREAM_SECONDS = 0.7, 2.0, 3.0
_KEPT_BATCHES, _KEPT_BYTES = 256, 256 << 20
_GRACE = 2.0


@contextlib.contextmanager
def default_start_method_kept() -> Iterator[None]:
    """Starting a process fixes the default method, and `set_start_method` would then refuse."""
    from multiprocessing.context import _default_context

    default: Any = _default_context
    chosen = default._actual_context
    try:
        yield
    finally:
        default._actual_context = chosen


@contextlib.contextmanager
def running(trial: Trial) -> Iterator[None]:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(state.folder.stop_flag(trial.id))
    state.pulse().beat(pulse.START)
    state.trial, state.trial_thread = trial, threading.get_ident()
    state.emit(TrialStarted(trial))
    try:
        with default_start_method_kept(), choice.as_the_job_has_it():
            yield
    finally:
        state.trial = None


def run(subject: Subject, trial: Trial, opened_by_job: bool = False) -> TrialEnded:
    with running(trial):
        result = _Run(subject, trial).result()
        _excuse_what_we_caused(result, opened_by_job)
        subject.outcomes[trial.id] = result.outcome
        state.emit(result)
    return result


def _excuse_what_we_caused(result: TrialEnded, opened_by_job: bool) -> None:
    if result.trial.own or not result.culprits or result.stage != "start":
        return
    result.culprits = [c for c in result.culprits if not pickling.is_our_lock(c)]
    if not result.culprits:
        result.reason = "the dataset holds a lock or queue that was made for forked workers"
    elif opened_by_job:
        result.reason = "the job has used this dataset in its main process, as it has no workers"
    if result.reason:
        result.outcome, result.failure, result.culprits = "skipped", None, []


def _start(subject: Subject, trial: Trial) -> Running:
    batches = subject.index_batches
    if batches and trial.purpose != "matrix":
        batches = batches[:1] if trial.purpose == "inspect" else [*batches[1:], batches[0]]
    seed = subject.seed + (trial.purpose == "next-epoch")
    return adapters.of(subject.loader).start(subject.loader, trial, batches, seed)


class _Run:
    def __init__(self, subject: Subject, trial: Trial) -> None:
        self._subject, self._trial = subject, trial
        self._result = TrialEnded(trial, "ok", after_cut=subject.after_cut)
        self._news = Reader(state.folder.evidence, from_end=True)
        self._word: Record | None = None
        self._workers: list[Any] = []
        self._running: Running | None = None
        self._stage = "start"
        self._kept: list[Any] = []
        self._kept_bytes = 0
        self._moved: list[SharedHandle] = []

    def result(self) -> TrialEnded:
        import multiprocessing

        earlier = set(multiprocessing.active_children())
        error: BaseException | None = None
        try:
            self._load()
        except (Exception, SystemExit) as raised:
            error = raised
        self._workers = self._workers or list(set(multiprocessing.active_children()) - earlier)
        self._judge(error)
        self._shut_down()
        self._has_word()
        self._news.close()
        for handle in self._moved:
            with contextlib.suppress(OSError):  # or the next trial would start from there
                os.lseek(handle.descriptor, handle.position, os.SEEK_SET)
        if self._result.outcome == "ok" and (self._trial.own or not self._subject.batches):
            self._hand_over_batches()
        return self._result

    def _load(self) -> None:
        if not self._trial.workers:
            watch.begin(worker=-1)
        self._running = _start(self._subject, self._trial)
        self._workers = self._running.workers
        state.pulse().beat(pulse.IDLE)
        deadline = float("inf")
        while not self._has_word():
            if self._result.batches >= max(self._trial.workers, 1) and time.monotonic() > deadline:
                return
            self._stage = "receive"
            try:
                batch = self._running.next_batch()
            except StopIteration:
                self._result.exhausted = True
                return
            except NothingYet:
                continue
            self._receive(batch)
            deadline = min(deadline, time.monotonic() + self._seconds())

    def _seconds(self) -> float:
        if self._trial.purpose != "matrix":
            return _SECONDS
        is_main_method = self._trial.own or self._trial.method == "fork"
        if self._subject.index_batches is None and is_main_method:
            return _STREAM_SECONDS
        return _OWN_SECONDS if self._trial.own else _SECONDS

    def _receive(self, batch: Any) -> None:
        state.pulse().beat(pulse.IDLE)
        if self._subject.loader.pin_memory and context.kind not in ("", "mps"):
            self._stage = "pin"
            sys.modules["torch"].utils.data._utils.pin_memory.pin_memory(batch)
        self._result.batches += 1
        is_wanted = self._trial.own or not self._subject.batches
        if is_wanted and len(self._kept) < _KEPT_BATCHES and self._kept_bytes < _KEPT_BYTES:
            self._kept.append(replay.detached(batch))
            arrays = [leaf for _, leaf in values.leaves(batch, limit=None) if values.is_array(leaf)]
            self._kept_bytes += sum(map(values.byte_size, arrays))

    def _has_word(self) -> bool:
        """Whether a worker has reported a failure, or the runner a stall."""
        for record in self._news.read_new():
            if getattr(record, "trial", None) != self._trial.id:
                continue
            if isinstance(record, (WorkerFailed, Stalled)):
                self._word = self._word or record
            elif isinstance(record, SharedHandle) and record.kind == "file":
                self._moved.append(record)
            elif isinstance(record, BatchLoaded) and record.draws:
                self._subject.draws_randomness = True
        return self._word is not None

    def _judge(self, error: BaseException | None) -> None:
        result = self._result
        self._has_word()
        word = self._word
        if self._subject.index_batches is not None:
            result.expected = len(self._subject.index_batches)
        if isinstance(word, Stalled):
            word.describe(result)
        elif isinstance(word, WorkerFailed):
            result.outcome, result.stage, result.failure = "error", word.stage, word.failure
            result.index, result.files = word.index, word.files
            result.culprits, result.fields = word.culprits, word.fields
        elif error is not None and not self._judge_dead_worker():
            result.outcome, result.stage = "error", self._stage
            result.failure = blame.failure_of(error)
        if result.failure is not None and self._trial.method not in (None, "fork"):
            state.pulse().beat(pulse.START)
            roots = holdings.loader_roots(self._subject.loader)
            if result.stage == "start" and result.outcome == "error":
                result.culprits = pickling.culprits(roots)
            elif result.stage == "unpickle":
                result.culprits = pickling.culprits_on_arrival(roots, result.failure)

    def _judge_dead_worker(self) -> bool:
        deadline = time.monotonic() + 0.3  # its socket closes a moment before it can be reaped
        while self._workers and self._stage == "receive" and time.monotonic() < deadline:
            for worker in self._workers:
                last = pulse.Pulse(state.folder.pulse(worker.pid))
                if worker.exitcode or (worker.exitcode == 0 and last.read()[1] != pulse.IDLE):
                    dump = state.folder.stack(worker.pid)
                    failure = death(worker.exitcode, dump, state.plan.user_package)
                    self._result.note_death(failure, last)
                    return True
            time.sleep(0.02)
        return False

    def _shut_down(self) -> None:
        """Workers are asked first: one that is killed may hold a lock of the user's."""
        watch.end()
        state.pulse().beat(pulse.START)
        with open(state.folder.stop_flag(self._trial.id), "w"):
            pass
        running = self._running if self._workers else None
        if running is not None and self._result.outcome != "hang":
            with contextlib.suppress(Exception):
                running.ask_workers_to_stop()
            deadline = time.monotonic() + _GRACE
            for worker in self._workers:
                worker.join(max(0, deadline - time.monotonic()))
        for worker in self._workers:
            worker.kill()
            worker.join()
        if running is not None:
            running.close()
            remove_shared_memory(worker.pid for worker in self._workers)
        self._running = None

    def _hand_over_batches(self) -> None:
        subject, result = self._subject, self._result
        if self._trial.purpose != "matrix":
            return
        is_complete = result.exhausted and (subject.is_whole_epoch or subject.index_batches is None)
        subject.batches = self._kept
        subject.batches_are_epoch = is_complete and len(self._kept) == result.batches
