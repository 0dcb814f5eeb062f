"""Random generators that give the same numbers in several workers, epochs or ranks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ddpdoctor.evidence.loaders import BatchLoaded, TrialEnded
from ddpdoctor.evidence.measures import Draws, Inventory
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, Severity, check

from . import deliveries
from .common import from_trials, listed

# A generator that is used fewer times than this is ignored. It probably does set-up work that all
# workers must do alike, such as shuffling the shards.
_ENOUGH_DRAWS = 3
_RESEEDING = {
    "numpy": "{} = np.random.default_rng(seed)",
    "legacy": "{}.seed(seed % 2**32)",
    "python": "{}.seed(seed)",
    "torch": "{}.manual_seed(seed)",
}


@dataclass
class _Repeats:
    draws: Draws
    workers: list[TrialEnded]
    epochs: bool = False
    ranks: bool = False


def _sequences(evidence: Evidence, result: TrialEnded) -> list[dict[str, Draws]]:
    """For each worker, the draws of all its batches joined together, by the generator's path."""
    joined: dict[int, dict[str, Draws]] = {}
    for batch in evidence.during(result.trial, BatchLoaded):
        for draws in batch.draws:
            mine = joined.setdefault(batch.worker, {})
            whole = mine.setdefault(draws.path, replace(draws, indexes=[], states=[]))
            whole.indexes += draws.indexes
            whole.states += draws.states
    return [joined[worker] for worker in sorted(joined)]


def _is_repeated(first: Draws | None, second: Draws | None, is_stream: bool) -> bool:
    if not first or not second or min(len(first.states), len(second.states)) < _ENOUGH_DRAWS:
        return False
    if any(len(set(draws.states)) < len(draws.states) for draws in (first, second)):
        return False  # states recur, so each sample seeds the generator itself
    if not is_stream and first.start is not None and first.start == second.start:
        return True
    # A generator that is seeded from the index rightly has the same state after the same sample.
    # So count only the states that followed different samples.
    ours = dict(zip(first.states, first.indexes, strict=True))
    common = [
        state
        for state, index in zip(second.states, second.indexes, strict=True)
        if state in ours and (is_stream or ours[state] != index)
    ]
    return len(common) >= max(_ENOUGH_DRAWS, min(len(first.states), len(second.states)) // 4)


def _shared_by(
    first: list[dict[str, Draws]], second: list[dict[str, Draws]], stream: bool
) -> list[Draws]:
    ours, theirs = (workers[0] if workers else {} for workers in (first, second))
    return [draws for path, draws in ours.items() if _is_repeated(draws, theirs.get(path), stream)]


def _repeats(evidence: Evidence, view: LoaderView) -> list[_Repeats]:
    found: dict[str, _Repeats] = {}
    is_stream = view.facts.stream

    def entry(draws: Draws) -> _Repeats:
        return found.setdefault(draws.path, _Repeats(draws, []))

    for result in deliveries.working_cells(view):
        workers = _sequences(evidence, result)
        for draws in _shared_by(workers, workers[1:], is_stream):
            entry(draws).workers.append(result)
    own = [_sequences(evidence, result) for result in deliveries.own_cells(view)]
    for draws in _shared_by(own[0], own[1], is_stream) if len(own) > 1 else ():
        entry(draws).ranks = True
    knows_epoch = any(stock.tracks_epoch for stock in evidence.about(view, Inventory))
    for result in view.results if own and not knows_epoch else ():
        if result.trial.purpose == "next-epoch" and result.trial.rank == view.facts.rank:
            for draws in _shared_by(own[0], _sequences(evidence, result), is_stream):
                entry(draws).epochs = True
    return list(found.values())


def _makes_same_samples(evidence: Evidence, repeats: _Repeats) -> bool:
    shares = [deliveries.delivery(evidence, result).by_worker for result in repeats.workers[:1]]
    return any(deliveries.same_samples(*list(share.values())[:2]) for share in shares)


def explains_duplicates(evidence: Evidence, view: LoaderView) -> bool:
    """Whether an endless stream repeats itself because its generator does."""
    is_endless = not any(result.exhausted for result in view.cells)
    return is_endless and any(_makes_same_samples(evidence, r) for r in _repeats(evidence, view))


def _severity(evidence: Evidence, view: LoaderView, repeats: _Repeats) -> Severity:
    in_job = repeats.epochs or any(view.is_like_job(result.trial) for result in repeats.workers)
    if not evidence.trains_on(view):
        return "note"
    if view.facts.stream and not _makes_same_samples(evidence, repeats):
        return "warning" if in_job else "note"
    if in_job:
        return "error"
    if repeats.ranks and not repeats.workers:
        # Many jobs give all ranks one torch.manual_seed, to start with equal weights. If the
        # equal numbers follow from that seed, they are only a note.
        has_one_seed = len({facts.seed for facts in view.ranks.values()}) == 1
        follows_seed = repeats.draws.is_global or bool(view.facts.workers)
        return "note" if has_one_seed and follows_seed else "error"
    return "error" if repeats.ranks and not repeats.draws.is_global else "warning"


def _fix(repeats: _Repeats) -> Fix:
    draws = repeats.draws
    if not repeats.workers and not repeats.epochs:
        return Fix("Add the rank to the seed. DDP copies rank 0's weights to the others anyway.")
    if draws.is_global:
        return Fix(
            "Do not seed it with a constant: the DataLoader has seeded random, NumPy and torch "
            "for this worker and epoch already. For repeatable runs, seed torch in the main "
            "process; for other libraries, use torch.initial_seed() in worker_init_fn."
        )
    owner = draws.path.replace(
        "dataset", "get_worker_info().dataset", draws.path.startswith("dataset")
    )
    return Fix(
        "Each worker starts from a copy of it. Draw from the global generator, which the "
        "DataLoader seeds for each worker and epoch; or seed this one likewise.",
        "def seed_worker(_):  # pass as worker_init_fn\n"
        "    seed = torch.initial_seed()\n"
        f"    {_RESEEDING[draws.kind].format(owner)}",
    )


@check("duplicate-randomness")
def duplicate_randomness(evidence: Evidence) -> Iterator[Finding]:
    """A generator that the dataset or a transform owns, or a constant seed in worker_init_fn,
    gives the same numbers in several workers, epochs or ranks."""
    for view in evidence.loaders:
        for repeats in _repeats(evidence, view):
            draws, severity = repeats.draws, _severity(evidence, view, repeats)
            ways = {"worker": bool(repeats.workers), "epoch": repeats.epochs, "rank": repeats.ranks}
            across = [name for name, is_so in ways.items() if is_so]
            name = f"the global generator of {draws.path}" if draws.is_global else draws.path
            times = repeats.workers[0].trial.workers if repeats.workers else 1
            times *= evidence.world_size if repeats.ranks else 1
            damage = [f"is used {times} times in an epoch"] * (times > 1)
            damage += ["comes again in every epoch"] * repeats.epochs
            finding = from_trials(
                view,
                repeats.workers or deliveries.own_cells(view),
                f"{name} gives the same numbers in every {listed(across)}",
                draws.place
                or (draws.is_global and view.facts.init_place)
                or view.facts.dataset_place,
                _fix(repeats),
                [("effect", f"each random number {listed(damage)}")],
                severity,
                evidence={
                    "generator": draws.path,
                    "kind": draws.kind,
                    "across": [f"{way}s" for way in across],
                },
                cause=str(view.facts.init_place if draws.is_global else draws.place or draws.path),
            )
            finding.wrong_data, finding.explains = finding.explains * (severity != "note"), []
            yield finding
