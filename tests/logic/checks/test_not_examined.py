"""What a report lists as not examined, and whether that withholds the all-clear."""

import pytest

from ddpdoctor.evidence import (
    Branches,
    Evidence,
    Finished,
    NotExamined,
    Patched,
    PatchResult,
    Periodic,
    Reached,
    ScanEnded,
    Trial,
    TrialEnded,
)
from ddpdoctor.evidence.job import ScriptStarted
from ddpdoctor.evidence.loaders import LoaderBuilt
from ddpdoctor.evidence.scan import ScanProgress
from ddpdoctor.summary import goals

from .building import Run, everywhere, spawned, with_workers
from .expecting import blocking, outcomes_of
from .records import LOADER, STEP, caused_by_the_guard, crash, failure, file_use, line

NO_CHECKPOINT = ("resuming", "it wrote no checkpoint")


def assert_listed(run, verdict, *entries):
    """Each entry is the whole of a `what`, and a part of its `why`."""
    report = run.diagnose()
    assert [entry.what for entry in report.not_examined] == [what for what, _ in entries]
    for listed, (_, why) in zip(report.not_examined, entries, strict=True):
        assert why in listed.why
    assert report.verdict == verdict
    return report


def with_loader(command="check", **facts):
    run = Run(command)
    return run, run.loader(**facts)


class TestPatches:
    @pytest.mark.parametrize(
        ("library", "result", "why"),
        [
            (
                ("torch", "3.0.0", "2.0 to 2.14"),
                ("missing", ""),
                "Loader.__iter__ could not be patched in torch 3.0.0 (it is not there); "
                "ddpdoctor was tried with 2.0 to 2.14",
            ),
            (
                ("", "", ""),
                ("failed", "TypeError: immutable"),
                "Loader.__iter__ could not be patched (TypeError: immutable)",
            ),
        ],
    )
    def test_one_that_is_needed_withholds_the_all_clear(self, library, result, why):
        run, _ = with_loader()
        run.add(Patched(*library, [PatchResult("Loader.__iter__", *result, needed_for="loaders")]))
        assert assert_listed(run, "incomplete", ("loaders", why)).not_examined[0].why == why

    def test_one_that_was_applied_or_is_not_needed_is_not_listed(self):
        run, _ = with_loader()
        results = [PatchResult("a", "applied", needed_for="loaders"), PatchResult("b", "missing")]
        assert_listed(run.add(Patched("torch", "2.7.1", "", results)), "pass")

    def test_one_that_fails_on_every_rank_is_listed_once(self):
        run = Run(ranks=2)
        run.loader()
        result = PatchResult("all_reduce", "missing", needed_for="collectives")
        run.add_on_every_rank(Patched("torch", "3.0.0", "", [result]))
        assert_listed(run, "incomplete", ("collectives", "all_reduce could not be patched"))


class TestTheScript:
    def test_a_command_that_starts_no_script(self):
        records = [
            r for r in Run().evidence().records if not isinstance(r, ScriptStarted | Finished)
        ]
        why = "the command never started a Python script"
        listed = goals.gaps(Evidence("check", "train.sh", records))
        assert listed == [NotExamined("everything", why, blocking=True)]

    def test_a_script_without_a_loader(self):
        assert_listed(Run(), "incomplete", ("data loading", "no DataLoader before its first"))

    def test_a_rehearsal_in_which_nothing_happens(self):
        assert_listed(Run("rehearse"), "incomplete", ("everything", "neither trained"))

    def test_an_interruption(self):
        run, _ = with_loader()
        run.end.how = "interrupted"
        assert_listed(run, "incomplete", ("the rest of the run", "it was interrupted"))

    def test_a_script_that_was_stopped_before_it_trained(self):
        run, _ = with_loader()
        run.finish = Finished("slow-forward", STEP)
        assert_listed(run, "pass", ("loaders built after train.py:45", "forward pass is slow"))

    def test_a_script_that_was_lost_in_a_trial(self):
        run, _ = with_loader()
        run.finish, run.end.how = None, "stalled"
        assert_listed(run, "incomplete", ("the rest of the script", "its process was lost"))

    def test_a_helper_that_the_guard_broke(self):
        run, _ = with_loader()
        run.add(crash(kind="thread", main=False, attribution=caused_by_the_guard()))
        assert_listed(run, "pass", ("the script from train.py:34 on", "the guard refused"))


class TestLoaders:
    SPAWNED = (
        "train_loader with spawn, 1 worker; spawn, 2 workers; "
        "forkserver, 1 worker; forkserver, 2 workers"
    )

    def test_one_whose_turn_never_came(self):
        run, _ = with_loader()
        run.add(LoaderBuilt("later", "val_loader", LOADER))
        assert_listed(run, "incomplete", ("loader val_loader", "ended before its turn"))

    def test_cells_whose_turn_never_came(self):
        run, loader = with_loader()
        loader.never_runs(spawned)
        report = assert_listed(run, "incomplete", (self.SPAWNED, "ended before their turn"))
        assert outcomes_of(report)["spawn", 2] == "skipped"

    @pytest.mark.parametrize(("method", "verdict"), [("fork", "pass"), ("spawn", "incomplete")])
    def test_a_skipped_cell_matters_if_it_is_the_jobs_own(self, method, verdict):
        run, loader = with_loader(method=method)
        loader.ends(
            lambda t: (t.method, t.workers) == ("spawn", 2), outcome="skipped", reason="big"
        )
        assert_listed(run, verdict, ("train_loader with spawn, 2 workers", "big"))

    def test_other_cells_that_the_guard_broke(self):
        run, loader = with_loader()
        loader.fails(failure(attribution=caused_by_the_guard()), spawned)
        assert_listed(run, "pass", (self.SPAWNED, "the guard refused"))

    @pytest.mark.parametrize(("reason", "verdict"), [("step", "pass"), ("end", "incomplete")])
    def test_an_empty_split_matters_unless_the_job_trains(self, reason, verdict):
        run, _ = with_loader()
        run.loader("val_loader", length=0, is_empty_part=True)
        run.finish = Finished(reason)
        assert_listed(run, verdict, ("loader val_loader", "its dataset (Photos) is empty"))

    def test_a_sampler_that_the_guard_broke(self):
        run, loader = with_loader()
        walk = Trial(loader.key, 0, None, 0, "sampler", as_configured=True)
        error = failure(attribution=caused_by_the_guard())
        run.add(TrialEnded(walk, "error", stage="sampler", failure=error))
        loader.never_runs(everywhere)
        report = run.diagnose()
        assert (report.findings, report.verdict) == ([], "incomplete")
        assert ("loader train_loader", error.attribution.text) in blocking(report)

    def test_the_jobs_own_cell_left_out_by_the_options(self):
        run, _ = with_loader(methods=["spawn"])
        assert_listed(run, "pass", ("train_loader as the job runs it", "--start-methods"))

    def test_that_matters_where_all_workers_that_were_tried_fail(self):
        run, loader = with_loader(methods=["spawn"])
        loader.fails(failure(), with_workers)
        assert_listed(run, "incomplete", ("train_loader as the job runs it", "--start-methods"))

    def test_more_workers_than_this_machine_holds(self):
        run, loader = with_loader(workers=4)
        loader.ranks[0].workers, loader.ranks[0].capped = 32, True
        assert_listed(run, "pass", ("train_loader with all its 32 workers", "4 stood for them"))


class TestScans:
    @pytest.mark.parametrize(
        ("cut_short", "why", "in_other_shards"),
        [("time ran out", "time ran out", False), (ScanEnded.OTHER_SHARDS, "other shards", True)],
    )
    def test_one_that_was_cut_short(self, cut_short, why, in_other_shards):
        run, loader = with_loader("scan-dataset")
        loader.scan.done, loader.scan.cut_short = 40, cut_short
        report = assert_listed(run, "incomplete", ("24 of 64 samples of train_loader", why))
        assert report.not_examined[0].in_other_shards is in_other_shards

    def test_one_that_never_ended(self):
        run, loader = with_loader("scan-dataset")
        loader.scan = ScanProgress(loader.key, 10, 64, 0)
        assert_listed(
            run, "incomplete", ("54 of 64 samples of train_loader", "the run ended first")
        )

    def test_a_stream_that_yields_nothing(self):
        run, _ = with_loader("scan-dataset", stream=True)
        assert_listed(run, "incomplete", ("loader train_loader", "it yields no sample"))

    def test_a_folder_without_images(self):
        run, _ = with_loader("scan-dataset", name="images", framework="", length=0)
        assert_listed(run, "incomplete", ("the folder images", "it has no file of a known kind"))

    def test_bad_samples_beyond_the_list_but_not_warnings_or_masks(self):
        run, loader = with_loader("scan-dataset")
        loader.has_bad_samples("error", failure(), [0])
        loader.scan.unlisted = {"error": 7, "warning: slow": 50, "nonfinite: Inf in sample[1]": 50}
        assert_listed(run, "fail", ("7 more bad samples of train_loader", "too many to list"))

    def test_ranks_that_hold_the_same_data_leave_nothing_out(self):
        run = Run("scan-dataset", ranks=2, real_ranks=8)
        run.loader()
        assert assert_listed(run, "pass").loaders[0].scan["scanned"] == 64

    def test_ranks_that_were_not_run_and_have_data_of_their_own(self):
        run = Run("scan-dataset", ranks=2, real_ranks=8)
        run.add(ScanEnded(run.loader().key, 64, 64, 1.0, 2), rank=1)
        what = "the samples of train_loader on the ranks that did not run"
        assert_listed(run, "incomplete", (what, "each rank has its own"))


class TestRehearsals:
    def test_branches_that_never_ran(self):
        run = Run("rehearse").trains()
        run.add(*(Periodic(f"site{n}", line(n), 5000, "batches", "step", 0) for n in (46, 47)))
        run.add(Reached("site46", line(46), 5000, "step"))
        run.add(Branches([line(48), line(49)], [False, False]), Branches([line(49)], [True]))
        missed = ("the branches at train.py:47, train.py:48", "never met the condition")
        assert_listed(run, "pass", missed, NO_CHECKPOINT)

    def test_a_checkpoint_that_was_never_tried(self):
        run = Run("rehearse").trains().add(file_use("last.pt", is_write=True, at=STEP))
        assert_listed(run, "incomplete", ("resuming", "the run ended first"))

    def test_batches_that_cannot_be_worked_out_for_the_real_ranks(self):
        run = Run("rehearse", ranks=2, real_ranks=8).trains()
        run.loader(real_batches=[2] * 8)
        run.loader("train_stream", stream=True)
        unknown = ("the batches of train_stream on all 8 ranks", "worked out")
        assert ("ranks", "2 of 8 ranks rehearsed") in assert_listed(
            run, "pass", NO_CHECKPOINT, unknown
        ).run
