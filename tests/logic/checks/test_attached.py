"""A running job, as `ddpdoctor attach` samples it."""

import pytest

from ddpdoctor.evidence import Sampled

from .building import Run
from .expecting import CheckExamples
from .records import BATCH_LOOP, DECODING, STEP, library, line

WAITING = line(55)
FOR_A_BATCH = [BATCH_LOOP, library("torch/utils/data/dataloader.py", "_get_data")]
WORKER_LOOP = library("torch/utils/data/_utils/worker.py", "_worker_loop")


def in_collective(name="all_reduce", at=STEP):
    return [at, library("torch/distributed/distributed_c10d.py", name)]


def rank(number, stack, status="sleeping", cpu_share=0.0, world_size=2, **fields):
    facts = (status, 5.0, cpu_share, world_size, stack)
    return Sampled(200 + number, 1, "rank", number, *facts, **fields)


def worker_of_rank_1(number, *inside, **fields):
    stack = [WORKER_LOOP, *inside]
    return Sampled(300 + number, 201, "worker", number, "sleeping", 5.0, 0.0, stack=stack, **fields)


def beside_a_waiting_rank(*processes):
    """Rank 0 spins in a collective, as it does under NCCL."""
    return Run("attach").add(rank(0, in_collective(), "running", cpu_share=1.0), *processes)


class TestRankHang(CheckExamples):
    check = "rank-hang"

    def test_finds_the_rank_that_the_others_wait_for(self):
        run = beside_a_waiting_rank(rank(1, [WAITING, library("threading.py", "wait")]))
        title = "rank 0 waits in all_reduce at train.py:45; rank 1 is in wait() at train.py:55"
        assert self.assert_found(run, "error", WAITING, title).evidence["pid"] == 201

    def test_finds_a_rank_that_a_signal_stopped(self):
        run = beside_a_waiting_rank(rank(1, in_collective(), "stopped"))
        self.assert_found(run, "error", STEP, "rank 1 is stopped by a signal")

    def test_finds_that_the_cause_is_on_another_node(self):
        run = beside_a_waiting_rank(rank(1, in_collective()))
        self.assert_found(run, "error", STEP, "ranks 0-1 wait", "Attach on the other nodes")

    def test_finds_that_a_rank_is_gone(self):
        self.assert_found(beside_a_waiting_rank(), "error", STEP, "Only 1 of this node's 2 ranks")

    @pytest.mark.parametrize("sign", [{"has_moved": True}, {"cpu_share": 0.9}])
    def test_passes_a_rank_that_is_at_work(self, sign):
        self.assert_passes(beside_a_waiting_rank(rank(1, [WAITING], "running", **sign)))

    @pytest.mark.parametrize("has_device", [True, False])
    def test_finds_ranks_that_spin_at_any_line(self, has_device):
        facts = {"cpu_share": 1.0, "is_still": True, "has_device": has_device}
        run = Run("attach").add(*(rank(n, [WAITING], "running", **facts) for n in range(2)))
        self.assert_found(run, "error", WAITING, "ranks 0-1 spin without moving at train.py:55")

    def test_passes_a_rank_without_a_device_that_computes_in_one_call(self):
        computing = rank(1, [WAITING], "running", cpu_share=1.0, is_still=True)
        self.assert_passes(Run("attach").add(rank(0, in_collective()), computing))

    def test_ranks_whose_stacks_cannot_be_read_are_not_judged(self):
        run = beside_a_waiting_rank(rank(1, [], no_stack="ptrace is not permitted"))
        self.assert_left_unexamined(run, "ptrace is not permitted")

    def test_a_job_without_a_rank_is_not_judged(self):
        self.assert_left_unexamined(Run("attach"), "it has no running rank")


class TestWorkerHangWhenAttached(CheckExamples):
    check = "worker-hang"
    IDLE = worker_of_rank_1(0, library("multiprocessing/queues.py", "get"))

    def test_finds_the_worker_that_a_rank_waits_for(self):
        stuck = worker_of_rank_1(1, DECODING, system_call="read()")
        run = beside_a_waiting_rank(rank(1, FOR_A_BATCH), self.IDLE, stuck)
        self.assert_found(run, "error", DECODING, "rank 1 waits for worker 1, which is in read()")

    def test_passes_a_worker_that_makes_progress(self):
        loading = worker_of_rank_1(1, DECODING, has_moved=True)
        self.assert_passes(beside_a_waiting_rank(rank(1, FOR_A_BATCH), self.IDLE, loading))


class TestCollectiveMismatchWhenAttached(CheckExamples):
    check = "collective-mismatch"

    def test_finds_the_call_that_is_not_the_barrier(self):
        run = beside_a_waiting_rank(rank(1, in_collective("barrier", WAITING)))
        self.assert_found(run, "error", STEP, "rank 1 waits in barrier", "different collectives")
