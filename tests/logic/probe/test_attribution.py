"""Whose fault a failure is: in the probe from the exception, in the runner from the attempt."""

import errno
import os
import time

import pytest

from ddpdoctor.evidence import Accelerator, Attribution, Crash, Failure, Frame, JobEnded, Refusal
from ddpdoctor.protocol.journal import Journal
from ddpdoctor.protocol.plan import Plan
from ddpdoctor.runner import attribution
from ddpdoctor.runner.attempt import Attempt


def raised(error):
    try:
        raise error
    except BaseException as caught:
        return caught


@pytest.fixture
def judge(probe):
    probe.with_integrations()["guard.denials"].install()
    probe["core.attribution"].EXPLAINERS.add(probe["devices.limits"].explain)

    def cause_and_basis(error):
        found = probe["core.attribution"].failure_of(raised(error)).attribution
        return found and (found.cause, found.basis)

    return cause_and_basis


@pytest.mark.parametrize(
    ("error", "simulated", "expected"),
    [
        (KeyError("label"), True, None),
        (FileNotFoundError(errno.ENOENT, "No such file or directory", "a.png"), False, None),
        (MemoryError(), False, ("machine", "guessed")),
        (AssertionError("Torch not compiled with CUDA enabled"), False, ("no-device", "guessed")),
        (RuntimeError("q must be on CUDA"), True, ("stand-in", "guessed")),
        (RuntimeError("q must be on CUDA"), False, None),
        (ImportError("No module named 'torch_npu.op'"), True, ("stand-in", "guessed")),
    ],
)
def test_the_cause_of_an_error(probe, judge, error, simulated, expected):
    if simulated:
        probe["devices.context"].context.adopt("cuda", 2, stand_in=object())
    assert judge(error) == expected


def test_what_a_real_device_would_raise_too_is_the_jobs(probe, judge):
    devices = probe["devices.context"]
    devices.context.adopt("cuda", 2, stand_in=object())
    assert judge(devices.rule_error(RuntimeError, "q must be on CUDA")) is None


def test_a_refusal_is_seen_through_the_jobs_own_exception(probe, judge):
    wrapper = RuntimeError("saving failed")
    wrapper.__cause__ = probe["guard.denials"].Denied(errno.EACCES, "refused", "/data/a")
    assert judge(wrapper) == ("guard", "seen")


@pytest.mark.parametrize(
    ("pid", "seconds_ago", "expected"),
    [
        (os.getpid(), 0, ("guard", "seen")),
        (os.getpid(), 600, None),
        (os.getpid() + 1, 0, None),
        (0, 600, ("guard", "seen")),
    ],
    ids=["just now", "got over", "another process", "a full disk"],
)
def test_a_denial_is_known_from_the_journal_whatever_the_error_says(
    probe, judge, pid, seconds_ago, expected
):
    assert judge(RuntimeError("open /absent/a.bin: Permission denied")) is None
    Journal(probe.folder.journal).append("deny", "why", pid, time.monotonic() - seconds_ago)
    assert judge(RuntimeError("status 14")) == expected


def test_a_bug_in_our_bookkeeping_is_ours(probe, judge):
    with pytest.raises(KeyError) as caught, probe["core.attribution"].our_own_work():
        {}["missing"]
    assert judge(caught.value) == ("probe", "seen")


def test_a_crash_after_stored_batches_is_suspect(probe):
    describe = probe["lifecycle.crashes"].describe
    assert describe(raised(KeyError())).suspects == []
    probe["core.progress"].progress.note_batch("loader", is_replayed=True)
    assert describe(raised(KeyError())).suspects == ["replay"]


@pytest.mark.parametrize(
    ("module", "name", "kind"),
    [
        ("click.exceptions", "UsageError", "arguments"),
        ("hydra.errors", "OverrideParseException", "arguments"),
        ("wandb.errors", "UsageError", "exception"),
        ("bdb", "BdbQuit", "stdin"),
    ],
)
def test_the_kind_of_a_crash(probe, module, name, kind):
    error = type(name, (Exception,), {"__module__": module})()
    assert probe.with_integrations()["lifecycle.crashes"].describe(raised(error)).kind == kind


def attempt(failure, *records, output=""):
    end = JobEnded("done", None, output, [])
    return Attempt([*records, Crash("exception", failure), end], end, 1.0)


def at(line):
    return Frame("/job/train.py", line, "main", True)


@pytest.mark.parametrize(
    ("failure", "refusal", "is_ours"),
    [
        (
            Failure("ImportError", "thing", [at(40)]),
            Refusal("installer", "pip install thing", withheld="packages"),
            True,
        ),
        (
            Failure("KeyError", "'id'", [at(12)]),
            Refusal("upload", "POST to host", at(10), is_awaited=True),
            True,
        ),
        (
            Failure("KeyError", "'id'", [at(40)]),
            Refusal("upload", "POST to host", at(10), is_awaited=True),
            False,
        ),
        (
            Failure("IndexError", "", [at(11)]),
            Refusal("scheduler", "sbatch", at(10), "", True),
            True,
        ),
        (Failure("IndexError", "", [at(11)]), Refusal("scheduler", "sbatch", at(10)), False),
        (
            Failure("FileNotFoundError", "", [at(40)]),
            Refusal("upload", "dvc pull", at(10), withheld="files"),
            True,
        ),
        (Failure("FileNotFoundError", "", [at(40)]), Refusal("scheduler", "sbatch", at(10)), False),
        (
            Failure("TypeError", "", [at(5), Frame("/site-packages/wandb/run.py", 1, "log")]),
            Refusal("tracker", "off", None, "wandb"),
            True,
        ),
        (
            Failure("TypeError", "turned off"),
            Refusal("tracker", "turned off", None, "wandb"),
            False,
        ),
    ],
)
def test_a_crash_after_a_refusal(failure, refusal, is_ours):
    attribution.attribute_crash(attempt(failure, refusal), Plan("check", "python"))
    assert (failure.attribution and failure.attribution.cause) == ("guard" if is_ours else None)


@pytest.mark.parametrize(
    ("found", "is_tried_again"),
    [
        (Attribution("stand-in", "guessed", "any words"), True),
        (Attribution("no-device", "guessed", "any words"), True),
        (Attribution("guard", "seen", "/data/accelerator.bin was refused"), False),
    ],
)
def test_the_cause_and_not_its_text_decides_on_a_run_without_the_stand_in(found, is_tried_again):
    failure, stand_in = (
        Failure("OSError", "", attribution=found),
        Accelerator("cuda", True, 2, True),
    )
    assert attribution.may_come_from_stand_in(attempt(failure, stand_in)) is is_tried_again
