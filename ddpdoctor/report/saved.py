"""Read a JSON report back. The classes here are its shape, as docs/report.schema.json gives it."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import Struct

from ..errors import WrongUse
from ..evidence.base import Frame
from ..evidence.job import NotExamined
from ..finding import Cell, Finding, Fix, LoaderSummary, Report, Severity
from .json_report import SCHEMA

# The first release had no `in_other_shards` key, and always wrote this in its place.
_FIRST_RELEASES_OTHER_SHARDS = "they are in other shards"


class _Location(Struct):
    file: str
    line: int

    def frame(self) -> Frame:
        return Frame(self.file, self.line, "", user=True)


class _Detail(Struct):
    label: str
    text: str


class _Fix(Struct):
    summary: str
    code: str | None
    diff: str | None
    verified: bool


class _Sample(Struct):
    index: Any
    files: list[str]


class _Finding(Struct):
    check: str
    severity: Severity
    title: str
    location: _Location | None
    source: str | None
    details: list[_Detail]
    evidence: dict[str, Any]
    samples: list[dict[str, Any]]
    fix: _Fix
    simulated: bool

    def __post_init__(self) -> None:
        # Only to check them: a sample has further keys, which are kept as they are.
        msgspec.convert(self.samples, list[_Sample])
        msgspec.convert(self.evidence.get("loaders", []), list[str])

    def finding(self) -> Finding:
        fix = self.fix
        return Finding(
            self.severity,
            self.title,
            self.location.frame() if self.location else None,
            Fix(fix.summary, fix.code or "", fix.diff or "", fix.verified),
            [(detail.label, detail.text) for detail in self.details],
            self.evidence,
            self.samples,
            self.simulated,
            loader=next(iter(self.evidence.get("loaders", [])), ""),
            check=self.check,
            source=self.source or "",
        )


class _Loader(Struct):
    name: str
    location: _Location | None
    dataset: str
    length: int | None
    batch_size: int | None
    num_workers: int
    start_method: str
    ranks: int
    matrix: list[Cell]
    scan: dict[str, Any] | None

    def summary(self) -> LoaderSummary:
        fields = msgspec.structs.asdict(self)
        del fields["location"]
        return LoaderSummary(place=self.location.frame() if self.location else None, **fields)


class _NotExamined(Struct):
    what: str
    why: str
    blocking: bool = False
    in_other_shards: bool | None = None

    def record(self) -> NotExamined:
        if self.in_other_shards is None:
            self.in_other_shards = self.why == _FIRST_RELEASES_OTHER_SHARDS
        return NotExamined(self.what, self.why, self.blocking, in_other_shards=self.in_other_shards)


class _Refusal(TypedDict):
    kind: str
    what: str


class _LaterGuard(TypedDict, total=False):
    written: list[str]


class _Guard(_LaterGuard):
    protection: str
    diverted: list[str]
    refused: list[_Refusal]


class _Step(Struct):
    step: int
    loss: float | None
    learning_rate: float | None


class _DeviceMemory(Struct):
    peak_bytes: int
    parts: dict[str, int]
    course: list[dict[str, int]]
    limit_bytes: int | None


class _Report(Struct):
    command: str
    target: str
    verdict: Literal["pass", "fail", "incomplete"]
    findings: list[_Finding]
    loaders: list[_Loader]
    not_examined: list[_NotExamined]
    run: dict[str, str]
    guard: _Guard
    interrupted: bool = False
    shard: Annotated[list[int], msgspec.Meta(min_length=2, max_length=2)] | None = None
    usage: list[dict[str, Any]] = msgspec.field(default_factory=list)
    collectives: list[dict[str, Any]] = msgspec.field(default_factory=list)
    device_memory: dict[str, Any] | None = None
    steps: list[dict[str, Any]] = msgspec.field(default_factory=list)

    def __post_init__(self) -> None:
        msgspec.convert(self.device_memory, _DeviceMemory | None)
        msgspec.convert(self.steps, list[_Step])


def decode(document: Any, name: str) -> Report:
    """Keys that a later release added are passed over."""
    if not isinstance(document, dict) or "schema" not in document:
        raise WrongUse(f"{name} is not a report of ddpdoctor's")
    if document["schema"] != SCHEMA:
        raise WrongUse(f"{name} has schema {document['schema']!r}", "It needs a later ddpdoctor")
    try:
        saved = msgspec.convert(document, _Report)
    except msgspec.ValidationError as error:
        raise WrongUse(f"{name} is damaged: {error}") from error
    return Report(
        saved.command,
        saved.target,
        [entry.finding() for entry in saved.findings],
        [entry.summary() for entry in saved.loaders],
        [entry.record() for entry in saved.not_examined],
        list(saved.run.items()),
        dict(saved.guard),
        saved.verdict,
        saved.interrupted,
        saved.shard,
        saved.usage,
        saved.collectives,
        device_memory=saved.device_memory,
        steps=saved.steps,
    )
