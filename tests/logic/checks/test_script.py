"""Scripts that fail: at once, after they have trained, or when they resume."""

import signal

import pytest

from ddpdoctor.evidence import Finished, JobEnded, NotExamined, Reached, Stepped
from ddpdoctor.evidence.job import DiedInShutdown

from .building import LAUNCHER_PID, Run
from .expecting import CheckExamples, blocking, text_of
from .records import (
    FOLDER,
    MODEL,
    caused_by_the_guard,
    collective,
    crash,
    epochs_ended,
    file_use,
    line,
)


class TestScriptCrash(CheckExamples):
    check = "script-crash"

    @pytest.mark.parametrize(
        ("kind", "error", "message", "words"),
        [
            ("exception", "KeyError", "'lr'", "the script fails with KeyError: 'lr'"),
            ("exception", "ValueError", "first\nsecond", "error: ValueError: first\nsecond"),
            (
                "exception",
                "ModuleNotFoundError",
                "No module named 'timm.data'",
                "Install the package",
            ),
            ("exception", "ValueError", "Attempting to unscale FP16 gradients.", "in float32"),
            ("exception", "Error", "'db' is already open in this process.", "opened twice"),
            ("exception", "SyntaxError", "invalid syntax", "cannot compile the file"),
            ("exception", "FileNotFoundError", "'data/'", "its volume is mounted"),
            ("exception", "ValueError", "but got num_samples=0", "The dataset is empty"),
            (
                "exception",
                "TypeError",
                "can't convert cuda:0 device type tensor to numpy",
                ".cpu()",
            ),
            ("exit", "SystemExit", "no data", "the script gives up with SystemExit: no data"),
            ("signal", "SIGSEGV", "Segmentation fault", "Native code crashed"),
            ("signal", "SIGKILL", "Killed", "lack of memory"),
        ],
    )
    def test_finds_how_it_fails_and_what_to_do(self, kind, error, message, words):
        run = Run().add(crash(error, message, kind=kind))
        self.assert_found(run, "error", MODEL, words)
        assert blocking(run.diagnose()) == [("the script from train.py:34 on", "it crashed there")]

    def test_finds_the_error_behind_an_abort(self):
        run = Run().add(crash("SIGABRT", "Aborted", kind="signal"))
        run.end.output = (
            "terminate called after throwing an instance of 'c10::AcceleratorError'\n"
            "  what():  CUDA error: device-side assert triggered\nframe #0: _start + 0x25\n"
        )
        words = "c10::AcceleratorError: CUDA error: device-side assert", "index out of range"
        assert "frame #" not in str(self.assert_found(run, "error", MODEL, *words).details)

    def test_finds_only_the_rank_that_failed_first(self):
        run = Run(ranks=2).add(crash(), rank=1)
        run.add(crash("RuntimeError", "Connection closed by peer", at=line(36)))
        self.assert_found(run, "error", MODEL, "rank 1 fails with KeyError")

    @pytest.mark.parametrize(("kind", "who"), [("thread", "a thread"), ("exception", "a process")])
    def test_finds_a_warning_where_only_a_helper_fails(self, kind, who):
        run = Run().add(crash(kind=kind, main=False))
        run.loader()
        self.assert_found(run, "warning", MODEL, f"{who} that the script started fails")
        assert run.diagnose().verdict == "pass"

    def test_finds_the_last_output_without_the_traceback(self):
        run = Run().add(crash())
        run.end.output = "10%\r100%\nloaded\nTraceback (most recent call last):\n  File ..."
        finding = self.assert_found(run, "error", MODEL, "output: 100%\nloaded\n")
        assert "Traceback" not in text_of(finding)

    def test_passes_a_script_that_prints_a_traceback_and_goes_on(self):
        run = Run()
        run.loader()
        run.end.output = "Traceback (most recent call last):\nImportError: no apex\n"
        ran = ("script", "ran up to its first training step (train.py:45)")
        assert ran in self.assert_passes(run).run

    def test_a_crash_that_the_guard_caused_is_not_the_jobs(self):
        run = Run().add(crash(attribution=caused_by_the_guard()))
        self.assert_left_unexamined(run, "the guard refused")

    def test_a_wait_for_input_is_no_crash(self):
        run = Run().add(crash("EOFError", "EOF when reading a line", kind="stdin"))
        self.assert_left_unexamined(run, "it waits for input")


class TestLateCrash(CheckExamples):
    check = "late-crash"
    EVALUATING = line(48)
    STEP_5000 = Reached("site", line(47), 5000, "step")

    @pytest.mark.parametrize(
        ("before", "when"),
        [
            ([], "after step 4"),
            ([STEP_5000], "when step is 5000\nerror: KeyError: 'lr'\nbranch: train.py:47"),
            ([STEP_5000, Stepped(5)], "once step has reached 5000"),
            ([epochs_ended()], "after its last epoch at train.py:40"),
        ],
    )
    def test_finds_when_the_real_job_would_fail(self, before, when):
        run = Run("rehearse").trains().add(*before, crash(at=self.EVALUATING))
        self.assert_found(run, "error", self.EVALUATING, f"the job fails with KeyError {when}")

    def test_finds_a_launcher_that_fails_after_its_ranks(self):
        run = Run("rehearse", ranks=2).trains().add(crash(at=self.EVALUATING), pid=LAUNCHER_PID)
        self.assert_found(run, "error", self.EVALUATING, "the job fails", "its ranks have trained")

    def test_finds_a_warning_where_our_shortening_may_be_the_cause(self):
        run = Run("rehearse").trains().add(crash("IndexError", suspects=["shortening"]))
        self.assert_found(run, "warning", MODEL, "may be our doing")
        assert run.diagnose().verdict == "incomplete"

    def test_finds_a_death_as_python_shuts_down(self):
        run = Run("rehearse").trains().add(DiedInShutdown(signal.SIGSEGV))
        self.assert_found(run, "warning", None, "SIGSEGV kills it as Python shuts down")

    def test_passes_a_late_branch_that_works(self):
        report = self.assert_passes(Run("rehearse").trains().add(self.STEP_5000, epochs_ended()))
        assert ("reached", "train.py:47 (step = 5000)") in report.run

    @pytest.mark.parametrize("output", ["", "terminate called without an active exception\n"])
    def test_an_abort_as_python_shuts_down_is_a_note_whatever_was_printed(self, output):
        run = Run("rehearse").trains().add(DiedInShutdown(signal.SIGABRT))
        run.end.output = output
        self.assert_found(run, "note", None, "SIGABRT kills it as Python shuts down", "by chance")
        assert run.diagnose().verdict == "pass"

    def test_a_crash_that_the_guard_caused_is_not_the_jobs(self):
        run = Run("rehearse").trains().add(crash(attribution=caused_by_the_guard()))
        self.assert_left_unexamined(run, "the guard refused")


SAVING, LOADING = line(50), line(36)
READ = file_use("last.pt", is_write=False, at=LOADING)


def resumed(*records_of_each_rank, epochs=90):
    """A job that saved a checkpoint, and what it did when it was run again."""
    run = Run("rehearse", ranks=len(records_of_each_rank)).trains()
    run.add(epochs_ended(2, epochs), file_use("last.pt", is_write=True, at=SAVING))
    run.end.diverted = [f"{FOLDER}/last.pt"]
    return run.add_side_run("resume", *records_of_each_rank)


class TestResumeFailure(CheckExamples):
    check = "resume-failure"

    @pytest.mark.parametrize(
        ("message", "advice"),
        [
            ('Unexpected key(s) in state_dict: "module.weight"', "the unwrapped model"),
            ("Weights only load failed", "weights_only=False"),
            ("size mismatch for head.weight", "what is saved and what is loaded agree"),
        ],
    )
    def test_finds_a_checkpoint_that_does_not_load(self, message, advice):
        run = resumed([READ, crash("RuntimeError", message, at=line(37))])
        self.assert_found(
            run, "error", line(37), "cannot resume from last.pt", "saved at: train.py:50", advice
        )

    def test_finds_a_slip_on_the_way_to_the_checkpoint(self):
        run = resumed([crash("AttributeError", "no attribute 'device_id'", at=line(37))])
        self.assert_found(run, "warning", line(37), "fails with AttributeError", "device_id")

    def test_finds_ranks_that_resume_at_different_points(self):
        run = resumed([READ, collective("barrier")], [collective()])
        self.assert_found(run, "error", LOADING, "the ranks make different collectives")

    def test_finds_a_job_that_waits_for_ever(self):
        gave_up = NotExamined("the rest of the script", "it did nothing for 90 s", blocking=True)
        run = resumed([gave_up, JobEnded("idle", None, "", [], place=LOADING)])
        self.assert_found(run, "error", LOADING, "never gets to a step", "did nothing for 90 s")

    def test_passes_a_job_that_resumes(self):
        report = self.assert_passes(resumed([READ, Stepped(1), Finished("end")]))
        assert ("resumed", "from last.pt") in report.run
        assert [gap.what for gap in report.not_examined] == [
            "whether the resumed job is the same job"
        ]

    @pytest.mark.parametrize(
        ("second_run", "epochs", "why"),
        [
            ([READ, crash("NameError", "name 'loss' is not defined")], 2, "shortened first run"),
            ([crash("FileExistsError", "'runs'")], 90, "--resume-args (FileExistsError: 'runs')"),
            ([crash("TypeError", "in use", source="raise TypeError('in use')")], 90, "in use"),
            ([file_use("last.pt", is_write=True, at=SAVING), READ], 90, "it read no checkpoint"),
        ],
    )
    def test_a_second_run_that_proves_nothing_is_listed(self, second_run, epochs, why):
        report = self.assert_passes(resumed(second_run, epochs=epochs))
        [entry] = report.not_examined
        assert entry.what == "resuming" and why in entry.why
        assert "resumed" not in dict(report.run)
