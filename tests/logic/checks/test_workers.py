"""Loaders that fail where no more exact cause fits."""

import pytest

from ddpdoctor.evidence import FieldShapes, Trial, TrialEnded

from .building import Run, everywhere, forked, spawned, with_workers, without_workers
from .expecting import CheckExamples, indexes_of, outcomes_of
from .records import (
    DECODING,
    FOLDER,
    LOADER,
    caused_by_the_guard,
    failure,
    library,
    line,
    segfault,
    stall,
)


class TestWorkerError(CheckExamples):
    check = "worker-error"

    def test_finds_a_sample_that_raises_in_every_cell(self):
        run = Run()
        run.loader().fails(failure(), index=6, files=[f"{FOLDER}/images/6.jpg"])
        finding = self.assert_found(
            run, "error", DECODING, "raises KeyError while loading a sample", "scan-dataset"
        )
        assert finding.samples == [{"index": 6, "files": ["images/6.jpg"]}]
        assert len(finding.evidence["cells"]) == 7

    @pytest.mark.parametrize(
        ("where", "severity", "words"),
        [
            (forked, "error", "only in forked workers"),
            (spawned, "warning", "only in spawned workers"),
            (without_workers, "note", "only with num_workers=0"),
        ],
    )
    def test_finds_it_as_grave_as_its_cells_are_like_the_job(self, where, severity, words):
        run = Run()
        run.loader().fails(failure(), where)
        self.assert_found(run, severity, DECODING, words, "uses fork with num_workers=2")

    def test_finds_a_warning_where_the_job_has_no_workers_yet(self):
        run = Run()
        message = "daemonic processes are not allowed to have children"
        run.loader(workers=0).fails(failure("AssertionError", message), with_workers)
        self.assert_found(run, "warning", DECODING, "spared until it does", "ThreadPoolExecutor")

    def test_finds_a_warning_in_a_loader_built_after_a_shortened_loop(self):
        run = Run()
        run.loader().fails(failure(), after_cut=True)
        self.assert_found(run, "warning", DECODING, "raises KeyError")

    def test_finds_a_sampler_that_raises(self):
        run, place = Run(), line(20, "__iter__")
        loader = run.loader().never_runs(everywhere)
        walk = Trial(loader.key, 0, None, 0, "sampler", as_configured=True)
        run.add(TrialEnded(walk, "error", stage="sampler", failure=failure(at=place)))
        self.assert_found(run, "error", place, "train_loader raises KeyError in the sampler")

    def test_finds_one_cause_in_two_loaders_once(self):
        run = Run()
        run.loader().fails(failure())
        run.loader("val_loader").fails(failure())
        self.assert_found(run, "error", DECODING, "also in: val_loader")

    def test_passes_a_loader_that_works_in_every_cell(self):
        run = Run()
        run.loader()
        assert len(outcomes_of(self.assert_passes(run))) == 7

    def test_a_failure_that_the_guard_caused_is_not_the_jobs(self):
        run = Run()
        run.loader().fails(failure("OSError", "no file", attribution=caused_by_the_guard()))
        report = self.assert_left_unexamined(run, "the guard refused")
        assert set(outcomes_of(report).values()) == {"skipped"}


class TestWorkerCrash(CheckExamples):
    check = "worker-crash"

    @pytest.mark.parametrize(
        ("where", "severity", "advice"),
        [
            (with_workers, "error", "Validate the input"),
            (forked, "error", "does not survive a fork"),
            (spawned, "warning", "pickled as a plain number"),
        ],
    )
    def test_finds_a_segfault(self, where, severity, advice):
        run = Run()
        run.loader().fails(segfault(), where, outcome="crash", index=9)
        finding = self.assert_found(run, severity, DECODING, "dies (SIGSEGV)", advice)
        assert indexes_of(finding) == [9]

    def test_finds_a_kill_that_left_no_stack(self):
        run = Run()
        run.loader().fails(failure("SIGKILL", "Killed", at=None), with_workers, outcome="crash")
        self.assert_found(run, "error", LOADER, "lack of memory")

    def test_passes_a_cell_that_worked_when_it_was_run_again(self):
        run = Run()
        own = run.loader().cells()[0]
        run.add(TrialEnded(own, "crash", stage="sample", failure=segfault()), attempt=0)
        self.assert_passes(run)


class TestWorkerHang(CheckExamples):
    check = "worker-hang"

    def test_finds_a_sample_that_hangs(self):
        run = Run()
        run.loader().fails(stall(), outcome="hang", index=3, stack_source="py-spy")
        finding = self.assert_found(
            run, "error", DECODING, "hangs while loading", "30 s (stack by py-spy)", "time-out"
        )
        assert indexes_of(finding) == [3]

    def test_finds_a_lock_that_a_fork_copied(self):
        run = Run()
        run.loader().fails(stall(), forked, outcome="hang", stack_source="py-spy")
        self.assert_found(run, "error", DECODING, "A fork copies locks")
        outcomes = outcomes_of(run.diagnose())
        assert (outcomes["fork", 2], outcomes["spawn", 2]) == ("hang", "ok")

    def test_passes_workers_whose_first_batch_is_slow(self):
        run = Run()
        run.loader().batches_have(load_seconds=lambda at: 0.002 if at.number else 20)
        self.assert_passes(run)


class TestCollateError(CheckExamples):
    check = "collate-error"
    SHORT, LONG = "Tensor [3] float32", "Tensor [5] float32"

    def run_with(self, looks, path="sample[0]", **facts):
        run = Run()
        error = failure(
            "RuntimeError",
            "stack expects each tensor to be equal size",
            at=None,
            inside=library("torch/utils/data/_utils/collate.py", "collate_tensor_fn"),
        )
        indexes = [4, 5, 6, 7]
        types = sorted({look.split()[0] for look in looks})
        fields = [FieldShapes(path, indexes, looks, types, has_keys="keys" in looks[0])]
        run.loader(**facts).fails(error, stage="collate", index=indexes, fields=fields)
        return run

    def test_finds_the_one_sample_of_another_shape(self):
        run = self.run_with([self.SHORT, self.SHORT, self.LONG, self.SHORT])
        finding = self.assert_found(
            run, "error", LOADER, "sample[0] differs", f"{self.LONG} at index 6", "pad_sequence"
        )
        assert indexes_of(finding) == [6]

    def test_finds_all_samples_where_no_shape_is_the_usual_one(self):
        run = self.run_with([self.SHORT, self.LONG] * 2)
        assert indexes_of(self.assert_found(run, "error", LOADER)) == [4, 5, 6, 7]

    @pytest.mark.parametrize(
        ("looks", "path", "advice"),
        [
            (["tuple of 2"] * 3 + ["None"], "sample", "if row is not None"),
            (["int"] * 3 + ["str"], "sample[1]", "Give sample[1] one form"),
            (["PIL.Image.Image"] * 4, "sample[0]", "The default collate function takes"),
        ],
    )
    def test_finds_the_fix_that_fits_the_forms(self, looks, path, advice):
        self.assert_found(self.run_with(looks, path), "error", LOADER, advice)

    def test_finds_a_collate_function_of_the_users_that_raises(self):
        run, place = Run(), line(22, "pad")
        loader = run.loader(collate="pad", default_collate=False)
        loader.fails(failure("ValueError", "3 rows", at=place), stage="collate", index=[1, 2, 3])
        finding = self.assert_found(run, "error", place, "ValueError: 3 rows", "Make pad handle")
        assert indexes_of(finding) == [1, 2, 3]

    def test_passes_a_collate_function_that_pads_to_sizes_that_vary(self):
        run = Run()
        loader = run.loader(collate="pad", default_collate=False)
        loader.batches_have(tensor_bytes=lambda at: 1000 + 64 * at.number)
        self.assert_passes(run)
