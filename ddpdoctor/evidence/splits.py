"""Records of what the training and the validation data have in common."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from .base import Record
from .scan import Sample

# What two samples are compared by: the file or the row that they come from, or their content.
Likeness = Literal["source", "content"]


@dataclass
class Fingerprinted(Record):
    """The scan has left its samples' fingerprints under this name; see protocol/fingerprints.py."""

    loader: str
    name: str
    # Its samples have so few numbers that two may well be equal by chance.
    has_small_samples: bool
    # Its sampler may ask for any of them.
    draws_all: bool
    # False if some were scanned in another run, on another node or in another shard.
    is_whole: bool


@dataclass
class Overlap(Record):
    """Samples of `loader` that the training loader has too, on the rank `training_rank`."""

    loader: str
    training: str
    training_rank: int
    likeness: Likeness
    count: int
    total: int
    training_total: int
    # Each of the loader's, and the training sample that it is like.
    examples: list[Sample]
    partners: list[Sample]
    # How many would be equal by chance, going by how often training samples equal each other.
    by_chance: float = 0.0
    # Each has the same index in both.
    is_aligned: bool = False


@dataclass
class Classes(Record):
    """How a dataset numbers its classes."""

    loader: str
    # By field: the number that the samples from each folder have.
    by_folder: dict[str, dict[str, int]] = field(default_factory=dict)
    # By attribute of the dataset: a table from names to 0, 1, 2 and so on.
    tables: dict[str, dict[str, int]] = field(default_factory=dict)
    # It has a function that may number them anew.
    transforms_labels: bool = False
