"""Run the job once."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from ..evidence.base import Record, ScriptRecord
from ..evidence.job import Crash, JobEnded
from ..protocol.plan import Plan, RunFolder
from . import workspace
from .job import Job
from .supervisor import Supervisor
from .target import Target

R = TypeVar("R", bound=Record)


class Observer(Protocol):
    """Whoever shows progress to the user."""

    interrupted: bool

    def on_record(self, record: Record) -> None: ...

    def on_output(self, block: bytes) -> None: ...

    def on_retry(self, why: str) -> None: ...


@dataclass
class Attempt:
    records: list[Record]
    end: JobEnded
    seconds: float

    def of(self, kind: type[R]) -> list[R]:
        return [record for record in self.records if isinstance(record, kind)]

    def without_examinations(self) -> Attempt:
        """Only what concerns the script, for when the loaders' records have been kept already."""
        return Attempt([*self.of(ScriptRecord)], self.end, self.seconds)

    @property
    def crash(self) -> Crash | None:
        """The first cause, if the script as a whole failed."""
        crashes = sorted(self.of(Crash), key=lambda crash: crash.time)
        return crashes[0] if any(crash.main for crash in crashes) else None


def run(
    target: Target,
    plan: Plan,
    ranks: int | None,
    observer: Observer,
    inheriting: RunFolder | None = None,
    afterwards: Callable[[Attempt, RunFolder], None] | None = None,
) -> Attempt:
    """`afterwards` is called when the job's processes are gone and its files are still there."""
    started = time.monotonic()
    plan = copy.deepcopy(plan)
    with workspace.create(plan, target) as (folder, environment):
        if inheriting is not None:
            workspace.inherit(folder, inheriting)
        writable = [*plan.writable, *plan.caches] if plan.landlock else None
        job = Job(target.command(ranks), environment, folder.root, writable, observer.on_output)
        try:
            supervisor = Supervisor(job, plan, folder, observer.on_record)
            end = supervisor.run(lambda: observer.interrupted)
            result = Attempt([*supervisor.records, end], end, time.monotonic() - started)
            if afterwards is not None:
                job.end_processes()
                afterwards(result, folder)
        finally:
            job.close()
    end.output, end.attempt = job.output, plan.attempt
    return result
