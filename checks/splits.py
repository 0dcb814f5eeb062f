"""Validation data that is trained on too, or whose classes have other numbers."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from ddpdoctor.evidence.scan import ScanEnded
from ddpdoctor.evidence.splits import Classes, Fingerprinted, Overlap
from ddpdoctor.evidence.units import numbered
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, Severity, check
from ddpdoctor.paths import shown

from .common import grouped, some
from .sample_findings import entry_of

# Up to so many times what chance gives is put down to it.
_ROOM_FOR_CHANCE = 3
_EXAMPLES = 3
# The table that the framework's folder datasets make their labels from.
_KNOWN_TABLE = "class_to_idx"


@check("split-overlap")
def split_overlap(evidence: Evidence) -> Iterator[Finding]:
    """Validation samples are trained on too, on any rank: they come from the same file or row, or
    have the same content."""
    views = {view.facts.key: view for view in evidence.loaders}
    for records in grouped(evidence.of(Overlap), lambda r: (r.loader, r.training)).values():
        worst = max(records, key=lambda record: record.count - record.by_chance)
        view, training = views[worst.loader], views[worst.training]
        scans = [*evidence.about(view, Fingerprinted), *evidence.about(training, Fingerprinted)]
        # Their samplers may be what splits one set; and a set with no loader may be the whole.
        may_be_unsplit = view.facts.is_idle or not all(scan.draws_all for scan in scans)
        has_few_kinds = worst.by_chance > worst.total / 2
        if not (has_few_kinds or (may_be_unsplit and worst.count >= worst.training_total)):
            yield _overlap(evidence, view, training, worst, records)


def _likeness(found: Overlap) -> str:
    if found.likeness == "content":
        return "content"
    return "file" if any(sample.files for sample in found.examples) else "row"


def _excuse(evidence: Evidence, view: LoaderView, found: Overlap) -> str:
    """Why it may be no fault."""
    if found.count <= _ROOM_FOR_CHANCE * found.by_chance:
        return "training samples equal each other about as often, so this may be chance"
    if found.count < found.total and found.count < found.training_total:
        return ""
    if found.count >= found.training_total:
        return "it has all of the training data, which may be meant"
    if found.is_aligned and _likeness(found) != "file":
        return "it is the start of the training data, which may be meant"
    overlapping = {record.loader for record in evidence.of(Overlap)}
    siblings = [v for v in evidence.loaders if v.facts.place == view.facts.place]
    if any(evidence.validates_on(v) and v.facts.key not in overlapping for v in siblings):
        return "another loader from its line has none, as the folds of a cross-validation do"
    return ""


def _overlap(
    evidence: Evidence, view: LoaderView, training: LoaderView, worst: Overlap, all_: list[Overlap]
) -> Finding:
    likeness = _likeness(worst)
    pairs = list(zip(worst.examples, worst.partners, strict=True))
    examples = [
        f"{ours.index} is {theirs.index} of {training.name}"
        + "".join(f" ({shown(path)})" for path in theirs.files if path not in ours.files)
        for ours, theirs in pairs[:_EXAMPLES]
    ]
    details = [("same", likeness), ("such as", "\n".join(examples))]
    # Where the ranks have the same data, any one of them has scanned it for all.
    has_own_splits = len(evidence.about(view, Fingerprinted)) > 1
    is_across_ranks = has_own_splits and all(r.rank != r.training_rank for r in all_)
    if is_across_ranks:
        trainers = numbered("rank", {r.training_rank for r in all_ if r.rank == worst.rank})
        details.append(("ranks", f"rank {worst.rank} validates on what {trainers} trains on"))
    if not all(scan.done == scan.total for scan in evidence.of(ScanEnded) if not scan.same_as):
        details.append(("or more", "not all samples were scanned"))
    excuse = _excuse(evidence, view, worst)
    severity: Severity = "note" if excuse else "warning"
    advice = "Draw the split once, and remove duplicates before that."
    if is_across_ranks:
        advice = "Each rank draws its own split. Give them all one seed for that."
    return Finding(
        severity,
        f"{worst.count:,} of {worst.total:,} samples of {view.name} "
        f"{'are' if worst.count > 1 else 'is'} in {training.name} too",
        view.facts.place,
        Fix(f"Validation scores too well on what the model has trained on. {advice}"),
        details + [("but", excuse)] * bool(excuse),
        {"count": worst.count, "total": worst.total, "training": training.name, "same": likeness},
        [entry_of(ours, training_index=theirs.index) for ours, theirs in pairs],
        loader=view.name,
        cause=f"{view.facts.place} {training.name}",
        weight=worst.count,
    )


@check("classes-differ")
def classes_differ(evidence: Evidence) -> Iterator[Finding]:
    """The training and the validation data give one class different numbers, as when one of them
    lacks a class folder."""
    training = [view for view in evidence.loaders if evidence.trains_on(view)]
    validating = [view for view in evidence.loaders if evidence.validates_on(view)]
    for view, trained in product(validating, training):
        for ours, theirs in zip(
            evidence.about(view, Classes)[:1], evidence.about(trained, Classes), strict=False
        ):
            for severity, basis, *tables in _tables(ours, theirs):
                if any(tables[1].get(name, number) != number for name, number in tables[0].items()):
                    yield _renumbered(view, trained, severity, basis, tables[0], tables[1])
                    break


Table = dict[str, int]


def _tables(ours: Classes, theirs: Classes) -> Iterator[tuple[Severity, str, Table, Table]]:
    """What the samples show comes before what a table says, which they may not go by."""
    seen = [path for path in ours.by_folder if path in theirs.by_folder]
    # Where each folder has one sample, its number may be no more than its index.
    seen = [path for path in seen if _are_classes(theirs.by_folder[path], ours.by_folder[path])]
    for path in seen:
        basis = f"sample{path} of the samples from each folder"
        yield "error", basis, ours.by_folder[path], theirs.by_folder[path]
    if not (seen or ours.transforms_labels or theirs.transforms_labels):
        for name in sorted(ours.tables.keys() & theirs.tables.keys()):
            severity: Severity = "error" if name == _KNOWN_TABLE else "warning"
            yield severity, f"dataset.{name}", ours.tables[name], theirs.tables[name]


def _are_classes(trained: Table, validated: Table) -> bool:
    """Each folder has a number of its own, and the two sets have some folders in common."""
    is_distinct = all(len(set(table.values())) == len(table) for table in (trained, validated))
    is_dense = max(trained.values()) - min(trained.values()) < 2 * len(trained)
    return is_distinct and is_dense and bool(trained.keys() & validated.keys())


def _renumbered(
    view: LoaderView,
    trained: LoaderView,
    severity: Severity,
    basis: str,
    ours: Table,
    theirs: Table,
) -> Finding:
    differing = [name for name in sorted(ours) if theirs.get(name, ours[name]) != ours[name]]
    examples = [
        f"{name} is {ours[name]} here, and {theirs[name]} in training"
        for name in differing[:_EXAMPLES]
    ]
    details = [("such as", "\n".join(examples)), ("seen in", basis)]
    for owner, names in ((trained, theirs.keys() - ours), (view, ours.keys() - theirs)):
        if names:
            details.append(("lacking", f"only {owner.name} has {some(sorted(names), _EXAMPLES)}"))
    return Finding(
        severity,
        f"{view.name} numbers {len(differing):,} of its {len(ours):,} classes "
        f"otherwise than {trained.name}",
        view.facts.place,
        Fix(
            "Validation compares the predictions with the wrong labels. Give both datasets the "
            "same class folders, or number the classes once and hand that table to both."
        ),
        details,
        {"training": trained.name, "classes": {n: [theirs[n], ours[n]] for n in differing[:100]}},
        loader=view.name,
    )
