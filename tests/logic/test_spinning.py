"""A rank that waits for a device uses a whole core, and is told from one that works."""

import pytest

from ddpdoctor.evidence.base import Frame
from ddpdoctor.evidence.devices import Accelerator
from ddpdoctor.evidence.job import Rendezvous
from ddpdoctor.protocol.plan import Plan, RunFolder
from ddpdoctor.runner import ranks

PID = 7


@pytest.mark.parametrize(("writes", "spinning"), [(0, {PID}), (1, set())])
def test_only_a_ranks_own_writing_counts_as_work(monkeypatch, tmp_path, writes, spinning):
    written = now = 0

    def ask_for_stack(*_):
        nonlocal written
        written += 400
        return [Frame("train.py", 8, "<module>", True)]

    monkeypatch.setattr(ranks, "ask_for_stack", ask_for_stack)
    monkeypatch.setattr(ranks, "traces_of_work", lambda pid: (f"wchar: {written}",))
    watch = ranks.RankWatch(Plan("rehearse", "python"), RunFolder(str(tmp_path)), lambda: now)
    for record in (Rendezvous(2, True, None), Accelerator("cuda", False, 2, True)):
        record.pid = PID
        watch.note(record)
    for now in range(4, 20, 2):
        watch.look_for_spinning(quiet=now)
        written += writes
        watch.stack_of(PID)  # as for a line of progress
    assert watch.spinning == spinning
