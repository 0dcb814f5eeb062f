"""Run the job as often as it takes to examine everything, and to be sure of what failed."""

from __future__ import annotations

import re
import time
from dataclasses import replace
from functools import partial

from ..errors import WrongUse
from ..evidence.base import Attribution, Record, ScriptRecord
from ..evidence.devices import Accelerator
from ..evidence.job import Crash, Finished, JobEnded, Launched, Machine, NotExamined, StageReleased
from ..evidence.loaders import Loader, LoaderBuilt, LoaderTaken, TrialEnded
from ..evidence.rehearsal import Stepped
from ..evidence.scan import BadSample, ScanEnded
from ..evidence.view import Evidence
from ..paths import place_text
from ..protocol.plan import Plan, RunFolder
from ..protocol.seat import DEFAULT_RANKS, USUAL_NODE
from . import attempt, attribution, real_size
from .attempt import Attempt, Observer
from .machine import guard_obstacle
from .target import Target

_MAX_ATTEMPTS = 12
# What a confirming attempt may spend in loops that were cut short before.
_CONFIRMING_SECONDS = 60.0
# What the programs of a shell script may spend on training, where the command is not to train.
_STAGES_SECONDS = 180.0


class Examination:
    def __init__(self, target: Target, plan: Plan, observer: Observer) -> None:
        self._target, self._plan, self._observer = target, plan, observer
        self._ranks = plan.nproc if (plan.nproc or 0) > 1 else None
        # From earlier attempts, whose trials still count.
        self._kept: list[Record] = []
        self._written: set[str] = set()

    def run(self, machine: Machine) -> Evidence:
        if obstacle := guard_obstacle():
            return self._not_run(machine, obstacle)
        last = self._first_attempt()
        if self._needs_launcher(last):
            self._ranks = self._plan.nproc or DEFAULT_RANKS
            last = self._attempt(f"the script needs a launcher; starting {self._ranks} ranks")
        last = self._with_a_full_node(self._with_enough_devices(last))
        last = self._with_kernels(self._with_one_device(last))
        last = self._through_the_stages(self._at_real_size(last))
        last = self._without_stand_in(self._confirm(self._complete(last)))
        self._reject_wrong_use(last)
        self._follow_up(last, machine)
        if self._observer.interrupted:  # it may have been in a further run
            last.end.how = "interrupted"
        last.end.written = sorted(self._written)
        return Evidence(
            self._plan.command, self._target.label, [machine, *self._kept, *last.records]
        )

    def _not_run(self, machine: Machine, obstacle: str) -> Evidence:
        why = (
            f"it was not started, since the guard cannot protect your files here ({obstacle}). "
            "It must be allowed to use ptrace and seccomp on its own children"
        )
        records = [
            machine,
            NotExamined("the job", why, blocking=True),
            JobEnded("not-run", None, "", []),
        ]
        return Evidence(self._plan.command, self._target.label, records)

    def _first_attempt(self) -> Attempt:
        return self._attempt()

    def _afterwards(self, plan: Plan, result: Attempt, folder: RunFolder) -> None:
        """While the files that an attempt wrote are still there."""

    def _follow_up(self, last: Attempt, machine: Machine) -> None:
        """Once the last attempt is settled."""
        loaders = self._loaders(last)
        is_starved = any(0 in (facts.real_batches or ()) for facts in loaders)
        if is_starved and real_size.is_shrunk(last) and self._can_retry(last):
            self._observer.on_retry("building its loaders at the real job's size")
            plan = replace(self._plan, side_run="real-size", makes_up_peers=True, at_real_size=True)
            plan.deadline = self._deadline(last.seconds + _CONFIRMING_SECONDS)
            real_size.correct_shares(loaders, self._side_attempt(plan, self._target))

    def _loaders(self, last: Attempt) -> list[Loader]:
        return [record for record in [*self._kept, *last.records] if isinstance(record, Loader)]

    def _side_attempt(
        self, plan: Plan, target: Target, inheriting: RunFolder | None = None
    ) -> Attempt:
        result = attempt.run(target, plan, self._ranks, self._observer, inheriting)
        self._take_in(result, plan)
        return result

    def _attempt(self, why: str = "", **changes: object) -> Attempt:
        if why:
            self._observer.on_retry(why)
        plan = replace(self._plan, **changes)  # type: ignore[arg-type]
        self._plan.attempt += 1
        result = attempt.run(
            self._target, plan, self._ranks, self._observer, None, partial(self._afterwards, plan)
        )
        self._take_in(result, plan)
        return result

    def _take_in(self, result: Attempt, plan: Plan) -> None:
        attribution.attribute_crash(result, plan)
        if plan.makes_up_peers and not plan.side_run and self._plan.makes_up_peers:
            real_size.attribute_without_control(result)
        self._written.update(result.end.written)

    def _deadline(self, seconds: float) -> float:
        deadline = time.monotonic() + seconds
        return min(deadline, self._plan.deadline or deadline)

    def _can_retry(self, last: Attempt) -> bool:
        return (
            not (last.is_cut_off or self._observer.interrupted)
            and self._plan.attempt < _MAX_ATTEMPTS
        )

    def _needs_launcher(self, last: Attempt) -> bool:
        wanted = last.crash is not None and "world-size" in last.crash.suspects and last.crash.main
        wanted = wanted and not last.of(Launched)  # it starts its ranks itself
        return (
            wanted and not self._ranks and self._target.can_add_launcher and self._can_retry(last)
        )

    def _with_enough_devices(self, last: Attempt) -> Attempt:
        """Our launcher sees to that itself. A script that starts its own ranks does not."""
        seen = last.of(Accelerator)
        are_real = bool(seen) and not any(each.simulated for each in seen)
        is_short = are_real and any(launch.ranks > seen[0].count for launch in last.of(Launched))
        if not (is_short and last.crash and self._can_retry(last)):
            return last
        self._plan.needs_stand_in = True
        return self._attempt("it starts more ranks than there are devices; using the stand-in")

    def _with_a_full_node(self, last: Attempt) -> Attempt:
        """Without a launcher, only the script knows how many devices it needs."""
        found = real_size.devices_turned_down(last)
        if found is None or not self._can_retry(last):
            return last
        why = f"it may need more devices; offering {USUAL_NODE}"
        again = self._attempt(why, needs_stand_in=True, devices=USUAL_NODE)
        if real_size.is_same(last.crash, again.crash) or not real_size.has_taken_devices(again):
            return last
        if not found.simulated:  # the cure must be their number, and not the stand-in
            why = "trying the stand-in with as many devices as this machine has"
            control = self._attempt(why, needs_stand_in=True, devices=found.count)
            if not real_size.is_same(last.crash, control.crash):
                return last
        self._plan.needs_stand_in, self._plan.devices = True, USUAL_NODE
        return again

    def _with_one_device(self, last: Attempt) -> Attempt:
        """That a job without a launcher has two devices is our choice."""
        has_counted = any(seen.was_counted and seen.count > 1 for seen in last.of(Accelerator))
        is_suspect = has_counted and attribution.may_come_from_stand_in(last)
        if not is_suspect or last.of(Launched) or not self._can_retry(last):
            return last
        again = self._attempt("trying again with one device", devices=1)
        if again.is_cut_off or attribution.may_come_from_stand_in(again):
            return last
        self._plan.devices = 1
        return again

    def _with_kernels(self, last: Attempt) -> Attempt:
        if not (last.crash and last.crash.may_come_from("hidden-kernels")):
            return last
        if not self._can_retry(last):
            why = "it needs a library of GPU kernels, which the stand-in hides"
            last.crash.failure.attribution = Attribution("stand-in", "guessed", why)
            return last
        why = "it may need a library of GPU kernels; no longer hiding them"
        again = self._attempt(why, shows_kernels=True)
        # The line that imports it may now fail for want of something else.
        is_same = again.crash and again.crash.failure.headline == last.crash.failure.headline
        if is_same or len(again.of(Stepped)) < len(last.of(Stepped)):
            return last
        self._plan.shows_kernels = True
        return again

    def _at_real_size(self, last: Attempt) -> Attempt:
        """Carry on with made-up peers, if the job fails only because it has too few real ones."""
        # In a batch script, no other node would start the ranks that a lone process waits for.
        is_alone = self._target.batch is not None and not last.of(Launched)
        is_waiting = real_size.awaits_other_nodes(last) and not is_alone
        has_left = real_size.has_left_at_once(last)
        is_suspect = is_waiting or has_left or real_size.may_come_from_shrinking(last)
        if not is_suspect or not self._can_retry(last):
            return last
        crash = last.crash
        failed = {other.rank for other in last.of(Crash) if real_size.is_same(crash, other)}
        second_rank = min(failed, default=0)  # the fault may be that rank's alone
        again = self._attempt(
            "trying it with as many ranks as the real job has",
            makes_up_peers=True,
            at_real_size=True,
            second_rank=second_rank,
        )
        if crash is not None and not self._is_cured(crash, last, again):
            return last
        if has_left and not (again.crash or real_size.has_begun(again)):
            return last
        self._plan.makes_up_peers = self._plan.at_real_size = True
        self._plan.second_rank = second_rank
        real_size.attribute_without_control(again)
        return again

    def _is_cured(self, crash: Crash, small: Attempt, large: Attempt) -> bool:
        """Or whether the real job fails in another way, which is then the one to report."""
        other = large.crash
        if other is not None and real_size.is_same(crash, other):
            return other.failure.message != crash.failure.message and not small.of(Stepped)
        if other and not (other.failure.attribution or real_size.made_up_answer(large)):
            return True
        got_further = len(large.of(Stepped)) > len(small.of(Stepped)) or bool(
            not small.of(Stepped) and len(large.of(LoaderBuilt)) > len(small.of(LoaderBuilt))
        )
        if not got_further and (other or large.end.how not in ("done", "exited")):
            if large.is_cut_off and not real_size.may_need_real_peers(small, self._plan.trains):
                why = "it failed on two ranks, and the run at its real size did not finish"
                crash.failure.attribution = Attribution("world-size", "guessed", why)
            return False
        if not real_size.may_need_real_peers(small, self._plan.trains):
            return True
        control = self._attempt("trying two ranks with made-up peers", makes_up_peers=True)
        return real_size.is_same(crash, control.crash)

    def _through_the_stages(self, last: Attempt) -> Attempt:
        """What fails after a stopped program may only lack what that would have written."""
        since = next((record.time for record in last.of(StageReleased)), None)
        later = [record for record in last.records if since and record.time > since]
        failures = [r.failure for r in later if isinstance(r, (Crash, TrialEnded, BadSample))]
        doubtful = [failure for failure in failures if failure and not failure.attribution]
        is_empty = any(isinstance(record, Loader) and record.length == 0 for record in later)
        if not (doubtful or is_empty):
            return last
        if not self._plan.trains and self._can_retry(last):
            deadline = self._deadline(last.seconds + _STAGES_SECONDS)
            why = "a later command fails; letting the programs before it train"
            again = self._attempt(why, runs_stages_through=True, deadline=deadline)
            if again.end.how in ("done", "exited"):
                self._plan.runs_stages_through = True
                return again
        why = "it fails after an earlier program was stopped, and may need what that writes"
        for failure in doubtful:
            failure.attribution = Attribution("stopping", "guessed", why)
        last.records.insert(-1, NotExamined("the rest of the shell script", why, blocking=True))
        return last

    def _keep(self, earlier: Attempt) -> None:
        """The next attempt skips what this one settled."""
        self._kept += [r for r in earlier.records if not isinstance(r, ScriptRecord)]
        settled = self._plan.settled
        settled.update({result.trial.id: result.outcome for result in earlier.of(TrialEnded)})
        settled.update({f"scan-{scan.loader}": "ok" for scan in earlier.of(ScanEnded)})

    def _complete(self, last: Attempt) -> Attempt:
        """A trial may take the script's process with it; start it again for what is left."""
        while self._can_retry(last):
            before = (len(self._plan.settled), len(self._plan.examine_when_built))
            taken = {r.key for r in [*self._kept, *last.records] if isinstance(r, LoaderTaken)}
            untaken = [r.key for r in last.of(LoaderBuilt) if r.key not in taken]
            results = [r for r in [*self._kept, *last.records] if isinstance(r, TrialEnded)]
            ended = {result.trial.id for result in results}
            has_trials_left = any(
                trial.id not in ended for loader in last.of(Loader) for trial in loader.trials
            )
            was_cut_off = not last.crash and (has_trials_left or not last.of(Finished))
            can_go_on = any(r.outcome == "ok" and r.trial.purpose == "matrix" for r in results)
            if not was_cut_off and not untaken:
                break
            if last.end.how == "idle" and not untaken:
                break
            if was_cut_off and not (untaken or has_trials_left or can_go_on):
                break
            if last.crash or last.of(Finished) or last.end.how == "idle":
                self._plan.examine_when_built = list({*self._plan.examine_when_built, *untaken})
            fresh = ended - self._plan.settled.keys()
            if not fresh and before[1] == len(self._plan.examine_when_built):
                break
            self._keep(last)
            last = self._attempt("the script's process was lost; starting it again for the rest")
        return last

    def _confirm(self, last: Attempt) -> Attempt:
        """What failed after we fed or shortened a loop must fail with the real loader too."""
        crash = last.crash
        doubtful_crash = crash is not None and crash.may_come_from("replay")
        results = [r for r in [*self._kept, *last.records] if isinstance(r, TrialEnded)]
        doubtful = [r for r in results if r.after_cut and r.failure and not r.culprits]
        if not doubtful_crash and not doubtful:
            return last
        is_broken = any(r.trial.as_configured and r.failure and r not in doubtful for r in results)
        if self._can_retry(last) and not is_broken and not last.of(BadSample):
            kept, settled = list(self._kept), dict(self._plan.settled)
            self._keep(last)
            for result in doubtful:
                del self._plan.settled[result.trial.id]
            deadline = self._deadline(last.seconds + _CONFIRMING_SECONDS)
            again = self._attempt(
                "confirming with the real loaders", real_batches=True, deadline=deadline
            )
            if again.end.how in ("done", "exited", "interrupted"):
                return again
            self._kept, self._plan.settled = kept, settled
        if crash is not None and doubtful_crash:
            crash.failure.attribution = Attribution(
                "replay",
                "guessed",
                f"it raised {crash.failure.short_headline} after ddpdoctor had shortened its "
                "loops, and that could not be confirmed with the real loaders",
            )
        return last

    def _without_stand_in(self, last: Attempt) -> Attempt:
        """A crash that has to do with devices is the user's only if it needs no stand-in."""
        crash = last.crash
        if crash is None or not attribution.may_come_from_stand_in(last):
            return last
        failure = crash.failure
        cause = attribution.blame_stand_in(failure)
        if not self._can_retry(last):
            return last
        self._keep(last)
        self._plan.accelerator = "none"
        again = self._confirm(self._complete(self._attempt("trying again without the stand-in")))
        if again.crash is None:
            where = f" from {place_text(failure.place)} on" if failure.place else ""
            self._kept.append(NotExamined(f"the script's use of devices{where}", cause.text))
            return again
        other = again.crash.failure
        if (other.headline, other.place) == (failure.headline, failure.place):
            return again
        self._keep(again)
        return last.without_examinations()

    def _reject_wrong_use(self, last: Attempt) -> None:
        crash = last.crash
        if crash is None or crash.kind not in ("target", "arguments"):
            return
        if crash.kind == "target":
            raise WrongUse(crash.failure.message.rpartition(f"{self._plan.python}: ")[2])
        complaint = crash.complaint or _printed_complaint(last.end.output) or crash.failure.headline
        if self._target.has_launcher and "unrecognized arguments: --local-rank" in complaint:
            crash.kind, crash.failure.message = "launcher-argument", complaint
            return
        raise WrongUse(
            f"{self._target.label} rejected its arguments: {complaint}",
            f"The script's own arguments go after --, as in: "
            f"ddpdoctor {self._plan.command} {self._target.label} -- --epochs 1",
        )


def _printed_complaint(output: str) -> str:
    """Of a parser that only prints it. It is labelled; a usage text may mention errors too."""
    found = re.findall(r"^(?:\S+: )?error\b[^:\n]*: *(.+)", output, re.I | re.M)
    return found[-1].strip() if found else ""
