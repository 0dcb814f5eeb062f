"""A rehearsal's further runs: with more turns, and at its real size."""

from __future__ import annotations

import math
import time
from dataclasses import replace

from ..evidence.base import Attribution, Failure, Record
from ..evidence.devices import Accelerator, is_real_device
from ..evidence.full_size import (
    DeviceFilling,
    DeviceLimit,
    MemoryKept,
    MemoryPeak,
    needs_the_same,
)
from ..evidence.job import (
    AnswerMadeUp,
    Launched,
    NotExamined,
    PeersMadeUp,
    Rendezvous,
    StageReleased,
)
from ..evidence.loaders import Loader
from ..evidence.rehearsal import SideRun, Stepped, WantsLauncher
from ..protocol.plan import Plan
from ..protocol.seat import DEFAULT_RANKS
from . import attribution, dealing, made_up_values, real_size
from .attempt import Attempt, Observer
from .machine import gpu_memory
from .resuming import Resuming
from .target import Target

# If a crash may come from shortening, the job is run again with these steps and epochs.
_MORE_TURNS = ((150, 4), (1500, 12))
_RETRY_SECONDS = 45.0
_EARLY_SECONDS = 60.0
# A loop that would fill less of a real device than this is not worth a further run.
_NOTABLE_SHARE = 0.02


def _refusal_of_ranks(launched: Attempt) -> Failure | None:
    """The script's own test of its settings, such as that its batches divide among the ranks."""
    crash = launched.crash
    if crash is None or launched.of(Stepped) or not crash.failure.frames:
        return None
    is_own_test = crash.failure.frames[-1].user and crash.source.startswith(("assert ", "raise "))
    return crash.failure if is_own_test else None


class Rehearsal(Resuming):
    def __init__(self, target: Target, plan: Plan, observer: Observer, resume: list[str]) -> None:
        super().__init__(target, plan, observer, resume)
        # The first run at the real size, and what it was run with.
        self._early: tuple[Attempt, tuple[object, ...]] | None = None
        self._limit = DeviceLimit(plan.gpu_memory, "--gpu-memory") if plan.gpu_memory else None
        if self._limit is None and plan.accelerator != "none" and (size := gpu_memory()):
            plan.gpu_memory, self._limit = size, DeviceLimit(size, "this machine's GPU")

    def _limits(self) -> list[Record]:
        return [self._limit] if self._limit else []

    def _first_attempt(self) -> Attempt:
        """A script that can run alone or on several ranks is rehearsed on several."""
        may_ask = self._target.can_add_launcher and not self._plan.nproc
        first = self._attempt(may_ask_for_launcher=may_ask)
        if not first.of(WantsLauncher):
            return first
        self._ranks = DEFAULT_RANKS
        launched = self._attempt(f"the script can run on several ranks; starting {self._ranks}")
        if not self._can_retry(launched):
            return launched
        if (refusal := _refusal_of_ranks(launched)) is not None:
            self._ranks = None
            why = f"its settings do not allow {DEFAULT_RANKS} ({refusal.short_headline})"
            self._kept.append(NotExamined("the job on several ranks", f"{why}; see --nproc"))
            return self._attempt("it does not take that many ranks; running it alone")
        if launched.of(Rendezvous) or launched.crash:
            return launched
        self._ranks = None
        return self._attempt("its ranks did not join each other; running it alone")

    def _confirm(self, last: Attempt) -> Attempt:
        if dealing.may_have_upset(last) and not self._observer.interrupted:
            self._plan.deals_last = False
            self._keep(last)
            last = self._attempt(
                "it failed after a short batch was brought forward; leaving that out"
            )
        return self._with_more_turns(super()._confirm(last))

    def _attempt(self, why: str = "", **changes: object) -> Attempt:
        """The real size comes first: a job may take long here, and die at once on its cluster."""
        if self._early is not None or changes.get("makes_up_peers"):
            return super()._attempt(why, **changes)
        result = super()._attempt(why, stops_at_large_launch=True, **changes)
        if not any(each.is_shrunk and not each.script_stage for each in result.of(Launched)):
            return result
        left = (self._plan.deadline or math.inf) - time.monotonic()
        early = self._as_of_real_size(min(result.seconds + _EARLY_SECONDS, left / 3))
        self._early = early, self._setting
        crash = early.crash
        if crash and not (crash.failure.attribution or crash.suspects or early.of(AnswerMadeUp)):
            changes["deadline"] = self._deadline(2 * early.seconds + _RETRY_SECONDS)
        return super()._attempt("rehearsing it on two real ranks", **changes)

    @property
    def _setting(self) -> tuple[object, ...]:
        plan = self._plan
        devices = plan.accelerator, plan.needs_stand_in, plan.devices
        return devices, plan.shows_kernels, plan.at_real_size

    def _follow_up(self, last: Attempt) -> None:
        at_real_size = self._add_real_size(last)
        has_time = not self._observer.interrupted and last.end.how != "timeout"
        if has_time and not last.crash and self._needs_forecast(last, at_real_size):
            last.records.append(self._forecast(last))

    def _add_real_size(self, last: Attempt) -> Attempt | None:
        has_last_rank = self._plan.at_real_size and not self._plan.second_rank
        is_at_fault = last.crash is not None and last.crash.failure.attribution is None
        if not real_size.is_shrunk(last) or has_last_rank or is_at_fault:
            return None
        result = self._early[0] if self._early and self._early[1] == self._setting else None
        has_time = not self._observer.interrupted and last.end.how != "timeout"
        if has_time and (result is None or result.end.how == "timeout"):
            result = self._as_of_real_size(2 * last.seconds + _RETRY_SECONDS)
        if result is not None:
            real_size.correct_shares(self._so_far(last, Loader), result)
            last.records.append(SideRun("real-size", result.records))
        return result

    def _needs_forecast(self, last: Attempt, at_real_size: Attempt | None) -> bool:
        """Beside a real device; or where two ranks need other memory than the real ones."""
        if is_real_device(last.of(Accelerator)):
            filling = max((each.total for each in last.of(DeviceFilling)), default=0)
            limit = self._limit
            return limit is not None and (limit.is_given or filling > limit.size * _NOTABLE_SHARE)
        if at_real_size is None or at_real_size.crash or not at_real_size.of(MemoryPeak):
            return False
        is_asked = bool(self._limit or self._plan.shape_only)
        return is_asked and not needs_the_same(last.records, at_real_size.records)

    def _forecast(self, last: Attempt) -> SideRun:
        """Nothing else counts of this run, in which values and peers' answers are made up."""
        self._observer.on_retry("measuring its device memory at the real job's size")
        plan = replace(self._plan, side_run="forecast", shape_only=True, second_rank=0)
        plan.makes_up_peers = plan.at_real_size = real_size.is_shrunk(last)
        plan.deadline = self._deadline(2 * last.seconds + _RETRY_SECONDS)
        result = self._side_attempt(plan, self._target)
        measured: list[Record] = [*result.of(MemoryPeak), *result.of(MemoryKept)]
        return SideRun("forecast", measured if result.is_whole else [])

    def _as_of_real_size(self, seconds: float) -> Attempt:
        plan = replace(self._plan, side_run="real-size", makes_up_peers=True, second_rank=0)
        plan.deadline = self._deadline(seconds)
        self._observer.on_retry("trying its first and last rank at the real job's size")
        result = self._side_attempt(replace(plan, at_real_size=True), self._target)
        crash = result.crash
        if crash is None or crash.failure.attribution or crash.failure.simulated:
            return result
        is_after_stop = any(release.time < crash.time for release in result.of(StageReleased))
        is_at_own_line = any(frame.user for frame in crash.failure.frames[-1:])
        if "needs-values" in crash.suspects:
            made_up_values.attribute(result, None)
        elif is_after_stop or "shortening" in crash.suspects:
            why = f"it was cut short, and then came {crash.failure.short_headline}"
            crash.failure.attribution = Attribution("stopping", "guessed", why)
        elif attribution.may_come_from_stand_in(result) and not is_at_own_line:
            attribution.blame_stand_in(crash.failure)
        elif self._plan.at_real_size or real_size.may_lack_files_of_peers(result, crash):
            real_size.attribute_without_control(result)
        elif result.of(PeersMadeUp) and (real_size.made_up_answer(result) or not is_at_own_line):
            self._observer.on_retry("trying two ranks with made-up peers")
            plan.deadline = self._deadline(2 * result.seconds + _RETRY_SECONDS)
            control = self._side_attempt(plan, self._target)
            if real_size.is_same(crash, control.crash):
                real_size.blame_made_up_peers(crash, "rerun")
            elif not real_size.has_begun(control):  # so it may not have come to that line
                real_size.blame_made_up_peers(crash, "guessed")
        return result

    def _with_more_turns(self, last: Attempt) -> Attempt:
        for steps, epochs in _MORE_TURNS:
            crash = last.crash
            if crash is None or not crash.may_come_from("shortening"):
                break
            self._keep(last)
            again = self._attempt(
                "it may have failed because its loops were shortened; giving them more turns",
                steps=max(steps, self._plan.steps * 2),
                epochs=max(epochs, self._plan.epochs),
                max_batch=None,
                patient=True,
                deadline=self._deadline(last.seconds + _RETRY_SECONDS),
            )
            why = (
                f"it raised {crash.failure.short_headline} after ddpdoctor had shortened its "
                "loops, and may well not in full; raise --steps and --epochs to see"
            )
            if again.end.how in ("timeout", "memory"):
                crash.failure.attribution = Attribution("shortening", "guessed", why)
                return last.without_examinations()
            # An error that changes with the number of turns comes from that number.
            other = again.crash
            is_suspect = other is not None and "shortening" in other.suspects
            if other and is_suspect and other.failure.message != crash.failure.message:
                is_last_try = (steps, epochs) == _MORE_TURNS[-1]
                found = Attribution("shortening", "rerun", why)
                other.failure.attribution = found if is_last_try else None
            last = again
        return last
