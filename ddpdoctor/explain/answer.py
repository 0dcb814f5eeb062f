"""From a log's first cause to a report."""

from __future__ import annotations

import shlex

from ..evidence.job import NotExamined
from ..evidence.units import counted, numbered
from ..finding import Check, Finding, Fix, Report
from .causes import Event, LogReader

_NO_GUARD = {"protection": "", "diverted": [], "written": [], "refused": []}


def _script(reader: LogReader) -> str:
    tops = (
        f for event in reader.events for f in event.frames if f.user and f.function == "<module>"
    )
    return next((frame.file for frame in tops), "train.py")


def _check_for(event: Event, checks: list[Check]) -> Check:
    """An exception that no check knows is told by where it was raised."""
    in_loading = event.in_worker or any(
        f.file.endswith(("_utils/fetch.py", "fetcher.py")) for f in event.frames
    )
    name = "sample-error" if in_loading else "script-crash"
    if event.check is not None and not (event.is_hint and in_loading and event.place):
        return event.check
    return next(check for check in checks if check.name == name)


def _finding(event: Event, reader: LogReader, checks: list[Check]) -> Finding:
    check, place = _check_for(event, checks), event.place
    assert check.page is not None
    title, _, rest = event.message.partition("\n")
    who = f", from {numbered('rank', event.ranks)}" if event.ranks else ""
    details = [("and", rest[:400])] * bool(rest) + [("in log", f"line {event.line:,}{who}")]
    details += [("meaning", check.summary)] * (check.name != "script-crash")
    if not event.is_cause:
        details.append(("but", "this may only follow from something that the log does not show"))
    if later := sum(other.line > event.line for other in reader.events):
        details.append(("after it", f"{counted(later, 'more message')}, most likely its effects"))
    command = f"ddpdoctor {check.page.command} {shlex.quote(_script(reader))}"
    details.append(("confirm", command))
    return Finding(
        "error" if event.is_cause or event.frames else "warning",
        title[:400],
        place,
        Fix(f"{check.page.fixes} More: ddpdoctor explain {check.name}"),
        details,
        {"log_line": event.line, "ranks": sorted(event.ranks), "confirm": command},
        check=check.name,
        source=event.source.get((place.file, place.line), "") if place else "",
    )


def report(reader: LogReader, checks: list[Check], name: str) -> Report:
    cause = reader.first_cause()
    run = [("log", f"{counted(reader.lines, 'line')} read")]
    if cause is None:
        why = (
            "nothing in the log was recognised: no traceback, and no error text that a check knows"
        )
        return Report(
            "explain",
            name,
            [],
            [],
            [NotExamined("the cause", why, True)],
            run,
            _NO_GUARD,
            "incomplete",
        )
    return Report(
        "explain", name, [_finding(cause, reader, checks)], [], [], run, _NO_GUARD, "fail"
    )
