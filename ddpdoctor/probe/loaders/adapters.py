"""What differs between frameworks' loaders.

The rest of the probe sees every loader through one set of attributes: `dataset`, `batch_size`,
`num_workers`, `collate_fn`, `_index_sampler` and so on. `Adapter.view` supplies any that it lacks.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ...evidence.loaders import Trial
from ..core.registry import Registry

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
    """The answers here are those for data that has no framework, such as a folder of images."""

    # The framework's package.
    name = ""
    # Whether its batches can be followed into the model.
    can_be_followed = False
    # What each of its workers imports as it starts, whatever the script does.
    workers_imports: tuple[str, ...] = ()

    def view(self, loader: Any) -> Any:
        return loader

    def loader_for(self, dataset: Any) -> Any:
        """One that makes no batches."""
        raise NotImplementedError

    def start(self, loader: Any, trial: Trial, batches: list[Any] | None, seed: int) -> Running:
        """Build the loader anew for this cell, over these batches of indexes."""
        raise NotImplementedError

    def with_workers(self, loader: Any, count: int) -> AbstractContextManager[None]:
        """Meanwhile the job's own loader starts that many, if its framework allows."""
        return nullcontext()

    def first_draws(self, loader: Any) -> Any:
        """Its sampler's batches of indexes, for a caller that wants only the first."""
        return loader._index_sampler

    def become_worker(self, loader: Any, number: int, count: int, seed: int) -> None:
        """Make a scanning process look like the loader's worker; `count` is 0 if it has none."""

    def is_default_collate(self, function: Any) -> bool:
        return True

    def next_seed(self, loader: Any) -> int:
        """What the loader's next epoch would seed its workers from."""
        return 0

    def is_grad_enabled(self) -> bool:
        return True

    def pin(self, batch: Any) -> None:
        """Do to a batch what `pin_memory=True` would."""

    def shared_size(self, batch: Any) -> tuple[int, int]:
        """The bytes and the number of blocks that a worker's batch takes in shared memory."""
        return 0, 0

    def descriptor_holders(self, batch: Any) -> list[Any]:
        """The objects in a worker's batch that each keep a descriptor open while they live."""
        return []

    def shares_by_descriptor(self) -> bool:
        return False


ADAPTERS: Registry[Adapter] = Registry()


def _adapter_of_class(cls: type) -> Adapter | None:
    return next((a for a in ADAPTERS if cls.__module__.startswith(f"{a.name}.")), None)


def of(value: Any) -> Adapter:
    """For a loader, a view of one, or a dataset."""
    named = getattr(type(value), "adapter", None)
    if isinstance(named, Adapter):
        return named
    # Some wrappers are no subclass of a loader, and say that they are through `__class__`.
    classes = (*type(value).__mro__, *value.__class__.__mro__)
    return next(filter(None, map(_adapter_of_class, classes)), Adapter())


def view_of(loader: Any) -> Any:
    return of(loader).view(loader)


def is_a(value: Any, name: str) -> bool:
    """Whether it is a framework's Subset, IterableDataset or the like."""
    return any(cls.__name__ == name and _adapter_of_class(cls) for cls in type(value).__mro__)
