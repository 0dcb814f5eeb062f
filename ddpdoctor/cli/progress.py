"""Show on stderr what is going on, and take Ctrl-C as a request to wind up."""

from __future__ import annotations

import codecs
import signal
import time
from types import TracebackType

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    SpinnerColumn,
    Task,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Column
from rich.text import Text

from ..evidence.base import Record
from ..evidence.job import Patched, Starting
from ..evidence.loaders import Loader, Trial, TrialEnded, TrialStarted
from ..evidence.messages import without_colours
from ..evidence.rehearsal import Stepped
from ..evidence.scan import ScanEnded, ScanProgress
from ..evidence.units import counted
from ..paths import place_text
from ..report.text import harmless
from ..summary.coverage import cell_name, patch_trouble

# In a log, where there is no bar to redraw.
_LOG_SECONDS = 15.0


def scan_status(record: ScanProgress, first: ScanProgress) -> str:
    seconds = record.time - first.time
    rate = (record.done - first.done) / seconds if seconds > 0 else 0.0
    parts = [f"{record.done:,}" + (f"/{record.total:,}" if record.total else ""), f"{rate:,.0f}/s"]
    if record.total and rate:
        minutes, rest = divmod(round(max(0, record.total - record.done) / rate), 60)
        parts.append(f"{minutes}:{rest:02} left")
    return ", ".join([*parts, counted(record.faults, "fault")])


class _ScanBar(ProgressColumn):
    def render(self, task: Task) -> Text:
        return BarColumn(14).render(task) if task.total else Text()  # type: ignore[return-value]


class Display:
    def __init__(self, console: Console, target: str, verbose: bool) -> None:
        self.interrupted = False
        self._console, self._verbose = console, verbose
        self._target = target
        # Which part of `all` this is, and why the job is being run again.
        self._stage = self._purpose = ""
        self._began_at = time.monotonic()
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._told: set[str] = set()
        self._names: dict[str, str] = {}
        self._scans_began: dict[str, ScanProgress] = {}
        self._logged_at, self._logged = self._began_at, ""
        self._bar = Progress(
            SpinnerColumn(),
            TimeElapsedColumn(),
            _ScanBar(),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=console,
            transient=True,
            disable=verbose or not console.is_terminal,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task(harmless(f"starting {target}"), total=None)

    def __enter__(self) -> Display:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._interrupt)
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def _interrupt(self, *details: object) -> None:
        self.interrupted = True

    def _show(self, doing: str, done: int = 0, total: int = 0, at_once: bool = False) -> None:
        text = f"{doing} ({self._purpose})" if doing and self._purpose else doing or self._purpose
        text = f"{self._stage}: {text}" if self._stage else text
        self._bar.update(self._task, description=harmless(text), completed=done, total=total)
        self._bar.tasks[0].finished_time = None  # the spinner goes on after a full bar
        now = time.monotonic()
        is_due = at_once or (now - self._logged_at > _LOG_SECONDS and text != self._logged)
        if self._bar.disable and is_due:
            self._logged_at, self._logged = now, text
            self._tell(f"{now - self._began_at:.0f} s: {text}")

    def _tell(self, text: str) -> None:
        self._console.print(Text(f"ddpdoctor: {harmless(text)}"), soft_wrap=True)

    def on_record(self, record: Record) -> None:
        match record:
            case Loader(key=key, name=name):
                self._names[key] = name
            case TrialStarted(trial=trial) if trial.purpose == "matrix":
                self._show(f"trying {self._names[trial.loader]} with {cell_name(trial)}")
            case Starting(place=place):
                where = f", at {place_text(place)}" if place else ""
                self._show(f"{self._target} is still starting{where}")
            case Patched() if self._verbose:
                self._tell_of_patches(record)
            case Stepped(count=count):
                self._show(f"training, step {count}")
            case TrialEnded(trial=Trial(loader=key)) | ScanEnded(loader=key) if key in self._names:
                self._show(f"{self._target} goes on, past {self._names[key]}")
            case ScanProgress(loader=key):
                first = self._scans_began.setdefault(key, record)
                text = f"{scan_status(record, first)}  {self._names[key]}"
                self._show(text, record.done, record.total or 0)

    def _tell_of_patches(self, batch: Patched) -> None:
        for result in batch.results:
            text = patch_trouble(batch, result)
            if result.outcome != "applied" and text not in self._told:  # each attempt says it again
                self._told.add(text)
                self._tell(text)

    def on_stage(self, command: str) -> None:
        self._stage, self._purpose = command, ""
        self._show(f"starting {self._target}", at_once=True)

    def on_retry(self, why: str) -> None:
        self._purpose = why
        self._show("", at_once=self._verbose or time.monotonic() - self._began_at > _LOG_SECONDS)

    def on_output(self, block: bytes) -> None:
        if self._verbose:
            text = self._decoder.decode(block).replace("\r\n", "\n").replace("\r", "\n")
            self._console.out(harmless(without_colours(text)), end="")
