"""A series of runs of one job, under a plan that they may change."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from functools import partial

from ..evidence.base import Record, ScriptRecord
from ..evidence.full_size import TooLarge
from ..evidence.loaders import TrialEnded
from ..evidence.scan import ScanEnded
from ..protocol.plan import Plan, RunFolder, scan_of
from . import attempt, attribution, real_size
from .attempt import Attempt, Observer, R
from .kept_files import KeptFiles
from .target import Target

_MAX_ATTEMPTS = 12


class Attempts:
    def __init__(self, target: Target, plan: Plan, observer: Observer) -> None:
        self._target, self._plan, self._observer = target, plan, observer
        self._ranks = plan.nproc if (plan.nproc or 0) > 1 else None
        # From earlier attempts, whose trials still count.
        self._kept: list[Record] = []
        self._written: set[str] = set()

    def _afterwards(self, plan: Plan, result: Attempt, folder: RunFolder) -> None:
        """While the files that an attempt wrote are still there."""

    def _side_attempt(
        self, plan: Plan, target: Target, inheriting: KeptFiles | None = None
    ) -> Attempt:
        result = attempt.run(target, plan, self._ranks, self._observer, inheriting)
        self._take_in(result, plan)
        if self._must_restart(result, plan):
            return self._side_attempt(plan, target, inheriting)
        return result

    def _attempt(self, why: str = "", **changes: object) -> Attempt:
        if why:
            self._observer.on_retry(why)
        return self._run(replace(self._plan, **changes))  # type: ignore[arg-type]

    def _run(self, plan: Plan) -> Attempt:
        plan.attempt = self._plan.attempt
        self._plan.attempt += 1
        result = attempt.run(
            self._target, plan, self._ranks, self._observer, None, partial(self._afterwards, plan)
        )
        self._take_in(result, plan)
        if self._must_restart(result, plan):
            self._keep(result)
            return self._run(plan)
        return result

    def _must_restart(self, result: Attempt, plan: Plan) -> bool:
        """Shape-only, which this plan then is. So are all later ones."""
        if not result.is_to_restart_shape_only:
            return False
        why = plan.too_large = self._plan.too_large
        self._observer.on_retry(f"{why}; skipping the model's heavy kernels")
        plan.shape_only = True
        if plan.deadline:
            plan.deadline = min(plan.deadline + result.seconds, self._plan.deadline or math.inf)
        return True

    def _keep(self, earlier: Attempt) -> None:
        """The next attempt skips what this one settled."""
        self._kept += [r for r in earlier.records if not isinstance(r, ScriptRecord)]
        settled = self._plan.settled
        settled.update({result.trial.id: result.outcome for result in earlier.of(TrialEnded)})
        settled.update({scan_of(scan.loader): "ok" for scan in earlier.of(ScanEnded)})

    def _so_far(self, last: Attempt, kind: type[R]) -> list[R]:
        return [record for record in [*self._kept, *last.records] if isinstance(record, kind)]

    def _take_in(self, result: Attempt, plan: Plan) -> None:
        attribution.attribute_crash(result, plan)
        if plan.makes_up_peers and not plan.side_run and self._plan.makes_up_peers:
            real_size.attribute_without_control(result)
        for record in result.of(TooLarge)[:1]:
            self._plan.shape_only, self._plan.too_large = True, record.why
        self._written.update(result.end.written)

    def _deadline(self, seconds: float) -> float:
        deadline = time.monotonic() + seconds
        return min(deadline, self._plan.deadline or deadline)

    def _can_retry(self, last: Attempt) -> bool:
        return (
            not (last.is_cut_off or self._observer.interrupted)
            and self._plan.attempt < _MAX_ATTEMPTS
        )
