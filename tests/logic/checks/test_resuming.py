"""The resumed run against the unbroken one."""

import math
from dataclasses import replace

import pytest

from ddpdoctor.evidence import Finished, Periodic, Stepped
from ddpdoctor.evidence.resuming import Contents, ResumedWith, Schedule, StateAtStep
from ddpdoctor.evidence.training import Backward, Count, Taken

from .building import Run
from .expecting import CheckExamples
from .records import FOLDER, STEP, crash, file_use, line

SAVING, LOADING = line(50), line(36)
READ = file_use("last.pt", is_write=False, at=LOADING)
SAVED_AFTER = 5
WITH_OPTION = ResumedWith("--resume=last.pt", "option", math.inf, names_file=True)
UNREACHED = Periodic("site", line(70), 10, "loop", "", 0)


def state(steps, **fields):
    """The learning rate warms up."""
    usual = StateAtStep(
        optimizer="net.weight",
        rates=[0.1 * (steps + 1)],
        stateful=int(steps > 0),
        weights={"net.weight": [1 + steps / 70, 2.0]},
        moments={"exp_avg of net.weight": [steps / 9]} if steps else {},
        followers={"ema.weight": [1 + steps / 300]},
        schedules=[Schedule("LambdaLR", steps, steps, [0.1 * (steps + 2)])],
        has_loaded=True,
    )
    return replace(usual, **fields)


def backward(step, **fields):
    usual = {"fed": 100 + step, "samples": 8, "counts": {"loop": Count("step", step, 1)}}
    return Backward(step, STEP, 1.0, **usual | {"scaler": (4.0 if step else 8.0, step)} | fields)


def of_loader(step, number):
    return {"batch": Taken("key", number, 50, 200 + step, step)}


def resumed(
    at_first=None, each=lambda step: {}, unbroken=lambda step: {}, used=WITH_OPTION, ranks=1
):
    """`each` and `unbroken` give the fields in which a run's backward passes are not as usual."""
    run = Run("rehearse", ranks=ranks)
    for step in range(SAVED_AFTER + 3):
        run.add(*[file_use("last.pt", is_write=True, at=SAVING)] * (step == SAVED_AFTER))
        run.add(backward(step, **unbroken(step)), *[state(step)] * (step in (0, SAVED_AFTER)))
        run.add(Stepped(step + 1))
    first, *later = (backward(step, **each(step)) for step in range(SAVED_AFTER, SAVED_AFTER + 3))
    records = [READ, first, state(SAVED_AFTER, **at_first or {}), *later, Finished("step"), used]
    return run.add_side_run("resume", records, *[[state(0)]] * (ranks - 1))


def counting_from(first):
    return lambda step: {"counts": {"loop": Count("step", step - SAVED_AFTER + first, 1)}}


def after_short_epochs(keys, largest_number):
    cut = {"begins_epoch": True, "after_cut": True}
    run = resumed(each=counting_from(0), unbroken=lambda step: cut if step == 3 else {})
    return run.add(Contents(f"{FOLDER}/last.pt", keys, {}, largest_number=largest_number))


class TestResumeDiffers(CheckExamples):
    check = "resume-differs"

    @pytest.mark.parametrize(
        ("at_first", "words"),
        [
            ({"weights": state(0).weights}, "nothing is restored of net.weight"),
            ({"weights": {"net.weight": [-3.0, 0.5]}}, "the training so far is lost"),
            ({"followers": state(0).followers}, "nothing is restored of ema.weight"),
            ({"stateful": 0, "moments": {}}, "has lost its optimizer state"),
            ({"schedules": state(0).schedules}, "0 steps, not 5: the warm-up starts again"),
            ({"rates": state(0).rates, "schedules": []}, "0.1, not 0.6: the warm-up starts again"),
        ],
    )
    def test_finds_state_that_is_lost(self, at_first, words):
        self.assert_found(resumed(at_first), "warning", LOADING, words, "--resume=last.pt")

    @pytest.mark.parametrize(
        ("each", "severity", "words"),
        [
            (lambda step: {"scaler": (8.0, 0)}, "warning", "its factor is 8, not 4"),
            (counting_from(0), "warning", "step is 0, not 5"),
            (lambda step: {"fed": 95 + step}, "warning", "first 40 samples are trained on again"),
            (lambda step: {"scaler": (4.0, 0)}, "note", "scaler"),
            (counting_from(4), "note", "that turn is made again"),
            (lambda step: {"fed": 900 + step}, "note", "other samples"),
        ],
    )
    def test_finds_what_shows_in_its_passes(self, each, severity, words):
        self.assert_found(resumed(each=each), severity, LOADING, words)

    @pytest.mark.parametrize(
        ("length", "severity", "words"),
        [(50, "warning", "40 samples of the epoch"), (5, "note", "orders that they had before")],
    )
    def test_finds_an_epoch_that_begins_again(self, length, severity, words):
        run = resumed(
            each=lambda step: {"fed": 0, **of_loader(step - 5, step - 4)},
            unbroken=lambda step: of_loader(step, step % length + 1),
        )
        self.assert_found(run, severity, LOADING, words)

    def test_finds_other_values(self):
        run = resumed({"weights": {"net.weight": [1.2, 2.0]}})
        self.assert_found(run, "note", LOADING, "other values in net.weight")

    def test_finds_a_lost_count_where_no_saved_number_could_give_it(self):
        run = after_short_epochs(["model", "batch_norm", "epoch"], largest_number=1)
        self.assert_found(run, "warning", LOADING, "step is 0, not 5")

    def test_passes_a_start_that_a_saved_number_may_give(self):
        report = self.assert_passes(after_short_epochs(["model", "n"], SAVED_AFTER))
        assert [gap.what for gap in report.not_examined] == ["the resumed job's step count"]

    def test_finds_a_rank_that_loads_nothing(self):
        self.assert_found(resumed(ranks=2), "warning", LOADING, "only rank 0 has it, not rank 1")

    def test_an_option_that_may_be_for_fine_tuning_is_a_note(self):
        run = resumed({"stateful": 0}, used=replace(WITH_OPTION, how="guess"))
        self.assert_found(run, "note", LOADING, "may not be meant for resuming")

    @pytest.mark.parametrize("weight", [1 + 5 / 70, 1.0712890625, 1.0703125])
    def test_passes_the_same_job_also_in_16_bits(self, weight):
        report = self.assert_passes(resumed({"weights": {"net.weight": [weight, 2.0]}}))
        assert dict(report.run)["resumed"] == (
            "from last.pt, with --resume=last.pt\nas in the unbroken run: "
            "weights, optimizer state, learning rate, scaler, step count, data"
        )
        assert report.not_examined == []

    def test_passes_a_place_that_is_worked_out_from_shortened_counts(self):
        ahead = [Schedule("LambdaLR", 500, 500, [0.9])]
        report = self.assert_passes(resumed({"schedules": ahead}, counting_from(500)))
        assert [gap.what for gap in report.not_examined] == [
            "the resumed job's learning rate, step count"
        ]


def failing(error, message, used=WITH_OPTION, *records, **saved):
    run = Run("rehearse").trains().add(file_use("last.pt", is_write=True, at=SAVING), *records)
    run.add(Contents(f"{FOLDER}/last.pt", **{"keys": ["model", "optim"], "objects": {}} | saved))
    return run.add_side_run("resume", [READ, crash(error, message, at=LOADING), used])


class TestResumeFailureIsExact(CheckExamples):
    check = "resume-failure"

    def test_finds_the_object_that_is_refused(self):
        objects = {"argparse.Namespace": "checkpoint['args']"}
        run = failing("UnpicklingError", "Weights only load failed: weights_only", objects=objects)
        self.assert_found(run, "error", LOADING, "checkpoint['args'] (argparse.Namespace)")

    def test_finds_the_key_that_is_missing(self):
        run = failing("KeyError", "'optimizer'", WITH_OPTION, UNREACHED, has_optimizer=True)
        self.assert_found(run, "error", LOADING, "Save 'optimizer' too", "has 'model', 'optim'")

    @pytest.mark.parametrize("fields", [{"how": "call"}, {"kept_at": None}])
    def test_a_way_that_the_job_may_never_take_is_a_warning(self, fields):
        run = failing("KeyError", "'optimizer'", replace(WITH_OPTION, **fields))
        self.assert_found(run, "warning", LOADING, "but: ")

    def test_passes_bare_weights_if_a_branch_may_save_more(self):
        report = self.assert_passes(failing("KeyError", "'optimizer'", WITH_OPTION, UNREACHED))
        assert "may save a fuller checkpoint" in report.not_examined[-1].why
