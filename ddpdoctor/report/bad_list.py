"""The bad samples as a table that scripts and shell tools can read."""

from __future__ import annotations

from ..finding import Fix, Report

HEADER = "index\tloader\tcheck\tseverity\tfiles"
# Begins the part of a fix that merging replaces. Saved reports hold it, so it must not change.
TO_GO_ON = "To go on without"
LEAVING_OUT = Fix(
    f"{TO_GO_ON}, scan with --bad-list bad.tsv and leave them out:",
    'rows = csv.DictReader(open("bad.tsv"), delimiter="\\t")\n'
    'bad = {int(row["index"]) for row in rows}  # of this row["loader"]\n'
    "keep = [i for i in range(len(dataset)) if i not in bad]\n"
    "dataset = Subset(dataset, keep)",
)
_ESCAPES = str.maketrans({"\t": "\\t", "\n": "\\n", "\r": "\\r", "\\": "\\\\"})


def render(report: Report) -> bytes:
    """A sample's files take the rest of its line, one to a column."""
    rows = [
        [
            sample["index"],
            finding.loader,
            finding.check,
            finding.severity,
            *(sample["files"] or [""]),
        ]
        for finding in report.findings
        if finding.severity != "note" and finding.check.startswith("sample-")
        for sample in finding.samples
    ]
    lines = ["\t".join(str(cell).translate(_ESCAPES) for cell in row) for row in rows]
    return "\n".join([HEADER, *lines, ""]).encode("utf-8", "surrogateescape")
