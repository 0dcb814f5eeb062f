"""Share a scan among the nodes of a launch, through its store.

Nodes take blocks from a counter and publish what they have found. The first merges it all, and
scans again whatever a lost node had taken but not published.
"""

from __future__ import annotations

import datetime
import functools
import json
import time
import zlib
from collections.abc import Callable
from typing import Any

from ...protocol.plan import Launch
from ..core.process import process
from ..core.registry import Event
from .results import ScanResults

_CONNECT = datetime.timedelta(seconds=120)
_BLOCKS_PER_NODE, _MAX_BLOCK = 64, 100_000
_BEAT_SECONDS, _PUBLISH_SECONDS, _LOST_SECONDS = 1.0, 5.0, 15.0


# Connects to the key-value store of a launch, given its address, port, whether to host it, and
# how long to wait.
STORES: Event[Callable[[str, int, bool, datetime.timedelta], Any]] = Event()


@functools.cache
def _store(address: str, port: int, is_host: bool) -> Any:
    return STORES.ask(address, port, is_host, _CONNECT)


class Cluster:
    def __init__(self, launch: Launch, scan: str, total: int, results: ScanResults) -> None:
        self._launch, self._results = launch, results
        self._store = _store(launch.address, launch.port, launch.hosts_store)
        self._prefix = f"ddpdoctor/{launch.run}/{zlib.crc32(ascii(scan).encode())}"
        self._left = self._agree_on(results.left(total))
        total = sum(stop - start for start, stop in self._left)
        self._block = max(1, min(total // (launch.size * _BLOCKS_PER_NODE), _MAX_BLOCK))
        self._beat_at = self._published_at = 0.0
        self.is_first = launch.rank == 0
        self.done_elsewhere = 0
        self.nodes, self.has_gathered = 1, False
        self.lost: list[int] = []
        self.tick()

    def _key(self, what: str, rank: int) -> str:
        return f"{self._prefix}/{what}/{rank}"

    def _get(self, what: str, rank: int) -> bytes:
        key = self._key(what, rank)
        return bytes(self._store.get(key)) if self._store.check([key]) else b""

    def _agree_on(self, left: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Only the first node has the saved state, so the others wait to hear what is left."""
        key = f"{self._prefix}/left"
        if self._launch.rank == 0:
            self._store.set(key, json.dumps(left))
        if self._launch.rank == 0 or not process.plan.resume:
            return left
        deadline = time.monotonic() + _CONNECT.total_seconds()
        while not self._store.check([key]) and time.monotonic() < deadline:
            time.sleep(0.05)
        return json.loads(self._store.get(key)) if self._store.check([key]) else []

    def take(self) -> list[tuple[int, int]]:
        """The next block of what is left, which may lie in several stretches."""
        skipped, taken = (self._store.add(f"{self._prefix}/next", 1) - 1) * self._block, []
        for start, stop in self._left:
            first, last = max(start, start + skipped), min(stop, start + skipped + self._block)
            taken += [(first, last)] * (first < last)
            skipped -= stop - start
        return taken

    def tick(self) -> None:
        now = time.monotonic()
        if now < self._beat_at + _BEAT_SECONDS:
            return
        self._beat_at = now
        if self.is_first:
            beats = [self._get("beat", rank).split() for rank in range(1, self._launch.size)]
            self.done_elsewhere = sum(int(beat[0]) for beat in beats if beat)
            return
        self._store.set(self._key("beat", self._launch.rank), f"{self._results.count} {now}")
        if now > self._published_at + _PUBLISH_SECONDS:
            self.publish()

    def publish(self, is_last: bool = False) -> None:
        text = json.dumps(self._results.to_json())
        self._store.set(self._key("tally", self._launch.rank), zlib.compress(text.encode(), 1))
        self._published_at = time.monotonic()
        if is_last:
            self._store.set(self._key("beat", self._launch.rank), f"{self._results.count} finished")

    def gather(self, goes_on: Callable[[], bool]) -> list[dict[str, Any]]:
        """Wait for each node that took part to finish or fall silent."""
        heard: dict[int, tuple[bytes, float]] = {}
        waiting = set(range(1, self._launch.size))
        while waiting and goes_on():
            for rank in sorted(waiting):
                beat, now = self._get("beat", rank), time.monotonic()
                if heard.setdefault(rank, (beat, now))[0] != beat:
                    heard[rank] = (beat, now)
                is_lost = now > heard[rank][1] + _LOST_SECONDS
                self.lost += [rank] * is_lost
                if not beat or beat.endswith(b"finished") or is_lost:
                    waiting.remove(rank)
            time.sleep(0.05 if waiting else 0)
        found = self.tallies()
        self.nodes, self.done_elsewhere, self.has_gathered = 1 + len(found), 0, True
        return found

    def tallies(self) -> list[dict[str, Any]]:
        found = (self._get("tally", rank) for rank in range(1, self._launch.size))
        return [json.loads(zlib.decompress(packed)) for packed in found if packed]
