"""Note what the job's models are fed between two backward passes, and where that comes from."""

from __future__ import annotations

from collections import Counter, deque
from typing import Any, NamedTuple

from ...evidence.training import Backward, Taken
from ..core import frames
from ..introspect import values
from ..loaders import generators
from .counters import counters

# A loader's wrapper may be this many batches ahead of the model.
_AHEAD = 3
_CALLS, _FIELDS = 4, 8


class _Batch(NamedTuple):
    taken: Taken
    indexes: list[Any]
    fields: set[int]
    backwards_before: int


class _Call(NamedTuple):
    inputs: list[int]
    rows: int
    is_training: bool


class Fed:
    def __init__(self) -> None:
        self._batches: deque[_Batch] = deque(maxlen=_AHEAD)
        self._totals: Counter[str] = Counter()
        self._calls: deque[_Call] = deque(maxlen=_CALLS)
        self._latest_inputs: list[int] = []
        self._generators, self._has_drawn = 0, False

    def note_batch(
        self,
        loader: str,
        number: int,
        length: int | None,
        indexes: Any,
        batch: Any,
        dealt: Any = None,
    ) -> int:
        """Returns what it is known by. `indexes` is None for a stream.

        `dealt` has those of the batch if it stands in for the one that the sampler drew.
        """
        self._totals[loader] += 1
        leaves = [leaf for _, leaf in values.leaves(batch, limit=_FIELDS)][:_FIELDS]
        fields = [values.digest(leaf) for leaf in leaves]
        digest = values.digest(fields if indexes is None else indexes)
        listed = [] if indexes is None else indexes if isinstance(indexes, list) else [indexes]
        taken = Taken(loader, number, length, digest, self._totals[loader])
        self._batches.append(_Batch(taken, dealt or listed, set(fields), counters.backwards))
        return digest

    def note_call(self, inputs: list[Any], is_training: bool) -> None:
        """Of a model, with gradients on."""
        if inputs:
            self._latest_inputs = [values.digest(array) for array in inputs[:_FIELDS]]
            rows = next((array.shape[0] for array in inputs if array.shape), 1)
            self._calls.append(_Call(self._latest_inputs, rows, is_training))

    def note_draw(self) -> None:
        """Outside any model."""
        self._has_drawn = True

    def samples_in_use(self) -> tuple[str, list[Any]]:
        """The loader and the indexes of the batch; or of all that it may be, where that is open."""
        if not self._batches:
            return "", []
        last = self._batches[-1]
        recent = [b for b in self._batches if b.taken.loader == last.taken.loader]
        recent = recent[-last.taken.number :]
        new = [b for b in recent if b.backwards_before == counters.backwards] or [last]
        seen = [b for b in recent if b.fields & set(self._latest_inputs)] if self._calls else []
        used = seen if len(seen) == 1 else new
        return last.taken.loader, [index for batch in used for index in batch.indexes]

    def describe(self, record: Backward) -> None:
        # A validation may leave gradients on.
        calls = [call for call in self._calls if call.is_training] or list(self._calls)
        if calls:
            record.fed, record.samples = values.digest([c.inputs for c in calls]), calls[0].rows
        if self._batches and self._batches[-1].backwards_before == counters.backwards:
            record.batch = self._batches[-1].taken
        else:
            before, self._generators = self._generators, _state_of_generators()
            record.generators = self._generators
            record.has_drawn = self._has_drawn or before != self._generators
        self._calls.clear()
        self._has_drawn = False


def _state_of_generators() -> int:
    """The global ones, and those in the job's variables."""
    held = [v for frame in frames.running_user_frames() for v in frames.variables(frame).values()]
    held += [each.held.value for each in generators.global_ones()]
    found = ((value, generators.type_of(value)) for value in held)
    return values.digest([known.position(value)[0] for value, known in found if known])


fed = Fed()
