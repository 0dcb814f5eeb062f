"""The scanner for an IterableDataset, whose samples come only in turn and only once."""

from __future__ import annotations

import contextlib
import copy
import itertools
import json
import pickle
import time
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

from ...protocol import heartbeat
from ..core.process import process
from ..core.registry import Event
from ..introspect import values
from . import fingerprints, parcels
from .limits import Breach
from .rounds import REPEAT, Rounds
from .scanner import FAILED, Scanner
from .shape_counts import ShapeCounts

# Gets the dataset, and a function that reports an error after which the stream can go on.
STREAM_STARTING: Event[Callable[[Any, Callable[[Exception], None]], None]] = Event()
LIMIT_REACHED = "--limit was reached"
NOT_THE_SAME = "it does not go on as it did"
_REPORT_SECONDS = 0.2
_FAILURES_THAT_END_A_STREAM = 100
# What one scanner keeps for trials on the model: in all, and of each limit's suspects.
_KEPT_BYTES, _KEPT_SUSPECTS = 128 << 20, 5
_SPARE_LOADS = 4


class StreamScanner(Scanner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._in_hand: dict[int, Any] = {}
        self._shapes, self._kept_bytes = ShapeCounts(), 0
        self._suspects: Counter[str] = Counter()
        self._rounds: Rounds | None = None

    def _open(self, position: int) -> Any:
        if self._stream is None:
            loaded = position // self._job.stream_workers
            self._stream = (
                itertools.islice(self._dataset, loaded, None) if loaded else iter(self._dataset)
            )
        return self._stream

    def _next_of_stream(self, position: int) -> Any:
        stream = self._open(position)
        if self._rounds is None or self._rounds.stream is not stream:
            self._rounds = Rounds(stream)
        sample = self._rounds.take()
        if sample is not REPEAT:
            self._in_hand[position] = sample
        return sample

    def _note_file(self, path: str) -> None:
        super()._note_file(path)
        if self._rounds is not None:
            self._rounds.note_file(path)

    def _report_and_go_on(self, error: Exception) -> None:
        _, stage, position = self._heartbeat.read()
        if stage != heartbeat.INIT:  # or it is being passed over, and is in the saved state
            self._send_error(position, error)

    def load_stream(self, worker: int, workers: int, limit: int, bookmark: dict[str, Any]) -> None:
        STREAM_STARTING.emit(self._dataset, self._report_and_go_on)
        self._heartbeat.keeps_last_file = True
        self._collator.load = lambda position: copy.copy(self._in_hand[position])
        report_at, failed_in_a_row, ending = time.monotonic(), 0, LIMIT_REACHED
        if bookmark and not self._take_up(bookmark, worker):
            self._found.ending = NOT_THE_SAME
            self._send_findings("done", 0)
            return
        loaded = self._found.start = bookmark.get("loaded", 0)
        while loaded < limit and failed_in_a_row <= _FAILURES_THAT_END_A_STREAM:
            position = loaded * workers + worker
            is_due = time.monotonic() > report_at or loaded == limit - 1
            state = self._state() if is_due else None
            try:
                sample = self._inspect(position, self._next_of_stream)
            except StopIteration:
                ending = ""
                break
            loaded, failed_in_a_row = loaded + 1, (failed_in_a_row + 1) * (sample is FAILED)
            is_new = sample is not FAILED and sample is not REPEAT
            if not is_new:
                self._in_hand.pop(position, None)
            else:
                self._keep_if_extreme(position, is_early=loaded <= self._job.batch_size)
            if is_due and is_new:
                self._found.bookmark = {
                    "loaded": loaded,
                    "last": self._mark(sample),
                    "state": state,
                }
            if self._rounds is not None and self._rounds.length:
                ending, self._found.round = "", (self._rounds.length, self._rounds.content)
                break
            if len(self._in_hand) >= self._job.batch_size:
                self._collate_stream()
            if is_due:
                self._send_findings("progress", loaded)
                report_at = time.monotonic() + _REPORT_SECONDS
        self._collate_stream()
        self._found.ending = "the stream ends at its fault" if failed_in_a_row else ending
        self._send_findings("done", loaded)

    def _collate_stream(self) -> None:
        """A stream cannot load a sample again, so the function gets copies."""
        self._collator.forget_good_sample()
        self._collate(list(self._in_hand), list(map(copy.copy, self._in_hand.values())))
        self._in_hand.clear()

    def _state(self) -> Any:
        """Where the stream is, if it can say so in a form that can be saved."""
        with contextlib.suppress(Exception):
            if process.plan.state_path and hasattr(type(self._dataset), "load_state_dict"):
                return json.loads(json.dumps(self._dataset.state_dict()))
        return None

    def _mark(self, sample: Any) -> int:
        with values.unobserved():
            return zlib.crc32(fingerprints.content_of(sample))

    def _take_up(self, bookmark: dict[str, Any], worker: int) -> bool:
        """Whether the last sample before the bookmark comes as it did then."""
        with contextlib.suppress(Exception):
            if bookmark["state"] is not None:
                self._dataset.load_state_dict(bookmark["state"])
            self._stream = iter(self._dataset)
            count = bookmark["loaded"] if bookmark["state"] is None else 1
            return bool(self._mark(self._pass_over(count, worker)) == bookmark["last"])
        return False

    def _pass_over(self, count: int, position: int) -> Any:
        """Returns the last of them."""
        sample = None
        for _ in range(count):
            self._heartbeat.beat(heartbeat.INIT, position)
            try:
                sample = next(self._stream)
            except StopIteration:
                raise
            except Exception:
                sample = None
        self._listener.take()
        return sample

    def _keep_if_extreme(self, position: int, is_early: bool) -> None:
        """The first ones are kept too, to fill a batch with."""
        signature = self._latest_signature
        is_known = len(self._found.forms[signature]) > 1
        is_extreme = not is_known and self._shapes.add(signature, [position])
        if is_early or is_extreme:
            self._keep(position)

    def _note_breach(self, position: int, breach: Breach) -> None:
        super()._note_breach(position, breach)
        self._suspects[breach.detail] += 1
        if self._suspects[breach.detail] <= _KEPT_SUSPECTS:
            self._keep(position)

    def _keep(self, position: int) -> None:
        with contextlib.suppress(Exception):
            if self._kept_bytes < _KEPT_BYTES and self._job.facts.iterated:
                self._found.kept[position] = parcels.pack(self._in_hand[position])
                self._kept_bytes += len(self._found.kept[position])

    def make_first_batch(self, worker: int, workers: int, size: int) -> None:
        self._job.stream_workers = 1
        self._send_batch(size, range(size * _SPARE_LOADS), lambda _: next(self._open(0)))

    def collate_parcels(self, worker: int, workers: int, packed: list[bytes]) -> None:
        self._send_batch(len(packed), range(len(packed)), lambda n: pickle.loads(packed[n]))
