"""The job at the size of its launch line, with made-up peers."""

import textwrap

import pytest

from ..support import FORK_ONLY

START = """
import torch.distributed as dist
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

def train(batches=[torch.ones(2)] * 3):
    net = torch.nn.Linear(2, 1)
    for batch in batches:
        net(batch).sum().backward()
"""


def rehearse(job, body, command="rehearse"):
    job.script(START + textwrap.dedent(body))
    line = "torchrun --nnodes 2 --nproc-per-node 8 train.py"
    return job.run(command, *FORK_ONLY, "--workers", "0", "--", *line.split())


def test_a_batch_of_zero(job):
    result = rehearse(
        job,
        "data = Numbers(64); train(DataLoader(data, 8 // ranks, sampler=DistributedSampler(data)))",
    )
    assert "16 ranks" in result.finding("launch-config")["title"]
    assert (result.status, result.alarms()) == (1, ["launch-config"])


def test_made_up_peers_leave_no_result_unwritten_and_pass_on_the_first_ranks(job):
    result = rehearse(
        job,
        """
        from torch.distributed import _functional_collectives as functional
        whole = torch.ones(ranks)
        part, exchanged = torch.full((1,), torch.nan), whole * torch.nan
        dist.reduce_scatter_tensor(part, whole)
        dist.all_to_all_single(exchanged, whole)
        returned = functional.reduce_scatter_tensor(whole, "sum", 0, dist.group.WORLD)
        assert all(0 <= each.min() <= each.max() <= ranks for each in (part, exchanged, returned))

        name, size = [f"run-{os.getpid()}" if rank == 0 else None], torch.tensor(0 if rank else 7)
        dist.broadcast_object_list(name)
        dist.broadcast(size, 0)
        if rank == 0:
            np.save(name[0], np.ones(7))
        dist.barrier()
        count = torch.ones(1)
        dist.all_reduce(count)
        assert len(np.load(f"{name[0]}.npy")) == size and count == ranks
        assert dist.get_backend() == "gloo"
        train()
        """,
    )
    result.assert_passes()
    assert result.report["run"]["real size"].startswith("ranks 0, 15 of 16 ran up to two steps")
    assert "raised" not in result.not_examined


def test_what_needs_the_other_ranks_values_is_not_examined(job):
    result = rehearse(
        job,
        """
        everyone = [None] * ranks
        dist.all_gather_object(everyone, rank)
        assert everyone == list(range(ranks))
        train()
        """,
    )
    result.assert_passes()
    assert "the job on 16 ranks: it raised AssertionError" in result.not_examined


@pytest.mark.parametrize(
    ("command", "insisting", "texts"),
    [
        ("check", [0], ["ranks 0, 15 of 16"]),
        ("rehearse", [0], ["ranks 0, 15 of 16"]),
        ("rehearse", [1], ["ranks 0-1 of 16", "rank 15 ran up to two steps"]),
        # The launcher may end rank 0 before it comes to that line. Rank 15 runs either way.
        ("rehearse", list(range(16)), ["15 ", "of 16 ran with made-up peers"]),
    ],
)
def test_a_job_that_insists_on_its_size_is_carried_at_it(job, command, insisting, texts):
    body = f"""
        assert rank not in {insisting} or (ranks == 16 and torch.cuda.device_count() == 8)
        data = Numbers(640)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        for batch in DataLoader(data, 4, sampler=DistributedSampler(data)):
            model(batch).sum().backward()
    """
    result = rehearse(job, body, command)
    result.assert_passes()
    assert all(text in result.report["run"]["real size"] for text in texts)
    assert ("whether the ranks agree" in result.not_examined) == (command == "rehearse")


def test_a_crash_that_needs_real_peers_is_not_explained_away(job):
    body = """
        largest = torch.tensor(rank)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        assert largest == rank
        train()
    """
    assert rehearse(job, body).alarms() == ["script-crash"]


def test_batches_behind_a_batch_sampler_are_counted_for_every_rank(job):
    result = rehearse(
        job,
        """
        class Strided(Sampler):
            def __init__(self, count, rank, world_size):
                self.count, self.rank, self.world_size = count, rank, world_size
            def __len__(self):
                return len(range(self.rank, self.count, self.world_size))
            def __iter__(self):
                return iter(range(self.rank, self.count, self.world_size))

        batches = BatchSampler(Strided(136, rank, ranks), 4, False)
        for batch in DataLoader(Numbers(136), batch_sampler=batches):
            train([batch])
            dist.barrier()
        """,
    )
    assert "3 batches on one rank and 2" in result.finding("uneven-batches")["title"]


def test_a_script_that_leaves_when_it_finds_too_few_devices(job):
    result = rehearse(job, "train() if torch.cuda.device_count() >= 4 else sys.exit()")
    result.assert_passes()
    assert result.report["run"]["trained"] == "3 steps"


@pytest.mark.parametrize("command", ["check", "rehearse"])
def test_a_batch_that_shrinks_with_the_number_of_ranks_fits_their_shares(job, command):
    body = """
        data = Numbers(128)
        train(DataLoader(data, 32 // ranks, sampler=DistributedSampler(data), drop_last=True))
    """
    rehearse(job, body, command).assert_passes()


@pytest.mark.parametrize("is_evened_out", [False, True])
def test_a_split_of_the_scripts_own_is_compared_between_the_first_and_last_rank(job, is_evened_out):
    body = f"""
        mine = [torch.ones(2)] * len(range(rank, 40, ranks))
        if {is_evened_out}:
            least = torch.tensor(len(mine))
            dist.all_reduce(least, dist.ReduceOp.MIN)
            mine = mine[:least]
        for batch in DataLoader(mine):
            train([batch])
            dist.barrier()
    """
    result = rehearse(job, body)
    assert result.alarms() == ([] if is_evened_out else ["uneven-batches"]), result
    assert "ranks 0, 15 of 16" in result.report["run"]["real size"]


def test_a_script_whose_settings_are_for_one_rank_is_rehearsed_alone(job):
    script = """
        import torch.distributed as dist
        if "RANK" in os.environ:
            dist.init_process_group("gloo")
            assert 1 % dist.get_world_size() == 0
        torch.nn.Linear(2, 1)(torch.ones(2)).sum().backward()
    """
    result = job.script(script).rehearse()
    result.assert_passes()
    assert "the job on several ranks: its settings do not allow 2" in result.not_examined
