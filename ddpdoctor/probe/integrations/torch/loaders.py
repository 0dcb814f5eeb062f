"""torch's DataLoader."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from ....evidence.job import NotExamined
from ....evidence.loaders import Trial
from ...core.patching import Call, wrap
from ...core.process import process
from ...devices.context import context
from ...introspect import values
from ...loaders import capture, watch
from ...loaders.adapters import POLL_SECONDS, Adapter, NothingYet, Running
from ...shortening import feed
from . import tensors
from .stand_in import marks

_MODULE = "torch.utils.data.dataloader"
# A quarter of this is still more than a walk of the sampler takes.
_HUGE = 1_000_000


def loader_class() -> Any:
    """For a target that names a dataset, which need not have imported torch."""
    from torch.utils.data import DataLoader

    return DataLoader


class _Running(Running):
    def __init__(self, loader: Any) -> None:
        import torch

        with warnings.catch_warnings() if loader.num_workers else contextlib.nullcontext():
            if loader.num_workers:
                warnings.filterwarnings("ignore", module="torch.utils.data")
            self._iterator = iter(loader)
        self.workers = list(getattr(self._iterator, "_workers", []))
        if self.workers:
            # Or torch raises in the main thread when one dies, wherever that thread is.
            torch._C._remove_worker_pids(id(self._iterator))
            self._iterator._worker_pids_set = False

    def next_batch(self) -> Any:
        try:
            return next(self._iterator)
        except RuntimeError as error:
            if str(error).startswith("DataLoader timed out") and self.workers:
                raise NothingYet from None
            raise

    def ask_workers_to_stop(self) -> None:
        self._iterator._workers_done_event.set()
        for queue in self._iterator._index_queues:
            queue.put(None)

    def close(self) -> None:
        self._iterator._shutdown = True
        for queue in (*self._iterator._index_queues, self._iterator._worker_result_queue):
            queue.cancel_join_thread()
            queue.close()


class _Torch(Adapter):
    name, can_be_followed = "torch", True
    workers_imports = ("numpy.random",)

    def loader_for(self, dataset: Any) -> Any:
        import torch

        return torch.utils.data.DataLoader(dataset, batch_size=None)

    def start(self, loader: Any, trial: Trial, batches: list[Any] | None, seed: int) -> Running:
        import torch

        if loader.pin_memory and context.kind == "cuda":
            # A trial pins its batches itself. The job's loader would ask this before it forks its
            # workers, which opens the driver and so rules the device out for them.
            torch.cuda.is_available()
        options = {
            "collate_fn": loader.collate_fn,
            "num_workers": trial.workers,
            "generator": torch.Generator().manual_seed(seed),
        }
        if batches is None:
            options.update(batch_size=loader.batch_size, drop_last=loader.drop_last)
        elif loader._auto_collation:
            options.update(batch_sampler=batches)
        else:
            options.update(sampler=batches, batch_size=None)
        if trial.workers:
            options.update(
                multiprocessing_context=trial.method,
                prefetch_factor=loader.prefetch_factor or 2,
                worker_init_fn=functools.partial(watch.start_worker, loader.worker_init_fn),
                timeout=POLL_SECONDS,  # not a limit: it hands control back to us
            )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            rebuilt = torch.utils.data.DataLoader(loader.dataset, **options)
        return _Running(rebuilt)

    @contextlib.contextmanager
    def with_workers(self, loader: Any, count: int) -> Iterator[None]:
        own = vars(loader).get("num_workers", 0)
        vars(loader).update({"num_workers": count} if own > count else {})
        try:
            yield
        finally:
            vars(loader).update({"num_workers": own} if own > count else {})

    def first_draws(self, loader: Any) -> Any:
        """The stock shuffle takes 48 bytes for each sample before it yields one."""
        data, outer = sys.modules["torch"].utils.data, loader._index_sampler
        if type(outer) is not data.BatchSampler or type(outer.sampler) is not data.RandomSampler:
            return outer
        count = len(outer.sampler.data_source)
        if outer.sampler.replacement or min(count, len(outer.sampler)) < _HUGE:
            return outer
        drawn = random.Random(self.next_seed(loader)).sample(range(count), _HUGE // 4)
        return data.BatchSampler(drawn, outer.batch_size, outer.drop_last)

    def become_worker(self, loader: Any, number: int, count: int, seed: int) -> None:
        import torch

        torch.set_num_threads(1)
        parts = torch.utils.data._utils
        # In a worker the default puts each batch in shared memory, which a scan has no use for.
        parts.collate.default_collate_fn_map[torch.Tensor] = lambda rows, **_: torch.stack(rows)
        if count:
            parts.worker._worker_info = parts.worker.WorkerInfo(
                id=number, num_workers=count, seed=seed, dataset=loader.dataset
            )

    def is_default_collate(self, function: Any) -> bool:
        import torch

        return function is torch.utils.data.default_collate

    def next_seed(self, loader: Any) -> int:
        import torch

        generator = torch._C.Generator()
        generator.set_state((loader.generator or torch.default_generator).get_state())
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))

    def is_grad_enabled(self) -> bool:
        import torch

        return bool(torch.is_grad_enabled())

    def pin(self, batch: Any) -> None:
        import torch

        torch.utils.data._utils.pin_memory.pin_memory(batch)

    def shared_size(self, batch: Any) -> tuple[int, int]:
        sizes = {}
        with values.unobserved():
            for _, leaf in values.leaves(batch, limit=None):
                with contextlib.suppress(Exception):
                    if tensors.is_tensor(leaf) and leaf.numel() and marks.device_of(leaf) is None:
                        storage = leaf.untyped_storage()
                        sizes[storage.data_ptr()] = storage.nbytes()
        return sum(sizes.values()), len(sizes)

    def descriptor_holders(self, batch: Any) -> list[Any]:
        if self.shares_by_descriptor():
            with values.unobserved(), contextlib.suppress(RuntimeError, TypeError):
                found = [leaf for _, leaf in values.leaves(batch) if tensors.is_tensor(leaf)]
                return [tensor.untyped_storage() for tensor in found if tensor.is_shared()]
        return []

    def shares_by_descriptor(self) -> bool:
        import torch

        return bool(torch.multiprocessing.get_sharing_strategy() == "file_descriptor")


def _on_iterator(real: Call, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    """fastai, for one, hands torch's iterators a loader of its own make."""
    kind = type(loader)
    if not isinstance(loader, sys.modules[_MODULE].DataLoader) and capture.is_job():
        what = f"the loaders of {kind.__module__.partition('.')[0]} ({kind.__name__})"
        process.emit(NotExamined(what, "they are not torch's DataLoader"))
    real(iterator, loader, *args, **kwargs)


def _next_index(real: Call, iterator: Any) -> Any:
    return feed.note_indexes(real(iterator), iterator._auto_collation)


class _UntilLeft:
    """In a worker: gives up its batch once the job has left its loop, and waits for it to end."""

    def __init__(self, dataset: Any, is_left: Any) -> None:
        self._dataset, self._is_left = dataset, is_left

    def __getitem__(self, index: Any) -> Any:
        if self._is_left.is_set():
            raise RuntimeError("the loader has been shut down")
        return self._dataset[index]


def _fetcher(real: Call, fetcher: Any, dataset: Any, /, *args: Any) -> None:
    running = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    loop = next((frame for frame in running if frame.f_code.co_name == "_worker_loop"), None)
    is_left = loop and loop.f_locals.get("done_event")
    is_workers_own = loop and dataset is getattr(
        sys.modules["torch"].utils.data.get_worker_info(), "dataset", None
    )
    is_plain = is_left and is_workers_own and not hasattr(dataset, "__getitems__")
    real(fetcher, _UntilLeft(dataset, is_left) if is_plain else dataset, *args)


ADAPTER = _Torch()
PATCHES = [
    *capture.patches(_MODULE, "DataLoader"),
    watch.patch(_MODULE, ADAPTER),
    wrap(_MODULE, "_BaseDataLoaderIter.__init__", _on_iterator),
]
SHORTENING_PATCHES = [
    wrap(_MODULE, "_BaseDataLoaderIter._next_index", _next_index),
    wrap("torch.utils.data._utils.fetch", "_MapDatasetFetcher.__init__", _fetcher),
]
