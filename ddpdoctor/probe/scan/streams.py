"""The scanner for an IterableDataset, whose samples come only in turn and only once."""

from __future__ import annotations

import copy
import itertools
import time
from collections.abc import Callable
from typing import Any

from ..core.registry import Event
from .scanner import FAILED, Scanner

# Gets the dataset, and a function that reports an error after which the stream can go on.
STREAM_STARTING: Event[Callable[[Any, Callable[[Exception], None]], None]] = Event()
_REPORT_SECONDS = 0.2
_FAILURES_THAT_END_A_STREAM = 100


class StreamScanner(Scanner):
    def _next_of_stream(self, position: int) -> Any:
        if self._stream is None:
            loaded = position // self._job.stream_workers
            self._stream = (
                itertools.islice(self._dataset, loaded, None) if loaded else iter(self._dataset)
            )
        return next(self._stream)

    def _report_and_go_on(self, error: Exception) -> None:
        self._send_error(self._heartbeat.position[0], error)

    def load_stream(self, worker: int, workers: int, limit: int) -> None:
        STREAM_STARTING.emit(self._dataset, self._report_and_go_on)
        self._heartbeat.keeps_last_file = True
        report_at, failed_in_a_row, ending = time.monotonic(), 0, "--limit was reached"
        loaded, batch = 0, []
        while loaded < limit and failed_in_a_row <= _FAILURES_THAT_END_A_STREAM:
            position = loaded * workers + worker
            try:
                sample = self._inspect(position, self._next_of_stream)
            except StopIteration:
                ending = ""
                break
            failed_in_a_row = failed_in_a_row + 1 if sample is FAILED else 0
            batch += [(position, sample)] * (sample is not FAILED)
            loaded += 1
            if len(batch) >= self._job.batch_size:
                self._collate_stream(dict(batch))
                batch = []
            if time.monotonic() > report_at:
                self._send_findings("progress", loaded)
                report_at = time.monotonic() + _REPORT_SECONDS
        self._collate_stream(dict(batch))
        self._found.ending = "the stream ends at its fault" if failed_in_a_row else ending
        self._send_findings("done", loaded)

    def _collate_stream(self, batch: dict[int, Any]) -> None:
        """A stream cannot load a sample again, so the function gets copies."""
        self._collator.load = lambda position: copy.copy(batch[position])
        self._collator.forget_good_sample()
        self._collate(list(batch), [copy.copy(sample) for sample in batch.values()])
