"""After the pass: try each bad sample alone, and collate the odd ones."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from ...evidence.base import Failure
from ...evidence.scan import BadSample, Collating, Oddity, Sample
from ..core.process import process
from ..guard import files
from ..introspect import values
from ..loaders.datasets import innermost, is_split_of
from . import blame
from .assignment import Assignment
from .pool import Slot, Task
from .results import Fault, ScanResults
from .shape_counts import Odd

Run = Callable[[list[Task]], Iterator[tuple[Slot, Task]]]
# How many faults of each kind are tried again: every crash, and as many others as a user reads.
_TRIED_AGAIN = {
    "crash": 20_000,
    "hang": 8,
    "memory": 20,
    "error": 100,
    "nonfinite": 100,
    "warning": 30,
}
_FOR_THEIR_FILES = {"collate": 100, "swallowed": 20, "label": 20, "limit": 20}
_ODD_SAMPLES_TRIED, _MAX_ODDITIES = 50, 40
_NARROWED_CRASHES, _NARROWING_SECONDS = 3, 60.0


class Recheck:
    def __init__(
        self, assignment: Assignment, results: ScanResults, drawn: set[Any] | None, run: Run
    ):
        """`run` gives each task a process of its own."""
        self._job, self._results, self._drawn, self._run = assignment, results, drawn, run
        self.unusable: set[int] = set()
        self.repeated: list[Fault] = []
        # By the id of a fault that was tried again: the files of the one load that had it.
        self._first_read: dict[int, list[str]] = {}
        # The positions of crashes that an earlier sample was shown to set up.
        self._set_up: set[int] = set()

    def record(self, fault: Fault) -> BadSample:
        sample = self.sample(fault.position, fault.files)
        return BadSample(
            self._job.facts.key, fault.kind, sample, fault.failure, detail=fault.detail
        )

    def sample(self, position: int, read: list[str]) -> Sample:
        index = values.plain_index(self._job.keys[position])
        # A folder's sample is its one file, whatever others a decoder looks for beside it.
        sample = Sample(index, _data_files(read)[: None if self._job.facts.framework else 1])
        if self._job.stream_workers > 1:
            sample.worker_position, sample.worker = divmod(position, self._job.stream_workers)
        sample.drawn = self._drawn is None or index in self._drawn
        with contextlib.suppress(Exception):
            dataset, inner_index = innermost(self._job.loader.dataset, index)
            if dataset is not self._job.loader.dataset:
                sample.inner_dataset, sample.inner_index = type(dataset).__name__, inner_index
                sample.is_in_split = is_split_of(self._job.loader.dataset, dataset)
        return sample

    def _alone(self, positions: list[int]) -> Iterator[tuple[int, list[Fault], list[str]]]:
        """Load each in a fresh process. Yields its position, its faults and the files it opened."""
        faults: dict[int, list[Fault]] = {}
        for slot, (what, *details) in self._run([("load_watched", p) for p in positions]):
            position = slot.task[1]
            if what in ("fault", "lost"):
                faults.setdefault(position, []).append(details[0])
            if what in ("done", "lost"):
                found = faults.pop(position, [])
                opened = []
                if not any(fault.kind == "swallowed" for fault in found):  # that has its own
                    opened = slot.heartbeat.files(whatever_the_position=True)
                    opened += files.natively_opened(slot.process.pid)
                yield position, found, [*(f for fault in found for f in fault.files), *opened]

    def at_faults(self, histories: dict[int, list[int]]) -> None:
        """`histories` are the samples that a process had loaded before it crashed."""
        chosen, intermittent = self._worth_trying_again(), []
        for position, again, read in self._alone(list(chosen)):
            for fault in chosen[position]:
                same = next((other for other in again if other.topic == fault.topic), None)
                self._first_read[id(fault)] = fault.files or (read if same else [])
                fault.files = [*fault.files, *read]
                self.repeated += [fault] * (same is not None)
                if same is not None and not fault.failure.frames:
                    fault.failure = same.failure
                if same is not None and same.failure.type == "SIGKILL":
                    # Twice at one sample is no chance: the kernel ran out of memory for it.
                    fault.failure.attribution = None
                record = self.record(fault)
                record.lacks_file = not all(map(os.path.exists, record.sample.files))
                record.repeats = same is not None if fault.kind in _TRIED_AGAIN else None
                process.emit(record)
                if fault.kind == "crash" and same is None and not fault.failure.attribution:
                    intermittent.append((position, record))
        for position, record in sorted(intermittent, key=lambda pair: pair[0])[:_NARROWED_CRASHES]:
            earlier = self._what_sets_up(position, histories.get(position, []))
            if earlier is not None:
                self._set_up.add(position)
                record.after = self.sample(earlier, next(self._alone([earlier]), (0, [], []))[2])
                process.emit(record)

    def at_mixed_files(self) -> None:
        faults = [f for f in self._results.faults.values() if f.kind in blame.KINDS and f.files]
        faults = [fault for fault in faults if not fault.failure.attribution]
        faulty = {position for position, _ in self._results.faults}
        done = chain.from_iterable(range(*pair) for pair in self._results.done())
        good = list(islice((position for position in done if position not in faulty), 10))

        def alone(positions: list[int]) -> Iterator[tuple[int, list[Fault], list[str]]]:
            return ((p, found, _data_files(read)) for p, found, read in self._alone(positions))

        if not (faults and self._job.facts.framework and blame.mixes_files(alone, good)):
            return
        faults = [
            replace(f, files=_data_files(self._first_read.get(id(f), f.files))) for f in faults
        ]
        verdict = blame.find(alone, sorted(faults, key=lambda fault: fault.position))
        for fault in faults:
            key = (fault.position, fault.topic)
            if key in verdict.culprits or key in verdict.bystanders:
                record = self.record(replace(fault, files=verdict.culprits.get(key, fault.files)))
                record.blames_files, record.is_bystander = True, key in verdict.bystanders
                process.emit(record)
            elif key in verdict.suspects and fault.position not in self._set_up:
                record = self.record(replace(fault, files=verdict.suspects[key]))
                record.repeats, record.suspects_files = False, True
                process.emit(record)

    def _worth_trying_again(self) -> dict[int, list[Fault]]:
        """The faults to try again, by position. Topics take turns, so rare ones are included."""
        seen: Counter[str] = Counter()
        ranked: dict[str, list[tuple[int, int, Fault]]] = {}
        for (position, topic), fault in sorted(self._results.faults.items()):
            seen[topic] += 1
            ranked.setdefault(fault.kind, []).append((seen[topic], position, fault))
        chosen: dict[int, list[Fault]] = {}
        for kind, most in {**_TRIED_AGAIN, **_FOR_THEIR_FILES}.items():
            for _, position, fault in sorted(ranked.get(kind, []), key=lambda r: r[:2])[:most]:
                chosen.setdefault(position, []).append(fault)
        return chosen

    def _crashes(self, positions: list[int]) -> bool:
        messages = [message for _, message in self._run([("load_in_turn", positions)])]
        return any(what == "lost" and details[0].kind == "crash" for what, *details in messages)

    def _what_sets_up(self, position: int, history: list[int]) -> int | None:
        """The last earlier sample without which the crash does not come."""
        deadline = process.now() + _NARROWING_SECONDS
        if not history or not self._crashes([*history, position]):
            return None
        low, high = 0, len(history)
        while high - low > 1 and process.now() < deadline:
            middle = (low + high) // 2
            low, high = (
                (middle, high) if self._crashes([*history[middle:], position]) else (low, middle)
            )
        return history[low] if self._crashes([history[low], position]) else None

    def at_oddities(self) -> None:
        for _, odd in zip(range(_MAX_ODDITIES), self._results.shapes.oddities()):
            self._report(odd)

    def _report(self, odd: Odd) -> None:
        facts, positions = self._job.facts, odd.found.positions
        verdict: Collating = "untried"
        failure: Failure | None = None
        faulty = {position for position, _ in self._results.faults}
        usual = [position for position in odd.usual.positions[:200] if position not in faulty][:4]
        tasks: list[Task] = [("try_collate", positions[0], usual)]
        for _, (what, *details) in self._run(tasks) if usual and not facts.stream else ():
            if what == "collated":
                verdict, failure = details
        if facts.stream and facts.default_collate and (facts.batch_size or 1) > 1:
            verdict = "fails" if odd.aspect in ("none", "rank", "size") else verdict
        read: dict[int, list[str]] = {}
        if verdict != "absorbs" and not facts.stream:
            read = {p: opened for p, _, opened in self._alone(positions[:_ODD_SAMPLES_TRIED])}
        if verdict in ("fails", "untried"):
            self.unusable.update(positions)
        samples = [self.sample(position, read.get(position, [])) for position in positions]
        looks, counts = (odd.usual.look, odd.found.look), (odd.found.count, odd.total)
        process.emit(
            Oddity(facts.key, odd.path, odd.aspect, *looks, *counts, samples, verdict, failure)
        )


def _data_files(paths: list[str]) -> list[str]:
    by_identity: dict[str, str] = {}
    for path in map(files.view().seen_of, dict.fromkeys(paths)):
        if files.is_data(path) and not os.path.isdir(path):
            by_identity.setdefault(os.path.realpath(path), path)
    return list(by_identity.values())
