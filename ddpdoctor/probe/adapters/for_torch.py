"""torch's DataLoader."""

from __future__ import annotations

import contextlib
import functools
import warnings
from typing import Any

import torch

from ...evidence.loaders import Trial
from ..loaders import watch
from .base import POLL_SECONDS, Adapter, NothingYet, Running


class _Running(Running):
    def __init__(self, loader: Any) -> None:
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
    name = "torch"

    def start(self, loader: Any, trial: Trial, batches: list[Any] | None, seed: int) -> Running:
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

    def become_worker(self, loader: Any, number: int, count: int, seed: int) -> None:
        torch.set_num_threads(1)
        torch.default_generator.manual_seed(seed)
        parts = torch.utils.data._utils
        # In a worker the default puts each batch in shared memory, which a scan has no use for.
        parts.collate.default_collate_fn_map[torch.Tensor] = lambda rows, **_: torch.stack(rows)
        if count:
            parts.worker._worker_info = parts.worker.WorkerInfo(
                id=number, num_workers=count, seed=seed, dataset=loader.dataset
            )

    def is_default_collate(self, function: Any) -> bool:
        return function is torch.utils.data.default_collate

    def next_seed(self, loader: Any) -> int:
        generator = torch._C.Generator()
        generator.set_state((loader.generator or torch.default_generator).get_state())
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))

    def is_grad_enabled(self) -> bool:
        return bool(torch.is_grad_enabled())

    def shares_by_descriptor(self) -> bool:
        return bool(torch.multiprocessing.get_sharing_strategy() == "file_descriptor")


ADAPTER = _Torch()
