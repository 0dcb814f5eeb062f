"""In a scanner: run the real collate function, and find the samples that it fails on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from ...evidence.base import Failure
from ...evidence.scan import Collating
from ...protocol import heartbeat
from ..core import attribution
from ..introspect import values
from . import parcels
from .signature import Signer, fields_of

# Once this many batches in a row fail with no few samples to blame, the function itself is at
# fault, and the trial that follows the scan says so.
_HOPELESS_BATCHES = 3


class Collator:
    def __init__(
        self, loader: Any, load: Callable[[int], Any], beat: heartbeat.Heartbeat, mixes: bool
    ) -> None:
        """`mixes` is whether the job's sampler may put any two samples into one batch."""
        self._loader, self.load, self._heartbeat, self._mixes = loader, load, beat, mixes
        self._good: int | None = None
        self._hopeless = 0

    def call(self, samples: list[Any]) -> Any:
        collate = self._loader.collate_fn
        if self._loader._auto_collation:
            return collate(samples)
        return [collate(sample) for sample in reversed(samples)][-1]

    def _error(self, positions: list[int]) -> Exception | None:
        """The samples are loaded anew, as the function may change them."""
        try:
            self.call([self.load(position) for position in positions])
        except Exception as error:
            return error
        return None

    def forget_good_sample(self) -> None:
        self._good = None

    def try_alone(self, position: int) -> None:
        """Collate one sample by itself, to find which one killed or hung its batch."""
        self._heartbeat.beat(heartbeat.SAMPLE, position)
        self._error([position, position])

    def try_batch(self, positions: list[int], samples: list[Any]) -> tuple[dict[int, Failure], Any]:
        """The samples that it fails on; or else the batch."""
        if not samples or self._hopeless >= _HOPELESS_BATCHES:
            return {}, None
        self._heartbeat.beat(heartbeat.COLLATE, positions[0])
        try:
            batch = self.call(samples)
        except Exception:
            found = self._narrow(positions)
            is_narrowed = 0 < len(found) <= max(1, len(positions) // 2) or self._good is not None
            self._hopeless = 0 if found and is_narrowed else self._hopeless + 1
            return found if is_narrowed else {}, None
        self._good, self._hopeless = positions[0], 0
        return {}, batch

    def _narrow(self, positions: list[int]) -> dict[int, Failure]:
        """Pair each sample with one that is good; or, where sizes must match, with itself."""
        partners = (
            [None] if not self._mixes else positions[:3] if self._good is None else [self._good]
        )
        attempts = []
        for partner in partners:
            self._heartbeat.beat(heartbeat.COLLATE, positions[0])
            errors = {p: self._error([p if partner is None else partner, p]) for p in positions}
            attempts.append({p: error for p, error in errors.items() if error is not None})
        fewest = min(attempts, key=len)
        # Samples that are each fine, and mostly unlike each other, need padding, not removal.
        if len(fewest) > max(1, len(positions) // 2):
            fewest = {p: error for p, error in fewest.items() if self._error([p, p])}
        return {position: attribution.failure_of(error) for position, error in fewest.items()}

    def packed_batch(
        self, size: int, positions: range, load: Callable[[int], Any]
    ) -> tuple[bytes, list[list[str]]] | None:
        """Of the first samples that load, with the files of each."""
        samples, read = [], []
        for position in positions:
            self._heartbeat.beat(heartbeat.SAMPLE, position)
            with contextlib.suppress(Exception):
                samples.append(load(position))
                read.append(self._heartbeat.files())
            if len(samples) == size:
                with contextlib.suppress(Exception):
                    return parcels.pack(self.call(samples)), read
                break
        return None

    def largest_among(self, positions: list[int]) -> int | None:
        sizes = {}
        for position in positions:
            self._heartbeat.beat(heartbeat.SAMPLE, position)
            with contextlib.suppress(Exception):
                sizes[position] = parcels.size_of(self.call([self.load(position)]))
        return max(sizes, key=sizes.__getitem__, default=None)

    def verdict_on(self, odd: int, usual: list[int], size: int) -> tuple[Collating, Failure | None]:
        """What the function makes of an odd sample among ordinary ones."""

        def forms(positions: list[int]) -> set[Any]:
            self._heartbeat.beat(heartbeat.COLLATE)
            batch = self.call([self.load(position) for position in positions])
            with values.unobserved():
                found = list(fields_of(Signer().sign(batch)))
            return {(f.type, f.dtype, f.keys, len(f.shape or ())) for f in found}

        ordinary = (usual * size)[:size]
        try:
            expected = forms(ordinary)
        except Exception:
            return "untried", None
        try:
            mixed = forms([odd, *ordinary[1:]]) | forms([*ordinary[1:], odd])
        except Exception as error:
            return "fails", attribution.failure_of(error)
        return "absorbs" if mixed <= expected else "passes", None
