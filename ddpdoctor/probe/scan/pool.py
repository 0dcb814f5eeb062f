"""Keep scanners running: hand out tasks, and notice when one dies, hangs or grows."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from ...evidence.base import Failure
from ...evidence.scan import FaultKind
from ...evidence.units import size_text
from ...protocol import heartbeat
from ...protocol.stacks import ask_for_stack, death
from ..core.process import process
from ..introspect import usage
from .assignment import Assignment
from .results import Fault
from .scanner import Scanner
from .streams import StreamScanner

Task = tuple[Any, ...]
_WATCH_SECONDS = 0.1
_LAST_WORDS = ("done", "collated", "made", "broken")


@dataclass(eq=False)
class Slot:
    number: int
    process: Any
    pipe: Any
    heartbeat: heartbeat.Heartbeat
    baseline: int
    task: Task = ()
    given_at: float = 0.0
    history: list[range] = field(default_factory=list)
    # The time and CPU use at which the scanner was last seen to compute.
    last_busy: tuple[float, float] = (-math.inf, 0.0)
    # Its latest sign of life, and the job's time when that was noticed.
    last_heard: tuple[float, float] = (0.0, 0.0)


class Pool:
    """`run` yields each slot's messages, `("lost", fault, stage)`, and now and then `("tick",)`."""

    def __init__(self, assignment: Assignment, size: int) -> None:
        self._assignment, self.size = assignment, size
        self._slots: list[Slot] = []
        self._max_memory = process.plan.max_memory or process.plan.free_memory // (size + 1)

    def run(
        self, next_task: Callable[[], Task | None], fresh: bool
    ) -> Generator[tuple[Slot, Task], None, None]:
        from multiprocessing.connection import wait

        watch_at = 0.0
        try:
            while self._hand_out(next_task):
                busy = [slot for slot in self._slots if slot.task]
                ready = wait([slot.pipe for slot in busy], _WATCH_SECONDS)
                is_due = time.monotonic() > watch_at
                for slot in busy:
                    if slot.pipe in ready or is_due:
                        yield from self._attend(slot, fresh, is_due)
                if is_due:
                    watch_at = time.monotonic() + _WATCH_SECONDS
                    yield busy[0], ("tick",)
        finally:
            for slot in list(self._slots):
                self._retire(slot)

    def _hand_out(self, next_task: Callable[[], Task | None]) -> bool:
        while sum(bool(slot.task) for slot in self._slots) < self.size:
            task = next_task()
            if task is None:
                break
            slot = next((slot for slot in self._slots if not slot.task), None) or self._fork(task)
            slot.task, slot.given_at = task, time.monotonic()
            with contextlib.suppress(OSError):  # its death is noticed with the others
                slot.pipe.send(task)
        return any(slot.task for slot in self._slots)

    def _fork(self, task: Task) -> Slot:
        import multiprocessing

        context = multiprocessing.get_context("fork")
        number = min(set(range(self.size)) - {slot.number for slot in self._slots})
        near, far = context.Pipe()
        beat = heartbeat.Heartbeat()
        is_stream = self._assignment.facts.stream
        scanner = (StreamScanner if is_stream else Scanner)(self._assignment, far, beat)
        as_worker = task[1:3] if is_stream else (number, self.size)
        child = context.Process(target=scanner.serve, args=as_worker, daemon=False)
        settings = multiprocessing.current_process()._config  # type: ignore[attr-defined]
        was_daemon = settings.pop("daemon", False)  # a daemonic rank may not have children
        baseline = usage.private_memory(os.getpid())
        try:
            child.start()
        finally:
            settings["daemon"] = was_daemon
        far.close()
        self._slots.append(Slot(number, child, near, beat, baseline))
        return self._slots[-1]

    def _attend(self, slot: Slot, fresh: bool, is_due: bool) -> Iterator[tuple[Slot, Task]]:
        is_dead = is_due and slot.process.exitcode is not None
        try:
            for _ in range(1000):
                if not slot.pipe.poll():
                    break
                message = slot.pipe.recv()
                yield slot, message
                if message[0] in _LAST_WORDS:
                    slot.task = ()
                    if fresh or message[0] == "broken":
                        self._retire(slot)
                    return
        except (EOFError, OSError):
            slot.process.join(5)
            is_dead = True
        trouble = self._trouble(slot, is_dead) if is_due or is_dead else None
        if trouble is not None:
            yield slot, trouble
            self._retire(slot)

    def _trouble(self, slot: Slot, is_dead: bool) -> Task | None:
        plan, pid = process.plan, slot.process.pid
        dump = process.folder.stack(pid)
        beat_at, stage, position = slot.heartbeat.read()
        read = slot.heartbeat.files(self._assignment.facts.stream)
        kind: FaultKind
        if is_dead:
            kind, failure = "crash", death(slot.process.exitcode or 0, dump, plan.user_package)
        elif usage.private_memory(pid) - slot.baseline > self._max_memory:
            grown = f"the process grew by more than {size_text(self._max_memory)}"
            kind, failure = "memory", Failure("", grown)
        elif waited := self._overdue(slot, max(beat_at, slot.given_at)):
            kind, failure = "hang", Failure("", f"no result after {waited:g} s")
        else:
            return None
        if not is_dead:
            failure.frames = ask_for_stack(pid, dump, plan.user_package)
        return ("lost", Fault(position, kind, failure, read), heartbeat.STAGES[stage])

    def _overdue(self, slot: Slot, sign_of_life: float) -> float:
        now, plan = process.now(), process.plan
        if sign_of_life != slot.last_heard[0]:
            slot.last_heard = (sign_of_life, now)
        since = slot.last_heard[1]
        if now - since < plan.sample_timeout / 2:
            return 0
        used = usage.cpu_seconds(slot.process.pid)
        if used > slot.last_busy[1] + 0.1:
            slot.last_busy = (now, used)
        is_busy = now - slot.last_busy[0] < plan.sample_timeout / 4
        limit = plan.busy_timeout if is_busy else plan.sample_timeout
        return limit if now - since > limit else 0

    def _retire(self, slot: Slot) -> None:
        self._slots.remove(slot)
        slot.process.kill()
        slot.process.join()
        slot.pipe.close()
        slot.heartbeat.close()
        for note in (process.folder.stack, process.folder.opened):
            with contextlib.suppress(OSError):
                os.unlink(note(slot.process.pid))
        slot.process.close()
