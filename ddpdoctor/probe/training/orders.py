"""Where a loader's order repeats, try whether `set_epoch` would have changed it."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from itertools import islice
from typing import Any

from ...evidence.rehearsal import Epoch
from ...evidence.training import EpochTried
from ..core import events, forked, frames
from ..core.process import process
from ..introspect import object_graph, values
from ..loaders import generators
from ..loaders.datasets import is_stream, samplers

_ITEMS, _LOOKED_AT = 16, 200
# By loader: the order of each pass that it trained on, and the loader itself.
_orders: dict[str, dict[int, int]] = defaultdict(dict)
_loaders: dict[str, Any] = {}


def taker_of_epochs(loader: Any) -> tuple[str, Any]:
    """The sampler or stream that has `set_epoch`, and the way to it from the loader."""
    if is_stream(loader.dataset):
        inside = islice(object_graph.walk({"dataset": loader.dataset}), _LOOKED_AT)
        found = (held for held in inside if hasattr(type(held.value), "set_epoch"))
        return next(((held.path, held.value) for held in found), ("", None))
    for depth, sampler in enumerate(samplers(loader)):
        if hasattr(sampler, "set_epoch"):
            is_own = sampler is getattr(loader, "sampler", None)
            return "sampler" if is_own else "batch_sampler" + ".sampler" * depth, sampler
    return "", None


def note(epoch: Epoch, loader: Any) -> None:
    if epoch.trained and epoch.epoch_sampler and not (process.rank or process.plan.side_run):
        _orders[epoch.loader][epoch.number] = epoch.order
        _loaders[epoch.loader] = loader


def _order_in(epoch: int, loader: Any, taker: Any) -> list[Any]:
    generators.reseed(0)
    taker.set_epoch(epoch)
    if is_stream(loader.dataset):
        return [values.digest(sample) for sample in islice(loader.dataset, _ITEMS)]
    drawn = values.plain_index(list(islice(loader._index_sampler, _ITEMS)))
    return [index for _, index in values.leaves(drawn)]


def _try_epochs(key: str, loader: Any) -> EpochTried | None:
    path, taker = taker_of_epochs(loader)
    first, again, other = (_order_in(epoch, loader, taker) for epoch in (0, 0, 1))
    is_users = frames.definition_of(type(taker).set_epoch) is not None
    is_off = not values.attributes(taker).get("shuffle", True)
    is_mixed = not is_stream(loader.dataset) and first not in (sorted(first), sorted(first)[::-1])
    seems_meant_to = is_users and is_mixed and not is_off
    return EpochTried(key, path, first != other, seems_meant_to) if first == again else None


def _try_repeating_ones(*reason: object) -> None:
    """Only once the job is done with them, and in a fork: reading a stream may change it."""
    for key, orders in _orders.items():
        is_repeated = len(orders) > 1 and len(set(orders.values())) == 1
        if is_repeated and (tried := forked.result_of(partial(_try_epochs, key, _loaders[key]))):
            process.emit(tried)
    _orders.clear()


def install() -> None:
    events.leaving_group.add(_try_repeating_ones)
    events.finishing.add(_try_repeating_ones)
