"""How far the script has come in this process, and how we have changed its course."""

from __future__ import annotations

import os


class Progress:
    def __init__(self) -> None:
        # The job's loops have been fed stored batches.
        self.replayed = False
        # Some loop got fewer turns or batches than it would in the real job.
        self.cut_short = False
        # How often a loop that trains was cut, or its counter moved on; and whether one was moved.
        self.training_skips, self.has_jumped = 0, False
        self.has_stepped = False
        # A kernel has been skipped.
        self.has_made_up_values = False
        # The key of the loader that gave the latest batch, and of those whose pass has ended.
        self.last_loader = ""
        self.spent_loaders: set[str] = set()
        self._finished_in = 0
        # It has been examined, and goes on only so that a scan can try batches on its model.
        self.is_past_finish = False

    def note_batch(self, loader: str, is_replayed: bool = False) -> None:
        self.last_loader = loader
        self.replayed |= is_replayed

    def note_cut(self) -> None:
        self.cut_short = True

    def note_skipped_training(self, is_jump: bool = False) -> None:
        self.training_skips += 1
        self.has_jumped |= is_jump

    def note_step(self) -> None:
        self.has_stepped = True

    def note_made_up_values(self) -> None:
        self.has_made_up_values = True

    def note_finish(self) -> None:
        self._finished_in = os.getpid()

    def note_going_on(self) -> None:
        self.is_past_finish = True

    def has_finished(self) -> bool:
        return self._finished_in == os.getpid()


progress = Progress()
