"""Loaders that touch a device, or try to pin what is on one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

from ddpdoctor.evidence.base import Frame, innermost_user_frame
from ddpdoctor.evidence.devices import REFUSED_AFTER_FORK, Accelerator, DeviceInWorker, DeviceKind
from ddpdoctor.evidence.loaders import TrialEnded
from ddpdoctor.evidence.measures import Holding, Inventory
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, Severity, check
from ddpdoctor.paths import place_text

from .common import failure_evidence, from_trials, message_text, stack_details

_LOADING = ("sample", "collate", "init")
_DOERS = {"sample": "the dataset", "init": "worker_init_fn"}


def _refusal(result: TrialEnded) -> DeviceKind:
    """The kind of device that refused this trial's worker, if one did."""
    found = REFUSED_AFTER_FORK.search(result.failure.message) if result.failure else None
    return cast(DeviceKind, next(filter(None, found.groups())).lower()) if found else ""


def _stored(evidence: Evidence, view: LoaderView, path: str = "") -> Holding | None:
    held = [h for stock in evidence.about(view, Inventory) for h in stock.holdings]
    return next((h for h in held if h.kind == "device" and path in ("", h.path)), None)


def _uses(evidence: Evidence, view: LoaderView) -> list[DeviceInWorker]:
    """The loader's uses of a device. One on arrival says nothing about other start methods."""
    own = {r.trial.id for r in view.cells if view.is_like_job(r.trial) and not r.failure}
    uses = [u for u in evidence.about(view, DeviceInWorker) if not u.on_arrival or u.trial in own]
    for result in view.cells:
        if (
            _refusal(result)
            and result.failure
            and not any(u.trial == result.trial.id for u in uses)
        ):
            # On a real device, using a stored tensor calls nothing that the probe has patched.
            # There is then no record of the use, so make one from the error.
            stored = _stored(evidence, view)
            where = (view.facts.key, result.trial.id, _refusal(result), False, result.stage)
            path = stored.path if stored else ""
            uses.append(DeviceInWorker(*where, result.failure.frames, True, path))
    return uses


def _most_telling(view: LoaderView, uses: list[DeviceInWorker]) -> DeviceInWorker:
    own = {result.trial.id for result in view.cells if view.is_like_job(result.trial)}
    return min(uses, key=lambda u: (u.stage not in _LOADING, u.trial not in own, not u.refused))


def _severity(evidence: Evidence, view: LoaderView, results: list[TrialEnded]) -> Severity:
    facts = view.facts
    if not facts.workers or facts.method != "fork" or facts.assumed:
        return "warning"
    if any(_refusal(result) for result in results if result.trial.method == "fork"):
        return "error"
    # No worker failed, as they were forked before the parent used the device. Unless they are
    # persistent, the next epoch's workers are forked after that, and fail.
    parent_uses_it = facts.pin_memory or any(a.initialised for a in evidence.of(Accelerator))
    was_swallowed = any(use.refused for use in evidence.about(view, DeviceInWorker) if use.trial)
    return "error" if parent_uses_it and not facts.persistent and not was_swallowed else "warning"


def _described(
    view: LoaderView, use: DeviceInWorker, stored: Holding | None
) -> tuple[str, Frame | None, list[tuple[str, str]]]:
    """The finding's title, place and first details."""
    name, place = use.kind.upper(), innermost_user_frame(use.frames)
    if stored is not None:
        title = f"{stored.path} is on {stored.device}, and the workers of {view.name} use it"
        used_at = place if use.stage in _LOADING else None
        details = [("used at", place_text(used_at))] if used_at and stored.place else []
        return title, stored.place or used_at, details
    if use.on_arrival:
        title = f"each worker of {view.name} uses {name} as it starts"
    elif use.stage in _LOADING:
        doer = _DOERS.get(use.stage, f"the collate function {view.facts.collate}")
        title = f"{doer} of {view.name} uses {name}"
    else:
        return f"a worker of {view.name} uses {name}", None, []
    return title, place, stack_details(use.frames)


def _fix(view: LoaderView, use: DeviceInWorker, stored: Holding | None) -> Fix:
    if use.on_arrival and stored is None:
        return Fix(
            "A spawned worker imports the script and unpickles its dataset. Move this out of "
            'its way: into a function, or under `if __name__ == "__main__":`.'
        )
    what = f"Keep {stored.path} on the CPU (call .cpu() as you store it)" if stored else ""
    return Fix(
        f"{what or 'Return CPU tensors'}, let the loader pin them, and move each batch in the "
        "training loop.",
        f"{view.variable} = DataLoader(..., pin_memory=True)\n"
        f"for batch in {view.variable}:\n"
        f'    batch = batch.to("{use.kind}", non_blocking=True)  # each tensor of it',
    )


def _effect(view: LoaderView, severity: Severity, use: DeviceInWorker) -> str:
    name = use.kind.upper()
    if severity == "error":
        return f"a forked worker cannot use {name} once its parent has, and fails"
    if not view.facts.workers:
        return "it works without workers, and fails in forked ones"
    cost = f"each worker takes a {name} context of its own, with hundreds of MB of device memory"
    if use.on_arrival:
        return cost
    return f"{cost}; and it fails in a worker that is forked after its parent has used the device"


@check("device-in-worker")
def device_in_worker(evidence: Evidence) -> Iterator[Finding]:
    """The dataset or collate function calls a device, or the dataset holds tensors on one. A forked
    worker cannot do that, and a spawned one takes a context of its own."""
    for view in evidence.loaders:
        uses = _uses(evidence, view)
        if not uses or view.facts.is_idle:  # a dataset with no loader may never get workers
            continue
        use, trials = _most_telling(view, uses), {u.trial for u in uses}
        results = [result for result in view.cells if result.trial.id in trials]
        at_start = use.stage not in _LOADING
        stored = _stored(evidence, view, use.held) if use.held or at_start else None
        severity = _severity(evidence, view, results)
        title, place, details = _described(view, use, stored)
        refused = next((r.failure for r in results if _refusal(r) and r.failure), None)
        details += [("error", message_text(refused))] if refused else []
        finding = from_trials(
            view,
            results,
            title,
            place,
            _fix(view, use, stored),
            [*details, ("effect", _effect(view, severity, use))],
            severity,
            evidence={"device": use.kind, "stage": use.stage, "path": stored and stored.path},
            simulated=use.simulated,
            cause=str(place or view.facts.key),
            weight=2,
        )
        finding.evidence["library_moves_batches"] = view.facts.is_read_by_trainer
        # Claim only the failures that the device caused. Other checks report the rest.
        finding.explains = [
            r.trial.id
            for r in results
            if _refusal(r) or (severity == "error" and r.stage in ("pin", "receive"))
        ]
        yield finding


@check("pinned-device-tensor")
def pinned_device_tensor(evidence: Evidence) -> Iterator[Finding]:
    """A loader with pin_memory=True is given tensors that are on a device already."""
    for view in evidence.loaders:
        failed = [
            result
            for result in evidence.open_failures(view)
            if result.failure and "only dense CPU tensors can be pinned" in result.failure.message
        ]
        if not failed or failed[0].failure is None:
            continue
        failure, stored = failed[0].failure, _stored(evidence, view)
        source = [("source", f"{stored.path} is on {stored.device}")] if stored else []
        yield from_trials(
            view,
            failed,
            f"{view.name} has pin_memory=True, but its batches are on a device already",
            failure.place if failed[0].stage != "pin" else None,
            Fix(
                "Only host memory can be pinned. Keep the data on the CPU and move each batch in "
                "the training loop; or, if it is to stay on the device, pass pin_memory=False."
            ),
            [("error", message_text(failure)), *source],
            evidence=failure_evidence(failure),
            simulated=failure.simulated,
            weight=3,
        )
