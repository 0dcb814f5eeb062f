"""The questions that the probe has for a framework, with the answers for none at all."""

from __future__ import annotations

from typing import Any

from ...evidence.loaders import Trial

POLL_SECONDS = 0.1


class NothingYet(Exception):
    """No batch has come within `POLL_SECONDS`."""


class Running:
    """A loader in a trial."""

    def __init__(self) -> None:
        self.workers: list[Any] = []

    def next_batch(self) -> Any:
        raise NotImplementedError

    def ask_workers_to_stop(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """After its workers are gone. The framework's own shutdown could wait for a dead lock."""
        raise NotImplementedError


class Adapter:
    name = ""

    def start(self, loader: Any, trial: Trial, batches: list[Any] | None, seed: int) -> Running:
        """Build the loader anew for this cell, over these batches of indexes."""
        raise NotImplementedError

    def become_worker(self, loader: Any, number: int, count: int, seed: int) -> None:
        """Make a scanning process look like the loader's worker; `count` is 0 if it has none."""

    def is_default_collate(self, function: Any) -> bool:
        return True

    def next_seed(self, loader: Any) -> int:
        """What the loader's next epoch would seed its workers from."""
        return 0

    def is_grad_enabled(self) -> bool:
        return True

    def shares_by_descriptor(self) -> bool:
        return False
