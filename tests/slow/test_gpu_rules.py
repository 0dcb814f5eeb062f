"""NCCL's rules and optional kernels on the stand-in, and the branch for a real device."""

import textwrap

import pytest

from ..processes.test_stand_in import needs_no_gpu
from ..support import FORK_ONLY, HEADER

NCCL = """
import torch.distributed as dist
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
"""
# Has the probe believe that this machine has two GPUs. Nothing may then really use one.
AS_IF_REAL = """
import sys
sys.modules["ddpdoctor.probe.integrations.torch.real_devices"].find = lambda torch: ("cuda", 2)
"""


def on_two_ranks(job, script, header=HEADER):
    job.write("train.py", script, header)
    return job.run("rehearse", *FORK_ONLY, "--", "torchrun", "--nproc-per-node", "2", "train.py")


@needs_no_gpu
def test_nccl_refuses_the_cpu_and_other_groups_do_not(job):
    body = """
        from torch.nn.parallel import DistributedDataParallel as DDP
        slow, both = dist.new_group(backend="gloo"), dist.new_group(backend="cpu:gloo,cuda:nccl")
        assert (dist.get_backend(dist.new_group()), dist.get_backend(slow)) == ("nccl", "gloo")
        dist.all_reduce(torch.ones(1), group=slow)
        dist.all_reduce(torch.ones(1), group=both)
        dist.monitored_barrier(slow)
        count, share = torch.tensor([1 + 3 * rank]).cuda(), torch.zeros(1).long().cuda()
        dist.reduce_scatter_tensor(share, count.repeat(2), dist.ReduceOp.AVG)
        dist.all_reduce(count, op=dist.ReduceOp.AVG, async_op=True).wait()
        assert count == share == 2
        uneven = [torch.zeros(size).cuda() for size in (1, 2)]
        dist.all_gather(uneven, torch.full((2, 1) if rank else (), rank + 1.0).cuda())
        assert torch.cat(uneven).tolist() == [1, 2, 2]
        dist.all_gather_object([None, None], rank)
        DDP(torch.nn.Linear(2, 1).cuda(), device_ids=[rank])(torch.ones(2)).sum().backward()
        for call in (dist.monitored_barrier, lambda: DDP(torch.nn.Linear(2, 1))):
            try:
                call()
                sys.exit("it was not refused")
            except (RuntimeError, ValueError):
                pass
        parts = [torch.zeros(1) for _ in range(2)]
        dist.all_gather(parts, torch.ones(1).cuda())
    """
    result = on_two_ranks(job, NCCL + textwrap.dedent(body))
    assert result.finding("device-mismatch")["title"] == "parts[0] is left on the CPU"


@needs_no_gpu
def test_one_rank_that_gathers_a_dtensor_alone(job):
    body = """
        from torch.distributed.tensor import Shard, distribute_tensor
        mesh = dist.device_mesh.init_device_mesh("cuda", (2,))
        shards = distribute_tensor(torch.ones(4).to(mesh.device_type), mesh, [Shard(0)])
        assert (shards.full_tensor() + torch.ones(4).cuda()).sum() == 8
        if rank == 0:
            shards.full_tensor()
        dist.barrier()
    """
    # The mesh makes the group, and chooses each rank's device.
    start = "import torch.distributed as dist; rank = int(os.environ['RANK'])"
    result = on_two_ranks(job, start + textwrap.dedent(body))
    assert result.finding("collective-mismatch")["source"] == "shards.full_tensor()"
    assert result.alarms() == ["collective-mismatch"]


@needs_no_gpu
def test_a_device_that_the_jobs_own_list_leaves_out(job):
    job.script("torch.ones(1).to('cuda:1')")
    result = job.run("check", "--", "CUDA_VISIBLE_DEVICES=1", "python", "train.py")
    assert "invalid device ordinal" in result.finding("device-binding")["evidence"]["message"]


@needs_no_gpu
@pytest.mark.parametrize("is_optional", [True, False], ids=["optional", "required"])
def test_flash_attention_is_hidden_or_replaced(job, is_optional):
    job.write("site-packages/flash_attn/__init__.py", "from .flash_attn_interface import *")
    job.write(
        "site-packages/flash_attn/flash_attn_interface.py", "def flash_attn_func(*a, **k): 1 / 0"
    )
    job.environment["PYTHONPATH"] = str(job.folder / "site-packages")
    result = job.script(f"""
        import importlib.util
        q = torch.ones(1, 5, 4, 8, device="cuda", requires_grad=True)
        if not {is_optional}:
            from flash_attn import flash_attn_func
            q = flash_attn_func(q, q[:, :, :2], q[:, :, :2], causal=True)
        assert q.shape == (1, 5, 4, 8) and q.is_cuda
        assert {is_optional} == (importlib.util.find_spec("flash_attn") is None)
        q.sum().backward()
    """).rehearse()
    result.assert_passes()


def test_beside_a_real_device_a_compiled_model_keeps_its_loops_and_collectives(job):
    script = """
        import torch.distributed as dist
        dist.init_process_group("gloo")

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(3))
            def through(self, x):
                for n, layer in enumerate(self.layers):
                    x = layer(x).relu() if n % 2 == 0 else layer(x)
                return x
            def forward(self, x):
                total = x.sum()
                dist.all_reduce(total)
                return self.through(x / total)

        model = torch.compile(Net(), backend="aot_eager", fullgraph=True)
        for step in range(1000):
            model(torch.ones(2)).sum().backward()
    """
    result = on_two_ranks(job, script, AS_IF_REAL + HEADER)
    result.assert_passes()
    assert result.report["run"]["devices"] == "CUDA, real"


def test_ranks_that_spin_as_they_wait_for_each_other_are_deadlocked(job):
    script = """
        import time, torch.distributed as dist
        dist.init_process_group("gloo")
        groups = [dist.new_group(), dist.new_group()]
        work = dist.all_reduce(torch.ones(1), group=groups[dist.get_rank()], async_op=True)
        # Busy enough never to count as idle, and yet it leaves most of a core to other tests.
        while not work.is_completed(): sum(range(30_000)), time.sleep(0.002)
    """
    finding = on_two_ranks(job, script, AS_IF_REAL + HEADER).finding("collective-mismatch")
    assert finding["title"] == "the ranks wait for each other in different calls"


@needs_no_gpu
@pytest.mark.parametrize(
    ("giving_up", "header"),
    [("raise ValueError('too few')", ""), ("sys.exit()", ""), ("raise ValueError", AS_IF_REAL)],
    ids=["error", "exit", "real"],
)
def test_a_script_without_a_launcher_that_needs_more_devices_gets_them(job, giving_up, header):
    script = f"""
        if torch.cuda.device_count() < 4:
            {giving_up}
        torch.ones(1, device="cuda:3", requires_grad=True).sum().backward()
    """
    job.write("train.py", script, header + HEADER)
    result = job.rehearse()
    result.assert_passes()
    assert result.report["run"]["devices"] == "a stand-in for CUDA"


def test_a_crash_beside_a_real_device_that_only_the_stand_in_cures_is_reported(job):
    script = """
        if not torch.cuda.get_arch_list()[:1] == ["sm_80"]:
            raise ValueError("built for another card")
        torch.ones(1, device="cuda", requires_grad=True).sum().backward()
    """
    job.write("train.py", script, AS_IF_REAL + HEADER)
    assert job.rehearse().alarms() == ["script-crash"]


@needs_no_gpu
def test_a_broken_library_of_kernels_is_not_reported_as_missing(job):
    job.write("site-packages/apex/__init__.py", "import what_it_needs")
    job.environment["PYTHONPATH"] = str(job.folder / "site-packages")
    result = job.script("import apex").check()
    assert "what_it_needs" in result.stdout and "named 'apex'" not in result.stdout


@needs_no_gpu
@pytest.mark.parametrize(("kept", "alarms"), [("kept", ["device-memory"]), ("kept[-2:]", [])])
def test_a_loop_that_fills_a_real_device_is_followed_on_the_stand_in(job, kept, alarms):
    job.write("bin/nvidia-smi", "#!/bin/sh\necho 24576\n").chmod(0o755)
    job.environment["PATH"] = f"{job.folder / 'bin'}:{job.environment['PATH']}"
    script = f"""
        device, kept = "cuda" if torch.cuda.is_available() else "cpu", []
        if device == "cpu":
            sys.modules["ddpdoctor.probe.devices.context"].context.note_initialised()
            torch.cuda.memory_allocated = lambda: len(kept) << 20
        net = torch.nn.Linear(2, 1).to(device)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for step in range(100_000):
            optimizer.zero_grad()
            net(torch.ones(2, device=device)).sum().backward()
            optimizer.step()
            kept = {kept} + [torch.zeros(1 << 18, device=device) if device == "cuda" else None]
    """
    job.write("train.py", script, AS_IF_REAL + HEADER)
    result = job.rehearse()
    assert (result.status, result.alarms()) == (len(alarms), alarms)
    assert result.report["run"]["devices"] == "CUDA, real"
    assert ("memory" in result.report["run"]) == bool(alarms)
