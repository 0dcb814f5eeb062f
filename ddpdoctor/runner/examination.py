"""Run the job as often as it takes to examine everything, and to be sure of what failed."""

from __future__ import annotations

import re
from dataclasses import replace
from itertools import combinations

from ..errors import WrongUse
from ..evidence.base import Attribution, Record
from ..evidence.job import Crash, Finished, JobEnded, Machine, NotExamined, StageReleased
from ..evidence.loaders import Loader, LoaderBuilt, LoaderTaken, TrialEnded
from ..evidence.measures import Inspected
from ..evidence.rehearsal import SideRun
from ..evidence.scan import BadSample
from ..evidence.view import Evidence
from ..paths import place_text
from . import attribution, made_up_values, real_size
from .attempt import Attempt
from .fitting import Fitting
from .guard.readiness import guard_obstacle

# What a confirming attempt may spend in loops that were cut short before.
_CONFIRMING_SECONDS = 60.0
# What the programs of a shell script may spend on training, where the command is not to train.
_STAGES_SECONDS = 180.0


class Examination(Fitting):
    def run(self, machine: Machine) -> Evidence:
        if obstacle := guard_obstacle():
            return self._not_run(machine, obstacle)
        last = self._through_the_stages(self._fit(self._first_attempt()))
        last = self._with_other_values(self._without_stand_in(self._confirm(self._complete(last))))
        self._reject_wrong_use(last)
        self._follow_up(last)
        self._with_same_hashes(last)
        if self._observer.interrupted:  # it may have been in a further run
            last.end.how = "interrupted"
        last.end.written = sorted(self._written)
        records = [machine, *self._limits(), *self._kept, *last.records]
        return Evidence(self._plan.command, self._target.label, records)

    def _limits(self) -> list[Record]:
        return []

    def _not_run(self, machine: Machine, obstacle: str) -> Evidence:
        why = (
            f"it was not started, since the guard cannot protect your files here ({obstacle}). "
            "It must be allowed to use ptrace and seccomp on its own children"
        )
        records = [
            machine,
            NotExamined("the job", why, blocking=True),
            JobEnded("not-run"),
        ]
        return Evidence(self._plan.command, self._target.label, records)

    def _first_attempt(self) -> Attempt:
        return self._attempt()

    def _follow_up(self, last: Attempt) -> None:
        """Once the last attempt is settled."""
        loaders = self._so_far(last, Loader)
        is_starved = any(0 in (facts.real_batches or ()) for facts in loaders)
        if is_starved and real_size.is_shrunk(last) and self._can_retry(last):
            self._observer.on_retry("building its loaders at the real job's size")
            plan = replace(self._plan, side_run="real-size", makes_up_peers=True, at_real_size=True)
            plan.deadline = self._deadline(last.seconds + _CONFIRMING_SECONDS)
            real_size.correct_shares(loaders, self._side_attempt(plan, self._target))

    def _with_same_hashes(self, last: Attempt) -> None:
        """Ranks may hold other samples on purpose. They do not if one hash seed ends that."""
        seen = [r for r in self._so_far(last, Inspected) if r.hashing]
        if self._can_retry(last) and any(
            ours.loader == theirs.loader and ours.differing_fields(theirs)
            for ours, theirs in combinations(seen, 2)
        ):
            self._observer.on_retry("the ranks' samples differ; giving all one hash seed")
            plan = replace(self._plan, command="check", side_run="same-hashes", settled={})
            plan.workers, plan.start_methods = [0], ["fork"]
            plan.deadline = self._deadline(last.seconds + _CONFIRMING_SECONDS)
            variables = (*self._target.variables, ("PYTHONHASHSEED", "0"))
            result = self._side_attempt(plan, replace(self._target, variables=variables))
            last.records.append(SideRun("same-hashes", [*result.of(Inspected)]))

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
            if again.end.is_orderly:
                self._plan.runs_stages_through = True
                return again
        why = "it fails after an earlier program was stopped, and may need what that writes"
        for failure in doubtful:
            failure.attribution = Attribution("stopping", "guessed", why)
        last.records.insert(-1, NotExamined("the rest of the shell script", why, blocking=True))
        return last

    def _complete(self, last: Attempt) -> Attempt:
        """A trial may take the script's process with it; start it again for what is left."""
        while self._can_retry(last):
            before = (len(self._plan.settled), len(self._plan.examine_when_built))
            taken = {r.key for r in self._so_far(last, LoaderTaken)}
            untaken = [r.key for r in last.of(LoaderBuilt) if r.key not in taken]
            results = self._so_far(last, TrialEnded)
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
        results = {result.trial.id: result for result in self._so_far(last, TrialEnded)}.values()
        doubtful = [r for r in results if r.after_cut and r.failure and not r.culprits]
        # A worker imports the script afresh, whatever became of its loops.
        doubtful = [r for r in doubtful if r.stage != "import" or r.trial.as_configured]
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

    def _with_other_values(self, last: Attempt) -> Attempt:
        """What goes wrong in a shape-only run must do so whichever values are made up."""
        if not made_up_values.may_have_misled(last):
            return last
        if self._observer.interrupted or last.end.how in ("timeout", "memory"):
            made_up_values.attribute(last, None)
            return last
        self._keep(last)
        self._plan.is_hopeful = True
        again = self._confirm(self._attempt("trying again with other made-up values"))
        if again.end.how in ("timeout", "memory", "interrupted"):
            made_up_values.attribute(last, None)
            return last.without_examinations()
        made_up_values.attribute(again, last)
        return again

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
