"""Find the first cause among the interleaved tracebacks of many ranks."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..evidence.base import Frame, innermost_user_frame
from ..finding import Check
from ..protocol.stacks import make_frame
from . import reading

_FRAME = re.compile(r'\s*(?:[|│] +)?File "(.+)", line (\d+),? in (.*)')
_SYNTAX_FRAME = re.compile(r'\s*File "(.+)", line (\d+)()')
_EXCEPTION = re.compile(
    r"([\w.]+\.)?[A-Z_]\w*(Error|Exception|Exit|Interrupt|Iteration|Empty|error)\b|\w+\.error\b"
)
_BEGINS = ("Traceback (most recent call last)", "Fatal Python error")
_CHAINED = (
    "During handling of the above",
    "The above exception was the direct",
    "Original Traceback",
)
_NOT_FATAL = ("Exception ignored", "--- Logging error ---")
# What the other processes say once one has failed.
_CONSEQUENCE = re.compile(
    r"ChildFailedError|SignalException|KeyboardInterrupt|Process(Raised|Exited)Exception"
    r"|Connection (closed|reset) by peer|BrokenPipeError|ConnectionResetError|ConnectionRefused"
    r"|EOFError|CalledProcessError|SystemExit|Blocking queue is killed|remote process exited"
    r"|Caught \w+ in DataLoader|DataLoader worker\(\d+\) caught|Failed to recv"
    r"|exit(ed)? unexpectedly"
)
_WRAPPED = re.compile(r"Caught \w+ in (DataLoader|pin memory)|DataLoader worker\(\d+\) caught")
_LINES_AFTER_CAUSE = 3000
_MAX_FRAMES, _MAX_WRITERS, _MAX_EVENTS, _MESSAGE_LINES = 200, 4096, 200, 12


@dataclass
class Event:
    """A traceback with those chained to it, or a line that some check knows."""

    line: int
    ranks: set[int]
    message: str = ""
    frames: list[Frame] = field(default_factory=list)
    source: dict[tuple[str, int], str] = field(default_factory=dict)
    more: list[str] = field(default_factory=list)
    check: Check | None = None
    is_hint: bool = False
    in_worker: bool = False

    @property
    def place(self) -> Frame | None:
        return innermost_user_frame(self.frames)

    @property
    def is_cause(self) -> bool:
        if self.check is not None:
            return not self.is_hint
        return bool(self.message) and not _CONSEQUENCE.search(self.message)


@dataclass
class _Writer:
    """What one process is in the middle of writing."""

    event: Event | None = None
    frames: list[Frame] | None = None
    continues: bool = False
    is_fatal: bool = True
    is_reversed: bool = False


class LogReader:
    def __init__(self, checks: list[Check]) -> None:
        paged = [(check, check.page) for check in checks if check.page]
        self._texts = [(text, check, False) for check, page in paged for text in page.texts]
        # The more that a text says, the surer it is.
        self._texts.sort(key=lambda entry: -len(entry[0]))
        self._texts += [(text, check, True) for check, page in paged for text in page.hints]
        self._triggers = [
            *_BEGINS,
            *_NOT_FATAL,
            "Error",
            *(text for text, _, _ in self._texts if "Error" not in text),
        ]
        self._writers: dict[str, _Writer] = {}
        self.events: list[Event] = []
        self.lines = 0

    def read(self, blocks: Iterable[str]) -> None:
        for block in blocks:
            present = [text for text in self._triggers if text in block]
            if not present and not any(w.frames is not None for w in self._writers.values()):
                self.lines += block.count("\n")
                continue
            for line in filter(None, re.split(r"(?<=\n)|(?<=\r)(?!\n)", block)):
                if self._writers or any(text in line for text in present):
                    self._take(*reading.split(line))
                self.lines += line.endswith("\n")
            first = next((event for event in self.events if event.is_cause), None)
            if first is not None and self.lines > first.line + _LINES_AFTER_CAUSE:
                return

    def _take(self, name: str, rank: int | None, text: str) -> None:
        writer = self._writers.get(name) or _Writer()
        ranks = set() if rank is None else {rank}
        if text.startswith(_NOT_FATAL):
            writer = _Writer(is_fatal=False)
        elif text.startswith(_CHAINED):
            writer.continues = True
        if any(beginning in text for beginning in _BEGINS):
            self._begin(writer, ranks, text)
        elif writer.frames is not None and writer.event is not None:
            self._in_traceback(writer, writer.event, text)
        elif writer.event is not None and len(writer.event.more) < _MESSAGE_LINES:
            writer.event.more.append(text)
            self._recognise(writer.event, text)
        elif writer.is_fatal and not writer.continues:
            self._writers.pop(name, None)
            event = Event(self.lines + 1, ranks, text.strip())
            if self._recognise(event, text):
                self._add(event)
            return
        if len(self._writers) < _MAX_WRITERS:
            self._writers[name] = writer

    def _begin(self, writer: _Writer, ranks: set[int], text: str) -> None:
        earlier = writer.event
        is_inner = earlier is not None and bool(_WRAPPED.search(earlier.message))
        if earlier is None or not (writer.continues or is_inner):
            writer.event = Event(self.lines + 1, ranks)
            if writer.is_fatal:
                self._add(writer.event)
        elif is_inner:
            earlier.in_worker = True
        writer.frames, writer.continues, writer.is_fatal = [], False, True
        writer.is_reversed = "Fatal Python error" in text
        if writer.is_reversed and writer.event is not None:
            writer.event.message = text[text.index("Fatal Python error") :]
            self._recognise(writer.event, text)

    def _in_traceback(self, writer: _Writer, event: Event, text: str) -> None:
        frames = writer.frames
        assert frames is not None
        if found := _FRAME.match(text) or _SYNTAX_FRAME.fullmatch(text):
            frames.append(make_frame(found[1].replace("\\", "/"), int(found[2]), found[3]))
            del frames[:-_MAX_FRAMES]
            event.frames = frames[::-1] if writer.is_reversed else event.frames
        elif writer.is_reversed:
            writer.frames = None if frames else frames
        elif text.startswith("    ") and frames:
            if frames[-1].user and len(event.source) < _MAX_FRAMES:
                event.source.setdefault((frames[-1].file, frames[-1].line), text.strip())
        elif _EXCEPTION.match(text) or (
            frames and re.match(r"[\w.]*[A-Z]\w*(: |$)", text) and frames[-1].user
        ):
            # In a chain, the last exception is the cause, unless an earlier one is known.
            if event.check is None or event.is_hint:
                event.frames, event.message, event.more, event.check = frames, text, [], None
                self._recognise(event, text)
            writer.frames = None

    def _recognise(self, event: Event, text: str) -> bool:
        known = next((entry for entry in self._texts if entry[0] in text), None)
        if known is not None and (event.check is None or (event.is_hint and not known[2])):
            _, event.check, event.is_hint = known
            event.message = (
                event.message
                if text.strip() in event.message
                else f"{event.message}\n{text.strip()}"
            )
        return known is not None

    def _add(self, event: Event) -> None:
        is_known_hint = event.is_hint and any(e.check is event.check for e in self.events)
        if len(self.events) >= _MAX_EVENTS:
            # Room for what may be the cause: consequences repeat.
            self.events = [e for n, e in enumerate(self.events) if n < 20 or e.is_cause][
                : _MAX_EVENTS - 1
            ]
        if not is_known_hint:
            self.events.append(event)

    def first_cause(self) -> Event | None:
        """With the ranks that say the same. Failing a cause, the most telling consequence."""
        told = [event for event in self.events if event.message]
        tiers = (
            [event for event in told if event.is_cause],
            [event for event in told if event.check and event.frames],
            [event for event in told if event.check],
            told,
        )
        first = next((tier[0] for tier in tiers if tier), None)
        for other in told if first is not None else ():
            if first is not None and _gist(other) == _gist(first):
                first.ranks |= other.ranks
                if first.place is None and other.place is not None:
                    first.frames, first.source = other.frames, other.source
        return first


def _gist(event: Event) -> str:
    return event.check.name if event.check else re.sub(r"\d+", "", event.message)
