"""Run one cell of the matrix: a real DataLoader, built anew, in the script's own process."""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...evidence.base import Record
from ...evidence.loaders import (
    STREAM_BATCHES,
    STREAM_SAMPLES,
    BatchLoaded,
    GlobalsRead,
    Stage,
    Stalled,
    Trial,
    TrialEnded,
    TrialStarted,
    WorkerFailed,
    WorkerStarted,
)
from ...evidence.measures import SharedHandle
from ...protocol import heartbeat
from ...protocol.leftovers import remove_shared_memory
from ...protocol.log import Reader
from ...protocol.stacks import death
from ..core import attribution
from ..core.patching import Call, wrap
from ..core.process import process
from ..devices.context import context
from ..introspect import object_graph, source, values
from . import adapters, fork_server, pickling, replay, watch
from .adapters import NothingYet, Running
from .tracked_loader import TrackedLoader

# How long a trial goes on after its first batch. A stream's faults take longer to show.
_SECONDS, _OWN_SECONDS, _STREAM_SECONDS = 0.7, 2.0, 3.0
_SPLIT_STREAM_SECONDS = 10.0
_KEPT_BATCHES, _KEPT_BYTES = 256, 256 << 20
_GRACE = 2.0
_SET_PIPE_SIZE, _LARGEST_PIPE = 1031, 1 << 20
# Where a batch takes a core this long, the cells other than the job's own load a part of one.
_COSTLY_SECONDS, _SHORT_BATCH = 0.5, 32
# The job's time stands still while the runner is paused, and a stream may have no end.
_MOST_BATCHES = 20_000


@contextlib.contextmanager
def running(trial: Trial) -> Iterator[None]:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(process.folder.stop_flag(trial.id))
    process.heartbeat().beat(heartbeat.START)
    with process.in_trial(trial):
        process.emit(TrialStarted(trial))
        with fork_server.default_start_method_kept(), context.kept_through_trial():
            yield


def run(tracked: TrackedLoader, trial: Trial, by_fork_server: bool = False) -> TrialEnded:
    source.user_modules()  # so that forked workers need not go through them all
    with running(trial):
        is_short = _may_be_short(tracked, trial)
        result = _Run(tracked, trial, is_short, by_fork_server).result()
        if is_short and result.stage == "collate":  # it may count on the batch's size
            os.unlink(process.folder.stop_flag(trial.id))
            result = _Run(tracked, trial, False, by_fork_server).result()
        tracked.results[trial.id] = result
        process.emit(result)
    return result


def _roomy_pipe(real: Call) -> tuple[int, int]:
    """A spawned worker reads its dataset only after its imports, and the next waits for that."""
    ends = real()
    if process.trial is not None and process.trial.method == "spawn" and not process.is_worker:
        with contextlib.suppress(OSError):
            fcntl.fcntl(ends[1], _SET_PIPE_SIZE, _LARGEST_PIPE)
    return ends  # type: ignore[no-any-return]


PATCHES = [wrap("os", "pipe", _roomy_pipe)]


def _may_be_short(tracked: TrackedLoader, trial: Trial) -> bool:
    batches = tracked.index_batches or []
    is_long = len(batches) > max(trial.workers, 1) and isinstance(batches[0], list)
    is_compared_among_ranks = trial.purpose == "inspect" and process.world_size > 1
    is_other = not (trial.as_configured or is_compared_among_ranks)
    return is_other and tracked.is_costly and is_long and len(batches[0]) > _SHORT_BATCH


def _start(tracked: TrackedLoader, trial: Trial, is_short: bool) -> Running:
    batches = tracked.index_batches
    if batches and is_short:
        batches = [batch[:_SHORT_BATCH] for batch in batches]
    if batches and trial.purpose != "matrix":
        batches = batches[:1] if trial.purpose != "next-epoch" else [*batches[1:], batches[0]]
    seed = tracked.seed + (trial.purpose == "next-epoch")
    return adapters.of(tracked.loader).start(tracked.loader, trial, batches, seed)


class _Run:
    def __init__(
        self, tracked: TrackedLoader, trial: Trial, is_short: bool, by_fork_server: bool
    ) -> None:
        self._tracked, self._trial, self._is_short = tracked, trial, is_short
        self._cpu_seconds: list[float] = []
        self._result = TrialEnded(trial, "ok", after_cut=tracked.after_cut)
        self._result.by_fork_server = by_fork_server
        self._news = Reader(process.folder.evidence, from_end=True)
        self._bad_news: Record | None = None
        self._workers: list[Any] = []
        self._running: Running | None = None
        self._stage: Stage = "start"
        self._kept: list[Any] = []
        self._kept_bytes = self._samples = 0
        # Where another rank's stream has ended.
        self._peers_batches: int | None = None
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
        self._result.by_fork_server &= bool(self._workers)
        self._judge(error)
        self._shut_down()
        self._has_bad_news()
        self._news.close()
        for handle in self._moved:
            with contextlib.suppress(OSError):  # or the next trial would start from there
                os.lseek(handle.descriptor, handle.position, os.SEEK_SET)
        if self._result.outcome == "ok" and (
            self._trial.as_configured or not self._tracked.batches
        ):
            self._hand_over_batches()
        return self._result

    def _load(self) -> None:
        if not self._trial.workers:
            watch.begin(worker=-1)
        with fork_server.serving(self._tracked, self._result.by_fork_server):
            self._running = _start(self._tracked, self._trial, self._is_short)
        self._workers = self._running.workers
        process.heartbeat().beat(heartbeat.IDLE)
        first_at = math.inf
        while not self._has_bad_news():
            if self._has_seen_enough(first_at):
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
            first_at = min(first_at, process.now())

    def _has_seen_enough(self, first_at: float) -> bool:
        batches, seconds = self._result.batches, process.now() - first_at
        if batches < max(self._trial.workers, 1):
            return False
        is_brief = self._tracked.is_one_of_many or self._is_short
        if is_brief and self._tracked.index_batches is not None:
            return True
        return batches >= _MOST_BATCHES or seconds > max(self._seconds(), self._seconds_to_end())

    def _seconds_to_end(self) -> float:
        """Whether the ranks' streams are equally long shows only where they end."""
        facts, plan = self._tracked.facts, process.plan
        is_split = facts is not None and facts.stream and facts.world_size > 1
        if not (is_split and self._trial.as_configured and plan.command == "rehearse"):
            return 0.0
        if self._peers_batches is not None:
            return plan.sample_timeout if self._result.batches <= self._peers_batches else 0.0
        is_long = self._result.batches >= STREAM_BATCHES or self._samples >= STREAM_SAMPLES
        return _SPLIT_STREAM_SECONDS if is_long else plan.sample_timeout

    def _seconds(self) -> float:
        if self._trial.purpose != "matrix":
            return _SECONDS
        is_main_method = self._trial.as_configured or self._trial.method == "fork"
        if self._tracked.index_batches is None and is_main_method:
            return _STREAM_SECONDS
        return _OWN_SECONDS if self._trial.as_configured else _SECONDS

    def _receive(self, batch: Any) -> None:
        process.heartbeat().beat(heartbeat.IDLE)
        if self._tracked.loader.pin_memory and context.kind not in ("", "mps"):
            self._stage = "pin"
            adapters.of(self._tracked.loader).pin(batch)
        self._result.batches += 1
        is_wanted = self._trial.as_configured or not self._tracked.batches
        if is_wanted and len(self._kept) < _KEPT_BATCHES and self._kept_bytes < _KEPT_BYTES:
            self._kept.append(replay.detached(batch))
            arrays = [leaf for _, leaf in values.leaves(batch, limit=None) if values.is_array(leaf)]
            self._kept_bytes += sum(map(values.byte_size, arrays))

    def _has_bad_news(self) -> bool:
        """Whether a worker has reported a failure, or the runner a stall."""
        for record in self._news.read_new():
            peers = replace(self._trial, rank=record.rank)
            if isinstance(record, TrialEnded) and record.exhausted and record.trial == peers:
                self._peers_batches = record.batches
            if getattr(record, "trial", None) != self._trial.id:
                continue
            if not isinstance(record, (WorkerStarted, BatchLoaded, GlobalsRead)):
                self._tracked.eventful.add(self._trial.id)
            if isinstance(record, (WorkerFailed, Stalled)):
                self._bad_news = self._bad_news or record
            elif isinstance(record, SharedHandle) and record.kind == "file":
                self._moved.append(record)
            elif isinstance(record, BatchLoaded):
                self._samples += record.count
                self._cpu_seconds.append(record.cpu_seconds)
                self._tracked.draws_randomness |= bool(record.draws)
        return self._bad_news is not None

    def _judge(self, error: BaseException | None) -> None:
        result = self._result
        self._has_bad_news()
        news = self._bad_news
        if self._tracked.index_batches is not None:
            result.expected = len(self._tracked.index_batches)
        if isinstance(news, Stalled):
            news.describe(result)
        elif isinstance(news, WorkerFailed):
            result.outcome, result.stage, result.failure = "error", news.stage, news.failure
            result.index, result.files = news.index, news.files
            result.culprits, result.fields = news.culprits, news.fields
        elif error is not None and not self._judge_dead_worker():
            result.outcome, result.stage = "error", self._stage
            result.failure = attribution.failure_of(error)
        if result.failure is not None and self._trial.method not in (None, "fork"):
            process.heartbeat().beat(heartbeat.START)
            roots = object_graph.loader_roots(self._tracked.loader)
            if result.stage == "start" and result.outcome == "error":
                result.culprits = pickling.culprits(roots)
            elif result.stage == "unpickle":
                result.culprits = pickling.culprits_on_arrival(roots, result.failure)

    def _judge_dead_worker(self) -> bool:
        deadline = process.now() + 0.3  # its socket closes a moment before it can be reaped
        while self._workers and self._stage == "receive" and process.now() < deadline:
            for worker in self._workers:
                last = heartbeat.Heartbeat(process.folder.heartbeat(worker.pid))
                if worker.exitcode or (worker.exitcode == 0 and last.read()[1] != heartbeat.IDLE):
                    dump = process.folder.stack(worker.pid)
                    failure = death(worker.exitcode, dump, process.plan.user_package)
                    last.describe_death(self._result, failure)
                    return True
            time.sleep(0.02)
        return False

    def _shut_down(self) -> None:
        """Workers are asked to stop first, as one that is killed may hold the user's lock."""
        watch.end()
        process.heartbeat().beat(heartbeat.START)
        with open(process.folder.stop_flag(self._trial.id), "w"):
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
        tracked, result = self._tracked, self._result
        if self._trial.purpose != "matrix":
            return
        is_complete = result.exhausted and (tracked.is_whole_epoch or tracked.index_batches is None)
        tracked.batches = self._kept
        tracked.is_costly = max(self._cpu_seconds, default=0) > _COSTLY_SECONDS
        tracked.batches_are_epoch = is_complete and len(self._kept) == result.batches
