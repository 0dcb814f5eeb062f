"""Find the random generators that loading can draw from, and follow their states."""

from __future__ import annotations

import contextlib
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from ...evidence.measures import Draws
from .. import frames, holdings, source, values
from ..holdings import Held

_STEPS = 96
# How far a Mersenne Twister is run forward to see whether one state leads to another.
_BLOCKS, _BLOCK_BITS = 4000, 624 * 32


def _kind(value: Any) -> str:
    cls = type(value)
    if issubclass(cls, random.Random):
        return "" if issubclass(cls, random.SystemRandom) else "python"
    numpy = sys.modules.get("numpy.random")
    if numpy and issubclass(cls, (numpy.RandomState, numpy.Generator)):
        return "legacy" if issubclass(cls, numpy.RandomState) else "numpy"
    return "torch" if values.type_name(value) == "torch._C.Generator" else ""


def global_ones() -> Iterator[Held]:
    yield Held("random", random._inst)
    if "torch" in sys.modules:
        yield Held("torch", sys.modules["torch"].default_generator)
    if "numpy.random" in sys.modules:
        yield Held("numpy.random", sys.modules["numpy.random"].mtrand._rand)


def owned(roots: dict[str, Any]) -> list[Held]:
    known = {id(held.value) for held in global_ones()}
    found = {id(h.value): h for h in reversed(list(holdings.reachable(roots))) if _kind(h.value)}
    return [held for identity, held in found.items() if identity not in known]


@contextlib.contextmanager
def global_states_kept() -> Iterator[None]:
    """Ranks run different trials, and may count on drawing the same numbers afterwards."""
    restoring = []
    for generator in (held.value for held in global_ones()):
        getter, setter = (
            ("getstate", "setstate") if _kind(generator) == "python" else ("get_state", "set_state")
        )
        restoring.append((getattr(generator, setter), getattr(generator, getter)()))
    try:
        yield
    finally:
        for restore, saved in restoring:
            restore(saved)


def reseed(generators: list[Held], seed: int) -> None:
    for generator in (held.value for held in (*global_ones(), *generators)):
        if _kind(generator) == "numpy":
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            (generator.manual_seed if _kind(generator) == "torch" else generator.seed)(seed)


def _state(generator: Any) -> tuple[int, Any]:
    """A digest of the state; and what only re-seeding changes, or else the Twister's words."""
    kind = _kind(generator)
    if kind == "torch":
        with values.plain_torch():
            return values.digest(generator.get_state()), generator.initial_seed()
    if kind == "python":
        words = generator.getstate()[1]
        return hash(words), words
    state = generator.get_state(legacy=False) if kind == "legacy" else generator.bit_generator.state
    inner = state["state"]
    if state["bit_generator"] == "MT19937":
        return zlib.crc32(inner["key"], inner["pos"]), (*inner["key"].tolist(), inner["pos"])
    return values.digest(state), inner.get("inc", object())


def _leads_to(earlier: Any, later: Any) -> bool:
    if not isinstance(earlier, tuple):
        return bool(earlier == later)
    twister = random.Random()
    twister.setstate((3, earlier, None))
    for _ in range(_BLOCKS):
        if twister.getstate()[1][:4] == later[:4]:
            return True
        twister.getrandbits(_BLOCK_BITS)
    return False


class _Followed:
    def __init__(self, held: Held, is_global: bool) -> None:
        self.held, self.is_global = held, is_global
        self.start, self.origin = _state(held.value)
        self.last = self.start
        self.continues: bool | None = None
        self.steps: list[tuple[Any, int]] = []


class Follower:
    """Notes the state that each generator is in after each sample that drew from it."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self._roots, self._steps = roots, 0
        self._followed: dict[int, _Followed] = {}
        self._look()

    def _look(self) -> None:
        # What another thread draws meanwhile would pass for the dataset's.
        shared = () if frames.is_user_code_in_another_thread() else global_ones()
        for is_global, found in ((True, shared), (False, owned(self._roots))):
            for held in found:
                if id(held.value) not in self._followed:
                    self._followed[id(held.value)] = _Followed(held, is_global)

    def step(self, index: Any) -> None:
        self._steps += 1
        if self._steps > _STEPS:
            return
        for entry in self._followed.values():
            digest, origin = _state(entry.held.value)
            if digest != entry.last:
                if entry.continues is None:
                    entry.continues = _leads_to(entry.origin, origin)
                entry.last = digest
                entry.steps.append((index, digest))
        if self._steps == 1:
            self._look()  # some are made on first use

    def drain(self) -> list[Draws]:
        drawn = []
        for entry in self._followed.values():
            if entry.steps:
                store = None if entry.is_global else source.stored_at(entry.held)
                drawn.append(
                    Draws(
                        entry.held.path,
                        _kind(entry.held.value),
                        entry.is_global,
                        entry.start if entry.continues else None,
                        [index for index, _ in entry.steps],
                        [digest for _, digest in entry.steps],
                        store.place if store else None,
                    )
                )
                entry.steps = []
        return drawn
