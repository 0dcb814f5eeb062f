"""Follow one attempt: gather its evidence, and decide when it is over."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from ..evidence.base import Frame, Record, innermost_user_frame
from ..evidence.extremes import DealingBegan, DealingEnded
from ..evidence.full_size import TooLarge
from ..evidence.job import (
    FATAL_SIGNALS,
    Crash,
    Died,
    DiedInShutdown,
    Ending,
    Finished,
    JobEnded,
    Launched,
    NotExamined,
    Participant,
    Rendezvous,
    ScriptStarted,
    StageReleased,
    Starting,
    Usage,
)
from ..evidence.loaders import Loader, TrialEnded, TrialStarted, WorkerStarted
from ..evidence.rehearsal import WantsLauncher
from ..evidence.resuming import SavedMidway
from ..evidence.scan import ScanEnded, ScanProgress, ScanSnapshot
from ..paths import place_text
from ..protocol.log import Reader, Writer
from ..protocol.plan import NUDGE_SIGNAL, Plan, RunFolder
from ..protocol.stacks import death, read_dump
from . import machine, scan_state
from .activity import Activity, UsageMeter
from .clock import JobClock
from .job import Job
from .kept_files import KeptFiles
from .ranks import RankWatch
from .stages import MOST_STAGES, Stages, is_alive
from .watchdog import Watchdog

# A scan has every core in use, and watches its own processes.
_POLL, _POLL_IN_SCAN, _LISTING_IN_SCAN = 0.05, 0.3, 2.0
_NUDGE_SECONDS = 1.0
_QUIET_BEFORE_NUDGE = 2.0
# Once one process has finished: how long the others may idle before we ask them to finish too, and
# how long we then wait for their answer.
_IDLE_BEFORE_ASKING = 3.0
_ANSWER_SECONDS = 3.0
_PAUSED_SECONDS = 600.0
_STARTING_SECONDS = 15.0
_MISSING_PEERS_SECONDS = 10.0
_IDLE_IN_DEALING, _QUIET_IN_DEALING = 10.0, 60.0
# A rank can fill a gigabyte between two looks, and the kernel must not be the one to end it.
_MOST_RESERVE, _RESERVE_SHARE = 1536 << 20, 0.1


class Supervisor:
    def __init__(
        self, job: Job, plan: Plan, folder: RunFolder, on_record: Callable[[Record], None]
    ) -> None:
        self._job, self._plan, self._folder, self._on_record = job, plan, folder, on_record
        self._reader = Reader(folder.evidence)
        self._writer = Writer(folder.evidence)
        self.records: list[Record] = []
        self._clock = JobClock(folder.clock, plan.cpus, [os.getpid(), job.keeper_pid])
        self._activity, self._usage = Activity(self._clock.now), UsageMeter()
        self._ranks = RankWatch(plan, folder, self._clock.now)
        self._watchdogs: dict[int, Watchdog] = {}
        self._known_hangs: list[Frame] = []
        self._scanning: set[int] = set()
        self._dealing: set[int] = set()
        self._stages = Stages(job, folder)
        self._begin_stage()
        self._has_crashed = self._lost_a_trial = self._is_to_restart = False
        self._is_too_large = False
        self._heard_at = self._nudged_at = self._told_at = self._clock.now()
        self._memory_at = self._listed_at = time.monotonic()
        self._listed: list[psutil.Process] = []
        self._left_at: Frame | None = None
        self.midway: KeptFiles | None = None

    def _begin_stage(self) -> None:
        self._participants: set[int] = set()
        self._finished: dict[int, str] = {}
        self._joining: dict[int, Rendezvous] = {}
        self._world_size, self._has_loader = 1, False
        self._asked_at: float | None = None

    def run(self, is_interrupted: Callable[[], bool]) -> JobEnded:
        while True:
            self._job.wait_for_news(_POLL_IN_SCAN if self._scanning else _POLL)
            self._clock.tick(self._processes, [record.pid for record in self._take_news()])
            self._keep_track()
            how: Ending | None = "interrupted" if is_interrupted() else self._verdict()
            if how:
                break
        if how == "exited":
            self._record_exit()
        self._take_news()
        self._reader.close()
        self._writer.close()
        return JobEnded(how, self._job.status, "", [], place=self._left_at)

    def _keep_track(self) -> None:
        now = self._clock.now()
        if (usage := self._usage.take(self._processes)) is not None:
            self._emit(usage)
        if (
            not self._has_loader
            and now > self._heard_at + _STARTING_SECONDS
            and now > self._told_at + _STARTING_SECONDS
        ):
            self._told_at = now
            self._on_record(Starting(self._place()))

    def _emit(self, record: Record, pid: int = 0, rank: int = 0, when: float = 0.0) -> None:
        record.pid, record.rank = pid, rank
        record.attempt, record.time = self._plan.attempt, when or time.monotonic()
        record.script_stage = self._stages.current
        with contextlib.suppress(OSError):  # the job may have filled the disk
            self._writer.write(record)

    def _take_news(self) -> list[Record]:
        news = self._reader.read_new()
        for record in news:
            if not isinstance(record, Usage):
                self._heard_at = self._clock.now()
            self._note(record)
            self._on_record(record)
            if isinstance(record, ScanProgress) and isinstance(self.records[-1], ScanProgress):
                self.records.pop()  # keep only the latest, as a long scan sends very many
            self.records.append(record)
        return news

    def _note(self, record: Record) -> None:
        pid = record.pid
        self._ranks.note(record)
        if self._stages.note(record):
            self._begin_stage()
        match record:
            case WantsLauncher():
                self._is_to_restart = True
            case TooLarge(goes_on=False):
                self._is_too_large = True
            case Launched(is_shrunk=True, script_stage=0) if self._plan.stops_at_large_launch:
                self._is_to_restart = True
            case Participant(world_size=size) | Launched(ranks=size):
                self._world_size = max(self._world_size, size)
                if isinstance(record, Participant):
                    self._participants.add(pid)
            case Rendezvous(joined=False):
                self._joining[pid] = record
            case Rendezvous():
                self._joining.pop(pid, None)
            case Finished(reason=reason):
                self._finished[pid] = reason
            case Crash(main=True):
                self._has_crashed = True
            case Died():
                self._record_death(record)
            case Loader():
                self._has_loader = True
            case TrialStarted():
                self._watchdogs[pid] = Watchdog(
                    record, self._plan, self._folder, self._known_hangs, self._clock.now
                )
            case WorkerStarted(trial=trial):
                for watchdog in self._watchdogs.values():
                    if watchdog.start.trial.id == trial:
                        watchdog.add_worker(pid)
            case TrialEnded() if pid in self._watchdogs:
                self._watchdogs.pop(pid).close()
            case ScanProgress(loader=key, done=done):
                self._scanning.add(pid)
                self._usage.scanned[key, pid] = done
            case ScanSnapshot():
                self._save(record)
            case ScanEnded():
                self._scanning.discard(pid)
            case DealingBegan():
                self._dealing.add(pid)
            case DealingEnded(has_stopped=has_stopped):
                self._dealing = set() if has_stopped else self._dealing - {pid}
            case SavedMidway():
                self._keep_files(record)

    def _keep_files(self, saved: SavedMidway) -> None:
        """Of a shell script's programs, the first that saves is the one that gets resumed."""
        flag = Path(self._folder.kept_flag(saved.script_stage, saved.steps))
        first = next((r for r in self.records if isinstance(r, SavedMidway)), saved)
        if first.script_stage == saved.script_stage and not flag.exists():
            self.midway = KeptFiles.left_in(self._folder, self.records).as_of(saved.time)
        with contextlib.suppress(OSError):  # the job may have filled the disk
            flag.touch()

    def _save(self, snapshot: ScanSnapshot) -> None:
        try:
            scan_state.update(self._plan.state_path, snapshot)
        except OSError as error:
            self._emit(
                NotExamined(
                    "saving the scan's progress", f"{self._plan.state_path}: {error.strerror}"
                )
            )

    def _processes(self) -> Iterator[psutil.Process]:
        if not self._scanning or time.monotonic() > self._listed_at + _LISTING_IN_SCAN:
            self._listed, self._listed_at = self._job.processes(), time.monotonic()
        yield from self._listed

    def _verdict(self) -> Ending | None:
        """How the attempt ends, or nothing while it goes on."""
        now = time.monotonic()
        self._activity.sample(p for p in self._processes() if p.pid not in self._ranks.spinning)
        may_go_on = self._plan.has_stages and self._job.status == 0
        if self._job.status is not None and not (
            may_go_on and self._stages.goes_on_in_background(self._clock.now())
        ):
            return "exited"
        if self._job.has_lost_keeper:
            return self._give_up("stalled", "the process of ddpdoctor's that guards the job died")
        if self._is_to_restart:
            return "done"
        if self._plan.deadline and now > self._plan.deadline:
            return self._give_up("timeout", "the time limit was reached")
        if self._clock.stood_still_for > _PAUSED_SECONDS:
            return self._give_up("timeout", "its processes were paused for ten minutes")
        if now > self._memory_at:
            self._memory_at = now + 0.1
            limit, free, _ = machine.memory()
            if free < min(_MOST_RESERVE, limit * _RESERVE_SHARE, self._plan.free_memory / 2):
                return self._give_up("memory", "this machine was about to run out of memory")
        if self._lost_a_trial or self._has_stuck_trial():
            return "stalled"
        if self._watchdogs or any(map(is_alive, self._scanning)):
            return None
        if self._is_dealing():
            return None
        if self._is_too_large:  # only now, as another rank's trial or scan still counts
            return "done"
        how = self._verdict_on_script(self._clock.now())
        has_next = self._plan.has_stages and not self._has_crashed and self._job.status is None
        return self._release_stage() if how == "done" and has_next else how

    def _is_dealing(self) -> bool:
        """A scan is trying batches on the model, in a script that has finished otherwise."""
        quiet = self._clock.now() - self._heard_at
        is_stuck = min(quiet, self._activity.idle_seconds()) > _IDLE_IN_DEALING
        is_lost = self._has_crashed or is_stuck or quiet > _QUIET_IN_DEALING
        return not is_lost and any(map(is_alive, self._dealing))

    def _release_stage(self) -> Ending | None:
        stopped = [pid for pid, reason in self._finished.items() if reason != "end"]
        why = "one of its processes could not be stopped"
        if self._stages.current + 1 >= MOST_STAGES:
            why = f"ddpdoctor examines at most {MOST_STAGES} programs of a shell script"
        elif not any(map(is_alive, self._participants - self._finished.keys())):
            self._emit(StageReleased())
            if self._stages.release(stopped):
                self._begin_stage()
                return None
        self._emit(NotExamined("the rest of the shell script", why, blocking=True))
        return "done"

    def _verdict_on_script(self, now: float) -> Ending | None:
        waiting = [pid for pid in self._participants if pid not in self._finished]
        self._ranks.look_for_spinning(now - self._heard_at)
        idle = min(self._activity.idle_seconds(), now - self._heard_at)
        if not self._has_crashed and (conclusion := self._ranks.conclusion(idle)) is not None:
            for record in conclusion:
                self._emit(record)
            return "diverged"
        is_parked = any(reason != "end" for reason in self._finished.values())
        all_arrived = len(self._participants) >= self._world_size
        if is_parked and not waiting and (all_arrived or self._has_crashed or self._is_deserted()):
            return "done"
        if self._asked_at is not None:
            if now - max(self._asked_at, self._heard_at) > _ANSWER_SECONDS:
                return "done"
        elif is_parked or self._job.pid in self._finished:
            only_launchers = all_arrived and all(map(self._is_launcher, waiting))
            if self._has_crashed or idle > _IDLE_BEFORE_ASKING or (is_parked and only_launchers):
                Path(self._folder.finish_flag(self._stages.current)).touch()
                self._asked_at, self._nudged_at = now, -math.inf
        elif self._joining and idle > _MISSING_PEERS_SECONDS:
            size = max(record.world_size for record in self._joining.values())
            why = f"it waits for {size} ranks, but only {len(self._joining)} were started"
            return self._give_up("idle", f"{why}; give a smaller world size, or --nproc")
        elif idle > self._plan.idle_timeout:
            return self._give_up("idle", f"it did nothing for {idle:.0f} s")
        is_quiet = self._has_loader and now - self._heard_at > _QUIET_BEFORE_NUDGE
        if (self._asked_at is not None or is_quiet) and now - self._nudged_at > _NUDGE_SECONDS:
            self._nudged_at = now
            for pid in waiting:
                with contextlib.suppress(OSError):
                    os.kill(pid, NUDGE_SIGNAL)
        return None

    def _is_deserted(self) -> bool:
        """Whether no process is left that could still come to a loader."""
        return all(process.pid in self._finished for process in self._processes())

    def _is_launcher(self, pid: int) -> bool:
        return any(isinstance(r, Launched) and r.pid == pid for r in self.records)

    def _has_stuck_trial(self) -> bool:
        """Whether a trial hangs in a way that its own process cannot get out of."""
        for watchdog in self._watchdogs.values():
            stall = watchdog.look(self._job)
            if stall is not None:
                self._emit(stall)
            stall, start = watchdog.stall, watchdog.start
            patience = _ANSWER_SECONDS * 2 if start.trial.workers else 0
            if stall is not None and self._clock.now() - watchdog.stalled_at >= patience:
                self._emit(stall.describe(TrialEnded(start.trial, "hang")), start.pid, start.rank)
                return True
        return False

    def _give_up(self, how: Ending, why: str) -> Ending:
        """Record why the attempt ends here, and the line that the script was at."""
        place = self._left_at = None if self._scanning else self._place()
        where = f" (it was at {place_text(place)})" if place else ""
        self._emit(NotExamined("the rest of the script", why + where, blocking=True))
        return how

    def _place(self) -> Frame | None:
        # Any other process may have become a program that the signal would kill.
        started = [r.pid for r in self.records if isinstance(r, (ScriptStarted, Participant))]
        for pid in filter(is_alive, dict.fromkeys(reversed(started))):
            if (place := innermost_user_frame(self._ranks.stack_of(pid))) is not None:
                return place
        return None

    def _record_exit(self) -> None:
        self._take_news()
        status = self._job.status or 0
        for pid in list(self._watchdogs):
            # A shell reports its child's signal as 128 and more.
            self._record_death(Died(pid, 128 - status if status > 128 else status))
        if not status or self._has_crashed or self._lost_a_trial:
            return
        if -status in FATAL_SIGNALS and self._was_shutting_down(self._job.pid):
            self._emit(DiedInShutdown(-status))
        elif status - 128 in FATAL_SIGNALS and any(map(self._died_in_shutdown, self._finished)):
            self._emit(DiedInShutdown(status - 128))
            self._emit(
                NotExamined("any commands after the training", "Python crashed as it shut down")
            )
        else:
            self._record_death(Died(self._job.pid, status))

    def _was_shutting_down(self, pid: int) -> bool:
        return os.path.exists(self._folder.shutdown_flag(pid))

    def _died_in_shutdown(self, pid: int) -> bool:
        """A shell does not say which child's status it passes on, so look for that child's dump."""
        return self._was_shutting_down(pid) and "Fatal" in read_dump(self._folder.stack(pid))

    def _record_death(self, news: Died) -> None:
        """The process could not say why it ended, but may have left its stack."""
        pid = news.victim
        failure = death(news.status, self._folder.stack(pid), self._plan.user_package)
        watchdog = self._watchdogs.pop(pid, None)
        if watchdog is not None:
            self._lost_a_trial = True
            self._emit(watchdog.post_mortem(failure), pid, watchdog.start.rank)
        elif not any(isinstance(r, Crash) and r.pid == pid for r in self.records):
            crash = Crash("signal" if news.status < 0 else "exit", failure, news.main)
            if any(isinstance(r, Loader) and r.pid == pid for r in self.records):
                crash.suspects = ["replay"]
            self._emit(crash, pid, when=news.time)
