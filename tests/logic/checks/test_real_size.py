"""What the run at the real job's size shows."""

import pytest

from ddpdoctor.evidence import Crash, Failure, Finished, Stepped
from ddpdoctor.evidence.base import Attribution, Misplaced
from ddpdoctor.evidence.job import AnswerMadeUp
from ddpdoctor.evidence.rehearsal import DeviceChosen

from .building import Run
from .expecting import CheckExamples
from .records import STEP, line

ASSERTING = line(12)


def of_16_ranks(*records_of_each_rank):
    run = Run("rehearse", ranks=2, real_ranks=16, nodes=2).trains()
    return run.add_side_run("real-size", *records_of_each_rank)


def crash(**fields):
    return Crash("exception", Failure("AssertionError", "", [ASSERTING], **fields))


class TestAtTheRealSize(CheckExamples):
    check = "launch-config"

    def test_finds_a_crash(self):
        self.assert_found(of_16_ranks([crash()]), "error", ASSERTING, "16 ranks")

    def test_finds_only_a_warning_after_a_made_up_answer(self):
        run = of_16_ranks([AnswerMadeUp("all_gather", STEP), crash()])
        self.assert_found(run, "warning", ASSERTING, "all_gather at train.py:45 was made up")

    def test_finds_a_rank_that_gets_no_step(self):
        run = of_16_ranks([Stepped(1), Finished("step")], [Finished("end", is_rank=True)])
        self.assert_found(run, "error", None, "rank 1 ends without a training step")

    def test_passes_a_crash_that_the_made_up_peers_cause(self):
        ours = Attribution("world-size", "rerun", "it needs the others")
        report = self.assert_passes(of_16_ranks([crash(attribution=ours)]))
        assert "the job on 16 ranks" in [gap.what for gap in report.not_examined]


class TestDeviceOnALaterNode(CheckExamples):
    check = "device-binding"

    def run(self, index):
        return of_16_ranks(*[[]] * 15, [DeviceChosen(index, False, 7, ASSERTING, offered=8)])

    def test_finds_the_global_rank(self):
        self.assert_found(self.run(15), "error", ASSERTING, "rank 15 asked for device 15")

    def test_passes_the_local_rank(self):
        self.assert_passes(self.run(7))


class TestTheTensorThatIsLeftBehind(CheckExamples):
    check = "device-mismatch"

    @pytest.mark.parametrize(
        ("is_loose", "advice"), [(True, 'register_buffer("mask"'), (False, "device=x.device")]
    )
    def test_finds_its_name_and_origin(self, is_loose, advice):
        tensor = Misplaced("Net.mask", "Tensor [8] bool", "cpu", line(8), "made", is_loose)
        message = "Expected all tensors to be on the same device"
        failure = Failure("RuntimeError", message, [STEP], simulated=True, misplaced=tensor)
        run = Run("rehearse").add(Crash("exception", failure))
        self.assert_found(run, "error", STEP, "Net.mask is left on the CPU", "train.py:8", advice)
