"""Ranks that fall out of step, or whose state drifts apart."""

import pytest

from ddpdoctor.evidence import (
    AveragesWeights,
    Deadlock,
    Finished,
    Joined,
    Subgroup,
    Unused,
    Weights,
    Wrapped,
)

from .building import Run
from .expecting import CheckExamples
from .records import (
    BATCH_LOOP,
    MODEL,
    STEP,
    collective,
    crash,
    epoch,
    file_use,
    gradient_all_reduce,
    library,
    line,
)

LOGGING, AFTER_THE_LOOP = line(47), line(52)


def training(ranks=2, **options):
    """Ranks that have trained in step so far."""
    run = Run("rehearse", ranks=ranks, **options)
    return run.add_on_every_rank(gradient_all_reduce(range(ranks), loops=["batches"])).trains()


def lost_its_peer():
    return crash("RuntimeError", "Connection closed by peer", at=STEP)


class TestCollectiveMismatch(CheckExamples):
    check = "collective-mismatch"

    def test_finds_the_rank_with_a_call_of_its_own_in_place_of_the_crash(self):
        run, everyone = training(3), range(3)
        run.add(collective("barrier", members=everyone), rank=0)
        run.add(collective("barrier", members=everyone), rank=2)
        run.add(collective(at=LOGGING, members=everyone), rank=1).add(lost_its_peer())
        self.assert_found(
            run,
            "error",
            LOGGING,
            "rank 1 calls all_reduce, and the others do not",
            "ranks 0, 2: barrier at train.py:45",
            "they agreed on 1 collective",
        )

    def test_finds_a_call_that_a_rank_which_has_ended_never_answers(self):
        run = training().add(collective(at=LOGGING))
        self.assert_found(run, "error", LOGGING, "rank 0 calls all_reduce", "rank 1: has ended")

    def test_finds_sizes_that_differ(self):
        run = training()
        for rank in range(2):
            run.add(collective("all_gather", size=5 + rank), rank=rank)
        self.assert_found(run, "error", STEP, "with different arguments", "[6] float32", "pad to")

    @pytest.mark.parametrize(
        ("call", "advice"),
        [
            (
                collective("DDP's buffer broadcast", at=LOGGING, automatic="buffers"),
                "use model.module",
            ),
            (collective(at=LOGGING, handling="OSError: disk"), "Repair the error that this rank"),
        ],
    )
    def test_finds_the_fix_that_fits(self, call, advice):
        run = training().add(call).add(collective("barrier"), rank=1)
        self.assert_found(run, "error", LOGGING, advice)

    def test_finds_ranks_that_wait_in_different_groups(self):
        run = training().add(collective(at=LOGGING, group="1"))
        stacks = [[LOGGING], [AFTER_THE_LOOP, library("torch/distributed/c10d.py", "recv")]]
        run.add(Deadlock([0, 1], stacks)).finish = None
        self.assert_found(
            run, "error", LOGGING, "wait for each other", "rank 1: recv at train.py:52"
        )

    def test_a_rank_that_crashed_first_is_the_cause(self):
        run = training().add(crash(), rank=1)
        run.add(collective("barrier"), rank=1).add(collective())
        assert [finding.check for finding in run.diagnose().findings] == ["late-crash"]

    def test_ranks_that_our_shortening_parted_are_not_the_jobs_fault(self):
        run = training().add(collective("barrier", cut_loops=["batches"]))
        run.add(gradient_all_reduce(loops=["batches"]), rank=1).finish = None
        run.end.how = "diverged"
        self.assert_left_unexamined(run, "its ranks fell out of step")

    def test_passes_the_same_call_from_different_lines(self):
        run = training().add(collective(at=LOGGING)).add(collective(at=AFTER_THE_LOOP), rank=1)
        assert [row["agree"] for row in self.assert_passes(run).collectives] == [True, True]


class TestUnevenBatches(CheckExamples):
    check = "uneven-batches"

    def run_with(self, batches=(9, 8), **passing):
        run = training()
        loader = run.loader()
        for facts, count in zip(loader.ranks, batches, strict=True):
            facts.epoch_batches = count
        return run.add_on_every_rank(epoch(loader, **passing))

    def test_finds_it_by_counting(self):
        self.assert_found(
            self.run_with(), "error", BATCH_LOOP, "9 on rank 0", "8 on rank 1", "join()"
        )

    def test_finds_it_in_place_of_the_mismatch_and_the_crash(self):
        run = self.run_with(loop_may_break=True).add(gradient_all_reduce(loops=["batches"]))
        run.add(collective("barrier", at=AFTER_THE_LOOP), rank=1).add(lost_its_peer())
        self.assert_found(run, "error", BATCH_LOOP, "9 batches on one rank and 8 on another")

    def test_finds_it_among_the_ranks_of_the_real_job(self):
        run = training(real_ranks=4)
        run.add_on_every_rank(epoch(run.loader(real_batches=[4, 4, 4, 3])))
        self.assert_found(run, "error", BATCH_LOOP, "4 on ranks 0-2", "3 on rank 3")

    def test_finds_it_in_a_stream(self):
        run = training()
        loader = run.loader(stream=True, workers=1)
        loader.delivers(lambda t, w: range(100 * t.rank + w, 32 + 92 * t.rank, max(t.workers, 1)))
        self.assert_found(run.add_on_every_rank(epoch(loader)), "error", BATCH_LOOP, "6 on rank 1")

    def test_finds_a_note_where_the_loop_may_leave_in_time(self):
        self.assert_found(self.run_with(loop_may_break=True), "note", BATCH_LOOP, "exit of its own")

    def test_passes_equal_counts(self):
        self.assert_passes(self.run_with((8, 8)))

    def test_passes_a_loop_without_collectives(self):
        self.assert_passes(self.run_with(has_collectives=False, trained=False))

    def test_passes_ranks_that_join(self):
        self.assert_passes(self.run_with().add_on_every_rank(Joined()))


class TestUnusedParameters(CheckExamples):
    check = "unused-parameters"

    def test_finds_them_in_place_of_ddps_error(self):
        run = training().add_on_every_rank(Unused(0, ["head.weight", "head.bias"], MODEL))
        run.add(crash("RuntimeError", "Expected to have finished reduction", at=STEP))
        self.assert_found(run, "error", MODEL, "head.weight and head.bias get no gradient")

    def test_finds_them_on_one_rank_in_place_of_the_mismatch(self):
        run = training().add(Unused(0, list("abcde"), MODEL), collective("barrier"), rank=1)
        run.add(gradient_all_reduce())
        self.assert_found(run, "error", MODEL, "a, b, c and 2 more", "on: rank 1 only")

    def test_passes_a_second_backward_pass_that_brings_the_rest(self):
        run = training().add_on_every_rank(Unused(0, ["head.weight"], MODEL), Unused(0, [], MODEL))
        self.assert_passes(run)


class TestMissingSetEpoch(CheckExamples):
    check = "missing-set-epoch"

    def run_with(self, orders, name="train_loader", trained=True, **facts):
        run = training()
        loader = run.loader(name, **facts)
        for number, order in enumerate(orders, 1):
            run.add_on_every_rank(epoch(loader, number, order=order, trained=trained))
        return run

    def test_finds_one_order_in_every_epoch(self):
        fix = "train_loader.sampler.set_epoch(epoch)"
        self.assert_found(self.run_with([7, 7]), "error", BATCH_LOOP, "2 epochs began", fix)

    @pytest.mark.parametrize(
        ("orders", "setting"),
        [
            pytest.param([7, 8], {}, id="set_epoch is called"),
            pytest.param([7], {}, id="one epoch"),
            pytest.param([7, 7], {"shuffled": False}, id="not shuffled"),
            pytest.param([7, 7], {"length": 8}, id="equal by chance"),
            pytest.param([7, 7], {"name": "val_loader", "trained": False}, id="validation"),
        ],
    )
    def test_passes_orders_that_change_or_need_not(self, orders, setting):
        self.assert_passes(self.run_with(orders, **setting))


def steps(run, step=1, name="scale", role="wrapped", differing=("values",), **fields):
    """One weight after an optimizer step. `differing` names the digests that differ by rank."""
    fields = {"optimizer": 0, "bypassed": False, "spans_updates": False, "place": STEP, **fields}
    for rank in range(run.ranks):
        digests = {
            part: [100 + rank * (part in differing)]
            for part in ("values", "gradients", "first_values")
        }
        run.add(Weights(step=step, names=[name], roles=[role], **digests, **fields), rank=rank)
    return run


class TestRanksDiverge(CheckExamples):
    check = "ranks-diverge"
    UNAVERAGED = ("values", "gradients")

    @pytest.mark.parametrize(
        ("weight", "severity", "advice"),
        [
            ({"differing": UNAVERAGED, "bypassed": True}, "error", "not its .module"),
            ({"differing": UNAVERAGED}, "error", "outside no_sync()"),
            ({}, "error", "the learning rate or optimizer state differs"),
            ({"differing": ("values", "first_values")}, "error", "Broadcast it"),
            ({"differing": UNAVERAGED, "role": "loose"}, "error", "No DistributedDataParallel"),
            ({"role": "buffer"}, "error", "broadcast_buffers=True"),
            ({"role": "broadcast-buffer"}, "note", "DDP overwrites it"),
        ],
    )
    def test_finds_why_a_weight_drifts(self, weight, severity, advice):
        run = steps(steps(training(), 1, **weight), 2, **weight)
        self.assert_found(run, severity, STEP, "copies of scale drift", "after step 1", advice)

    @pytest.mark.parametrize(
        ("sign", "advice"),
        [
            (AveragesWeights(), "the job averages them"),
            (Subgroup(), "if the model is split"),
            (collective("all_gather", size=4096), "if the model is split"),
        ],
    )
    def test_finds_a_note_where_the_job_may_mean_it(self, sign, advice):
        run = steps(training().add_on_every_rank(sign), role="loose", differing=self.UNAVERAGED)
        self.assert_found(run, "note", STEP, advice)

    def test_finds_a_note_for_a_tensor_that_each_rank_has_of_its_own(self):
        differing = (*self.UNAVERAGED, "first_values")
        run = steps(training(), role="loose", differing=differing, is_of_a_model=False)
        self.assert_found(run, "note", STEP, "right if each has its own")

    def test_passes_weights_that_stay_equal(self):
        self.assert_passes(steps(training(), differing=()))

    def test_passes_weights_that_are_equal_again_later(self):
        self.assert_passes(steps(steps(training(), 1), 2, differing=()))

    def test_passes_an_optimizer_that_is_made_anew_for_each_batch(self):
        run = steps(training(), differing=())
        for number in (1, 2, 3):
            steps(run, role="loose", differing=self.UNAVERAGED, optimizer=number, place=line(26))
        self.assert_passes(run)


class TestRankWriteRace(CheckExamples):
    check = "rank-write-race"
    SAVING, LOADING = line(48), line(49)

    def write(self, name="last.pt", **fields):
        return file_use(name, is_write=True, at=self.SAVING, **fields)

    def read(self, **fields):
        return file_use("last.pt", is_write=False, at=self.LOADING, **fields)

    def test_finds_ranks_that_write_one_file(self):
        run = training().add_on_every_rank(self.write())
        self.assert_found(run, "warning", self.SAVING, "ranks 0-1 write last.pt at the same time")

    def test_finds_a_read_without_a_barrier(self):
        run = training().add(self.write()).add(self.read(), rank=1)
        self.assert_found(run, "warning", self.LOADING, "rank 1 reads last.pt while rank 0 writes")

    def test_finds_the_early_read_in_place_of_its_crash(self):
        run = training().add(self.write())
        run.add(self.read(), crash("EOFError", "Ran out of input", at=self.LOADING), rank=1)
        self.assert_found(run, "warning", self.LOADING, "dist.barrier()")
        assert run.diagnose().verdict == "incomplete"

    def assert_passes(self, run):
        return super().assert_passes(run.add_side_run("resume", [Finished("step")]))

    def test_passes_a_read_after_a_barrier(self):
        run = training().add(self.write()).add_on_every_rank(collective("barrier"))
        self.assert_passes(run.add(self.read(synchronised=2), rank=1))

    def test_passes_a_file_for_each_rank(self):
        self.assert_passes(training().add(self.write("0.pt")).add(self.write("1.pt"), rank=1))

    def test_passes_writes_by_rename(self):
        self.assert_passes(training().add_on_every_rank(self.write(is_atomic=True)))


class TestUnsyncedBatchnorm(CheckExamples):
    check = "unsynced-batchnorm"

    def test_finds_plain_layers_once_for_all_ranks(self):
        run = training().add_on_every_rank(Wrapped(MODEL, ["bn1", "bn2"]))
        self.assert_found(run, "note", MODEL, "2 batch-norm layers", "convert_sync_batchnorm")

    @pytest.mark.parametrize(("batch_size", "notes"), [(4, 1), (16, 0)])
    def test_passes_batches_that_are_large_enough(self, batch_size, notes):
        run = training().add_on_every_rank(Wrapped(MODEL, ["bn1"]))
        run.loader(batch_size=batch_size)
        assert [f.check for f in run.diagnose().findings].count(self.check) == notes

    def test_passes_a_converted_model(self):
        self.assert_passes(training().add_on_every_rank(Wrapped(MODEL, [])))

    def test_passes_a_job_of_one_rank(self):
        self.assert_passes(training(ranks=1).add(Wrapped(MODEL, ["bn1"])))
