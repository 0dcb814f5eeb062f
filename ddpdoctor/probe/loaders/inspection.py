"""In a worker of its own: load a few samples repeatedly, and see what that does to the dataset."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from ...evidence.base import Frame
from ...evidence.measures import Fingerprint, Holding, Inspected, Mutation, Ordering
from ...protocol import heartbeat
from ..core import frames
from ..core.process import process
from ..introspect import object_graph, source, values
from ..introspect.object_graph import Held
from ..introspect.values import length_of
from ..lifecycle.children import WORKER_FUNCTIONS
from . import generators, inventory
from .datasets import leaf_datasets

_SAMPLES, _HASHING_LINES = 6, 5
_SECONDS = 1.5
_SAME_SEED, _OTHER_SEEDS = 1, (2, 3)
_WHOLE_ARRAY_BYTES = 32 << 20
_MAX_ORDERED, _LARGEST_BAG = 2_000_000, 1024
_SAMPLING_SECONDS = 0.003
_BOUND_WORDS = ("max", "capacity", "limit", "cache_size", "lru")


def run(trial: str, loader: str, dataset: Any, collate: Callable[[Any], Any]) -> None:
    """`collate` takes one sample."""
    leaf = leaf_datasets(dataset)[0]
    length = length_of(leaf) or 0
    indexes = sorted({length * n // _SAMPLES for n in range(_SAMPLES)}) if length else []
    result = Inspected(trial, loader, length)
    # An index that the sampler never draws may be invalid; real failures show in the matrix.
    with contextlib.suppress(Exception), _sampling_lines() as lines:
        inspection = _Inspection(dataset, leaf, collate, result)
        if process.world_size > 1:
            inspection.note_orders()
            result.hashing = source.uses_of_hashes(type(leaf), _HASHING_LINES)
        inspection.load_each(indexes)
    if lines:
        (place, hits), total = Counter(lines).most_common(1)[0], len(lines)
        result.busiest, result.busiest_share = Frame(*place, user=True), hits / total
    process.heartbeat().beat(heartbeat.IDLE)
    process.emit(result)


@contextlib.contextmanager
def _sampling_lines() -> Iterator[list[tuple[str, int, str]]]:
    lines: list[tuple[str, int, str]] = []
    loading, done = threading.get_ident(), threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLING_SECONDS):
            stack = frames.stack(sys._current_frames()[loading])
            entered = [n for n, frame in enumerate(stack) if frame.function in WORKER_FUNCTIONS]
            inside = [frame for frame in stack[entered[-1] if entered else 0 :] if frame.user]
            lines.extend((frame.file, frame.line, frame.function) for frame in inside[-1:])

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        yield lines
    finally:
        done.set()
        sampler.join()


class _Inspection:
    def __init__(self, dataset: Any, leaf: Any, collate: Any, result: Inspected) -> None:
        self._leaf, self._collate, self._result = leaf, collate, result
        self._roots = {"dataset": dataset}
        self._generators = generators.owned(self._roots)
        self._sample_bytes = 0
        self._bags: list[int] = []

    def _containers(self) -> list[Held]:
        """The arrays, lists and dicts that an object holds directly, and not the items in those."""
        return [
            held
            for held in object_graph.walk(self._roots)
            if values.is_array(held.value) or isinstance(held.value, (list, tuple, dict))
            if held.attribute or (held.parent and (length_of(held.parent.value) or 0) < 16)
        ] or [Held("dataset", self._leaf)] * isinstance(self._leaf, list)

    def note_orders(self) -> None:
        for held in self._containers():
            if length_of(held.value) == self._result.length <= _MAX_ORDERED:
                process.heartbeat().beat(heartbeat.START)
                items = held.value.tolist() if _is_flat(held.value) else held.value
                digests = [values.quick_digest(item) for item in items]
                ordering = Ordering(held.path, hash(tuple(digests)), sum(digests))
                ordering.place = source.place_of(held)
                self._result.orderings.append(ordering)

    def load_each(self, indexes: list[int]) -> None:
        lengths = {held.path: length_of(held.value) for held in self._containers()}
        deadline = process.now() + _SECONDS
        for done, index in enumerate(indexes, 1):
            self._load_repeatedly(index)
            if process.now() > deadline and done > 1:
                break
        for held in self._containers():
            grown = (length_of(held.value) or 0) - (lengths.get(held.path) or 0)
            if grown >= len(self._result.fingerprints) > 1 and held.path in lengths:
                self._note_cache(held, grown)

    def _note_cache(self, held: Held, grown: int) -> None:
        names = " ".join(values.attributes(held.parent.value) if held.parent else ()).lower()
        if not any(word in names for word in _BOUND_WORDS):
            items = list(held.value.values() if isinstance(held.value, dict) else held.value)
            size = sum(map(inventory.payload_size, items[-grown:])) // grown
            cache = Holding(held.path, "cache", size * self._result.length, self._result.length)
            cache.place = source.place_of(held)
            self._result.caches.append(cache)

    def _load(self, index: int, seed: int) -> list[int]:
        process.heartbeat().beat(heartbeat.SAMPLE, index)
        generators.reseed(seed, self._generators)
        sample = self._leaf[index]
        fields = values.parts(sample, 8) or [("", sample)]
        digests = [values.digest(field, whole=True) for _, field in fields]
        self._bags = [_bag_of(field) for _, field in fields]
        self._sample_bytes = inventory.payload_size(sample)
        with contextlib.suppress(Exception):
            self._collate(sample)
        return digests

    def _stored(self, containers: list[Held], index: int) -> list[int | None]:
        """A digest of what each container holds for this sample."""
        digests: list[int | None] = []
        for held in containers:
            value, digest = held.value, None
            has_row = index in value if isinstance(value, dict) else self._has_rows(value)
            if has_row:
                digest = values.digest(value[index], whole=True)
            elif values.is_array(value) and values.byte_size(value) > 2 * self._sample_bytes:
                # An array that is hardly larger than a sample is a scratch buffer, and may change.
                digest = values.digest(value, whole=values.byte_size(value) <= _WHOLE_ARRAY_BYTES)
            digests.append(digest)
        return digests

    def _has_rows(self, value: Any) -> bool:
        return length_of(value) == self._result.length

    def _load_repeatedly(self, index: int) -> None:
        containers = self._containers()
        untouched = self._stored(containers, index)
        first = self._load(index, _SAME_SEED)
        read = process.heartbeat().files()
        snapshots = [self._stored(containers, index)]
        error = ""
        try:
            for seed in (*_OTHER_SEEDS, _SAME_SEED):
                again = self._load(index, seed)
                snapshots.append(self._stored(containers, index))
        except Exception as raised:
            again, error = [], frames.describe(raised).headline
            snapshots.append(untouched)
        stable = [a if a == b else None for a, b in zip(first, again or first)]
        self._result.fingerprints.append(Fingerprint(index, stable, read[:2], self._bags))
        changed = [h for h, *seen in zip(containers, *snapshots) if len(set(seen)) > 1]
        if changed and again != first and self._result.mutation is None:
            self._result.mutation = self._mutation(changed[0], index, error)

    def _mutation(self, held: Held, index: int, error: str) -> Mutation:
        value = held.value
        is_shared = getattr(value, "mode", "") in ("r+", "w+") or (
            values.is_shared(value) and self._is_forked()
        )
        overlaps = values.is_array(value) and not self._has_rows(value)
        place = source.in_place_change(type(self._leaf))
        return Mutation(held.path, index, bool(is_shared), overlaps, error, place)

    @staticmethod
    def _is_forked() -> bool:
        """Spawning puts every tensor in shared memory, so only a forked worker can tell."""
        return process.trial is not None and process.trial.method == "fork"


def _bag_of(field: Any) -> int:
    """In a row of 0 and 1, or of measurements, it is the place that has the meaning."""
    if (length_of(field) or 0) > _LARGEST_BAG or process.world_size == 1:
        return 0
    items = field.tolist() if _is_flat(field) else field
    is_bag = isinstance(items, (list, tuple)) and all(type(item) in (int, str) for item in items)
    return values.digest(sorted(map(str, items)), whole=True) if is_bag and {*items} - {0, 1} else 0


def _is_flat(value: Any) -> bool:
    return values.is_array(value) and value.ndim == 1
