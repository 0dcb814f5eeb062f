"""Serve a scan's batches to the job's own loop: one to learn from, and then those to be tried."""

from __future__ import annotations

from collections import Counter, deque
from typing import Any

from ...evidence.base import Failure
from ...evidence.extremes import DealingBegan, DealingEnded, Dealt, DealtEnded
from ..core import attribution
from ..core.process import process
from ..core.progress import progress
from ..lifecycle import stopping
from ..loaders.describing import is_read_to_its_end
from ..loaders.tracked_loader import TrackedLoader
from . import fields, parcels
from .learning import FOLLOWERS, Origin, learning
from .trials import Trial

# A trainer may fetch all the batches of an optimizer step before it runs the first.
_MOST_AHEAD, _MOST_BYTES_AHEAD = 130, 256 << 20
_SECONDS = 30.0
# A job that makes so many more backward passes than it takes batches trains on stored ones.
_PASSES_WITHOUT_BATCH = 8
_FIRST = 0


class Dealer:
    def __init__(self) -> None:
        # By loader: how many batches it has served, and the latest of them that met the model.
        self._served: Counter[str] = Counter()
        self._met: dict[str, int] = {}
        self._ahead: dict[str, int] = {}
        self._is_read_to_its_end: dict[str, bool] = {}
        self._without_gradients: set[str] = set()
        self.latest: Origin | None = None
        self._waiting: deque[Trial] = deque()
        # The origin of the batch that is being tried.
        self._in_flight: Origin | None = None
        self._is_touched = self._is_dealing = self._has_struck = False
        self._are_losses_finite, self._only_model_counts, self._detail = True, False, ""
        self._ordinary_steps_due = self._passes_without_batch = 0
        self._deadline = 0.0

    def serve(self, tracked: TrackedLoader, batch: Any) -> Any:
        key, facts = tracked.key, tracked.facts
        if not learning.has_model or facts is None or process.plan.trains:
            return batch
        self._served[key] += 1
        count = 0 if facts.default_collate else facts.batch_size or 0
        if progress.is_past_finish and key not in self._ahead:
            return batch
        if progress.is_past_finish:
            batch = self._deal(key, batch, tracked.epoch_length)
        else:
            learning.note_batch(
                key, fields.arrays(tracked.batches[0], count), facts.batch_size or 0
            )
            self._without_gradients.update([key] * facts.without_grad)
            self._is_read_to_its_end[key] = is_read_to_its_end(facts)
        for path, array in fields.arrays(batch, count):
            FOLLOWERS.emit(array, Origin(key, self._served[key], frozenset([path])))
        return batch

    def wants_more(self, tracked: TrackedLoader, served: int) -> bool:
        """Whether a pass over this loader is to go on, however long it has been."""
        if progress.is_past_finish:
            return tracked.key in self._ahead
        size = parcels.size_of(tracked.batches[:1])
        has_room = served < _MOST_AHEAD and served * size < _MOST_BYTES_AHEAD
        return learning.has_model and has_room and tracked.key not in self._met

    def has_fed(self, loader: str) -> bool:
        return loader in self._met or (loader == progress.last_loader and not self._met)

    def note_use(self, origin: Origin, meets_model: bool) -> None:
        """An operation has read an array that was made from this batch."""
        self.latest, dealt = origin, self._in_flight
        if meets_model:
            self._met[origin.loader] = max(origin.number, self._met.get(origin.loader, 0))
        if dealt is not None and dealt.loader == origin.loader:
            self._is_touched |= origin.number == dealt.number
            if meets_model and origin.number > dealt.number:
                self._conclude(DealtEnded(dealt.number, "passed"))  # the job has left it out

    def note_refusal(self, origin: Origin, failure: Failure) -> None:
        """A layer has been given an index that it lacks, and another was put in its place."""
        dealt = self._in_flight
        if dealt is not None and (origin.loader, origin.number) == (dealt.loader, dealt.number):
            self._conclude(DealtEnded(dealt.number, "failed", failure))
        elif not progress.is_past_finish and not self._has_struck:
            self._has_struck = True
            process.emit(Dealt(origin.loader, _FIRST, "first", "the first batch", []))
            process.emit(DealtEnded(_FIRST, "failed", failure))

    def note_first_step(self) -> None:
        fed = [
            key for key in self._served if self.has_fed(key) and key not in progress.spent_loaders
        ]
        for key in [key for key in fed if key not in self._without_gradients] or fed:
            self._ahead[key] = self._served[key] - self._met.get(key, self._served[key])

    def can_deal(self, loader: str) -> bool:
        """With no trace of its batches in the model, it is not known which one is in use."""
        return loader in self._ahead and (loader in self._met or self._served[loader] == 1)

    def add(self, trials: list[Trial]) -> None:
        """A failure may end the script, so suspects come first."""
        ranked = sorted([*self._waiting, *trials], key=lambda t: t.record.extreme != "suspect")
        self._waiting = deque(ranked)

    def begin(self) -> None:
        if self._waiting:
            # The first step is yet to end, and a second shows that the job can take another.
            self._is_dealing, self._ordinary_steps_due = True, 2
            process.emit(DealingBegan(len(self._waiting)))
            stopping.let_all_go_on()

    def _deal(self, key: str, ordinary: Any, epoch_length: int | None) -> Any:
        self._passes_without_batch, dealt = 0, self._in_flight
        if dealt is not None and dealt.loader == key and not self._ahead[key]:
            self._conclude(DealtEnded(dealt.number, "passed"))
        is_due = self._is_dealing and self._in_flight is None and not self._ordinary_steps_due
        if not (is_due and self._waiting and self._waiting[0].via == key):
            return ordinary
        trial = self._waiting.popleft()
        self._in_flight, self._is_touched = Origin(key, self._served[key]), not self._ahead[key]
        self._detail = _topic(trial.record)
        # The job's loop is not made for a step beyond its epoch, or for one rank's short batch.
        is_beyond = self._served[key] > (epoch_length or self._served[key])
        is_alone = trial.record.extreme == "last" and process.world_size > 1
        self._only_model_counts = is_beyond or is_alone
        trial.record.number = self._served[key]
        trial.record.is_certain = trial.record.extreme != "last" or self._is_read_to_its_end[key]
        process.emit(trial.record)
        return trial.batch

    def _conclude(self, ending: DealtEnded) -> None:
        process.emit(ending)
        if ending.outcome != "passed" and self._detail:  # one suspect is proof enough
            self._waiting = deque(t for t in self._waiting if _topic(t.record) != self._detail)
        # What a batch does to the ranks' averaging shows only in the step after it.
        self._in_flight, self._ordinary_steps_due = None, 2 * (process.world_size > 1)

    def after_backward(self, is_finite: bool) -> None:
        if not progress.is_past_finish:
            return
        dealt = self._in_flight
        self._ordinary_steps_due = max(0, self._ordinary_steps_due - 1)
        if dealt is not None and self._is_in_use(dealt):
            is_cause = self._are_losses_finite and not is_finite
            self._conclude(DealtEnded(dealt.number, "not-finite" if is_cause else "passed"))
            self._ordinary_steps_due = max(0, self._ordinary_steps_due - 1)
        elif not is_finite:
            self._are_losses_finite = False
        self._passes_without_batch += 1
        self._deadline = self._deadline or process.now() + _SECONDS
        most = _PASSES_WITHOUT_BATCH + max(self._ahead.values(), default=0)
        is_stuck = self._passes_without_batch > most or process.now() > self._deadline
        if self._is_dealing and (is_stuck or not (self._waiting or self._in_flight)):
            self._is_dealing = False
            process.emit(DealingEnded(False, len(self._waiting) + bool(self._in_flight)))
        if not self._is_dealing and (process.world_size == 1 or stopping.is_to_leave()):
            stopping.stop("step")

    def _is_in_use(self, dealt: Origin) -> bool:
        return not self._ahead[dealt.loader] or self._met.get(dealt.loader) == dealt.number

    def on_stop(self, error: BaseException | None) -> None:
        """The script, which had been let go on, has raised this, or cannot go further."""
        dealt = self._in_flight
        if isinstance(error, Exception) and dealt is not None and self._is_touched:
            failure = attribution.failure_of(error)
            # The other ranks have ordinary batches, where in the job they may have its like.
            is_among_ranks = any("/distributed/" in frame.file for frame in failure.frames[-2:])
            is_in_model = any(frame.function == "_call_impl" for frame in failure.frames)
            is_ours = failure.attribution or (self._only_model_counts and not is_in_model)
            if not (is_ours or is_among_ranks):
                self._conclude(DealtEnded(dealt.number, "failed", failure))
        if self._is_dealing or process.world_size > 1:
            process.emit(DealingEnded(True, len(self._waiting) + bool(self._in_flight)))


def _topic(dealt: Dealt) -> str:
    return dealt.detail and f"{dealt.loader} {dealt.detail}"


dealer = Dealer()
