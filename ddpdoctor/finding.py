"""What a check returns and a report shows. With `Evidence`, this is the plug-in interface."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .evidence import aliases
from .evidence.base import Frame
from .evidence.job import NotExamined
from .evidence.view import Evidence

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
Verdict = Literal["pass", "fail", "incomplete"]
CellOutcome = Literal["crash", "hang", "error", "wrong-data", "ok", "skipped"]


@dataclass
class Fix:
    summary: str
    code: str = ""
    diff: str = ""
    verified: bool = False


@dataclass
class Finding:
    severity: Severity
    title: str
    place: Frame | None
    fix: Fix
    # Labelled lines for people, and the same facts for programs.
    details: list[tuple[str, str]] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    simulated: bool = False
    loader: str = ""
    # Findings of one check with the same cause become one. The title serves if this is empty.
    cause: str = ""
    # The trials and crashes that this accounts for, which later checks then leave alone.
    explains: list[str] = field(default_factory=list)
    # The trials that ran without an error but delivered wrong data.
    wrong_data: list[str] = field(default_factory=list)
    # How much it affects, to rank it among its equals.
    weight: float = 1.0
    # Filled in from the check.
    check: str = ""
    is_symptom: bool = False
    source: str = ""

    @property
    def rank(self) -> tuple[int, bool, float]:
        return SEVERITIES.index(self.severity), self.is_symptom, -self.weight


@dataclass(frozen=True)
class KnownError:
    """An error that is common in the field, and what is behind it."""

    # Any of these in a message shows it, provided that the pattern `beside` is found as well, in
    # the message or in the code that raised it.
    texts: Sequence[str]
    cause: str
    fix: str
    beside: str = ""
    # The ddpdoctor command that confirms it, if not the page's; and what else to try.
    command: str = ""
    confirm: str = ""
    # Other faults end in it too, so any cause that a log shows beside it comes first.
    is_hint: bool = False

    def fit(self, message: str, code: str = "") -> tuple[bool, bool, int] | None:
        """The greater, the better it fits. The more that a text says, the surer it is."""
        length = max((len(text) for text in self.texts if text in message), default=0)
        if not length or not re.search(self.beside, f"{message}\n{code}"):
            return None
        return not self.is_hint, bool(self.beside), length


@dataclass(frozen=True)
class Page:
    """What `explain` says of a check, and how it knows the check in a log."""

    why: str
    fixes: str
    # The ddpdoctor command, with its options, that finds it.
    command: str = "check"
    # A diff from a faulty script to a repaired one.
    example: str = ""
    wrong: str = ""
    # Error texts that name this cause; and those that only point towards it.
    texts: Sequence[str] = ()
    hints: Sequence[str] = ()
    # Errors that have a more exact cause and fix than the page's own.
    errors: Sequence[KnownError] = ()

    @property
    def known_errors(self) -> list[KnownError]:
        return [
            *self.errors,
            KnownError(self.texts, self.why, self.fixes),
            KnownError(self.hints, self.why, self.fixes, is_hint=True),
        ]


@dataclass(frozen=True)
class Check:
    name: str
    summary: str
    run: Callable[[Evidence], Iterable[Finding]]
    # Runs after the checks that name causes, on what they left unexplained.
    is_symptom: bool = False
    page: Page | None = None


def check(
    name: str, is_symptom: bool = False, page: Page | None = None
) -> Callable[[Callable[[Evidence], Iterable[Finding]]], Check]:
    """Make a check of a function; its docstring says what the fault is."""
    return lambda run: Check(name, " ".join((run.__doc__ or "").split()), run, is_symptom, page)


@dataclass
class Cell:
    start_method: str | None
    num_workers: int
    outcome: CellOutcome
    own: bool
    batches: int
    samples_per_second: float = 0.0
    by_fork_server: bool = False
    # It was not run apart from the same cell under forkserver.
    shares_run: bool = False


@dataclass
class LoaderSummary:
    name: str
    place: Frame | None
    dataset: str
    length: int | None
    batch_size: int | None
    num_workers: int
    start_method: str
    ranks: int
    matrix: list[Cell]
    scan: dict[str, Any] | None


@dataclass
class Report:
    command: str
    target: str
    findings: list[Finding]
    loaders: list[LoaderSummary]
    not_examined: list[NotExamined]
    # What else the run did and relied on, as labelled lines.
    run: list[tuple[str, str]]
    guard: dict[str, Any]
    verdict: Verdict
    interrupted: bool = False
    shard: list[int] | None = None
    # The job's memory and scanned samples over time; and the ranks' last collectives, side by side.
    usage: list[dict[str, Any]] = field(default_factory=list)
    collectives: list[dict[str, Any]] = field(default_factory=list)
    # False for saved evidence: it may come from anyone, so the files that it names are not opened.
    names_local_files: bool = True
    # The forecast for one rank of the real job, as docs/report.md describes it.
    device_memory: dict[str, Any] | None = None
    # The first rank's steps in a rehearsal, each with its loss and learning rate.
    steps: list[dict[str, Any]] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return 130 if self.interrupted else {"pass": 0, "fail": 1, "incomplete": 3}[self.verdict]


aliases.install_in(__name__)
