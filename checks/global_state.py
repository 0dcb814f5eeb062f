"""Values that the script has set, and that its workers or spawned ranks do not see."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.loaders import BatchLoaded, Global, GlobalsRead, TrialEnded
from ddpdoctor.evidence.rehearsal import StaleState
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, check

from .common import from_trials, listed, message_text
from .start_methods import note_elsewhere


def _digests(evidence: Evidence, result: TrialEnded) -> list[int]:
    """Digests of worker 0's samples, for comparing cells.

    With several workers, only its first batch has the same samples and seed as in other cells.
    """
    batches = [batch for batch in evidence.during(result.trial, BatchLoaded) if batch.worker == 0]
    kept = batches if result.trial.workers == 1 else batches[:1]
    return [seen.digests[0] for batch in kept for seen in batch.samples]


def _differ(first: list[int], second: list[int]) -> bool:
    return any(a != b for a, b in zip(first, second, strict=False))


def _globals(evidence: Evidence, result: TrialEnded) -> dict[tuple[str, str], Global]:
    reads = [read for read in evidence.during(result.trial, GlobalsRead) if read.worker <= 0]
    return {(value.module, value.name): value for read in reads for value in read.values}


@check("lost-global-state")
def lost_global_state(evidence: Evidence) -> Iterator[Finding]:
    """Loading reads a module or class variable that was set at run time. A spawned worker or
    rank imports the module afresh, and gets the default."""
    for view in evidence.loaders:
        yield from _lost_by_workers(evidence, view)
        yield from _lost_by_ranks(evidence, view)


def _lost_by_workers(evidence: Evidence, view: LoaderView) -> Iterator[Finding]:
    cells = [
        r for r in view.cells if r.trial.rank == view.facts.rank and _globals_known(evidence, r)
    ]
    inheriting = [r for r in cells if r.trial.method in ("fork", None) and r.outcome == "ok"]
    fresh = [r for r in cells if r.trial.method in ("spawn", "forkserver")]
    if not inheriting or not fresh:
        return
    reference = min(inheriting, key=lambda r: r.trial.workers or 99)
    fresh.sort(key=lambda r: r.trial.workers)
    data = [_digests(evidence, result) for result in fresh]
    fails = all(r in evidence.open_failures(view) for r in fresh)
    is_comparable = bool(reference.trial.workers) and not (
        view.facts.stream and reference.trial.workers != fresh[0].trial.workers
    )
    if not fails and is_comparable and not _differ(_digests(evidence, reference), data[0]):
        return
    held, imported = _globals(evidence, reference), [_globals(evidence, r) for r in fresh]
    differing = [
        key
        for key, value in imported[0].items()
        if key in held and held[key].digest != value.digest
    ]
    lost = [
        key
        for key in differing
        # Leave out values that differ harmlessly: caches, generators, and those that are new in
        # every process, such as a start time.
        if not (held[key].written or imported[0][key].written or held[key].generator)
        and len({values[key].digest for values in imported if key in values}) == 1
    ]
    if lost:
        yield note_elsewhere(
            _lost_finding(view, fresh, [(held[k], imported[0][k]) for k in lost], fails)
        )


def _globals_known(evidence: Evidence, result: TrialEnded) -> bool:
    return bool(evidence.during(result.trial, GlobalsRead))


def _label(value: Global) -> str:
    return value.name if value.module == "__main__" else f"{value.module}.{value.name}"


def _pass_it_on(value: Global) -> Fix:
    if value.place is None:
        return Fix(
            "Set it where every process runs it: at the top level of the dataset's module, or "
            "in worker_init_fn."
        )
    name = value.name.rpartition(".")[2].lower()
    return Fix(
        "Hand the value to the object that uses it, so that it is pickled along.",
        f"def __init__(self, ..., {name}):\n"
        f"    self.{name} = {name}  # and read this, not {value.name}",
    )


def _lost_finding(
    view: LoaderView, fresh: list[TrialEnded], pairs: list[tuple[Global, Global]], fails: bool
) -> Finding:
    first, names = pairs[0][0], listed(_label(here) for here, _ in pairs[:3])
    failure = fresh[0].failure
    details = [
        ("value", f"{_label(here)} is {here.text} here, but {there.text} in the worker")
        for here, there in pairs[:4]
    ]
    details.append(
        (
            "effect",
            message_text(failure) if fails and failure else "the samples differ, with no error",
        )
    )
    finding = from_trials(
        view,
        fresh,
        f"spawned workers do not see the value that the script gave to {names}",
        first.place or (failure.place if failure else None) or view.facts.dataset_place,
        _pass_it_on(first),
        details,
        evidence={
            "globals": [{"name": _label(a), "here": a.text, "in_worker": b.text} for a, b in pairs]
        },
        cause=_label(first),
    )
    finding.wrong_data = finding.explains
    if not fails:
        finding.explains = []
    return finding


def _lost_by_ranks(evidence: Evidence, view: LoaderView) -> Iterator[Finding]:
    readings = [_globals(evidence, result) for result in view.cells]
    lost = {key: value for values in readings for key, value in values.items() if value.in_launcher}
    for key, value in lost.items():
        is_stable = len({values[key].digest for values in readings if key in values}) == 1
        if is_stable and not value.written and not value.generator:
            failed = [
                r
                for r in evidence.open_failures(view)
                if r.failure and r.failure.place == value.place
            ]
            yield Finding(
                "error",
                f"spawned ranks do not see the value that the script gave to {_label(value)}",
                value.place,
                Fix(
                    "Pass the value to each rank in mp.spawn's args, and from there to the dataset."
                ),
                [
                    (
                        "value",
                        f"{value.in_launcher} in the launcher, but {value.text} in the rank",
                    )
                ],
                {
                    "globals": [
                        {"name": _label(value), "here": value.in_launcher, "in_rank": value.text}
                    ]
                },
                loader=view.name,
                cause=_label(value),
                explains=[result.trial.id for result in failed],
            )


@check("stale-worker-state")
def stale_worker_state(evidence: Evidence) -> Iterator[Finding]:
    """The script changes the dataset between epochs, and persistent workers keep their old copy."""
    for view in evidence.loaders:
        for change in evidence.about(view, StaleState)[:1]:
            yield Finding(
                "error",
                f"the persistent workers of {view.name} do not see the change to {change.path}",
                change.place or view.facts.place,
                Fix(
                    "They got their copies in the first epoch. Pass persistent_workers=False, or "
                    "keep the value in shared memory and change it in place.",
                    f"{change.path} = torch.tensor(0).share_memory_()\n{change.path}.fill_(value)",
                ),
                [("value", f"{change.new} in the script, but still {change.old} in the workers")],
                {"path": change.path, "in_script": change.new, "in_workers": change.old},
                loader=view.name,
            )
