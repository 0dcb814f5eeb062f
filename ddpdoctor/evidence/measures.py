"""Records from which silent faults and the use of resources are worked out."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from .base import Frame, Record, Value

HoldingKind = Literal["objects", "array", "memmap", "tensor", "device", "cache"]
# "legacy" is NumPy's RandomState.
GeneratorKind = Literal["python", "numpy", "legacy", "torch"]


@dataclass
class Holding(Value):
    """Something that a dataset holds."""

    path: str
    kind: HoldingKind
    size: int
    count: int = 0
    device: str = ""
    place: Frame | None = None
    # False where pickling the loader's dataset was seen to leave it out.
    is_pickled: bool = True


@dataclass
class Inventory(Record):
    loader: str
    holdings: list[Holding]
    tracks_epoch: bool = False
    has_process_lock: bool = False
    open_file_limit: int = 0
    open_files: int = 0
    shares_by_descriptor: bool = True


@dataclass
class Draws(Value):
    """The states in which some samples left a generator.

    `start` is its state before the first, unless that sample seeded it anew.
    """

    path: str
    kind: GeneratorKind
    is_global: bool
    start: int | None
    indexes: list[Any]
    states: list[int]
    place: Frame | None


@dataclass
class SharedHandle(Record):
    """A forked worker moved its parent's position in a file, or read its parent's socket."""

    trial: str
    kind: Literal["file", "socket"]
    name: str
    descriptor: int
    position: int
    path: str = ""
    place: Frame | None = None
    owner: str = ""
    attribute: str = ""
    expression: str = ""


@dataclass
class Drawn(Record):
    """What one rank's sampler asks for: the innermost dataset's indexes, or digests of keys."""

    loader: str
    keys: list[int]
    is_whole: bool
    repeats_by_design: bool


@dataclass
class Fingerprint(Value):
    """A sample under fixed seeds: a digest of each field, or None where it varies anyway."""

    index: int
    fields: list[int | None]
    files: list[str]
    # Of the fields that list ids or words: digests without their order. Else 0.
    bags: list[int] = field(default_factory=list)


@dataclass
class Ordering(Value):
    """Digests of a container that has an item for each sample, with and without their order."""

    path: str
    ordered: int
    unordered: int
    place: Frame | None = None


@dataclass
class Mutation(Value):
    path: str
    index: int
    is_shared: bool
    # Samples are windows into it, so one spoils the next even within an epoch.
    overlaps: bool
    error: str
    place: Frame | None


@dataclass
class Inspected(Record):
    trial: str
    loader: str
    length: int
    fingerprints: list[Fingerprint] = field(default_factory=list)
    orderings: list[Ordering] = field(default_factory=list)
    mutation: Mutation | None = None
    caches: list[Holding] = field(default_factory=list)
    busiest: Frame | None = None
    busiest_share: float = 0.0
    # On several ranks: the user's lines that take a hash, or an order from a set.
    hashing: list[Frame] = field(default_factory=list)

    def differing_fields(self, other: Inspected) -> list[tuple[int, int]]:
        """The index and the field wherever a sample, from the same files, has other content."""
        pairs = zip(self.fingerprints, other.fingerprints) if self.length == other.length else ()
        return [
            (ours.index, position)
            for ours, theirs in pairs
            for position, both in enumerate(zip(ours.fields, theirs.fields))
            if ours.files == theirs.files and None not in both and both[0] != both[1]
            if not any(a and a == b for a, b in [*zip(ours.bags, theirs.bags)][position:][:1])
        ]
