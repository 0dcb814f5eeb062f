"""The bad samples as a table that scripts and shell tools can read."""

from __future__ import annotations

from ..finding import Finding, Fix, Report

HEADER = "index\tloader\tcheck\tseverity\tfiles"
# Begins the part of a fix that merging replaces. Saved reports hold it, so it must not change.
TO_GO_ON = "To go on without"
KEEP_OF_DATASET = (
    "keep = [i for i in range(len(dataset)) if i not in bad]\ndataset = Subset(dataset, keep)"
)
KEEP_OF_SPLIT = "split.indices = [i for i in split.indices if int(i) not in bad]"
_ESCAPES = str.maketrans({"\t": "\\t", "\n": "\\n", "\r": "\\r", "\\": "\\\\"})
_NOT_TEXT = tuple("=+-@\"' ")


def leaving_out_many(advice: str, split_of: str) -> Fix:
    """The table has a split's own indexes, which the next run may draw otherwise."""
    if split_of:
        return Fix(
            f"{advice} {TO_GO_ON}, scan with --json scan.json and leave them out of each split of "
            f"the {split_of}:",
            'found = json.load(open("scan.json"))["findings"]\n'
            'bad = {s["inner_index"] for f in found for s in f["samples"]\n'
            '       if f["check"].startswith("sample-") and f["severity"] != "note"\n'
            f'       and s.get("inner_dataset") == "{split_of}"}}\n' + KEEP_OF_SPLIT,
        )
    return Fix(
        f"{advice} {TO_GO_ON}, scan with --bad-list bad.tsv and leave them out:",
        'rows = csv.DictReader(open("bad.tsv"), delimiter="\\t")\n'
        'bad = {int(row["index"]) for row in rows}  # of this row["loader"]\n' + KEEP_OF_DATASET,
    )


def lists(finding: Finding) -> bool:
    return finding.severity != "note" and finding.check.startswith("sample-")


def _cell(value: object, lead: str) -> str:
    """Text that begins like a formula or a quoted field gets a `lead` that leaves its meaning."""
    text = str(value).translate(_ESCAPES)
    return lead + text if isinstance(value, str) and text.startswith(_NOT_TEXT) else text


def render(report: Report) -> bytes:
    """A sample's files take the rest of its line, one to a column."""
    rows = [
        [
            _cell(sample["index"], "\\"),
            _cell(finding.loader, "./"),  # only a folder has such a name
            finding.check,
            finding.severity,
            *(_cell(name, "./") for name in sample["files"] or [""]),
        ]
        for finding in filter(lists, report.findings)
        for sample in finding.samples
    ]
    return "\n".join([HEADER, *map("\t".join, rows), ""]).encode("utf-8", "surrogateescape")
