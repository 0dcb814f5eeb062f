"""A running job, as the runner holds it: its processes, its output and its exit status."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import threading
from collections.abc import Callable, Iterator

import psutil

from ..errors import WrongUse
from ..evidence.messages import without_colours
from . import head_start

_STOPPING_SECONDS = 2.0
_TAIL_BYTES = 64 << 10


class Job:
    def __init__(
        self,
        command: list[str],
        start_in: str,
        environment: dict[str, str],
        folder: str,
        on_output: Callable[[bytes], None],
    ) -> None:
        self.pid, self._program = 0, command[0]
        self.status: int | None = None
        self.has_lost_keeper = False
        self._tail = b""
        self._keeper = head_start.take_keeper()
        assert self._keeper.stdin is not None
        orders = {
            "command": command,
            "cwd": os.path.abspath(start_in),
            "environment": environment,
            "folder": folder,
        }
        self._keeper.stdin.write(json.dumps(orders).encode() + b"\n")
        self._reader = threading.Thread(target=self._read_output, args=(on_output,), daemon=True)
        self._reader.start()

    def _read_output(self, on_output: Callable[[bytes], None]) -> None:
        assert self._keeper.stderr is not None
        while block := self._keeper.stderr.read(1 << 16):
            self._tail = (self._tail + block)[-_TAIL_BYTES:]
            with contextlib.suppress(OSError):
                on_output(block)

    @property
    def keeper_pid(self) -> int:
        return self._keeper.pid

    @property
    def output(self) -> str:
        return without_colours(self._tail.decode(errors="surrogateescape"))

    def wait_for_news(self, seconds: float) -> None:
        assert self._keeper.stdout is not None
        if not select.select([self._keeper.stdout], [], [], seconds)[0]:
            return
        line = self._keeper.stdout.readline()
        news, self.has_lost_keeper = json.loads(line or "{}"), not line
        if "error" in news:
            raise WrongUse(f"{self._program} could not be started: {news['error']}")
        self.pid, self.status = news.get("pid", self.pid), news.get("status", self.status)

    @contextlib.contextmanager
    def lent(self, pid: int) -> Iterator[None]:
        """Meanwhile a debugger can attach to the process, which can use no file."""
        self._order(f"lend {pid}")
        try:
            self.wait_for_news(_STOPPING_SECONDS)
            yield
        finally:
            self._order(f"reclaim {pid}")

    def _order(self, line: str) -> None:
        assert self._keeper.stdin is not None
        with contextlib.suppress(OSError):
            self._keeper.stdin.write(f"{line}\n".encode())
        if self.pid:  # it listens by then, and need not wait for its next tick
            self._keeper.send_signal(signal.SIGALRM)

    def processes(self) -> list[psutil.Process]:
        try:
            return psutil.Process(self._keeper.pid).children(recursive=True)
        except psutil.Error:
            return []

    def end_processes(self) -> None:
        assert self._keeper.stdout is not None
        self._order("end")
        while (line := self._keeper.stdout.readline()) and b"ended" not in line:
            pass

    def close(self) -> None:
        """End every process of the job and remove its scratch folder."""
        assert self._keeper.stdin and self._keeper.stdout
        self._keeper.stdin.close()
        self._keeper.wait()
        self._reader.join(2)
        self._keeper.stdout.close()
