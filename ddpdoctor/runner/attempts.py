"""A series of runs of one job, under a plan that they may change."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial

from ..evidence.base import Record
from ..protocol.plan import Plan, RunFolder
from . import attempt, attribution, real_size
from .attempt import Attempt, Observer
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
