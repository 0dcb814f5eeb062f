"""Hold the resumed run's first steps against those that the unbroken run made after it had saved.

A rehearsal cuts loops and moves counters, so a job that works its place out from them may rightly
differ. Something counts as lost only where it is back at its value from the job's start.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from operator import eq
from typing import Generic, Literal, TypeVar

from ..evidence.base import Record
from ..evidence.rehearsal import FileUse, Stepped
from ..evidence.resuming import STEPS_COMPARED, Contents, ResumedWith, Schedule, StateAtStep
from ..evidence.training import Backward, Count
from ..evidence.units import counted
from ..evidence.view import Evidence

T = TypeVar("T")
R = TypeVar("R", bound=Record)
Topic = Literal["weights", "optimizer state", "learning rate", "scaler", "step count", "data"]
# "other": it differs, at little cost. "unknown": the difference may come from the shortening.
Outcome = Literal["same", "lost", "other", "unknown"]
Sampled = dict[str, list[float]]
_LARGEST_HALF, _HALF_OF_A_FLOAT = 65504.0, 1 << 16
# Distances, as shares of a tensor's size.
_NEAR, _FAR = 0.25, 0.5


@dataclass(frozen=True)
class Compared:
    topic: Topic
    outcome: Outcome
    # What was seen, and what it costs.
    text: str = ""


@dataclass(frozen=True)
class Three(Generic[T]):
    """At the job's start; in the unbroken run after the save; and in the resumed run."""

    initial: T
    unbroken: T
    resumed: T

    def __iter__(self) -> Iterator[T]:
        return iter((self.initial, self.unbroken, self.resumed))

    @property
    def is_back_at_start(self) -> bool:
        return self.resumed == self.initial != self.unbroken


def _is_rounded(number: float, exact: float) -> bool:
    """Checkpoints are often saved in 16 bits."""
    (bits,) = struct.unpack("I", struct.pack("f", max(-1e38, min(exact, 1e38))))
    nearest = (bits + _HALF_OF_A_FLOAT // 2 - 1 + (bits >> 16 & 1)) & -_HALF_OF_A_FLOAT
    half = struct.pack("e", max(-_LARGEST_HALF, min(exact, _LARGEST_HALF)))
    rounded = (*struct.unpack("f", struct.pack("I", nearest)), *struct.unpack("e", half))
    return number in rounded or math.isclose(number, exact, rel_tol=1e-5, abs_tol=1e-12)


def _outcome_of(values: Three[list[float]]) -> Outcome:
    initial, unbroken, resumed = values
    if len(resumed) != len(unbroken):
        return "unknown"
    if all(map(_is_rounded, resumed, unbroken)):
        return "same"
    size = math.hypot(*unbroken)
    has_stayed = len(initial) == len(unbroken) and math.dist(initial, unbroken) < _NEAR * size
    is_drawn_anew = has_stayed and math.dist(resumed, unbroken) > _FAR * size
    return "lost" if values.is_back_at_start or is_drawn_anew or not any(resumed) else "other"


def _tensors(topic: Topic, tensors: Three[Sampled], cost: str) -> Iterator[Compared]:
    initial, unbroken, resumed = tensors
    outcomes = {
        name: _outcome_of(Three(initial.get(name, []), values, resumed[name]))
        for name, values in unbroken.items()
        if name in resumed
    }
    if lost := [name for name in outcomes if outcomes[name] == "lost"]:
        yield Compared(topic, "lost", f"nothing is restored of {_first_of(lost)}: {cost}")
    elif other := [name for name in outcomes if outcomes[name] == "other"]:
        yield Compared(topic, "other", f"other values in {_first_of(other)}")
    elif "same" in outcomes.values():
        yield Compared(topic, "same")


def _first_of(names: list[str]) -> str:
    return names[0] + f" and {len(names) - 1} more" * (len(names) > 1)


def _weights(states: Three[StateAtStep]) -> Iterator[Compared]:
    initial, unbroken, resumed = states
    own = Three(initial.weights, unbroken.weights, resumed.weights)
    yield from _tensors("weights", own, "the training so far is lost")
    moved = {
        n: now for n, now in unbroken.followers.items() if initial.followers.get(n, now) != now
    }
    followers = Three(initial.followers, moved, resumed.followers)
    yield from _tensors("weights", followers, "what it had gathered over the steps is lost")


def _optimizer(states: Three[StateAtStep]) -> Iterator[Compared]:
    initial, unbroken, resumed = states
    cost = "momentum and moments start anew, which jolts the loss at each restart"
    if unbroken.stateful and not resumed.stateful:
        yield Compared("optimizer state", "lost", f"that of {unbroken.optimizer} is empty: {cost}")
    elif unbroken.moments:
        moments = Three(initial.moments, unbroken.moments, resumed.moments)
        yield from _tensors("optimizer state", moments, cost)
    elif unbroken.stateful:
        yield Compared("optimizer state", "same")


def _are_close(first: list[float], second: list[float]) -> bool:
    return all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(first, second, strict=False))


def _restart_of(rates: list[float]) -> str:
    return "the warm-up starts again" if max(rates) > rates[0] else "the schedule starts again"


def _schedule(schedules: Three[Schedule], rates: list[float]) -> Compared:
    initial, unbroken, resumed = schedules
    is_on_course = resumed.ahead and _are_close(resumed.ahead, unbroken.ahead)
    if resumed.count == unbroken.count or is_on_course:
        return Compared("learning rate", "same")
    seen = f"{resumed.name} has made {counted(resumed.count, 'step')}, not {unbroken.count:,}"
    if unbroken.goes_by == "metric" and resumed.count == initial.count != unbroken.count_at_save:
        return Compared("learning rate", "other", f"{seen}: its best value and patience start anew")
    if resumed.count == unbroken.count_at_save:
        why = "not restored, or " * (resumed.count == initial.count) + "saved before its step"
        return Compared("learning rate", "other", f"{seen}: it is {why}")
    if resumed.count == initial.count:
        return Compared("learning rate", "lost", f"{seen}: {_restart_of(rates + initial.ahead)}")
    return Compared("learning rate", "unknown")


def _rates(states: Three[StateAtStep], may_be_derived: bool) -> Iterator[Compared]:
    initial, unbroken, resumed = states
    each = zip(initial.schedules, unbroken.schedules, resumed.schedules, strict=False)
    # One that is told its epoch has nothing to restore, so only the rate itself can differ.
    counting = [Three(*three) for three in each if three[1].goes_by != "argument"]
    found = [_schedule(schedules, initial.rates[:1] or [0.0]) for schedules in counting]
    rates = Three(initial.rates, unbroken.rates, resumed.rates)
    if rates.unbroken and _are_close(rates.resumed, rates.unbroken):
        found.append(Compared("learning rate", "same"))
    elif rates.is_back_at_start and all(one.outcome == "same" for one in found):
        seen = f"it is {rates.resumed[0]:.3g}, not {rates.unbroken[0]:.3g}"
        cost = _restart_of([rates.initial[0], rates.unbroken[0]])
        found.append(Compared("learning rate", "lost", f"{seen}: {cost}"))
    elif rates.unbroken:
        found.append(Compared("learning rate", "unknown"))
    for one in found:
        is_doubtful = may_be_derived and one.outcome == "lost"
        yield Compared(one.topic, "unknown") if is_doubtful else one


def _scaler(passes: Three[Backward]) -> Iterator[Compared]:
    initial, unbroken, resumed = (each.scaler for each in passes)
    if not (initial and unbroken and resumed):
        return
    if Three(initial[0], unbroken[0], resumed[0]).is_back_at_start:
        seen = f"its factor is {resumed[0]:g}, not {unbroken[0]:g}"
        yield Compared("scaler", "lost", f"{seen}: steps are skipped until it has found it again")
    elif resumed != unbroken:
        yield Compared("scaler", "other", "it starts anew; its factor had not yet changed here")
    else:
        yield Compared("scaler", "same")


def _moved_counters(passes: Three[list[Backward]]) -> list[Three[Count]]:
    """Each as of the first step at which all three know it."""
    found: dict[str, Three[Count]] = {}
    firsts = ([next(same) for _, same in groupby(each, lambda b: b.steps)] for each in passes)
    for initial, unbroken, resumed in islice(zip(*firsts, strict=False), STEPS_COMPARED):
        for site in initial.counts.keys() & unbroken.counts.keys() & resumed.counts.keys():
            counts = Three(initial.counts[site], unbroken.counts[site], resumed.counts[site])
            found.setdefault(site, counts)
    return [found[s] for s in sorted(found) if found[s].unbroken.value != found[s].initial.value]


def _turns_behind(count: Three[Count]) -> int:
    return (count.unbroken.value - count.resumed.value) // (count.unbroken.stride or 1)


def _turns_made(count: Three[Count]) -> int:
    return (count.unbroken.value - count.initial.value) // (count.unbroken.stride or 1)


def _is_at_start(count: Three[Count]) -> bool:
    return count.resumed.value == count.initial.value


def _step_count(counts: list[Three[Count]], may_be_derived: bool) -> Iterator[Compared]:
    counts = [count for count in counts if not count.resumed.is_over_loader]
    if counts and not _is_at_start(max(counts, key=_turns_made)):
        counts = [c for c in counts if not (c.resumed.is_hand_kept and _is_at_start(c))]
    differing = sorted(filter(_turns_behind, counts), key=_turns_behind)
    if not differing:
        yield from [Compared("step count", "same")] * bool(counts)
        return
    worst = differing[-1]
    seen = f"{worst.resumed.name} is {worst.resumed.value:,}, not {worst.unbroken.value:,}"
    if may_be_derived:
        yield Compared("step count", "unknown")
    elif all(_turns_behind(count) == 1 for count in differing):
        yield Compared("step count", "other", f"{seen}: that turn is made again")
    elif all(map(_is_at_start, counts)):
        yield Compared("step count", "lost", f"{seen}: each restart runs the whole length again")
    else:
        yield Compared("step count", "unknown")


def _keys(passes: list[Backward]) -> list[int]:
    """Of the first two batches. Several passes may work on one."""
    keys = [each.batch.digest for each in passes if each.batch] or [each.fed for each in passes]
    return [key for key in dict.fromkeys(keys) if key][:2]


def _is_replay(earlier: list[Backward], resumed: list[Backward]) -> bool:
    """Whether it begins as the job did, or as one of its passes over a loader."""
    keys, first = _keys(resumed), resumed[0].batch
    starts = [n for n, each in enumerate(earlier) if each.batch and each.batch.number == 1]
    if len(keys) < 2 or (first and first.number != 1):
        return False
    return any(_keys(earlier[start:]) == keys for start in (starts if first else [0]))


def _data(passes: Three[list[Backward]], counts: list[Three[Count]]) -> Iterator[Compared]:
    earlier, unbroken, resumed = passes
    ours, theirs, then = _keys(resumed), _keys(unbroken), unbroken[0]
    if not (ours and theirs):
        return
    # A loader's wrapper may be ahead of the model by another number of batches.
    is_fed_alike = then.fed and then.fed == resumed[0].fed and then.batch
    if is_fed_alike or all(map(eq, ours, theirs)) or ours[1:] == theirs[:1]:
        yield Compared("data", "same")
        return
    batches = then.batch.number - 1 if then.batch else len(earlier)
    if then.after_jump and counts:  # the real job has made as many turns as its counter says
        count = max(counts, key=_turns_made)
        turn = [each for each in unbroken if count.unbroken in each.counts.values()]
        batches = _turns_made(count) * len({b.batch.digest if b.batch else b.fed for b in turn})
        batches %= (then.batch and then.batch.length) or batches + 1
    is_between_epochs = then.begins_epoch or batches == 0
    if not _is_replay(earlier, resumed):
        is_sure = is_between_epochs or not (then.batch and (then.after_cut or then.after_jump))
        text = "it draws other samples than the unbroken run, so the two cannot be compared"
        yield Compared("data", "other", text) if is_sure else Compared("data", "unknown")
    elif is_between_epochs:
        yield Compared("data", "other", "its epochs come in the orders that they had before")
    else:
        samples = counted(batches * then.samples, "sample")
        samples = samples if then.samples else counted(batches, "batch")
        where = " of the epoch" * bool(then.batch and then.batch.length)
        yield Compared("data", "lost", f"the first {samples}{where} are trained on again")


def _other_ranks(evidence: Evidence, ours: StateAtStep) -> Iterator[Compared]:
    """Those that do not save have no record from the unbroken run, but must be like this one."""
    side = evidence.side_run("resume")
    for rank in sorted({record.rank for record in side} - {ours.rank}):
        theirs = _by_optimizer(_of(side, StateAtStep, rank)).get(ours.optimizer)
        if theirs and ours.stateful and not theirs.stateful:
            text = f"only rank {ours.rank} has it, not rank {rank}: their weights drift apart"
            yield Compared("optimizer state", "lost", text)


def _of(records: Sequence[Record], kind: type[R], rank: int) -> list[R]:
    return [record for record in records if isinstance(record, kind) and record.rank == rank]


def _by_optimizer(states: list[StateAtStep]) -> dict[str, StateAtStep]:
    """The first of each."""
    return {state.optimizer: state for state in reversed(states)}


def _states(evidence: Evidence, save: FileUse, read: FileUse) -> list[Three[StateAtStep]]:
    """Empty unless the very next step was recorded, and the resumed run's came after its read."""
    own = [record for record in evidence.records if record.pid == save.pid]
    states = _of(own, StateAtStep, save.rank)
    later = [r for r in own if isinstance(r, (StateAtStep, Stepped)) and r.time > save.time]
    resumed = _of(evidence.side_run("resume"), StateAtStep, save.rank)
    if not (
        later and isinstance(later[0], StateAtStep) and resumed and resumed[0].time > read.time
    ):
        return []
    each = [_by_optimizer(x) for x in (states, _of(later, StateAtStep, save.rank), resumed)]
    found = [Three(*(x[name] for x in each)) for name in each[1] if name in each[2]]
    return [three for three in found[::-1] if three.initial is not three.unbroken]


def _may_hold_count(evidence: Evidence, save: FileUse, turns: int) -> bool:
    """Of steps, batches or samples: none of these is less than the turns made, counted from 0."""
    saved = [each for each in evidence.of(Contents) if each.path == save.path and each.keys]
    return not saved or any(each.largest_number >= turns - 1 for each in saved)


def compare(evidence: Evidence, read: FileUse, used: ResumedWith) -> list[Compared]:
    """Empty where the unbroken run made no step that could be compared."""
    writes = [use for use in evidence.of(FileUse) if use.is_write and use.path == read.path]
    save = next((use for use in reversed(writes) if use.time < (used.kept_at or 0)), None)
    if save is None or not (states := _states(evidence, save, read)):
        return []
    own = [each for each in evidence.of(Backward) if each.pid == save.pid]
    passes = Three(
        [each for each in own if each.time < save.time],
        [each for each in own if each.time > save.time],
        _of(evidence.side_run("resume"), Backward, save.rank),
    )
    found = [one for three in states for one in (*_weights(three), *_optimizer(three))]
    counts = _moved_counters(passes)
    # The job may take its epoch from its count of steps, which shortened epochs leave too low.
    steps = sum(step.pid == save.pid and step.time < save.time for step in evidence.of(Stepped))
    has_steps = _may_hold_count(evidence, save, steps // len(states))
    has_steps |= not all(map(_is_at_start, counts))
    was_cut = any(each.begins_epoch and each.after_cut for each in own)
    may_be_derived = was_cut and has_steps and any(_turns_behind(c) > 0 for c in counts)
    may_be_derived &= not any(one.outcome == "lost" for one in found)
    is_derived_start = may_be_derived and any(map(_is_at_start, counts))
    found += [one for three in states for one in _rates(three, is_derived_start)]
    place = list(_step_count(counts, may_be_derived))
    if all(passes):
        found += _scaler(Three(*(each[0] for each in passes)))
        place += _data(passes, counts)
    for one in place:
        is_unsure = one.outcome == "other" and (states[0].unbroken.is_after_skip or may_be_derived)
        found.append(Compared(one.topic, "unknown") if is_unsure else one)
    found += _other_ranks(evidence, states[0].resumed)
    has_restored = states[0].resumed.has_loaded or any(one.outcome == "same" for one in found[:1])
    return found if has_restored else []
