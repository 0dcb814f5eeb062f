"""The stand-in accelerator carries GPU scripts, keeps CUDA's rules, and owns up to its limits."""

import subprocess
import sys

import pytest

from ..support import FORK_ONLY, PATIENCE, has_gpu

needs_gpu = pytest.mark.skipif(not has_gpu(), reason="compares with real CUDA")
needs_no_gpu = pytest.mark.skipif(has_gpu(), reason="the real GPU would be used")

# True of real CUDA, and so of the stand-in.
RULES = """
    import copy, io, pickle, threading
    import multiprocessing as mp

    def raises(kind, text, call):
        try:
            call()
        except kind as error:
            assert any(part in str(error) for part in text.split("|")), error
        else:
            raise SystemExit(f"no {kind.__name__} about {text}")

    def in_child(call):
        child = mp.get_context("fork").Process(target=call)
        child.start()
        child.join()
        assert child.exitcode == 0

    def is_refused():
        raises(RuntimeError, "forked subprocess|initialization", lambda: torch.ones(1).cuda())

    if __name__ == "__main__":
        in_child(lambda: torch.ones(1).cuda())
        torch.manual_seed(0)
        assert torch.cuda.device_count() and not torch.cuda.is_initialized()
        in_child(lambda: torch.ones(1).cuda())
        assert torch.cuda.is_available() and not torch.cuda.is_initialized()
        in_child(is_refused)

        gpu, host = torch.device("cuda:0"), torch.arange(4.0)
        x = host.cuda()
        assert (x.device, x.is_cuda, x.get_device(), host.is_cuda) == (gpu, True, 0, False)
        assert x.cuda() is x and x.to(0) is x and x.type() == "torch.cuda.FloatTensor"
        x.add_(1)
        assert host[0] == 0
        saved = io.BytesIO()
        torch.save(x, saved)
        load = lambda **options: torch.load(io.BytesIO(saved.getvalue()), **options)
        on_gpu = [
            x[1:], x * 2, x.long(), x.max(0).values, torch.cat([x, x]), torch.zeros_like(x),
            x.new_ones(2), host.to(x), host.type_as(x), copy.deepcopy(x), load(),
            pickle.loads(pickle.dumps(x)), torch.as_tensor(np.ones(2), device="cuda"),
            torch.nn.Linear(4, 1).to(0)(x), torch.cuda.FloatTensor([1]),
            host.type(torch.cuda.LongTensor), x * torch.tensor(2.0),
        ]
        assert [t.device for t in on_gpu] == [gpu] * len(on_gpu), [t.device for t in on_gpu]
        count = x.long().sum()
        on_host = [
            x.cpu(), x.to("cpu"), x.to(host), host.clone().copy_(x), torch.tensor([x[0], x[1]]),
            torch.arange(count), host[:count], host.repeat(count), x.type(torch.FloatTensor),
            torch.ones_like(x, device="cpu"), load(map_location="cpu"), host.pin_memory(),
        ]
        assert not any(t.is_cuda for t in on_host), [t.device for t in on_host]
        raises(TypeError, "can't convert cuda:0 device type tensor", x.numpy)
        raises(TypeError, "can't convert cuda:0 device type tensor", lambda: np.asarray(x))
        raises(RuntimeError, "only dense CPU tensors can be pinned", x.pin_memory)
        assert x.numpy(force=True)[0] == 1
        in_child(lambda: x.shape)
        in_child(lambda: raises(RuntimeError, "forked subprocess|initialization", lambda: x + 1))
"""


@needs_no_gpu
def test_the_stand_in_keeps_the_rules(job):
    job.script(RULES).check().assert_ran_to_its_end()


@needs_gpu
def test_real_cuda_has_those_rules(job):
    job.script(RULES)
    subprocess.run([sys.executable, "train.py"], cwd=job.folder, check=True, timeout=PATIENCE)


@needs_no_gpu
def test_the_usual_gpu_code_runs_unchanged(job):
    result = job.script("""
        import threading
        from torch import nn
        from torch.utils.checkpoint import checkpoint

        torch.backends.cudnn.benchmark = True
        torch.cuda.manual_seed_all(0)
        torch.cuda.set_rng_state_all(torch.cuda.get_rng_state_all())
        assert torch.cuda.get_device_properties(0).total_memory > torch.cuda.max_memory_allocated()
        assert torch.cuda.get_device_properties(0).memory_clock_rate > 0
        assert torch.accelerator.current_accelerator().type == "cuda"
        torch.accelerator.set_device_index(1)
        assert torch.ones(1).cuda().device == torch.device(1) == torch.device("cuda", 1)
        with torch.cuda.device(0), torch.device("cuda"):
            assert torch.ones(1).device.index == 0
        with torch.random.fork_rng(devices=[0]):
            noise = torch.randn(2, device="cuda", generator=torch.Generator("cuda").manual_seed(1))
        assert isinstance(torch.default_generator, torch.Generator)

        stream, start, end = torch.cuda.Stream(), torch.cuda.Event(True), torch.cuda.Event(True)
        start.record()
        with torch.cuda.stream(stream):
            batch = torch.ones(3, 4, pin_memory=True).to("cuda", non_blocking=True)
        torch.cuda.current_stream().wait_stream(stream)
        batch.record_stream(torch.cuda.current_stream())
        end.record()
        assert start.elapsed_time(end) >= 0

        model = nn.DataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), [1]).cuda()
        model = torch.compile(model, mode="max-autotune")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scaler = torch.cuda.amp.GradScaler()

        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
            nn.functional.scaled_dot_product_attention(*[batch.view(1, 1, 3, 4)] * 3)

        torch.cuda.default_generators[0].manual_seed(1)
        nn.LazyLinear(2).cuda()(batch).sum().item()

        def block(x):
            return model(x.half()) + torch.ones(4, device=x.device)

        with torch.cuda.amp.autocast(dtype=torch.float16), torch.cuda.nvtx.range("forward"):
            loss = checkpoint(block, batch, use_reentrant=False).mean()
        assert torch.autograd.grad(scaler.scale(loss), list(model.parameters()))[0].is_cuda
        assert scaler.state_dict()["scale"] > 1

        torch.save(model.state_dict(), "model.pt")
        for where in ("cuda:0", {"cuda:1": "cuda:0"}, lambda storage, _: storage.cuda(0)):
            state = torch.load("model.pt", map_location=where)
            assert state["_orig_mod.module.0.bias"].device.index == 0
        seen = []
        thread = threading.Thread(target=lambda: seen.append(torch.ones(1).cuda().device.index))
        thread.start()
        thread.join()
        assert seen == [0]
        torch.set_default_tensor_type("torch.cuda.FloatTensor")
        assert torch.zeros(1).is_cuda
        torch.set_default_tensor_type(torch.DoubleTensor)
        assert torch.zeros(1).type() == "torch.DoubleTensor"
    """).check()
    result.assert_ran_to_its_end()
    result.assert_passes()
    assert result.report["run"]["devices"] == "a stand-in for CUDA"


@needs_no_gpu
def test_transfer_to_npu_redirects_cuda_calls(job):
    job.script("""
        import importlib.util
        import torch_npu
        assert not torch.cuda.is_available()
        from torch_npu.contrib import transfer_to_npu
        assert torch.cuda.is_available() and torch.ones(1).cuda().device.type == "npu"
    """).check().assert_ran_to_its_end()


@needs_no_gpu
def test_what_the_stand_in_cannot_carry_is_tried_without_it(job):
    result = job.script("""
        if torch.cuda.is_available():
            torch.cuda.CUDAGraph().capture_begin()
        loader = DataLoader(Numbers(), 4)
    """).check(*FORK_ONLY)
    result.assert_passes()
    result.assert_healthy("loader")
    assert "use of devices from train.py" in result.not_examined
