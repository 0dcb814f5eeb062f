"""An index that means one sample on one rank, and another on the next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ddpdoctor.evidence.base import Record
from ddpdoctor.evidence.measures import Inspected
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, check
from ddpdoctor.paths import place_text

from .duplicates import reordering


def _two_ranks(records: Sequence[Record], view: LoaderView) -> list[Inspected]:
    found = {r.rank: r for r in records if isinstance(r, Inspected) and r.loader == view.facts.key}
    return [found[rank] for rank in sorted(found)[:2]] if len(found) > 1 else []


@check("sample-differs-by-rank")
def sample_differs_by_rank(evidence: Evidence) -> Iterator[Finding]:
    """One index gives other content on each rank, because ids come from hash() or from the order of
    a set, and both differ from process to process."""
    for view in evidence.loaders:
        seen = _two_ranks(evidence.of(Inspected), view)
        alike = _two_ranks(evidence.side_run("same-hashes"), view)
        if not (seen and alike and alike[0].fingerprints) or reordering(*seen):
            continue
        cured = set(seen[0].differing_fields(seen[1])) - set(alike[0].differing_fields(alike[1]))
        cured = {(i, field) for i, field in cured if all(_has(each, i, field) for each in alike)}
        if not cured:
            continue
        (index, field), lines = min(cured), seen[0].hashing
        details = [
            ("seen", f"field {field} of sample {index} differs between ranks 0 and 1"),
            ("proof", "with one PYTHONHASHSEED for all ranks, it is the same"),
            ("effect", "the ranks teach one model different ids, and a restart changes them again"),
        ]
        details += [("or at", ", ".join(map(place_text, lines[1:])))] * (len(lines) > 1)
        yield Finding(
            "error" if evidence.trains_on(view) else "warning",
            f"a sample of {view.name} means something else on each rank",
            next(iter(lines), view.facts.dataset_place),
            Fix(
                "Sort a set before numbering its items, and take a hash that does not vary.",
                "ids = {word: n for n, word in enumerate(sorted(set(words)))}\n"
                "bucket = zlib.crc32(word.encode()) % buckets",
            ),
            details,
            {
                "fields": sorted({field for _, field in cured}),
                "indexes": sorted({i for i, _ in cured}),
            },
            loader=view.name,
            cause=str(lines[:1]),
        )


def _has(inspected: Inspected, index: int, field: int) -> bool:
    return any(
        each.index == index and each.fields[field : field + 1] not in ([], [None])
        for each in inspected.fingerprints
    )
