"""What a scanner is to do, and what it sends back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ...evidence.extremes import Limit
from ...evidence.loaders import Loader
from .signature import Signature


@dataclass
class Assignment:
    loader: Any
    facts: Loader
    keys: Sequence[Any]
    # The sampler may put any two samples into one batch.
    mixes: bool
    # How many workers a stream is divided among. Positions then count as if they took turns.
    stream_workers: int = 1
    # Going over it "again" is only for limits and fingerprints, and a "look" only for forms.
    purpose: Literal["scan", "again", "look"] = "scan"
    limits: Sequence[Limit] = ()
    # The name under which fingerprints are left; empty if none are wanted.
    prints: str = ""
    # What a stream's workers seed their generators from, so that it can be read again alike.
    seed: int | None = None

    @property
    def batch_size(self) -> int:
        return self.facts.batch_size or (8 if self.loader._auto_collation else 1)


@dataclass
class Findings:
    """What a stretch of samples showed, apart from its faults, which are sent as they come."""

    start: int
    stop: int = 0
    forms: dict[Signature, list[int]] = field(default_factory=dict)
    unlisted: Counter[str] = field(default_factory=Counter)
    files: set[str] = field(default_factory=set)
    folders: set[tuple[str, str]] = field(default_factory=set)
    label_fields: set[str] = field(default_factory=set)
    # The path of a field that holds one integer, the folder of the sample's file, and the integer.
    classes: set[tuple[str, str, int]] = field(default_factory=set)
    has_small_samples: bool = False
    lacks_prints: bool = False
    # The bytes and the positions of the largest batch that a function of the job's has collated.
    largest: tuple[int, list[int]] = (0, [])
    smallest: int = 0
    # Of a stream, which cannot load them again: samples that may be worth a trial, by position.
    kept: dict[int, bytes] = field(default_factory=dict)
    # Of a stream: where it can be taken up again.
    bookmark: dict[str, Any] = field(default_factory=dict)
    # With a stream's last findings: why it was left, or empty if it came to its end.
    ending: str | None = None
    # If it was seen to repeat itself: the samples of one round, and the sum of their digests.
    round: tuple[int, int] | None = None
