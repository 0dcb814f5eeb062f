"""Decide whether a loop gets another turn. It is pure: readings go in, and a decision comes out."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Literal, NamedTuple

# No loop is judged before this many turns, and none is called slow.
_FEWEST_TURNS = 3
# Gradients are accumulated over at most this many turns, or seconds.
LONGEST_ACCUMULATION, _ACCUMULATION_SECONDS = 256, 120.0
# A list this short names phases or optimizers, each of which must have its turn.
_FEW = 8
_SLOW_SECONDS = 10.0
# More turns show little where the values are made up.
_SLOW_SECONDS_IF_SHAPE_ONLY = 4.0
# Ranks often disagree about stopping early, so quick epochs go on in the hope of seeing it.
_EPOCHS_TO_STOP_EARLY = 25
# Resuming after the first epoch cannot show whether the job starts anew or repeats one epoch.
_EPOCHS_IF_SAVING = 3

Action = Literal["go", "cut", "jump"]
Reason = Literal[
    "after-jump",  # it has not yet come to the test that it jumped towards
    "too-few",  # it has had fewer turns than were asked for
    "accumulating",  # leaving now would leave the ranks' gradients unequal
    "growing",  # more turns will show whether memory or descriptors really grow
    "may-stop-early",
    "following-up",  # on a validation or a save, with the steps that come after it
    "late-branch",
    "enough",
    "slow",
]


class Jump(NamedTuple):
    """Move the counter `driver` on by `distance`, so that the test at `site` is reached."""

    site: str
    driver: str
    distance: int


class Decision(NamedTuple):
    action: Action
    reason: Reason
    jump: Jump | None = None

    def encode(self) -> str:
        """As the ranks pass it to each other."""
        return json.dumps(self)

    @classmethod
    def decode(cls, text: str) -> Decision:
        action, reason, jump = json.loads(text)
        return cls(action, reason, jump and Jump(*jump))


@dataclass(frozen=True)
class Readings:
    """Of one loop, after a turn. The counts are of what happened since it was entered."""

    turns: int
    seconds: float = 0.0
    is_over_epochs: bool = False
    backwards: int = 0
    steps: int = 0
    has_unapplied_gradients: bool = False
    # The number of turns that it must have had to get past the target of its last jump.
    turns_after_jump: int = 0
    is_growing: bool = False
    may_stop_early: bool = False
    next_jump: Jump | None = None
    fills_device: bool = False
    # After how many turns it was left as slow in an earlier validation.
    turns_when_slow: int | None = None
    owes_steps: bool = False
    has_saved: bool = False


@dataclass(frozen=True)
class LoopPolicy:
    steps: int
    epochs: int
    # A slow loop gets all its turns too.
    is_patient: bool = False
    is_shape_only: bool = False

    def is_left_alone(self, turns: int, turns_left: int | None, listed: int | None) -> bool:
        """Whether it goes on with no decision, and so with no need for the ranks to agree.

        `listed` is its length if it runs over a plain list, tuple, dict or string.
        """
        is_ending = turns_left is not None and turns_left <= 0
        is_few = listed is not None and listed <= _FEW
        return is_few or is_ending or turns < min(_FEWEST_TURNS, self.epochs, self.steps)

    def decide(self, loop: Readings) -> Decision:
        wanted = self.epochs if loop.is_over_epochs else self.steps
        slow = _SLOW_SECONDS_IF_SHAPE_ONLY if self.is_shape_only else _SLOW_SECONDS
        is_slow = loop.seconds > slow and loop.turns >= _FEWEST_TURNS and not self.is_patient
        # With more turns than before, a validation's summed loss would never be the best so far.
        is_slow |= loop.turns_when_slow is not None and loop.turns >= loop.turns_when_slow
        if loop.turns < loop.turns_after_jump:
            return Decision("go", "after-jump")
        if loop.turns < wanted and not is_slow:
            return Decision("go", "too-few")
        if not loop.is_over_epochs and _is_accumulating(loop, wanted):
            return Decision("go", "accumulating")
        if loop.fills_device or (loop.is_growing and not loop.is_over_epochs):
            return Decision("go", "growing")
        is_owing = loop.owes_steps and loop.steps > 0 and not (is_slow and loop.is_over_epochs)
        is_early = loop.has_saved and loop.turns < _EPOCHS_IF_SAVING
        is_quick = loop.seconds < slow / 2 and not self.is_patient
        if (is_owing and loop.turns < wanted + LONGEST_ACCUMULATION) or (is_early and is_quick):
            return Decision("go", "following-up")
        if loop.next_jump is not None:
            return Decision("jump", "late-branch", loop.next_jump)
        is_hopeful = loop.may_stop_early and not (is_slow or self.is_patient)
        if is_hopeful and loop.turns < _EPOCHS_TO_STOP_EARLY:
            return Decision("go", "may-stop-early")
        return Decision("cut", "slow" if loop.turns < wanted else "enough")


def _is_accumulating(loop: Readings, wanted: int) -> bool:
    has_patience = (
        loop.turns < wanted + LONGEST_ACCUMULATION and loop.seconds < _ACCUMULATION_SECONDS
    )
    return (
        bool(loop.backwards) and (loop.has_unapplied_gradients or loop.steps < 2) and has_patience
    )
