"""Compare the fingerprints that scanners have left, a piece at a time to keep memory level."""

from __future__ import annotations

import array
import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress, count, product

from ..evidence.scan import Sample
from ..evidence.splits import Fingerprinted, Likeness, Overlap
from ..evidence.view import Evidence
from ..protocol import fingerprints
from ..protocol.plan import RunFolder

_PIECE = 1 << 18
_LISTED = 1000
# A file that more training samples read is a shard or a recording, which a split may divide.
_MOST_READERS = 8
_CHANCE_SAMPLES = 20_000


@dataclass
class _Matches:
    count: int = 0
    total: int = 0
    # The positions of the first few, in the validation and in the training data.
    pairs: list[tuple[int, int]] = field(default_factory=list)
    is_aligned: bool = True


def find(evidence: Evidence, folder: RunFolder) -> Iterator[Overlap]:
    views = {view.facts.key: view for view in evidence.loaders}
    scans = [scan for scan in evidence.of(Fingerprinted) if scan.loader in views]
    training = [scan for scan in scans if evidence.trains_on(views[scan.loader])]
    validating = [scan for scan in scans if evidence.validates_on(views[scan.loader])]
    for held_out, trained in product(validating, training):
        if held_out.script_stage == trained.script_stage:
            yield from _between(folder, held_out, trained)


def _between(folder: RunFolder, ours: Fingerprinted, theirs: Fingerprinted) -> Iterator[Overlap]:
    def paths(likeness: Likeness) -> tuple[str, str]:
        first, second = (fingerprints.path(folder, x.name, likeness) for x in (ours, theirs))
        return first, second

    content, source = _match(*paths("content"), False), _match(*paths("source"), True)
    training_total = sum(len(p) - p.count(0) for _, p in _pieces(paths("content")[1]))
    # A file that is opened on first use is no sample's own, and few samples have one then.
    has_sources = source.count and source.total > content.total / 2
    likeness: Likeness = "source" if has_sources and source.count >= content.count else "content"
    if has_sources and likeness == "content" and ours.has_small_samples:
        likeness = "source"
    found = source if likeness == "source" else content
    if not found.count:
        return
    found.pairs.sort()
    record = Overlap(
        ours.loader,
        theirs.loader,
        theirs.rank,
        likeness,
        found.count,
        content.total,
        training_total,
        _samples(folder, ours, [position for position, _ in found.pairs]),
        _samples(folder, theirs, [position for _, position in found.pairs]),
        content.total * _chance(paths("content")[1], ours) if likeness == "content" else 0.0,
        found.is_aligned,
    )
    record.rank = ours.rank
    yield record


def _pieces(path: str, size: int = _PIECE) -> Iterator[tuple[int, array.array[int]]]:
    """Each with the position of its first."""
    if not os.path.exists(path):
        return
    with open(path, "rb") as file:
        for start in count(0, size):
            if not (block := file.read(size * fingerprints.WIDTH)):
                return
            yield start, array.array("Q", block)


def _match(held_out: str, trained: str, is_of_sources: bool) -> _Matches:
    found = _Matches()
    for start, piece in _pieces(held_out):
        ours = Counter(piece)
        found.total += len(piece) - ours.pop(0, 0)
        wanted = {key for key, n in ours.items() if n == 1 or not is_of_sources}
        readers: Counter[int] = Counter()
        partners: dict[int, int] = {}
        for other_start, other in _pieces(trained):
            for position, key in compress(
                enumerate(other, other_start), map(wanted.__contains__, other)
            ):
                readers[key] += 1
                partners.setdefault(key, position)
        for position, key in compress(enumerate(piece, start), map(readers.__contains__, piece)):
            if readers[key] <= _MOST_READERS or not is_of_sources:
                found.count += 1
                found.is_aligned &= partners[key] == position or ours[key] > 1
                found.pairs += [(position, partners[key])] * (len(found.pairs) < _LISTED)
    return found


def _chance(trained: str, held_out: Fingerprinted) -> float:
    """The share of the first training samples that are equal to another one."""
    first = next((piece for _, piece in _pieces(trained, _CHANCE_SAMPLES)), array.array("Q"))
    wanted = set(first) - {0}
    counts = Counter(key for _, p in _pieces(trained) for key in filter(wanted.__contains__, p))
    repeated = sum(counts[key] > 1 for key in first)
    # Among small samples, having seen no such pair does not show that there can be none.
    return (repeated + held_out.has_small_samples) / max(len(first) - first.count(0), 1)


def _samples(folder: RunFolder, scan: Fingerprinted, positions: list[int]) -> list[Sample]:
    named = {position: Sample(position) for position in positions}
    with open(fingerprints.path(folder, scan.name, "names"), "rb") as lines:
        for line in lines:
            if line.endswith(b"]\n") and (position := int(line[1 : line.index(b",")])) in named:
                _, index, path = json.loads(line)
                named[position] = Sample(index, [path] * bool(path))
    return [named[position] for position in positions]
