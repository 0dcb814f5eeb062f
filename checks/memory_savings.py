"""Work out what would make a step fit, by scaling the parts that were measured over its course."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ddpdoctor.evidence.full_size import MemoryPeak
from ddpdoctor.evidence.units import size_text

# As measured on a T4 and an H100: the share of the device that its context takes, and about what
# the allocator reserves for each byte in use.
_CONTEXT, _RESERVED = 0.01, 1.1
_MORE_RANKS = (2, 4, 8, 16, 32, 64, 128, 256, 512)


def with_overhead(size: int, limit: int) -> int:
    return int(size * _RESERVED + limit * _CONTEXT)


@dataclass(frozen=True)
class _Change:
    words: tuple[str, ...] = ()
    activations: float = 1.0
    shards: float = 1.0
    accumulates: bool = False

    def size(self, peak: MemoryPeak) -> int:
        # Accumulated gradients are there all the time, and not only after the backward pass.
        least = max(moment[1] for moment in peak.course) if self.accumulates else 0
        return int(
            max(
                (weights + max(gradients, least) + state) / self.shards
                + activations * self.activations
                + other
                for weights, gradients, state, activations, other in peak.course
            )
        )

    def scaled(self, words: str, factor: float) -> _Change:
        return replace(self, words=(*self.words, words), activations=self.activations * factor)


def _smaller_batches(peak: MemoryPeak, start: _Change) -> list[_Change]:
    count = peak.batch[0][0] if peak.batch else 1
    trains = peak.phase == "training"
    return [
        replace(start, accumulates=trains).scaled(
            f"a batch of {size}" + f", accumulated {-(-count // size)} times" * trains, size / count
        )
        for size in (count >> halvings for halvings in range(1, count.bit_length()))
    ]


def _checkpointing(peak: MemoryPeak, start: _Change) -> list[_Change]:
    most = max(moment[3] for moment in peak.course)
    if peak.phase != "training" or not 0 < peak.recomputable < most:
        return []
    words = f"activation checkpointing for each {peak.repeated_layer}"
    return [start.scaled(words, 1 - peak.recomputable / most)]


def _half_precision(peak: MemoryPeak, start: _Change) -> list[_Change]:
    """Autocast leaves norms and losses in float32, so a model that has it is not all bfloat16."""
    return [start.scaled("autocast to bfloat16", 0.6)] if peak.full_precision > 0.95 else []


def _sharding(peak: MemoryPeak, world_size: int) -> list[_Change]:
    now = peak.world_size if peak.is_sharded else 1
    return [
        _Change((f"sharding the weights and optimizer over {ranks} ranks (FSDP)",), 1, ranks / now)
        for ranks in sorted({world_size, *_MORE_RANKS})
        if ranks > now and ranks >= world_size
    ]


def advice(peak: MemoryPeak, limit: int, world_size: int) -> str:
    def first_to_fit(changes: list[_Change]) -> list[_Change]:
        return [each for each in changes if with_overhead(each.size(peak), limit) <= limit][:1]

    ways = (_smaller_batches, _checkpointing, _half_precision)
    fitting = [change for way in ways for change in first_to_fit(way(peak, _Change()))]
    fitting += first_to_fit(_sharding(peak, world_size))
    if not fitting:
        starts = [_Change(), *_sharding(peak, world_size)]
        starts = [both for start in starts for both in (start, *_checkpointing(peak, start))]
        fitting = first_to_fit([c for s in starts for c in (s, *_smaller_batches(peak, s))])
    options = [f"{' with '.join(c.words)} (about {size_text(c.size(peak))})" for c in fitting]
    text = f"This would fit: {'; or '.join(options)}." if options else ""
    if peak.phase == "validation" and peak.has_gradients:
        text = f"Validate under torch.no_grad(): it keeps its activations now. {text}"
    return text.strip() or "Even one sample is too much. Use shorter samples, or split the model."
