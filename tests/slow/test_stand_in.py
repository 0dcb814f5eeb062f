"""The stand-in accelerator on several ranks, and whose fault a crash on it is."""

import pytest

from ..processes.test_stand_in import needs_no_gpu
from ..support import FORK_ONLY


@needs_no_gpu
@pytest.mark.parametrize(("kind", "backend"), [("cuda", "nccl"), ("npu", "hccl")])
def test_a_distributed_job_that_insists_on_devices(job, kind, backend):
    result = job.script(f"""
        {"import torch_npu" if kind == "npu" else ""}
        import torch.distributed as dist
        from torch import nn

        assert torch.{kind}.is_available()
        rank = int(os.environ["LOCAL_RANK"])
        torch.{kind}.set_device(rank)
        dist.init_process_group("{backend}", device_id=torch.device("{kind}", rank))
        dist.barrier(device_ids=[rank])
        total = torch.ones(1).{kind}()
        dist.all_reduce(total, dist.ReduceOp.AVG)
        names = [None, None]
        dist.all_gather_object(names, dist.get_backend())
        assert (total.item(), total.device.index, names) == (1, rank, ["{backend}"] * 2)
        net = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(2))).to(rank)
        model = nn.parallel.DistributedDataParallel(net, device_ids=[rank], output_device=rank)
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
        def mistyped(state, bucket: int): ...
        try:
            model.register_comm_hook(None, mistyped)
            sys.exit("a hook with a wrong signature was taken")
        except ValueError as error:
            assert "bucket annotation" in str(error)
        model.register_comm_hook(None, default_hooks.bf16_compress_hook)
        optimizer = torch.optim.AdamW(model.parameters())
        data = Numbers()
        loader = DataLoader(data, 1, sampler=DistributedSampler(data), pin_memory=True)
        for batch in loader:
            with torch.autocast("{kind}"):
                model(batch.{kind}(non_blocking=True)).sum().backward()
    """).check(*FORK_ONLY)
    result.assert_passes()
    assert "first training step" in result.report["run"]["script"], result
    assert result.report["loaders"][0]["ranks"] == 2


@needs_no_gpu
def test_breaking_a_rule_is_the_users_error(job):
    finding = job.script("torch.ones(1).cuda().numpy()").check().finding("script-crash")
    assert finding["simulated"] is True
    assert ".cpu()" in finding["fix"]["summary"]


@needs_no_gpu
@pytest.mark.parametrize(("library", "alarms"), [("flash_attn", []), ("tables", ["script-crash"])])
def test_a_library_of_kernels_is_beyond_the_stand_in(job, library, alarms):
    job.write(f"site-packages/{library}/__init__.py", "def load():\n    raise OSError('no build')")
    job.environment["PYTHONPATH"] = str(job.folder / "site-packages")
    result = job.script(f"""
        import {library}
        if torch.cuda.is_available():
            {library}.load()
        loader = DataLoader(Numbers(), 4)
    """).check(*FORK_ONLY)
    assert result.alarms() == alarms
    assert result.examined_loaders() == ["loader"] * (not alarms)
    assert ("use of devices" in result.not_examined) == (not alarms)


@needs_no_gpu
def test_a_script_that_needs_a_real_device_is_incomplete_not_wrong(job):
    result = job.script("""
        loader = DataLoader(Numbers(), 4)
        x = torch.ones(1).cuda()
        raise RuntimeError("input must be a CUDA tensor")
    """).check(*FORK_ONLY)
    assert (result.status, result.alarms()) == (3, [])
    result.assert_healthy("loader")


def test_a_crash_that_needs_no_stand_in_stays_the_users(job):
    result = job.script("""
        torch.cuda.is_available()
        {}["device"]
    """).check()
    assert (result.status, result.alarms()) == (1, ["script-crash"])


def test_without_an_accelerator_the_lack_of_one_is_no_finding(job):
    result = job.script("torch.cuda.is_available() or sys.exit('a GPU is required')").check(
        "--accelerator", "none"
    )
    assert (result.status, result.alarms()) == (3, [])
    assert "needs a real accelerator" in result.not_examined


def test_a_job_with_no_ranks_is_not_given_any_after_a_crash(job):
    result = job.script("torch.ones(1).cuda()\n{}['key']").run("rehearse", "train.py")
    assert result.status == 1 and "ranks" not in result.report["run"], result
