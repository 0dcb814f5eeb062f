"""What a scan finds in single samples."""

import pytest

from ddpdoctor.evidence import BadSample, Failure, Oddity, Sample
from ddpdoctor.evidence.scan import FailedInUse

from .building import SAMPLES, Run
from .expecting import CheckExamples, indexes_of
from .records import DECODING, FOLDER, GETITEM, caused_by_the_guard, failure, line, segfault

# A dataset that the script has built, and has not given a loader by its first step.
WITHOUT_LOADER = {"name": "photos", "assumed": True, "batch_size": None}
# A folder of files, which is scanned without any code of the user's.
FOLDER_OF_FILES = {"name": "images", "framework": "", "place": None, "dataset_place": None}


def scan(kind, error, indexes=(17,), facts=(), **fields):
    run = Run("scan-dataset")
    run.loader(**dict(facts)).has_bad_samples(kind, error, indexes, **fields)
    return run


def clean_scan(**fields):
    run = Run("scan-dataset")
    vars(run.loader().scan).update(fields)
    return run


class TestSampleCrash(CheckExamples):
    check = "sample-crash"

    def test_finds_each_sample_that_kills_the_process(self):
        run = scan("crash", segfault(), [40, 17], repeats=True)
        finding = self.assert_found(
            run,
            "error",
            DECODING,
            "2 samples of train_loader kill the process (SIGSEGV)",
            "repeats in a fresh process",
            "bad = {17, 40}",
        )
        assert [s["files"] for s in finding.samples] == [["images/17.jpg"], ["images/40.jpg"]]

    def test_finds_the_earlier_sample_that_sets_it_up(self):
        run = scan("crash", segfault(), repeats=False, after=Sample(3, [f"{FOLDER}/images/3.jpg"]))
        finding = self.assert_found(run, "error", DECODING, "set up by: sample 3 images/3.jpg")
        assert finding.samples[0]["after"]["index"] == 3

    def test_finds_a_note_where_the_sampler_never_asks_for_it(self):
        run = scan("crash", segfault(), drawn=False)
        self.assert_found(run, "note", DECODING, "RandomSampler did not ask for these")

    def test_finds_it_in_a_dataset_that_is_not_set_up(self):
        run = scan("crash", segfault(), [0], WITHOUT_LOADER)
        run.loaders[0].has_bad_samples("error", failure("AttributeError"), range(1, SAMPLES))
        assert indexes_of(self.assert_found(run, "error", DECODING)) == [0]

    def test_passes_a_scan_that_was_resumed(self):
        assert self.assert_passes(clean_scan(resumed=40)).loaders[0].scan["resumed"] == 40


class TestSampleHang(CheckExamples):
    check = "sample-hang"

    @pytest.mark.parametrize(
        ("repeats", "severity", "words"),
        [(True, "error", "repeats in a fresh process"), (False, "warning", "is intermittent")],
    )
    def test_finds_a_sample_that_hangs(self, repeats, severity, words):
        run = scan("hang", failure("", "no result after 5 s"), repeats=repeats)
        finding = self.assert_found(run, severity, DECODING, "hangs", "after 5 s", words)
        assert indexes_of(finding) == [17]

    def test_passes_a_scan_that_is_only_slow(self):
        self.assert_passes(clean_scan(seconds=1800.0))


class TestSampleMemory(CheckExamples):
    check = "sample-memory"
    GROWTH = failure("", "the process grew by more than 200 MiB")

    def test_finds_a_sample_that_takes_it_alone(self):
        run = scan("memory", self.GROWTH, repeats=True)
        assert indexes_of(self.assert_found(run, "error", DECODING, "runaway memory")) == [17]

    def test_finds_a_warning_and_blames_no_sample_where_it_builds_up(self):
        run = scan("memory", self.GROWTH, repeats=False)
        assert self.assert_found(run, "warning", GETITEM, "builds up", "200 MiB").samples == []

    def test_passes_a_scan_in_which_no_process_grew(self):
        self.assert_passes(clean_scan(processes=16))


class TestSampleError(CheckExamples):
    check = "sample-error"

    def test_finds_different_errors_at_one_line_as_one(self):
        run = scan("error", failure("OSError", "image file is truncated"), [5, 9])
        run.loaders[0].has_bad_samples("error", failure("ValueError", "empty"), [7])
        finding = self.assert_found(run, "error", DECODING, "raise errors", "truncated (2 of them)")
        assert indexes_of(finding) == [5, 7, 9]

    def test_finds_errors_at_two_lines_as_two_with_the_commoner_first(self):
        run = scan("error", failure(), [5])
        run.loaders[0].has_bad_samples("error", failure(at=GETITEM), [7, 8])
        assert [indexes_of(finding) for finding in run.diagnose().findings] == [[7, 8], [5]]

    def test_finds_an_error_in_the_collate_function(self):
        run = scan("collate", failure(at=line(22, "pad")))
        self.assert_found(run, "error", line(22, "pad"), "KeyError in the collate function")

    def test_finds_that_every_sample_fails(self):
        run = scan("error", failure(), range(40))
        run.loaders[0].scan.unlisted = {"error": SAMPLES - 40}
        finding = self.assert_found(run, "error", DECODING, "Every sample fails", "24 more")
        assert finding.fix.code == ""

    def test_finds_too_many_to_name_in_the_fix(self):
        finding = self.assert_found(scan("error", failure(), range(40)), "error", DECODING)
        assert len(finding.samples) == 40 and "bad = {0" not in finding.fix.code

    def test_finds_stop_iteration_and_says_what_it_does(self):
        run = scan("error", failure("StopIteration", ""))
        self.assert_found(run, "error", DECODING, "for the end of the epoch")

    def test_finds_a_drawn_file_and_leaves_no_sample_out_for_it(self):
        run = Run("scan-dataset")
        run.loader().has_bad_samples("error", failure(), [3], repeats=False, suspects_files=True)
        finding = self.assert_found(run, "error", DECODING, "loads with other draws")
        assert not finding.fix.code

    def test_finds_the_index_behind_a_subset(self):
        run = Run("scan-dataset")
        run.add(BadSample(run.loader().key, "error", Sample(2, [], "Photos", 702), failure()))
        finding = self.assert_found(run, "error", DECODING)
        assert (indexes_of(finding), finding.evidence["inner_indexes"]) == ([2], {"2": 702})

    def test_finds_a_file_of_a_folder(self):
        run = scan("error", Failure("EmptyFile", "it has no content"), facts=FOLDER_OF_FILES)
        self.assert_found(
            run, "error", None, "1 file of images raises EmptyFile", "Fetch or export"
        )

    @pytest.mark.parametrize("count", [1, SAMPLES // 2 + 1, SAMPLES - 1, SAMPLES])
    @pytest.mark.parametrize(
        ("facts", "error", "lacks_file"),
        [
            ({}, "KeyError", False),
            (FOLDER_OF_FILES, "UndecodableImage", False),
            (WITHOUT_LOADER, "FileNotFoundError", False),
            (WITHOUT_LOADER, "TypeError", True),
        ],
    )
    def test_finds_an_error_however_much_is_broken(self, facts, error, lacks_file, count):
        run = Run("scan-dataset")
        run.loader(**facts).has_bad_samples(
            "error", failure(error), range(count), lacks_file=lacks_file
        )
        self.assert_found(run, "error", DECODING, error)

    def test_finds_a_dataset_without_a_loader_in_which_the_job_itself_failed(self):
        run = scan("error", failure("AttributeError"), range(SAMPLES), WITHOUT_LOADER)
        self.assert_found(run.add(FailedInUse(DECODING)), "error", DECODING)

    def test_a_dataset_that_may_not_be_set_up_is_neither_blamed_nor_cleared(self):
        run = scan("error", failure("AttributeError", "no rows"), range(SAMPLES), WITHOUT_LOADER)
        run.loader()
        self.assert_left_unexamined(run, "AttributeError: no rows")

    def test_passes_a_scan_without_a_bad_sample(self):
        assert self.assert_passes(clean_scan()).not_examined == []

    def test_samples_that_the_guard_broke_are_not_the_jobs(self):
        run = scan("error", failure(attribution=caused_by_the_guard()), [1, 2])
        report = self.assert_left_unexamined(run, "the guard refused")
        assert report.not_examined[0].what == "2 samples of train_loader"


def scan_with_oddity(aspect, collate, path="sample[0]", count=1, found=None, **facts):
    run = Run("scan-dataset")
    found = found or ("None" if aspect == "none" else "Tensor [1, 8, 8] float64")
    error = Failure("RuntimeError", "cannot stack") if collate == "fails" else None
    samples = [Sample(17 + number) for number in range(count)]
    usual, key = "Tensor [3, 8, 8] float32", run.loader(**facts).key
    return run.add(Oddity(key, path, aspect, usual, found, count, SAMPLES, samples, collate, error))


class TestSampleInvalid(CheckExamples):
    check = "sample-invalid"

    @pytest.mark.parametrize(
        ("value", "count", "severity"),
        [("NaN", 1, "error"), ("Inf", 1, "error"), ("NaN", 40, "warning"), ("Inf", 40, "note")],
    )
    def test_finds_values_that_are_not_finite(self, value, count, severity):
        topic = f"{value} in sample['x']"
        run = scan("nonfinite", Failure(value, "sample['x']"), range(count), detail=topic)
        assert indexes_of(self.assert_found(run, severity, GETITEM, topic)) == list(range(count))

    def test_finds_labels_out_of_range(self):
        run = scan("label", Failure("sample[1]", "10, -1"))
        finding = self.assert_found(run, "error", GETITEM, "a label out of range in sample[1]")
        assert (indexes_of(finding), finding.evidence["values"]) == ([17], ["10", "-1"])

    @pytest.mark.parametrize(
        ("oddity", "severity", "words"),
        [
            (("size", "fails"), "error", "fails on it with RuntimeError: cannot stack"),
            (("none", "fails", "sample[1]"), "error", "has None in sample[1]"),
            (("none", "untried", "sample"), "warning", "is None"),
            (("dtype", "absorbs"), "warning", "odd dtype in sample[0]"),
            (("rank", "passes"), "warning", "hands it on to the model"),
            (("none", "absorbs", "sample"), "note", "copes with it"),
        ],
    )
    def test_finds_an_odd_form_as_grave_as_collating_shows(self, oddity, severity, words):
        finding = self.assert_found(scan_with_oddity(*oddity), severity, GETITEM, words)
        assert indexes_of(finding) == [17]

    def test_finds_an_odd_form_in_place_of_the_collate_error_that_it_causes(self):
        run = scan_with_oddity("size", "fails")
        run.loaders[0].has_bad_samples("collate", failure(at=line(22, "pad")), [17])
        self.assert_found(run, "error", GETITEM, "odd shape")

    @pytest.mark.parametrize(
        "oddity",
        [
            pytest.param({"aspect": "size", "collate": "absorbs"}, id="padded"),
            pytest.param({"aspect": "size", "collate": "untried"}, id="of another length"),
            pytest.param({"aspect": "rank", "collate": "passes", "count": 20}, id="common"),
            pytest.param(
                {"aspect": "rank", "collate": "passes", "found": "Tensor [0] float32"}, id="empty"
            ),
            pytest.param({"aspect": "size", "collate": "fails", **WITHOUT_LOADER}, id="no loader"),
        ],
    )
    def test_passes_forms_that_vary_by_design(self, oddity):
        self.assert_passes(scan_with_oddity(**oddity))


class TestSampleWarning(CheckExamples):
    check = "sample-warning"

    def test_finds_a_decoder_that_complains(self):
        text = "Premature end of JPEG file"
        run = scan("warning", Failure("", text), repeats=True, detail=text)
        assert indexes_of(self.assert_found(run, "warning", GETITEM, text, "grey")) == [17]

    def test_finds_an_error_that_the_dataset_hides(self):
        run = scan("swallowed", failure("OSError", "truncated"))
        self.assert_found(run, "warning", DECODING, "the dataset hides it", "OSError: truncated")

    def test_finds_a_mislabelled_file_of_a_folder(self):
        error = Failure("MislabelledImage", "it is PNG, whatever its name says")
        run = scan("warning", error, facts=FOLDER_OF_FILES, detail=error.headline)
        self.assert_found(run, "warning", None, "1 file of images gives MislabelledImage")

    @pytest.mark.parametrize(
        ("text", "count", "repeats"),
        [
            pytest.param("the size argument is ignored", 40, True, id="most samples"),
            pytest.param("falling back to the slow decoder", 2, False, id="once in each process"),
            pytest.param("iCCP: known incorrect sRGB profile", 1, True, id="harmless"),
        ],
    )
    def test_finds_a_note_where_the_data_is_not_at_fault(self, text, count, repeats):
        run = scan(
            "warning", failure("UserWarning", text), range(count), repeats=repeats, detail=text
        )
        assert self.assert_found(run, "note", DECODING, text).fix.code == ""

    def test_passes_a_folder_whose_files_all_decode(self):
        run = Run("scan-dataset")
        run.loader(**FOLDER_OF_FILES)
        self.assert_passes(run)
