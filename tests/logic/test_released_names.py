"""What a plug-in could import from release 9a24e7c still works, fields included."""

import dataclasses
import importlib
from pathlib import Path

import pytest

from ddpdoctor import evidence

ROOT = Path(__file__).parents[2]
# On each line: a module, a name in it, and the members of that name.
RELEASED = [
    line.split() for line in (ROOT / "tests/data/released/names.txt").read_text().splitlines()
]


@pytest.mark.parametrize("module", sorted({row[0] for row in RELEASED}))
def test_every_name_and_member_is_there(module):
    imported = importlib.import_module(module)
    for _, name, *members in (row for row in RELEASED if row[0] == module):
        found = getattr(imported, name)
        there = {*dir(found), *getattr(found, "__dataclass_fields__", ())}
        assert set(members) <= there, name


def test_old_names_are_the_classes_that_records_have():
    from ddpdoctor.evidence.ledger import Ledger

    from ddpdoctor.evidence.job import Gap
    from ddpdoctor.finding import Omission

    assert Gap is Omission is evidence.NotExamined
    assert Ledger([]).divergence is None
    everything = {}
    exec("from ddpdoctor.evidence.pulse import *", everything)
    assert everything["Pulse"]().read() == (0, 0, 0)


def test_a_name_that_never_was_is_an_import_error():
    with pytest.raises(ImportError):
        from ddpdoctor.evidence.plan import Nothing  # noqa: F401


def test_old_fields_read_the_new_ones():
    failure = evidence.Failure(
        "OSError", "", attribution=evidence.Attribution("guard", "seen", "why")
    )
    crash = evidence.Crash("exception", failure, suspects=["shortening"])
    assert (failure.ours, evidence.Failure("OSError", "").ours) == ("why", "")
    assert (crash.doubtful, crash.after_replay, crash.wanted_launcher) == (True, False, False)
    assert evidence.Trial("key", 0, "fork", 2, as_configured=True).own is True


def test_old_fields_can_be_given_and_set():
    assert evidence.Failure("OSError", "", ours="why").attribution.text == "why"
    failure = evidence.Failure("OSError", "", [], "", True)
    assert (failure.attribution, failure.simulated) == (None, True)
    crash = evidence.Crash("exit", failure, True, True, False, True, "exit()")
    assert (crash.suspects, crash.source) == (["replay", "shortening"], "exit()")
    crash.doubtful = False
    assert crash.suspects == ["replay"]
    trial = evidence.Trial("key", 0, "fork", 2, own=True)
    assert trial.as_configured and not dataclasses.replace(trial, own=False).as_configured
