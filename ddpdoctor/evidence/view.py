"""All that a run recorded, arranged for the checks."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import TypeVar

from .base import Record
from .job import Crash, Finished, JobEnded, Launched, Machine, NotExamined, PeersMadeUp
from .loaders import BatchLoaded, Loader, Trial, TrialEnded
from .rehearsal import Epoch, SidePurpose, SideRun, Stepped, TrainedOn
from .scan import BadSample, FailedInUse, ScanEnded

R = TypeVar("R", bound=Record)
_EVALUATION = re.compile(r"(?<![a-z])(e?val|test|dev(?![a-z])|predict|infer)", re.I)
_FILE_ERRORS = {
    "FileNotFoundError",
    "IsADirectoryError",
    "NotADirectoryError",
    "PermissionError",
    "UnidentifiedImageError",
}


@dataclass
class LoaderView:
    """One loader of the script, on all the ranks that built it."""

    facts: Loader
    ranks: dict[int, Loader]
    results: list[TrialEnded] = field(default_factory=list)
    # In a scan, where an index means nothing without its loader: which one of this name it is.
    number: int = 1

    @property
    def name(self) -> str:
        return self.facts.name + f" #{self.number}" * (self.number > 1)

    @property
    def variable(self) -> str:
        """For code in a fix."""
        return "loader" if "(" in self.name else self.facts.name

    @property
    def cells(self) -> list[TrialEnded]:
        return [result for result in self.results if result.trial.purpose == "matrix"]

    def cell(self, method: str | None, workers: int) -> TrialEnded | None:
        wanted = Trial(self.facts.key, self.facts.rank, method, workers).id
        return next((result for result in self.results if result.trial.id == wanted), None)

    def is_like_job(self, trial: Trial) -> bool:
        """The job's own cell; or, where the options left that out, one of the same kind."""
        if trial.as_configured or any(result.trial.as_configured for result in self.cells):
            return trial.as_configured
        return (trial.method, trial.workers > 1) == (
            self.facts.method if self.facts.workers else None,
            self.facts.workers > 1,
        ) or (trial.method == self.facts.method and 0 < trial.workers <= self.facts.workers)


class Evidence:
    def __init__(self, command: str, target: str, records: list[Record]) -> None:
        self.command, self.target, self.records = command, target, records
        self._by_type: dict[type, list[Record]] = defaultdict(list)
        self._by_trial: dict[tuple[type, str], list[Record]] = defaultdict(list)
        # A trial that ran again in a later attempt counts as it went then.
        latest = {r.trial.id: r for r in records if isinstance(r, TrialEnded)}
        for record in records:
            trial = getattr(record, "trial", None)
            trial_id = trial.id if isinstance(trial, Trial) else trial
            if trial_id in latest and latest[trial_id].attempt != record.attempt:
                continue
            self._by_type[type(record)].append(record)
            if trial_id:
                self._by_trial[type(record), trial_id].append(record)
        self._runs = {key: result.same_run_as or key for key, result in latest.items()}
        self.machine = self.of(Machine)[0]
        self.end = self.of(JobEnded)[-1]
        self.loaders = self._group_loaders(list(latest.values()))
        # Trials and crashes whose cause a check has named.
        self.explained: set[str] = set()

    def of(self, kind: type[R]) -> list[R]:
        return self._by_type.get(kind, [])  # type: ignore[return-value]

    def during(self, trial: Trial, kind: type[R]) -> list[R]:
        run = self._runs.get(trial.id, trial.id)
        return self._by_trial.get((kind, run), [])  # type: ignore[return-value]

    def timed_batches(self, trial: Trial) -> list[list[BatchLoaded]]:
        """Each worker's, less its first, which warms up and is traced."""
        shares: dict[int, list[BatchLoaded]] = defaultdict(list)
        for batch in self.during(trial, BatchLoaded):
            shares[batch.worker].append(batch)
        return [share[1:] or share for share in shares.values()]

    def samples_per_second(self, trial: Trial) -> float:
        return sum(
            sum(batch.count for batch in share) / max(sum(batch.seconds for batch in share), 1e-9)
            for share in self.timed_batches(trial)
        )

    def about(self, loader: LoaderView, kind: type[R]) -> list[R]:
        """The records of one loader, from all its ranks."""
        return [r for r in self.of(kind) if getattr(r, "loader", None) == loader.facts.key]

    def bad_samples(self, loader: LoaderView) -> list[BadSample]:
        """Of each sample and topic, the latest record."""
        records = self.about(loader, BadSample)
        return list({(b.rank, str(b.sample.index), b.topic): b for b in records}.values())

    def may_need_set_up(self, loader: LoaderView) -> bool:
        """Whether no sample loads in a dataset that has no loader yet."""
        scanned = sum(scan.done for scan in self.about(loader, ScanEnded))
        failed = self._count_failed(loader, "error", "crash", "hang", "memory")
        return (
            loader.facts.is_idle and failed >= scanned and self._count_failed(loader, "error") > 0
        )

    def is_not_set_up(self, loader: LoaderView) -> bool:
        """Whether its failures may only show that the job has yet to set the dataset up.

        They are real if any sample loads, a file is at fault, or the job itself ran into one.
        """
        raised = [bad for bad in self.bad_samples(loader) if bad.kind == "error"]
        met = [use.place for use in self.of(FailedInUse)]
        return self.may_need_set_up(loader) and not any(
            bad.failure.type in _FILE_ERRORS or bad.lacks_file or bad.failure.place in met
            for bad in raised
        )

    def _count_failed(self, loader: LoaderView, *kinds: str) -> int:
        bad_samples = self.about(loader, BadSample)
        listed = {(bad.rank, str(bad.sample.index)) for bad in bad_samples if bad.kind in kinds}
        scans = self.about(loader, ScanEnded)
        return len(listed) + sum(scan.unlisted.get(kind, 0) for scan in scans for kind in kinds)

    def open_failures(self, loader: LoaderView) -> list[TrialEnded]:
        """Failures of the user's that no check has explained yet."""
        return [
            result
            for result in loader.results
            if result.trial.purpose in ("matrix", "sampler")
            if result.failure
            and not result.failure.attribution
            and result.trial.id not in self.explained
        ]

    @property
    def crashes(self) -> list[Crash]:
        """If the script failed, only the first crash, which is the cause; else its helpers'."""
        crashes = sorted(self.of(Crash), key=lambda crash: crash.time)
        if not any(crash.main for crash in crashes):
            return crashes
        first = next(c for c in crashes if c.main or c.kind != "thread")
        first.main = True
        return [first]

    def open_crashes(self) -> list[Crash]:
        return [c for c in self.crashes if not c.failure.attribution and c.id not in self.explained]

    @property
    def reached_training(self) -> bool:
        return bool(self.of(Stepped)) or any(f.reason == "step" for f in self.of(Finished))

    def side_run(self, purpose: SidePurpose) -> list[Record]:
        return next((run.records for run in self.of(SideRun) if run.purpose == purpose), [])

    def side_run_crash(self, purpose: SidePurpose) -> Crash | None:
        crashes = [r for r in self.side_run(purpose) if isinstance(r, Crash) and r.main]
        return min(crashes, key=lambda crash: crash.time, default=None)

    def why_side_run_stopped(self, purpose: SidePurpose) -> str:
        """Empty unless it was cut off, or failed by our doing."""
        records = self.side_run(purpose)
        for record in records:
            if isinstance(record, NotExamined) and record.blocking:
                return record.why
            if isinstance(record, Crash) and record.main and record.failure.attribution:
                return record.failure.attribution.text
            if isinstance(record, JobEnded) and record.how == "interrupted":
                return "it was interrupted"
        return ""

    @property
    def names_nodes(self) -> bool:
        """Whether the launch line says that the job has several."""
        return any(launch.nodes > 1 for launch in self.of(Launched))

    def trains_on(self, loader: LoaderView) -> bool:
        """Whether the job trains on this loader. False if it validates on it, or probably does."""
        facts, seen = loader.facts, self.of(TrainedOn)
        fed = {key for record in seen for key in record.loaders}
        fed |= {epoch.loader for epoch in self.of(Epoch) if epoch.trained}
        fed |= {key for record in seen for key in record.stored}
        if facts.key in fed:
            return True
        if (seen and fed and facts.iterated) or any(facts.key in record.peeked for record in seen):
            return False
        return self._probably_trains_on(loader, fed)

    def validates_on(self, loader: LoaderView) -> bool:
        """Whether it probably does. A second source of training data is mostly shuffled."""
        facts = loader.facts
        if self.trains_on(loader):
            return False
        is_plain = not (facts.shuffled or facts.is_idle or facts.iterated)
        # That says something only in a job that shuffles what it trains on.
        is_plain = is_plain and any(v.facts.shuffled and self.trains_on(v) for v in self.loaders)
        return (
            is_plain
            or (facts.without_grad and facts.iterated)
            or bool(_EVALUATION.search(facts.name))
        )

    def _probably_trains_on(self, loader: LoaderView, fed: set[str]) -> bool:
        """Where the run did not show it, as for a loader whose turn had not come."""
        facts = loader.facts
        steps = [finish for finish in self.of(Finished) if finish.reason == "step"]
        # If the last loader had run out too, the job trains on stored batches from any loader.
        live_steps = [step for step in steps if step.last_loader not in step.spent_loaders]
        fed = fed | {step.last_loader for step in live_steps}
        names = f"{facts.name} {facts.place.function if facts.place else ''}"
        if facts.key in fed or "train" in facts.name.lower():
            return True
        if (facts.without_grad and facts.iterated) or _EVALUATION.search(names):
            return False
        # A whole pass without a step validates, or gathers statistics.
        if any(facts.key in step.spent_loaders for step in live_steps):
            return False
        return not (fed or steps) or (facts.iterated and self.command != "rehearse")

    @property
    def ranks_run(self) -> int:
        if self.of(PeersMadeUp):
            return len({record.rank for record in self.of(PeersMadeUp)})
        sizes = [view.facts.world_size for view in self.loaders]
        return max([1, *sizes, *(launch.ranks for launch in self.of(Launched))])

    def is_launcher(self, pid: int) -> bool:
        return any(launch.pid == pid for launch in self.of(Launched))

    def is_one_of_ranks(self, pid: int) -> bool:
        return self.ranks_run > 1 and not self.is_launcher(pid)

    @property
    def world_size(self) -> int:
        """In the real job."""
        sizes = [launch.real_world_size for launch in self.of(Launched)]
        return max([self.ranks_run, *sizes, *(r.world_size for r in self.of(PeersMadeUp))])

    @property
    def ranks_per_node(self) -> int:
        """In the real job."""
        return max([launch.real_ranks_per_node for launch in self.of(Launched)] or [self.ranks_run])

    def _group_loaders(self, results: list[TrialEnded]) -> list[LoaderView]:
        ranks: dict[str, dict[int, Loader]] = defaultdict(dict)
        for facts in self.of(Loader):
            ranks[facts.key][facts.rank] = facts
        views = [
            LoaderView(
                by_rank[min(by_rank)], by_rank, [r for r in results if r.trial.loader == key]
            )
            for key, by_rank in ranks.items()
        ]
        if self.command == "scan-dataset":
            self._number_namesakes(views)
        return views

    def _number_namesakes(self, views: list[LoaderView]) -> None:
        """One that has the same dataset as its only namesake needs no number."""
        counts: Counter[str] = Counter()
        for view in views:
            name, through = view.facts.name, {s.same_as for s in self.about(view, ScanEnded)}
            counts[name] += not (counts[name] == 1 and through == {name})
            view.number = counts[name]
