"""Find the ranks, devices and kernels that a job needs, where our first choice makes it fail."""

from __future__ import annotations

from dataclasses import replace

from ..evidence.base import Attribution
from ..evidence.devices import Accelerator, OnlyWithSeveralDevices
from ..evidence.job import Crash, Launched
from ..evidence.loaders import Loader, LoaderBuilt
from ..evidence.rehearsal import Stepped
from ..protocol.plan import Plan
from ..protocol.seat import DEFAULT_RANKS, USUAL_NODE
from . import attribution, real_size
from .attempt import Attempt
from .attempts import Attempts


class Fitting(Attempts):
    def fitted(self, other: Plan) -> Plan:
        """Another command's plan, which need not find out again what the job needs."""
        ours = self._plan
        plan = replace(other, nproc=other.nproc or self._ranks, accelerator=ours.accelerator)
        plan.needs_stand_in, plan.devices = ours.needs_stand_in, ours.devices
        plan.makes_up_peers, plan.at_real_size = ours.makes_up_peers, ours.at_real_size
        plan.shows_kernels, plan.second_rank = ours.shows_kernels, ours.second_rank
        plan.shape_only, plan.too_large = ours.shape_only, ours.too_large
        return plan

    def _fit(self, last: Attempt) -> Attempt:
        if self._needs_launcher(last):
            self._ranks = self._plan.nproc or DEFAULT_RANKS
            last = self._attempt(f"the script needs a launcher; starting {self._ranks} ranks")
        last = self._with_a_full_node(self._with_enough_devices(last))
        last = self._with_kernels(self._with_one_device(last))
        return self._at_real_size(last)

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
        counted = [seen for seen in last.of(Accelerator) if seen.was_counted and seen.count > 1]
        crash, is_about_devices = last.crash, attribution.may_come_from_stand_in(last)
        if crash is None or not counted or last.of(Launched) or not self._can_retry(last):
            return last
        # A library may have spread the model over them, as `device_map="auto"` does.
        has_used_them = counted[-1].simulated and counted[-1].initialised
        is_in_set_up = has_used_them and not last.of(Loader) and not last.of(Stepped)
        if not (is_about_devices or (is_in_set_up and not crash.failure.attribution)):
            return last
        again = self._attempt("trying again with one device", devices=1)
        if again.is_cut_off or attribution.may_come_from_stand_in(again):
            return last
        if not is_about_devices:
            if again.crash and not again.of(Loader) and not again.of(Stepped):
                return last
            self._kept.append(OnlyWithSeveralDevices(crash.failure, counted[-1].count))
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
        has_left = real_size.is_shrunk(last) and real_size.has_left_at_once(last)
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
        if not got_further and (other or not large.end.is_orderly):
            if large.is_cut_off and not real_size.may_need_real_peers(small, self._plan.trains):
                why = "it failed on two ranks, and the run at its real size did not finish"
                crash.failure.attribution = Attribution("world-size", "guessed", why)
            return False
        if not real_size.may_need_real_peers(small, self._plan.trains):
            return True
        control = self._attempt("trying two ranks with made-up peers", makes_up_peers=True)
        return real_size.is_same(crash, control.crash)
