"""Training that runs and learns wrongly."""

import copy
from dataclasses import replace

import pytest

from ddpdoctor.evidence import Stepped, Subgroup, Wrapped
from ddpdoctor.evidence.resuming import StateAtStep
from ddpdoctor.evidence.training import (
    Backward,
    EpochTried,
    LeftInEvalMode,
    LossNotFinite,
    MadeBy,
    SchedulerRunsOut,
    StaleGradients,
    SteppedOnNonFinite,
    StoodStill,
    Untrained,
)
from ddpdoctor.report import html, plots

from .building import Run
from .expecting import CheckExamples
from .records import BATCH_LOOP, MODEL, STEP, collective, crash, epoch, file_use, line

LOSS, BACKWARD, VALIDATION = line(43), line(44), line(60, "validate")
LOGARITHM = MadeBy("Inf", "log", LOSS, 1, "forward", "float32", indexes=[7, 9])


def losses(*values, made_by=LOGARITHM, **fields):
    """None is one that is not finite."""
    run = Run("rehearse")
    for steps, value in enumerate(values):
        if value is None and None not in values[:steps]:
            run.add(LossNotFinite("NaN", steps, BACKWARD, made_by, "", [1, 2]))
        run.add(Backward(steps, BACKWARD, value, value is not None, **fields))
        run.add(Stepped(steps + 1, [0.1 / (steps + 1)]))
    return run


class TestLossNotFinite(CheckExamples):
    check = "loss-not-finite"

    def test_finds_the_first_operation_and_its_samples(self):
        product = MadeBy("NaN", "mul", BACKWARD, 1, "forward", "float32", LOGARITHM)
        run = losses(1.0, None, made_by=product).add(SteppedOnNonFinite("model.weight"))
        words = "NaN in step 2", "first: log at train.py:43 made Inf", "then: mul", "samples 7, 9"
        self.assert_found(run, "error", LOSS, *words, "model.weight", "above 0")

    def test_finds_a_loss_that_never_is_though_no_step_is_made_of_it(self):
        self.assert_found(losses(None, None, made_by=None), "error", BACKWARD, "samples 1, 2")

    def test_finds_the_rank_that_made_it(self):
        run = Run("rehearse", ranks=2).trains()
        caught = replace(LOGARITHM, how="weight", place=MODEL)
        run.add(LossNotFinite("NaN", 1, BACKWARD, caught, "", []))
        run.add(LossNotFinite("NaN", 1, BACKWARD, LOGARITHM, "", []), rank=1)
        self.assert_found(run.add(SteppedOnNonFinite("w")), "error", LOSS, "on rank 1")

    def test_a_divergence_after_a_jump_is_a_warning(self):
        run = losses(1.0, None, after_jump=True).add(SteppedOnNonFinite("w"))
        self.assert_found(run, "warning", LOSS, "moved the job's counter")

    def test_passes_a_step_that_a_scaler_skips(self):
        run = Run("rehearse")
        for loss, factor in ((9.0, 8.0), (1.0, 4.0), (2.0, 4.0)):
            run.add(Backward(0, BACKWARD, loss, scaler=(factor, 0)))
        assert [step["loss"] for step in self.assert_passes(run.add(Stepped(1))).steps] == [3.0]

    def test_passes_a_step_that_is_left_out(self):
        report = self.assert_passes(losses(2.0, None, -1.0))
        assert dict(report.run)["steps"] == "loss 2 - -1; learning rate 0.1 0.05 0.0333"
        assert [step["loss"] for step in report.steps] == [2.0, None, -1.0]
        loss, _ = plots.training(report.steps)
        assert [label.text for label in loss.labels] == ["2", "-1", "3 steps"]
        assert loss.line.encode() in html.render(report)


def stale(kind, wrong, steps):
    record = StaleGradients(0, kind, ["net.weight"], wrong, steps, STEP, BACKWARD, "adam")
    return Run("rehearse").trains().add(record)


class TestStaleGradients(CheckExamples):
    check = "stale-gradients"

    def test_finds_gradients_that_are_carried_over(self):
        self.assert_found(stale("carried", 11, 12), "warning", STEP, "11 of 12", "adam.zero_grad()")

    def test_finds_gradients_that_are_cleared_and_says_so_once(self):
        run = stale("cleared", 12, 12).add(StoodStill("no-gradient", 12, STEP))
        self.assert_found(run, "warning", STEP, "cleared before the step", "net.weight")

    @pytest.mark.parametrize("case", [("carried", 1, 2), ("carried", 2, 12), ("cleared", 11, 12)])
    def test_passes_what_happens_only_now_and_then(self, case):
        self.assert_passes(stale(*case))


class TestUntrainedParameters(CheckExamples):
    check = "untrained-parameters"

    @pytest.mark.parametrize(
        ("reason", "severity", "words"),
        [
            ("thawed", "warning", "add_param_group"),
            ("added", "warning", "after the optimizer was built"),
            ("forgotten", "warning", "random initial values"),
            ("kept", "note", "probably meant"),
        ],
    )
    def test_finds_those_in_no_optimizer(self, reason, severity, words):
        run = Run("rehearse").trains().add(Untrained({reason: ["net.head.bias"]}, [], MODEL))
        self.assert_found(run, severity, MODEL, "net.head.bias", words)

    def test_finds_those_that_the_model_has_dropped(self):
        run = Run("rehearse").trains().add(Untrained({}, ["net.fc.bias"], MODEL))
        self.assert_found(run, "note", MODEL, "no longer has", "net.fc.bias")

    def test_finds_steps_that_change_nothing(self):
        run = Run("rehearse").trains().add(StoodStill("zero-rate", 4, STEP))
        self.assert_found(run, "warning", STEP, "after 4 steps", "learning rate is 0")

    def test_passes_those_that_an_optimizer_takes_up_later(self):
        run = Run("rehearse").trains().add(Untrained({"thawed": ["net.bias"]}, [], MODEL))
        self.assert_passes(run.add(Untrained({}, [], MODEL)))


class TestTrainsInEvalMode(CheckExamples):
    check = "trains-in-eval-mode"

    @pytest.mark.parametrize(("had_trained", "severity"), [(True, "warning"), (False, "note")])
    def test_finds_layers_that_stay_off(self, had_trained, severity):
        record = LeftInEvalMode(["net.drop (Dropout)"], VALIDATION, [LOSS], had_trained, True)
        run = Run("rehearse").trains().add(record)
        self.assert_found(run, severity, VALIDATION, "net.drop", "trains at: train.py:43")

    def test_passes_a_job_that_switches_back(self):
        self.assert_passes(losses(2.0, 1.0))


def validating(*after):
    run = Run("rehearse", ranks=2).trains()
    run.add(epoch(run.loader()))
    loader = run.loader("val_loader", shuffled=False)
    run.add_on_every_rank(epoch(loader, trained=False, ran_model=True, loop=VALIDATION))
    return run.add_on_every_rank(*after)


class TestUnreducedMetric(CheckExamples):
    check = "unreduced-metric"

    @pytest.mark.parametrize(
        "after", [[], [collective("barrier")], [Backward(4, BACKWARD), collective()]]
    )
    def test_finds_shares_that_never_meet(self, after):
        self.assert_found(validating(*after), "note", VALIDATION, "val_loader", "1/2")

    @pytest.mark.parametrize("kind", ["all_reduce", "all_gather_object"])
    def test_passes_shares_that_are_gathered(self, kind):
        self.assert_passes(validating(collective(kind)))

    def test_passes_shares_that_are_written_to_files(self):
        self.assert_passes(validating().add(file_use("1.json", is_write=True, at=STEP), rank=1))


def differing_by_rank(also_with_one_seed):
    run = Run(ranks=2)
    loader = run.loader()
    alike = copy.deepcopy(loader.inspected)
    for inspected in (loader.inspected[1], *[alike[1]] * also_with_one_seed):
        inspected.fingerprints[2].fields[0] = 0
    loader.inspected[0].hashing = [line(5)]
    return run.add_side_run("same-hashes", *([each] for each in alike))


class TestSampleDiffersByRank(CheckExamples):
    check = "sample-differs-by-rank"

    def test_finds_a_difference_that_one_hash_seed_ends(self):
        self.assert_found(differing_by_rank(False), "error", line(5), "field 0 of sample 2")

    def test_passes_ranks_that_have_their_own_data(self):
        self.assert_passes(differing_by_rank(True))


def fed(first, second, *records):
    run = Run("rehearse", ranks=2).trains().add_on_every_rank(*records)
    for rank, inputs in enumerate((first, second)):
        run.add(*(Backward(n, BACKWARD, 1.0, fed=x) for n, x in enumerate(inputs)), rank=rank)
    return run


def drawn(*inputs):
    return [Backward(0, BACKWARD, 1.0, fed=x, generators=x, has_drawn=True) for x in inputs]


WRAPPED = Wrapped(MODEL, [])


class TestDuplicatesWithoutALoader(CheckExamples):
    check = "duplicate-samples"

    def test_finds_ranks_that_are_fed_alike(self):
        self.assert_found(fed([1, 2, 3, 4], [1, 2, 3, 4], WRAPPED), "error", BACKWARD, "2 times")

    @pytest.mark.parametrize("records", [[], [WRAPPED, Subgroup()]])
    def test_ranks_that_may_share_a_model_are_a_note(self, records):
        self.assert_found(fed([1, 2, 3, 4], [1, 2, 3, 4], *records), "note", BACKWARD)

    def test_finds_a_job_that_seeds_anew(self):
        run = Run("rehearse").trains().add(*drawn(1, 2, 3, 1, 2, 3))
        self.assert_found(run, "warning", BACKWARD, "seeded anew")

    def test_passes_a_second_model_from_the_same_seed(self):
        start = StateAtStep("net.weight", [], 0, {}, {}, {}, [], False)
        self.assert_passes(Run("rehearse").trains().add(*[*drawn(1), start, *drawn(2, 3)] * 2))

    @pytest.mark.parametrize("inputs", [([1, 2, 3, 4], [1, 2, 3, 5]), ([1] * 9, [1] * 9)])
    def test_passes_other_inputs_and_constant_ones(self, inputs):
        self.assert_passes(fed(*inputs, WRAPPED))


def repeating(changes_order, seems_meant_to=False, **facts):
    run = Run("rehearse").trains()
    loader = run.loader(shuffled=False, **facts)
    run.add(*(epoch(loader, number, order=1, epoch_sampler="dataset") for number in (1, 2)))
    return run.add(EpochTried(loader.key, "dataset", changes_order, seems_meant_to))


class TestOtherTakersOfEpochs(CheckExamples):
    check = "missing-set-epoch"

    def test_finds_a_stream_that_is_never_told(self):
        run = repeating(True, stream=True)
        self.assert_found(run, "error", BATCH_LOOP, "train_loader.dataset.set_epoch(epoch)")

    def test_finds_a_sampler_that_ignores_its_epoch(self):
        self.assert_found(repeating(False, True), "warning", BATCH_LOOP, "part of the seed")

    def test_passes_an_order_that_is_fixed(self):
        self.assert_passes(repeating(False))


class TestSchedulerRunsOut(CheckExamples):
    check = "late-crash"
    END = SchedulerRunsOut("OneCycleLR", 5851, 5880, True, "ValueError: too many", STEP, MODEL)

    @pytest.mark.parametrize(("is_certain", "severity"), [(True, "error"), (False, "warning")])
    def test_finds_its_step(self, is_certain, severity):
        run = Run("rehearse").trains().add(replace(self.END, is_certain=is_certain))
        assert self.assert_found(run, severity, STEP, "5,851 of 5,880").evidence["step"] == 5851

    def test_one_that_has_failed_is_reported_once(self):
        run = Run("rehearse").trains().add(self.END, crash("ValueError", "too many", at=STEP))
        self.assert_found(run, "error", STEP, "fails with ValueError")
