"""Validation data that overlaps with the training data, or numbers its classes otherwise."""

import pytest

from ddpdoctor.evidence import Classes, Overlap, Sample

from .building import Run
from .expecting import CheckExamples, indexes_of
from .records import LOADER


def two_sets():
    run = Run("scan-dataset")
    training = run.loader()
    return run, training.key, run.loader("val_loader", shuffled=False, iterated=False).key


def overlapping(count, total=64, training_total=640, **more):
    run, training, validation = two_sets()
    examples = [Sample(n) for n in range(count)]
    found = (count, total, training_total, examples, examples)
    return run.add(Overlap(validation, training, 0, "content", *found, **more))


class TestSplitOverlap(CheckExamples):
    check = "split-overlap"

    @pytest.mark.parametrize("count", [1, 20, 64])
    def test_finds_samples_that_are_trained_on(self, count):
        finding = self.assert_found(overlapping(count), "warning", LOADER, f"{count} of 64 samples")
        assert indexes_of(finding) == list(range(count))

    @pytest.mark.parametrize(
        "found",
        [
            pytest.param({"count": 20, "by_chance": 15}, id="by chance"),
            pytest.param({"count": 64, "training_total": 64}, id="one set"),
            pytest.param({"count": 64, "is_aligned": True}, id="its first samples"),
        ],
    )
    def test_finds_a_note_where_it_may_be_no_fault(self, found):
        self.assert_found(overlapping(**found), "note", LOADER, "may be")

    def test_passes_sets_that_are_apart(self):
        self.assert_passes(two_sets()[0])


def numbered(ours, theirs, field="by_folder", name="[1]", **more):
    run, training, validation = two_sets()
    run.add(Classes(training, **{field: {name: theirs}}))
    return run.add(Classes(validation, **{field: {name: ours}}, **more))


ALL, WITHOUT_DOG = {"cat": 0, "dog": 1, "fox": 2}, {"cat": 0, "fox": 1}


class TestClassesDiffer(CheckExamples):
    check = "classes-differ"

    def test_finds_a_missing_folder(self):
        words = "fox is 1 here, and 2 in training", "only train_loader has dog"
        self.assert_found(numbered(WITHOUT_DOG, ALL), "error", LOADER, *words)

    def test_finds_a_table_of_the_datasets_own(self):
        run = numbered(WITHOUT_DOG, ALL, "tables", "label2id")
        self.assert_found(run, "warning", LOADER, "dataset.label2id")

    @pytest.mark.parametrize(
        "ours", [{"cat": 0, "fox": 2}, {"cat": 0, "dog": 1}, {"owl": 0, "yak": 1}]
    )
    def test_passes_other_classes_that_shift_no_number(self, ours):
        self.assert_passes(numbered(ours, ALL))

    def test_passes_a_table_whose_numbers_are_mapped_anew(self):
        self.assert_passes(
            numbered(WITHOUT_DOG, ALL, "tables", "class_to_idx", transforms_labels=True)
        )
