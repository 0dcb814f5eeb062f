"""A rehearsal's further runs: with more turns, on its own checkpoint, and at its real size."""

from __future__ import annotations

from dataclasses import replace

from ..evidence.base import Attribution
from ..evidence.collective_matcher import CollectiveMatcher
from ..evidence.job import Machine, PeersMadeUp, Rendezvous, StageReleased
from ..evidence.rehearsal import FileUse, SideRun, WantsLauncher
from ..protocol.plan import Plan, RunFolder
from ..protocol.seat import DEFAULT_RANKS
from . import attempt, attribution, real_size
from .attempt import Attempt, Observer
from .examination import Examination
from .target import Target

# If a crash may come from shortening, the job is run again with these steps and epochs.
_MORE_TURNS = ((150, 4), (1500, 12))
_RETRY_SECONDS = 45.0


class Rehearsal(Examination):
    def __init__(self, target: Target, plan: Plan, observer: Observer, resume: list[str]) -> None:
        super().__init__(target, plan, observer)
        self._resume_arguments = resume

    def _first_attempt(self) -> Attempt:
        """A script that can run alone or on several ranks is rehearsed on several."""
        may_ask = self._target.can_add_launcher and not self._plan.nproc
        first = self._attempt(may_ask_for_launcher=may_ask)
        if not first.of(WantsLauncher):
            return first
        self._ranks = DEFAULT_RANKS
        launched = self._attempt(f"the script can run on several ranks; starting {self._ranks}")
        if launched.of(Rendezvous) or launched.crash or not self._can_retry(launched):
            return launched
        self._ranks = None
        return self._attempt("its ranks did not join each other; running it alone")

    def _confirm(self, last: Attempt) -> Attempt:
        return self._with_more_turns(super()._confirm(last))

    def _follow_up(self, last: Attempt, machine: Machine) -> None:
        has_last_rank = self._plan.at_real_size and not self._plan.second_rank
        # A job that is too large for this machine may still fail before it needs the memory.
        has_time = not self._observer.interrupted and last.end.how != "timeout"
        is_at_fault = last.crash is not None and last.crash.failure.attribution is None
        if real_size.is_shrunk(last) and has_time and not (has_last_rank or is_at_fault):
            last.records.append(SideRun("real-size", self._as_of_real_size(last).records))

    def _as_of_real_size(self, last: Attempt) -> Attempt:
        plan = replace(self._plan, side_run="real-size", makes_up_peers=True, second_rank=0)
        plan.deadline = self._deadline(2 * last.seconds + _RETRY_SECONDS)
        self._observer.on_retry("trying its first and last rank at the real job's size")
        result = self._side_attempt(replace(plan, at_real_size=True), self._target)
        crash = result.crash
        if crash is None or crash.failure.attribution:
            return result
        is_after_stop = any(release.time < crash.time for release in result.of(StageReleased))
        if is_after_stop or "shortening" in crash.suspects:
            why = f"after two steps it was stopped, and then came {crash.failure.short_headline}"
            crash.failure.attribution = Attribution("stopping", "guessed", why)
        elif self._plan.at_real_size or attribution.lacks_what_the_job_writes(crash, result):
            real_size.attribute_without_control(result)
        elif result.of(PeersMadeUp):
            self._observer.on_retry("trying two ranks with made-up peers")
            plan.deadline = self._deadline(2 * result.seconds + _RETRY_SECONDS)
            control = self._side_attempt(plan, self._target)
            if real_size.is_same(crash, control.crash):
                real_size.blame_made_up_peers(crash, "rerun")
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

    def _afterwards(self, result: Attempt, folder: RunFolder) -> None:
        is_whole = result.end.how in ("exited", "done") and not result.crash
        saved = any(use.is_write and use.is_checkpoint for use in result.of(FileUse))
        has_agreed = CollectiveMatcher(result.records).divergence is None
        if not (is_whole and saved and has_agreed) or result.of(PeersMadeUp):
            return
        self._observer.on_retry("running it again on the checkpoint that it wrote")
        plan, target = replace(self._plan, side_run="resume"), self._target
        plan.idle_timeout = min(plan.idle_timeout, result.seconds + plan.busy_timeout)
        target = replace(target, arguments=[*target.arguments, *self._resume_arguments])
        resumed = self._side_attempt(plan, target, folder)
        if self._resume_arguments:
            self._reject_wrong_use(resumed)
        result.records.append(SideRun("resume", resumed.records))

    def _side_attempt(
        self, plan: Plan, target: Target, inheriting: RunFolder | None = None
    ) -> Attempt:
        result = attempt.run(target, plan, self._ranks, self._observer, inheriting)
        self._take_in(result, plan)
        return result
