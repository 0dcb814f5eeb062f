"""Run the job once."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from ..evidence.base import Attribution, Record, ScriptRecord
from ..evidence.full_size import TooLarge
from ..evidence.job import Crash, JobEnded, NotExamined
from ..evidence.rehearsal import FileUse
from ..paths import shown
from ..protocol.plan import Plan, RunFolder
from ..protocol.view import View
from . import workspace
from .guard import changes
from .job import Job
from .kept_files import KeptFiles
from .supervisor import Supervisor
from .target import Target

_PLACES_NAMED = 3
R = TypeVar("R", bound=Record)


class Observer(Protocol):
    """Whoever shows progress to the user."""

    interrupted: bool

    def on_record(self, record: Record) -> None: ...

    def on_output(self, block: bytes) -> None: ...

    def on_retry(self, why: str) -> None: ...

    def on_stage(self, command: str) -> None: ...


@dataclass
class Attempt:
    records: list[Record]
    end: JobEnded
    seconds: float
    # As a pre-emption would have left them. They are gone once `afterwards` has returned.
    midway: KeptFiles | None = None

    def of(self, kind: type[R]) -> list[R]:
        return [record for record in self.records if isinstance(record, kind)]

    def without_examinations(self) -> Attempt:
        """Only what concerns the script, for when the loaders' records have been kept already."""
        return Attempt([*self.of(ScriptRecord)], self.end, self.seconds)

    @property
    def is_whole(self) -> bool:
        return self.end.is_orderly and not self.crash

    @property
    def is_cut_off(self) -> bool:
        return self.end.how in ("interrupted", "timeout", "memory", "diverged")

    @property
    def is_to_restart_shape_only(self) -> bool:
        return not self.is_cut_off and any(not record.goes_on for record in self.of(TooLarge))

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
    inheriting: KeptFiles | None = None,
    afterwards: Callable[[Attempt, RunFolder], None] | None = None,
) -> Attempt:
    """`afterwards` is called when the job's processes are gone and its files are still there."""
    started = time.monotonic()
    plan = copy.deepcopy(plan)
    plan.has_stages = target.is_shell and plan.side_run != "resume"
    plan.adds_launcher = bool(ranks) and target.can_add_launcher
    with workspace.create(plan, target) as (folder, environment):
        if inheriting is not None:
            inheriting.copy_to(folder)
        command = target.command(plan.adds_launcher)
        job = Job(command, target.start_in, environment, folder.root, observer.on_output)
        try:
            supervisor = Supervisor(job, plan, folder, observer.on_record)
            end = supervisor.run(lambda: observer.interrupted)
            result = Attempt([*supervisor.records, end], end, time.monotonic() - started)
            result.midway = supervisor.midway
            job.end_processes()
            _add_guards_account(result, folder)
            if afterwards is not None:
                afterwards(result, folder)
        finally:
            job.close()
    end.output, end.attempt = job.output, plan.attempt
    return result


def _add_guards_account(result: Attempt, folder: RunFolder) -> None:
    view = View.as_it_is_now(folder)
    result.end.diverted = changes.diverted(view, {use.path for use in result.of(FileUse)})
    result.end.written = changes.written(view)
    if view.unwritable:
        places = ", ".join(map(shown, sorted(view.unwritable)[:_PLACES_NAMED]))
        why = "this user may not write there; the guard let the job go on as if it could"
        result.records.insert(-1, NotExamined(f"whether the job can write to {places}", why))
    # The probe has done this for exceptions. What is left died of a signal, or was no Python.
    for record in result.records:
        failure = getattr(record, "failure", None)
        denial = view.denial_before(record.pid, record.time) if failure else ""
        if failure and denial and not failure.attribution:
            failure.attribution = Attribution("guard", "seen", denial)
