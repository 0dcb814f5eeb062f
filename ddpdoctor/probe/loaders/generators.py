"""Find the random generators that loading can draw from, and follow their states."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...evidence.measures import Draws, GeneratorKind
from ..core import frames
from ..core.registry import Registry
from ..introspect import source, values
from ..introspect.object_graph import Held

_STEPS = 96
# How far a Mersenne Twister is run forward to see whether one state leads to another.
_BLOCKS, _BLOCK_BITS = 4000, 624 * 32


class GeneratorType:
    kind: GeneratorKind
    # What users call the global one, if there is one.
    global_name = ""

    def matches(self, value: Any) -> bool:
        raise NotImplementedError

    def global_one(self) -> Any:
        """None where there is none, or its library has not been imported."""

    def position(self, generator: Any) -> tuple[int, Any]:
        """A digest of the state, and a value that tells drawing from re-seeding.

        That value is one that drawing leaves alone. A Mersenne Twister has none, and gives its
        whole state instead.
        """
        raise NotImplementedError

    def reseed(self, generator: Any, seed: int) -> None:
        generator.seed(seed)

    def restorer(self, generator: Any) -> Callable[[], object]:
        """A function that puts the present state back."""
        return functools.partial(generator.set_state, generator.get_state())


class _Python(GeneratorType):
    kind, global_name = "python", "random"

    def matches(self, value: Any) -> bool:
        cls = type(value)
        return issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom)

    def global_one(self) -> Any:
        return random._inst

    def position(self, generator: Any) -> tuple[int, Any]:
        words = generator.getstate()[1]
        return hash(words), words

    def restorer(self, generator: Any) -> Callable[[], object]:
        return functools.partial(generator.setstate, generator.getstate())


TYPES: Registry[GeneratorType] = Registry(_Python())


class Found(NamedTuple):
    held: Held
    type: GeneratorType

    def position(self) -> tuple[int, Any]:
        return self.type.position(self.held.value)


def type_of(value: Any) -> GeneratorType | None:
    return next((known for known in TYPES if known.matches(value)), None)


def global_ones() -> list[Found]:
    found = (Found(Held(known.global_name, known.global_one()), known) for known in TYPES)
    return [each for each in found if each.held.value is not None]


def owned(roots: dict[str, Any]) -> list[Found]:
    """Those that loading can reach, apart from the global ones."""
    known = {id(each.held.value) for each in global_ones()}
    found = {
        id(held.value): Found(held, its_type)
        for held in reversed(list(source.reachable(roots)))
        if (its_type := type_of(held.value))
    }
    return [each for identity, each in found.items() if identity not in known]


@contextlib.contextmanager
def states_kept(holders: Sequence[Any]) -> Iterator[None]:
    """Of the global ones, and of those that are attributes of `holders`.

    Ranks run different trials and a resumed job runs none, but they must draw alike afterwards.
    """
    held = [value for holder in holders for value in values.attributes(holder).values()]
    held += [each.held.value for each in global_ones()]
    restorers = [its_type.restorer(value) for value in held if (its_type := type_of(value))]
    try:
        yield
    finally:
        for restore in restorers:
            restore()


def reseed(seed: int, others: Sequence[Found] = ()) -> None:
    """The global ones, and these."""
    for each in (*global_ones(), *others):
        each.type.reseed(each.held.value, seed)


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
    def __init__(self, generator: Found, is_global: bool) -> None:
        self.generator, self.held, self.is_global = generator, generator.held, is_global
        self.start, self.origin = generator.position()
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
            for each in found:
                if id(each.held.value) not in self._followed:
                    self._followed[id(each.held.value)] = _Followed(each, is_global)

    def stop(self) -> None:
        self._steps = _STEPS

    def step(self, index: Any) -> None:
        self._steps += 1
        if self._steps > _STEPS:
            return
        for entry in self._followed.values():
            digest, origin = entry.generator.position()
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
                drawn.append(
                    Draws(
                        entry.held.path,
                        entry.generator.type.kind,
                        entry.is_global,
                        entry.start if entry.continues else None,
                        [index for index, _ in entry.steps],
                        [digest for _, digest in entry.steps],
                        None if entry.is_global else source.place_of(entry.held),
                    )
                )
                entry.steps = []
        return drawn
