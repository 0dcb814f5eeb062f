"""Where samples mix files at random, as in a mosaic, find the file behind each fault."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..core.process import process
from .results import Fault

# Loads each position in a fresh process. Yields it with its faults and the files that it opened.
Alone = Callable[[list[int]], Iterator[tuple[int, list[Fault], list[str]]]]
KINDS = ("error", "crash", "warning", "swallowed", "nonfinite")
_WITNESSES, _LOADS_OF_A_WITNESS = 4, 3
# A sample that fails so often in a row does not owe that to the files that it draws.
_ROUNDS = 8
_MOST_TRIED, _SECONDS = 2000, 60.0


@dataclass
class Verdict:
    # By position and topic: the files at fault, for the one sample that stands for them.
    culprits: dict[tuple[int, str], list[str]] = field(default_factory=dict)
    # The faults of samples that only happened to draw such a file.
    bystanders: set[tuple[int, str]] = field(default_factory=set)
    # Where one failure proves nothing: the files of that load which no good load has cleared.
    suspects: dict[tuple[int, str], list[str]] = field(default_factory=dict)


def mixes_files(alone: Alone, positions: list[int]) -> bool:
    """Whether one of these opens several files, and not the same ones each time."""
    opened: dict[int, set[frozenset[str]]] = {}
    for position, faults, read in alone(positions[:_WITNESSES] * _LOADS_OF_A_WITNESS):
        if not faults:
            opened.setdefault(position, set()).add(frozenset(read))
    return any(len(sets) > 1 and max(map(len, sets)) > 1 for sets in opened.values())


def find(alone: Alone, faults: list[Fault]) -> Verdict:
    loads: dict[tuple[int, str], list[list[str]]] = {
        (f.position, f.kind): [f.files] if f.files else [] for f in faults
    }
    always, cleared = _load_again(alone, loads)
    verdict, known = Verdict(), dict[str, set[str]]()
    for fault in faults:
        key: tuple[int, str] = (fault.position, fault.kind)
        if key in always and (own := _in_all(loads[key], cleared)):
            verdict.culprits[fault.position, fault.topic] = own
            known.setdefault(fault.kind, set()).update(own)
    others = [fault for fault in faults if (fault.position, fault.topic) not in verdict.culprits]
    counts = Counter(path for f in others for path in set(f.files) - cleared)
    for fault in others:
        culprits, key = known.setdefault(fault.kind, set()), (fault.position, fault.topic)
        suspects = [path for path in fault.files if path not in cleared]
        # A file that is no sample's own, as from a pool of backgrounds, shows by recurring.
        likeliest = max(reversed(suspects), key=counts.__getitem__, default="")
        if culprits.intersection(fault.files):
            verdict.bystanders.add(key)
        elif counts[likeliest] > 1:
            verdict.culprits[key] = [likeliest]
            culprits.add(likeliest)
        elif suspects and (fault.position, fault.kind) not in always:
            verdict.suspects[key] = suspects
    return verdict


def _load_again(
    alone: Alone, loads: dict[tuple[int, str], list[list[str]]]
) -> tuple[set[tuple[int, str]], set[str]]:
    """Adds the files of each load that fails. Returns those that always do, and the good files."""
    failing, cleared = set(sorted(loads)[:_MOST_TRIED]), set[str]()
    deadline = process.now() + _SECONDS
    for _ in range(_ROUNDS):
        again: set[tuple[int, str]] = set()
        for position, faults, read in alone(sorted({position for position, _ in failing})):
            cleared.update(() if faults else read)
            for key in {(position, fault.kind) for fault in faults} & failing:
                again.add(key)
                loads[key].append(read)
        failing = again
        if process.now() > deadline:
            break
    return failing, cleared


def _in_all(loads: list[list[str]], cleared: set[str]) -> list[str]:
    common = set.intersection(*({os.path.realpath(path) for path in read} for read in loads))
    return [p for p in loads[-1] if os.path.realpath(p) in common and p not in cleared]
