"""The forecast of device memory, checkpoints on disk, and what a shape-only run says of itself."""

import json
from dataclasses import replace

import pytest

from ddpdoctor.evidence import Checkpoints, MemoryKept, MemoryPeak, Periodic, ShapeOnly, Weights
from ddpdoctor.evidence.devices import Accelerator
from ddpdoctor.evidence.full_size import CounterAtSave, DeviceFilling, DeviceLimit, Saving
from ddpdoctor.evidence.rehearsal import UNKNOWN
from ddpdoctor.report import html, json_report, saved
from ddpdoctor.runner.checkpoints import count_in_real_job

from .building import Run
from .expecting import CheckExamples, text_of
from .records import BATCH_LOOP, GIB, MIB, MODEL, STEP, collective, crash


def peak(weights=4, activations=20, phase="training", world_size=1, batch=32, **fields):
    """In GiB, with Adam: at the end of the forward pass, and at the step."""
    course = [[weights, 0, 2 * weights, activations, 0], [weights, weights, 2 * weights, 0, 0]]
    in_bytes = [[int(size * GIB) for size in moment] for moment in course]
    return MemoryPeak(phase, in_bytes, STEP, [[batch, 512]], world_size, **fields)


def kept(per_turn=100 * MIB, turns=1000, is_confirmed=True):
    return MemoryKept("loop", MODEL, "results", per_turn, 4 * GIB, 20, turns, False, is_confirmed)


def rehearsal(*records, limit=24, **options):
    run = Run("rehearse", **options).trains().add(*records)
    return run.add(DeviceLimit(limit * GIB, "--gpu-memory")) if limit else run


def on_real_device(*records):
    gpu = Accelerator("cuda", False, 1, True), DeviceLimit(24 * GIB, "this machine's GPU")
    return rehearsal(*gpu, *records, limit=None)


class TestDeviceMemory(CheckExamples):
    check = "device-memory"

    def test_finds_the_error_of_a_real_device(self):
        run = Run().add(crash("OutOfMemoryError", "CUDA out of memory. Tried to allocate 2 GiB"))
        self.assert_found(run, "error", MODEL, "runs out of memory", "gradient accumulation")

    def test_passes_a_job_that_prints_it_and_goes_on(self):
        run = Run("rehearse").trains()
        run.end.output = "CUDA out of memory; trying a smaller batch"
        self.assert_passes(run)

    def test_finds_a_peak_beyond_the_limit_and_a_batch_that_fits(self):
        # A quarter of the activations, beside the 16 GiB of state that accumulating keeps.
        words = "needs 32 GiB", "[32, 512]", "a batch of 8, accumulated 4 times (about 21 GiB)"
        assert self.assert_found(rehearsal(peak()), "error", STEP, *words).simulated

    def test_finds_that_only_the_allocators_overhead_is_too_much(self):
        self.assert_found(rehearsal(peak(activations=11)), "warning", STEP, "allocator")

    def test_passes_a_peak_with_room(self):
        self.assert_passes(rehearsal(peak(activations=8)))

    def test_passes_any_peak_without_a_limit(self):
        report = self.assert_passes(rehearsal(peak(activations=200), limit=None))
        assert dict(report.run)["memory"].startswith("212 GiB at the peak, in training")

    def test_advises_only_what_was_measured_to_help(self):
        measured = peak(full_precision=1.0, repeated_layer="Block", recomputable=15 * GIB)
        words = "checkpointing for each Block (about 17 GiB)", "bfloat16"
        self.assert_found(rehearsal(measured, limit=28), "error", STEP, *words)
        plain = text_of(self.assert_found(rehearsal(peak(), limit=28), "error", STEP))
        assert "checkpointing" not in plain and "bfloat16" not in plain

    def test_advises_sharding_where_no_batch_is_small_enough(self):
        finding = self.assert_found(rehearsal(peak(20, 2)), "error", STEP, "over 4 ranks")
        assert "a batch of" not in finding.fix.summary

    def test_advises_no_grad_for_validation(self):
        run = rehearsal(peak(1, 1), peak(1, 40, "validation", has_gradients=True))
        self.assert_found(run, "error", STEP, "in validation", "no_grad")

    def test_warns_where_the_real_job_may_need_less(self):
        run = rehearsal(peak(savers=["torch.compile"]))
        self.assert_found(run, "warning", STEP, "torch.compile did not run")
        self.assert_found(rehearsal(peak(4, 60, savers=["torch.compile"])), "error", STEP)

    def test_passes_shards_that_fit_at_the_real_size(self):
        run = rehearsal(peak(8, 2, world_size=2, is_sharded=True), ranks=2, real_ranks=8)
        run.add_side_run("real-size", [peak(2, 2, world_size=8, is_sharded=True)])
        assert self.assert_passes(run).device_memory["peak_bytes"] == 8 * GIB

    def test_warns_of_shards_that_were_measured_on_too_few_ranks(self):
        run = rehearsal(peak(8, 2, world_size=2, is_sharded=True), ranks=2, real_ranks=8)
        self.assert_found(run, "warning", STEP, "may have more ranks")

    def test_finds_validation_on_two_ranks_that_need_what_the_real_ones_do(self):
        step = peak(1, 2, world_size=2)
        run = rehearsal(step, peak(1, 40, "validation", 2), ranks=2, real_ranks=8)
        run.add_side_run("real-size", [peak(1, 2, world_size=8)])
        self.assert_found(run, "error", STEP, "in validation", "one of 8 ranks")

    def test_finds_what_a_loop_keeps_and_when_it_is_too_much(self):
        run = rehearsal(peak(1, 1), kept())
        self.assert_found(run, "error", MODEL, "100 MiB more", "at batch 225", "results")

    def test_finds_a_pile_beside_a_real_device(self):
        run = on_real_device(DeviceFilling(MODEL, 100 * MIB, 100 * GIB))
        run.add_side_run("forecast", [peak(1, 1), kept()])
        self.assert_found(run, "error", MODEL, "100 MiB more", "at batch 225")

    def test_passes_a_peak_that_the_real_device_has_taken(self):
        run = on_real_device()
        run.add_side_run("forecast", [peak()])
        self.assert_passes(run)

    @pytest.mark.parametrize(("total", "verdict"), [(100, "incomplete"), (1, "pass")])
    def test_says_that_a_pile_on_a_real_device_could_not_be_followed(self, total, verdict):
        report = on_real_device(DeviceFilling(MODEL, 100 * MIB, total * GIB)).diagnose()
        assert (report.verdict, report.findings) == (verdict, [])

    def test_passes_a_loop_that_ends_in_time(self):
        self.assert_passes(rehearsal(peak(1, 1), kept(turns=100)))

    def test_passes_a_loop_that_turned_out_to_let_go(self):
        self.assert_passes(rehearsal(peak(1, 1), kept(), kept(per_turn=0)))

    @pytest.mark.parametrize(
        "records",
        [
            [kept(is_confirmed=False)],
            [kept(turns=None)],
            [kept(), Periodic("test", BATCH_LOOP, 0, "loop", "", 0)],
        ],
    )
    def test_warns_of_a_loop_that_may_yet_let_go(self, records):
        self.assert_found(rehearsal(peak(1, 1), *records), "warning", MODEL, "may let go")

    def test_a_limit_that_nothing_was_held_against_is_no_all_clear(self):
        self.assert_left_unexamined(rehearsal(), "put nothing on the stand-in")


class TestDiskTooSmall(CheckExamples):
    check = "disk-too-small"

    def saving(self, count, name="/job/epoch-1.pt", disk=1):
        return Checkpoints(name, 10 * GIB, count, STEP, disk, 75 * GIB)

    def test_finds_more_than_is_free(self):
        run = rehearsal(self.saving(90), limit=None)
        self.assert_found(run, "warning", STEP, "900 GiB", "75 GiB is free", "latest 7")

    def test_finds_two_kinds_that_share_a_disk(self):
        run = rehearsal(self.saving(5), self.saving(4, "/job/ema-1.pt"), limit=None)
        self.assert_found(run, "warning", STEP, "90 GiB")

    def test_only_notes_those_that_may_be_deleted_later(self):
        run = rehearsal(replace(self.saving(90), may_be_fewer=True), limit=None)
        self.assert_found(run, "note", STEP, "up to 90 kept", "deletes files")

    @pytest.mark.parametrize(
        ("simulated", "is_root_disk", "count", "severity"),
        [
            ([True], True, 90, "note"),
            ([True], True, 900, "warning"),
            ([True], False, 90, "warning"),
            ([False, True], True, 90, "warning"),
            ([], True, 90, "warning"),
        ],
    )
    def test_only_notes_a_disk_that_the_real_job_will_not_have(
        self, simulated, is_root_disk, count, severity
    ):
        devices = [Accelerator("cuda", each, 2, each) for each in simulated]
        saving = replace(self.saving(count), is_root_disk=is_root_disk)
        self.assert_found(rehearsal(saving, *devices, limit=None), severity, STEP, "75 GiB is free")

    def test_passes_two_kinds_on_two_disks(self):
        run = rehearsal(self.saving(5), self.saving(4, "/other/ema-1.pt", 2), limit=None)
        assert "10 GiB, 5 kept, 50 GiB in all" in dict(self.assert_passes(run).run)["saved"]


def save(name, epoch, turn=None, periods=(), fold=0):
    """In five folds of 90 epochs."""
    of_epoch = CounterAtSave(epoch, epoch if turn is None else turn, 450, list(periods))
    return Saving(name, 0, {"fold": CounterAtSave(fold, fold, 5), "epoch": of_epoch})


@pytest.mark.parametrize(
    ("saves", "left", "count"),
    [
        ([save("e1.pt", 0), save("e2.pt", 1), save("e51.pt", 50, 2, [50])], 3, 450),
        ([save("fold0.pt", 0), save("fold1.pt", 0, fold=1)], 2, 5),
        ([save(f"fold{f}.pt", e, fold=f) for f in (0, 1) for e in (0, 1)], 2, 5),
        ([save("loss-0.73.pt", 0), save("loss-0.61.pt", 1)], 2, 450),
        ([save("v0-1.pt", 0), save("v0-1.pt", 1)], 1, 1),
        ([save("best-0.pt", 0, periods=[10])], 1, 1),
        ([save("best-0.pt", 0), save("best-50.pt", 50, 3)], 2, 2),
        ([save("e10.pt", 10, 2, [10])], 1, 45),
        ([save("e29.pt", 29, 2, [30]), save("e59.pt", 59, 3, [30, 60])], 2, 15),
        ([save("e0.pt", 0, 0, [25]), save("e25.pt", 25, 3, [25]), save("e449.pt", 449, 5)], 3, 19),
        ([save("best-0.pt", 0), save("best-50.pt", 50, 3), save("best-449.pt", 449, 5)], 3, 3),
        ([save("resnet50.pt", 10, 2, [10])], 1, 1),
        ([save("gpt2.pt", 10, 2, [10], fold=1)], 1, 1),
        ([Saving("checkpoint-12", 0, is_by_trainer=True, kept=3)], 1, 3),
    ],
)
def test_checkpoints_are_counted_by_what_their_names_carry(saves, left, count):
    assert count_in_real_job(saves, left, is_any_removed=False) == count


def weights(digest, bypassed=False):
    return Weights(0, 1, ["fc.weight"], ["wrapped"], [digest], [digest], [0], STEP, bypassed, False)


class TestRanksDivergeWithoutValues(CheckExamples):
    check = "ranks-diverge"

    def test_passes_weights_that_are_made_up_on_one_rank(self):
        run = Run("rehearse", ranks=2).trains().add(ShapeOnly(""), weights(UNKNOWN))
        report = self.assert_passes(run.add(weights(7), rank=1))
        assert "weights stay equal" in report.not_examined[0].what

    def test_finds_a_wrapper_that_is_never_called(self):
        run = Run("rehearse", ranks=2).trains().add_on_every_rank(weights(UNKNOWN, True))
        self.assert_found(run, "error", STEP, "not its .module")

    def test_passes_that_where_the_job_reduces_the_gradients_itself(self):
        run = Run("rehearse", ranks=2).trains().add_on_every_rank(weights(UNKNOWN, True))
        self.assert_passes(run.add_on_every_rank(collective(size=4096)))


def test_the_forecast_survives_saving_and_is_plotted():
    report = rehearsal(peak(activations=8)).diagnose()
    document = json.loads(json_report.render(report))
    forecast = document["device_memory"]
    assert forecast["peak_bytes"] == sum(forecast["parts"].values()) == 20 * GIB
    page = html.render(saved.decode(document, "saved.json")).decode()
    assert page == html.render(report).decode()
    assert page.count("<polygon") == 5 and "the device: 24 GiB" in page
    assert json.loads(json_report.render(Run().diagnose()))["device_memory"] is None
