"""Paddle's DataLoader.

Paddle hands batches through a thread and a native queue, which turn every failure into "Blocking
queue is killed", or into a hang. Trials use its real workers and read their queue directly.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

from ....evidence.loaders import Trial
from ...introspect import values
from ...loaders import capture, watch
from ...loaders.adapters import POLL_SECONDS, Adapter, NothingYet, Running


def _iterator_without_thread(loader: Any) -> Any:
    import paddle
    from paddle.io.dataloader import dataloader_iter

    class WithoutThread(dataloader_iter._DataLoaderIterMultiProcess):  # type: ignore[misc]
        def _init_thread(self) -> None:
            paddle.base.core._erase_process_pids(id(self))  # or a worker's death raises anywhere

    return WithoutThread(loader)


class _WithWorkers(Running):
    def __init__(self, loader: Any, expected: int | None) -> None:
        self._iterator = _iterator_without_thread(loader)
        self.workers = list(self._iterator._workers)
        self._left, self._streaming = expected, len(self.workers)

    def next_batch(self) -> Any:
        import queue

        from paddle.io.dataloader import worker

        iterator = self._iterator
        if self._left == 0 or not self._streaming:
            raise StopIteration
        try:
            message = iterator._data_queue.get(timeout=POLL_SECONDS)
        except queue.Empty:
            if any(child.exitcode is not None for child in self.workers):
                raise RuntimeError("a worker exited unexpectedly") from None
            raise NothingYet from None
        has_ended = isinstance(message, worker._IterableDatasetStopIteration)
        if has_ended:
            iterator._worker_status[message.worker_id] = False
            self._streaming -= 1
        iterator._batches_outstanding -= 1
        iterator._try_put_indices()
        if has_ended:
            raise NothingYet
        _, tensors, structure = message
        if isinstance(tensors, worker._WorkerException):
            tensors.reraise()
        self._left = self._left and self._left - 1
        return _as_tensors(tensors, structure)

    def ask_workers_to_stop(self) -> None:
        self._iterator._workers_done_event.set()
        for indexes in self._iterator._indices_queues:
            indexes.put(None)

    def close(self) -> None:
        self._iterator._shutdown = True
        for channel in (*self._iterator._indices_queues, self._iterator._data_queue):
            channel.cancel_join_thread()
            channel.close()


class _InThisProcess(Running):
    def __init__(self, view: View, batches: list[Any] | None) -> None:
        from paddle.io.dataloader import worker

        super().__init__()
        self._indexes = iter(view._index_sampler if batches is None else batches)
        self._fetcher = worker._DatasetKind.create_fetcher(
            view.dataset_kind, view.dataset, view._auto_collation, view.collate_fn, view.drop_last
        )

    def next_batch(self) -> Any:
        from paddle.io.dataloader import flat

        return _as_tensors(*flat._flatten_batch(self._fetcher.fetch(next(self._indexes))))


def _as_tensors(fields: list[Any], structure: Any) -> Any:
    import numpy
    import paddle
    from paddle.io.dataloader import flat

    return flat._restore_batch([paddle.to_tensor(numpy.array(f)) for f in fields], structure)


class _Paddle(Adapter):
    name = "paddle"

    def view(self, loader: Any) -> Any:
        return loader if isinstance(loader, View) else View(loader)

    def loader_for(self, dataset: Any) -> Any:
        import paddle

        return paddle.io.DataLoader(dataset, batch_size=None)

    def shared_size(self, batch: Any) -> tuple[int, int]:
        """Paddle shares NumPy's arrays too."""
        leaves = (leaf for _, leaf in values.leaves(batch, limit=None) if values.is_array(leaf))
        sizes = {id(leaf): values.byte_size(leaf) for leaf in leaves}
        return sum(sizes.values()), len(sizes)

    def start(self, loader: Any, trial: Trial, batches: list[Any] | None, seed: int) -> Running:
        import multiprocessing

        import numpy

        if not trial.workers:
            return _InThisProcess(loader, batches)
        rebuilt = copy.copy(loader.real)
        rebuilt.num_workers, rebuilt._persistent_workers = trial.workers, False
        rebuilt.worker_init_fn = functools.partial(watch.start_worker, loader.worker_init_fn)
        if batches is not None and loader._auto_collation:
            rebuilt.batch_sampler = batches
        # Paddle has no argument for the start method, and takes its workers' seed from NumPy.
        multiprocessing.set_start_method(trial.method, force=True)
        numpy.random.seed(seed % 2**32)
        return _WithWorkers(rebuilt, None if batches is None else len(rebuilt))

    def become_worker(self, loader: Any, number: int, count: int, seed: int) -> None:
        import paddle
        from paddle.io.dataloader import worker

        paddle.seed(seed)
        if count:
            worker._worker_info = worker.WorkerInfo(
                id=number, num_workers=count, seed=seed, dataset=loader.dataset
            )

    def is_default_collate(self, function: Any) -> bool:
        from paddle.io.dataloader import collate

        return function is collate.default_collate_fn

    def next_seed(self, loader: Any) -> int:
        import numpy

        return int(copy.deepcopy(numpy.random.mtrand._rand).randint(2**32))

    def is_grad_enabled(self) -> bool:
        import paddle

        return bool(paddle.is_grad_enabled())


class View:
    """A Paddle loader under torch's names."""

    adapter = _Paddle()
    multiprocessing_context = None
    pin_memory = False

    def __init__(self, real: Any) -> None:
        from paddle.io.dataloader import collate

        self.real = real
        self._auto_collation = real.auto_collate_batch
        self.persistent_workers = real._persistent_workers
        default = collate.default_collate_fn if self._auto_collation else collate.default_convert_fn
        self.collate_fn = real.collate_fn or default
        self.drop_last = getattr(real.batch_sampler, "drop_last", real.drop_last)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("real"), name)

    def __len__(self) -> int:
        return len(self.real)

    @property
    def _index_sampler(self) -> Any:
        import paddle

        if self._auto_collation:
            return self.real.batch_sampler
        is_stream = isinstance(self.dataset, paddle.io.IterableDataset)
        return iter(int, 1) if is_stream else range(len(self.dataset))


PATCHES = [
    *capture.patches("paddle.io.reader", "DataLoader"),
    watch.patch("paddle.io.dataloader.worker", View.adapter),
]
