"""Group a scan's bad samples by their cause, and word a finding that lists them."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ddpdoctor.evidence.scan import BadSample, Oddity, Sample
from ddpdoctor.evidence.units import counted
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, Severity
from ddpdoctor.paths import shown
from ddpdoctor.report import bad_list

from .common import cause_of, failure_evidence, grouped, message_text, stack_details

_INDEXES_IN_FIX = 30
_FATAL = {"crash", "hang", "memory"}


def _order(sample: Sample) -> tuple[int, str]:
    return (sample.index, "") if isinstance(sample.index, int) else (0, str(sample.index))


def groups_of(evidence: Evidence, *kinds: str) -> Iterator[tuple[LoaderView, list[BadSample]]]:
    for view in evidence.loaders:
        # A missing set-up explains exceptions, but not a sample that kills or stalls a process.
        if evidence.is_not_set_up(view) and not _FATAL.issuperset(kinds):
            continue
        # sample-invalid reports samples of an odd form, so leave out their collate errors here.
        odd = {
            str(s.index)
            for o in evidence.about(view, Oddity)
            for s in o.samples
            if o.collate == "fails"
        }
        found = [
            bad
            for bad in evidence.bad_samples(view)
            if bad.kind in kinds
            and not (bad.failure.attribution or bad.is_bystander)
            and not (bad.kind == "collate" and str(bad.sample.index) in odd)
        ]
        found.sort(key=lambda bad: _order(bad.sample))
        for group in grouped(found, _cause).values():
            yield view, group


def _cause(bad: BadSample) -> str:
    failure = bad.failure
    if bad.kind in ("nonfinite", "warning", "limit"):
        return bad.detail
    if bad.blames_files:  # where such a file fails depends on which sample has drawn it
        return bad.kind
    if bad.kind == "label":
        return failure.type
    # Group errors by line alone: truncated, empty and mislabelled images raise different
    # exceptions at one line, and should be one finding.
    return (
        str(failure.place)
        if bad.kind in ("error", "collate", "swallowed") and failure.place
        else cause_of(failure)
    )


def entry_of(sample: Sample, **more: Any) -> dict[str, Any]:
    entry = {"index": sample.index, "files": [shown(path) for path in sample.files], **more}
    if sample.inner_dataset:
        entry.update(inner_dataset=sample.inner_dataset, inner_index=sample.inner_index)
    if sample.worker is not None:
        entry.update(worker=sample.worker, worker_position=sample.worker_position)
    return entry


def _split_of(samples: list[Sample]) -> str:
    """The dataset of which theirs is a `Subset`; or empty."""
    return samples[0].inner_dataset if all(sample.is_in_split for sample in samples) else ""


def _leave_out(view: LoaderView, advice: str, samples: list[Sample]) -> Fix:
    indexes = list(dict.fromkeys(s.index for s in samples if isinstance(s.index, int)))
    if view.facts.stream or not view.facts.framework or len(indexes) in (0, view.facts.length):
        return Fix(advice)
    if len(indexes) > _INDEXES_IN_FIX:
        return bad_list.leaving_out_many(advice, _split_of(samples))
    where, keep = f"{view.name}'s dataset", bad_list.KEEP_OF_DATASET
    if split_of := _split_of(samples):  # the next run may split it otherwise
        indexes = list(dict.fromkeys(sample.inner_index for sample in samples))
        where, keep = f"each split of the {split_of}", bad_list.KEEP_OF_SPLIT
    bad = "\n".join(
        textwrap.wrap(f"bad = {{{', '.join(map(str, indexes))}}}", 70, subsequent_indent=" " * 7)
    )
    return Fix(f"{advice} {bad_list.TO_GO_ON}, leave out of {where}:", f"{bad}\n{keep}")


def finding_of(
    view: LoaderView,
    severity: Severity,
    verb: tuple[str, str],
    advice: str,
    samples: list[Sample],
    /,
    **rest: Any,
) -> Finding:
    """`verb` is the rest of the title, for one sample and for several."""
    count = rest.pop("count", len({str(sample.index) for sample in samples}))
    noun = "sample" if view.facts.framework else "file"
    title = f"{counted(count, noun)} of {view.name} {verb[count > 1]}"
    place = rest.pop("place", None) or view.facts.dataset_place or view.facts.place
    fix = Fix(advice) if severity == "note" else _leave_out(view, advice, samples)
    finding = Finding(severity, title, place, fix, weight=count, **rest)
    finding.cause = f"{view.facts.key} {title} {place} {samples[0].index}"
    finding.loader = view.name
    finding.samples = finding.samples or [entry_of(sample) for sample in samples]
    inner = {str(s.index): s.inner_index for s in samples if s.inner_dataset}
    finding.evidence.update(
        count=count,
        several=f"{noun}s of {view.name} {verb[1]}",
        **({"inner_indexes": inner} if inner else {}),
        **({"split_of": split_of} if (split_of := _split_of(samples)) else {}),
    )
    if severity == "error" and not any(sample.drawn for sample in samples):
        finding.severity = "note"
        finding.details.append(("sampler", f"{view.facts.sampler} did not ask for these"))
    return finding


def failing(
    view: LoaderView,
    group: list[BadSample],
    severity: Severity,
    verb: tuple[str, str],
    advice: str,
    **rest: Any,
) -> Finding:
    failure = group[0].failure
    examples = {bad.failure.type: bad.failure for bad in reversed(group)}
    counts = Counter(bad.failure.type for bad in group)
    details = [
        ("cause", message_text(examples[name]) + (f" ({count} of them)" if len(counts) > 1 else ""))
        for name, count in counts.most_common(4)
    ]
    details += stack_details(failure.frames) if view.facts.framework else []
    details += _alone(group) if group[0].kind != "warning" else []
    entries = [entry_of(b.sample, error=b.failure.short_headline, repeats=b.repeats) for b in group]
    for entry, bad in zip(entries, group, strict=True):
        entry.update({"after": entry_of(bad.after)} if bad.after else {})
    tried = [bad.repeats for bad in group if bad.repeats is not None]
    finding = finding_of(
        view,
        severity,
        verb,
        advice,
        [bad.sample for bad in group],
        place=failure.place,
        details=details,
        samples=entries,
        evidence={**failure_evidence(failure), "repeats": all(tried) if tried else None},
        **rest,
    )
    return with_files_blamed(finding, view, group, verb)


def with_files_blamed(
    finding: Finding, view: LoaderView, group: list[BadSample], verb: tuple[str, str]
) -> Finding:
    """Where samples mix files at random, leaving out the index that names one cures nothing."""
    is_proved = all(bad.blames_files for bad in group)
    if not (is_proved or all(bad.suspects_files for bad in group)):
        return finding
    finding.details = [line for line in finding.details if line[0] != "alone"]
    finding.details.append(("mixed", "each sample draws other files at random, so any may meet it"))
    no_cure = "Leaving samples out does not keep the others from drawing it."
    if not is_proved:
        finding.fix = Fix(
            "The sample loads with other draws, so look for the cause in a file that is named "
            f"here, or in a random transform. {no_cure}"
        )
        return finding
    finding.title = f"{counted(len(group), 'file')} of {view.name} {verb[len(group) > 1]}"
    finding.evidence.update(count=len(group), blames_files=True)
    finding.evidence["several"] = f"files of {view.name} {verb[1]}"
    culprits = {shown(path) for bad in group for path in bad.sample.files}
    finding.explains += [r.trial.id for r in view.results if culprits & set(map(shown, r.files))]
    finding.fix = Fix(
        f"Repair the file, or take it out of the list that the dataset draws from. {no_cure}"
    )
    return finding


def _alone(group: list[BadSample]) -> list[tuple[str, str]]:
    tried = [bad for bad in group if bad.repeats is not None]
    once = [str(bad.sample.index) for bad in tried if not bad.repeats]
    set_up = [(bad.sample, bad.after) for bad in group if bad.after]
    if set_up:
        return [
            (
                "set up by",
                f"sample {after.index} {', '.join(map(shown, after.files[:2]))}".strip()
                + f": {sample.index} loads alone, and crashes after that one",
            )
            for sample, after in set_up
        ]
    if not tried:
        return []
    if not once:
        return [("alone", "repeats in a fresh process" + (", each time" if len(tried) > 1 else ""))]
    return [
        (
            "alone",
            f"does not repeat for {', '.join(once[:8])}{', ...' if len(once) > 8 else ''}: it "
            "is intermittent, and no single earlier sample was found to set it up",
        )
    ]
