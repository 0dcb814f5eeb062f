"""What each command sets out to examine, and the gaps where a run fell short of that.

A goal is met by a record that shows it, never by the lack of one that speaks against it. A
blocking gap withholds the verdict `pass`; any other is only listed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from ..evidence.devices import DeviceInChild, DeviceInThread, HandOff
from ..evidence.job import Finished, NotExamined, Patched, ScriptStarted
from ..evidence.loaders import LoaderBuilt, LoaderTaken, Trial
from ..evidence.rehearsal import Collective, LoopEnded, Stepped
from ..evidence.scan import UNDECODED, BadSample, IdleDataset, ScanEnded, distinct, topic_of
from ..evidence.splits import Fingerprinted
from ..evidence.units import counted
from ..evidence.view import Evidence, LoaderView
from ..paths import place_text, shown
from . import branches, extremes, forecast, real_size, rehearsal, resuming, shape_only, waiting
from .coverage import cell_name, patch_trouble, scan_extent

Goal = Callable[[Evidence], Iterable[NotExamined]]

_STOPS = {
    "slow-forward": "its forward pass is slow here, and was not waited for",
    "endless": "it went on looping without training",
    "no-batches": "its loader delivered no batch to go on with",
    "built": "--stop-at built",
    "asked": "another process of the job had ended",
}
# What shows that a script without loaders was examined all the same.
_EXAMINED = (HandOff, DeviceInChild, DeviceInThread)
_REHEARSED = (Stepped, LoopEnded, Collective)
_BY_DESIGN = ("warning: ", "nonfinite: Inf", topic_of("error", UNDECODED))
_REASONS_TOLD = 3
_CUT_OFF = {"interrupted": "it was interrupted", "diverged": "its ranks fell out of step"}


def gaps(evidence: Evidence) -> list[NotExamined]:
    found = [gap for goal in GOALS[evidence.command] for gap in goal(evidence)]
    if _the_script in GOALS[evidence.command] and not any(gap.blocking for gap in found):
        found += _something(evidence)
    return list({(gap.what, gap.why): gap for gap in found}.values())


def _all_that_was_met(evidence: Evidence) -> Iterator[NotExamined]:
    """The probe and the runner name what they had to leave out as they come to it."""
    yield from evidence.of(NotExamined)
    for batch in evidence.of(Patched):
        for result in batch.results:
            if result.outcome != "applied" and result.needed_for:
                yield NotExamined(result.needed_for, patch_trouble(batch, result), blocking=True)


def _something(evidence: Evidence) -> Iterator[NotExamined]:
    if evidence.loaders:
        return
    if not evidence.of(ScriptStarted):
        yield NotExamined("everything", "the command never started a Python script", blocking=True)
    elif evidence.command == "rehearse" and not any(map(evidence.of, (*_EXAMINED, *_REHEARSED))):
        why = "the script neither trained, nor built a loader, nor made a collective"
        yield NotExamined("everything", why, blocking=True)
    elif evidence.command != "rehearse" and not any(map(evidence.of, _EXAMINED)):
        why = "the script built no DataLoader"
        why += " before its first training steps" if evidence.reached_training else ""
        yield NotExamined(
            "data loading", f"{why}; to name a dataset, use file.py:name", blocking=True
        )


def _the_script(evidence: Evidence) -> Iterator[NotExamined]:
    """It ran as far as the command lets it."""
    if evidence.end.how in _CUT_OFF:
        what = "the rest of the " + ("run" if evidence.end.how == "interrupted" else "script")
        yield NotExamined(what, _CUT_OFF[evidence.end.how], blocking=True)
    for crash in evidence.crashes:
        what = (
            f"the script from {place_text(crash.failure.place)} on"
            if crash.failure.place
            else "the rest of the script"
        )
        if crash.kind == "stdin":
            why = "it waits for input on stdin, which a batch job does not have"
            yield NotExamined(what, why, blocking=True)
        elif crash.failure.attribution:
            yield NotExamined(what, crash.failure.attribution.text, blocking=crash.main)
        elif crash.main:
            yield NotExamined(what, "it crashed there", blocking=True)
    finishes = evidence.of(Finished)
    is_told = evidence.end.how in _CUT_OFF or any(gap.blocking for gap in evidence.of(NotExamined))
    has_crashed = any(crash.main for crash in evidence.crashes)
    if evidence.loaders and not (finishes or is_told or has_crashed):
        why = "its process was lost before it got to its end"
        yield NotExamined("the rest of the script", why, blocking=True)
    for finish in finishes if not evidence.reached_training and not has_crashed else ():
        if finish.reason in _STOPS and finish.place:
            what = f"loaders built after {place_text(finish.place)}"
            why = f"the script was stopped there: {_STOPS[finish.reason]}"
            yield NotExamined(what, why, blocking=finish.reason == "no-batches")
            break


def _every_loader(evidence: Evidence) -> Iterator[NotExamined]:
    """Each that was built delivered batches as the job would run it."""
    for view in evidence.loaders:
        yield from _of_loader(evidence, view)
    taken = {record.key for record in evidence.of(LoaderTaken)}
    for built in evidence.of(LoaderBuilt):
        if built.key not in taken:
            why = "the run ended before its turn"
            yield NotExamined(f"loader {built.name}", why, blocking=True)


def _of_loader(evidence: Evidence, view: LoaderView) -> Iterator[NotExamined]:
    facts = view.facts
    if not facts.framework and not facts.length:
        yield NotExamined(
            f"the folder {view.name}", "it has no file of a known kind", blocking=True
        )
        return
    delivered = any(result.batches or result.failure for result in view.cells)
    if facts.length == 0 or (view.cells and not delivered and all(r.exhausted for r in view.cells)):
        why = (
            f"its dataset ({facts.dataset}) is empty" if not facts.length else "it yields no batch"
        )
        yield _empty(evidence, view, why)
        return
    results = {result.trial.id: result for result in view.results}
    skipped: dict[tuple[str, bool], list[Trial]] = {}
    for trial in facts.trials:
        result = results.get(trial.id)
        why = "the run ended before their turn"
        if result is not None:
            attribution = result.failure and result.failure.attribution
            why = attribution.text if attribution else result.reason
        if why:
            skipped.setdefault((why, result is None or trial.as_configured), []).append(trial)
    for (why, blocking), trials in skipped.items():
        yield NotExamined(f"{view.name} with {'; '.join(map(cell_name, trials))}", why, blocking)
    for result in view.results:
        if result.trial.purpose == "sampler" and result.failure and result.failure.attribution:
            yield NotExamined(f"loader {view.name}", result.failure.attribution.text, blocking=True)
        elif result.after_cut and result.failure and result.trial.as_configured:
            why = "it failed after an earlier loop was cut short, and no run confirmed that"
            yield NotExamined(f"loader {view.name}", why, blocking=True)
    is_matrix = facts.trials and evidence.command == "check" and not facts.assumed
    if is_matrix and not any(map(view.is_like_job, facts.trials)):
        # What fails in every cell that was tried may well fail in that one.
        is_bleak = all(result.failure for result in view.cells if result.trial.workers)
        why = "--start-methods or --workers left that out"
        yield NotExamined(
            f"{view.name} as the job runs it", why, is_bleak and any(r.failure for r in view.cells)
        )
    if facts.capped:
        most = max(trial.workers for trial in facts.trials)
        why = (
            f"{most} stood for them, as this machine is small; --workers {facts.workers} runs them"
        )
        yield NotExamined(f"{view.name} with all its {facts.workers} workers", why)


def _empty(evidence: Evidence, view: LoaderView, why: str) -> NotExamined:
    """A job may mean to split off nothing for validation, but not to find no data."""
    is_meant = view.facts.is_empty_part or bool(view.facts.length)
    why += "" if is_meant else "; check where it looks for its data"
    return NotExamined(f"loader {view.name}", why, not (is_meant and evidence.reached_training))


def _every_sample(evidence: Evidence) -> Iterator[NotExamined]:
    for view in evidence.loaders:
        yield from _of_scan(evidence, view)
    for idle in evidence.of(IdleDataset):
        why = "the job never gave it a loader" if idle.is_unused else "it had no loader yet"
        why = f"it is empty, a stream or without a length, and {why}"
        yield NotExamined(f"dataset {idle.name}", why, blocking=not idle.is_unused)


def _whole_splits(evidence: Evidence) -> Iterator[NotExamined]:
    is_partial = not all(scan.is_whole for scan in evidence.of(Fingerprinted))
    if is_partial and any(map(evidence.validates_on, evidence.loaders)):
        why = "only the samples that this run scanned on this node were compared"
        yield NotExamined("all overlap of the validation and training data", why)


def _of_scan(evidence: Evidence, view: LoaderView) -> Iterator[NotExamined]:
    if evidence.is_not_set_up(view):
        raised = [b.failure for b in evidence.about(view, BadSample) if b.kind == "error"]
        why = "none of its samples loads, but the job was not seen to use it as it stands"
        why += f" ({raised[0].short_headline})" if raised else ""
        yield NotExamined(f"dataset {view.name}", why, blocking=True)
        return
    scan = scan_extent(evidence, view) or {}
    ended = evidence.about(view, ScanEnded)
    if not scan["complete"]:
        why = next((s.cut_short for s in ended if s.cut_short), "the run ended first")
        left = scan["total"] - scan["scanned"] if scan["total"] else 0
        amount = f"{left:,} of {scan['total']:,} samples" if left > 0 else "the remaining samples"
        is_shared = why == ScanEnded.OTHER_SHARDS
        why = "they are in other shards" if is_shared else why
        yield NotExamined(f"{amount} of {view.name}", why, True, in_other_shards=is_shared)
    elif scan.get("scanned") == 0 and view.facts.length != 0:
        yield _empty(evidence, view, "it yields no sample")
    # What most samples warn of, or hold as a mask, is no fault of each.
    counts = [(topic, n) for scan in ended for topic, n in scan.unlisted.items()]
    if unlisted := sum(n for topic, n in counts if not topic.startswith(_BY_DESIGN)):
        what = f"{counted(unlisted, 'more bad sample')} of {view.name}"
        yield NotExamined(what, "there are too many to list; fix those shown and scan again")
    if len(distinct(ended)) > 1 and evidence.world_size > evidence.ranks_run:
        what = f"the samples of {view.name} on the ranks that did not run"
        yield NotExamined(what, "each rank has its own; --nproc runs more ranks", blocking=True)
    yield from _not_loaded_by_our_doing(evidence, view)


def _not_loaded_by_our_doing(evidence: Evidence, view: LoaderView) -> Iterator[NotExamined]:
    is_folder = not view.facts.framework
    ours: dict[str, dict[str, list[str]]] = {}
    for bad in evidence.bad_samples(view):
        if bad.failure.attribution and bad.repeats is not False:  # or it has loaded since
            is_told = len(ours) < _REASONS_TOLD or is_folder  # which has few kinds of reason
            why = bad.failure.attribution.text if is_told else next(iter(ours))
            ours.setdefault(why, {})[str(bad.sample.index)] = bad.sample.files
    for why, files in ours.items():
        what = f"{counted(len(files), 'file' if is_folder else 'sample')} of {view.name}"
        example = min(filter(None, files.values()), default=None) if is_folder else None
        what += f" ({shown(example[0])}{', ...' * (len(files) > 1)})" if example else ""
        yield NotExamined(what, why, blocking=True)
    topic = topic_of("error", UNDECODED)
    if more := sum(scan.unlisted.get(topic, 0) for scan in evidence.about(view, ScanEnded)):
        what = f"{counted(more, 'more file')} of {view.name}"
        yield NotExamined(what, "they were not decoded either", blocking=True)


_OF_ANY_JOB: tuple[Goal, ...] = (_all_that_was_met, _the_script, shape_only.gaps)
GOALS: dict[str, tuple[Goal, ...]] = {
    "check": (*_OF_ANY_JOB, _every_loader),
    "scan-dataset": (*_OF_ANY_JOB, _every_sample, _every_loader, extremes.gaps, _whole_splits),
    "rehearse": (
        *_OF_ANY_JOB,
        branches.late_branches,
        resuming.gaps,
        real_size.gaps,
        real_size.uncompared,
        rehearsal.equal_shares,
        forecast.gaps,
        _every_loader,
    ),
    "attach": (waiting.omissions,),
    "env": (),
}
