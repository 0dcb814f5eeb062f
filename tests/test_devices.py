"""The device checks. With a GPU they run on it; without, on the stand-in."""

import pytest
import torch
from ddpdoctor_checks.device_handoffs import npu_can_share

from .support import FORK_AND_SERVER, FORK_ONLY, text_of

is_simulated = torch.cuda.device_count() == 0


@pytest.fixture(scope="module")
def loaders(new_job):
    job = new_job().script("""
        class Stored(Numbers):
            def __init__(self):
                super().__init__()
                self.table = torch.randn(16, 2).cuda()
            def __getitem__(self, i):
                return self.table[i] * 2

        def to_gpu(rows):
            return torch.stack(rows).to("cuda")

        if __name__ == "__main__":
            model = torch.nn.Linear(2, 1).cuda()
            moved = DataLoader(Numbers(), 4, num_workers=2, collate_fn=to_gpu)
            stored = DataLoader(Stored(), 4, num_workers=2)
            pinned = DataLoader(TensorDataset(torch.ones(8, 2).cuda()), 4, pin_memory=True)
            healthy = DataLoader(Numbers(), 4, num_workers=2, pin_memory=True)
            for batch in healthy:
                model(batch.cuda(non_blocking=True)).sum().backward()
    """)
    return job.check(*FORK_AND_SERVER)


def test_a_device_call_in_the_collate_function(loaders):
    finding = loaders.finding("device-in-worker", "moved")
    assert (finding["severity"], finding["simulated"]) == ("error", is_simulated)
    assert finding["source"] == 'return torch.stack(rows).to("cuda")'
    assert loaders.alarms("moved") == ["device-in-worker"]
    assert loaders.matrix("moved")["fork", 2] == "error"
    assert loaders.matrix("moved")["forkserver", 2] == "ok"


def test_a_dataset_that_holds_device_tensors(loaders):
    finding = loaders.finding("device-in-worker", "stored")
    assert "dataset.table is on cuda:0" in finding["title"]
    assert finding["source"] == "self.table = torch.randn(16, 2).cuda()"


def test_pinning_device_tensors(loaders):
    assert loaders.finding("pinned-device-tensor", "pinned")["severity"] == "error"


def test_pinning_cpu_tensors_is_healthy(loaders):
    loaders.assert_healthy("healthy")


def test_under_spawn_a_device_call_is_a_warning(job):
    result = job.script("""
        class Moved(Numbers):
            def __getitem__(self, i):
                return torch.ones(2).cuda().cpu()

        if __name__ == "__main__":
            torch.ones(1).cuda()
            loader = DataLoader(Moved(), 4, num_workers=1, multiprocessing_context="forkserver")
    """).check(*FORK_AND_SERVER, "--workers", "1")
    assert (result.status, result.alarms()) == (0, ["device-in-worker"])
    assert "context of its own" in text_of(result.finding("device-in-worker"))


def test_a_real_devices_refusal_is_recognised_by_its_words(job):
    result = job.script("""
        class Refused(Numbers):
            def __getitem__(self, i):
                raise RuntimeError("CUDA error: initialization error")

        loader = DataLoader(Refused(), 4, num_workers=2)
    """).check(*FORK_ONLY, "--workers", "2")
    assert result.alarms() == ["device-in-worker"]
    assert result.finding("device-in-worker")["simulated"] is False


@pytest.mark.skipif(not is_simulated, reason="a forked scanner cannot use a real GPU")
def test_a_scan_loads_samples_that_use_the_device_and_says_so(job):
    result = job.script("""
        class Rare(Numbers):
            def __getitem__(self, i):
                return torch.ones(2).cuda().cpu() if i == 4000 else torch.ones(2)

        torch.ones(1).cuda()
        loader = DataLoader(Rare(5000), 4, num_workers=2)
    """).scan()
    assert result.alarms() == ["device-in-worker"]
    assert result.finding("device-in-worker")["severity"] == "error"
    assert result.report["loaders"][0]["scan"]["scanned"] == 5000


HAND_OVER = """
    {imports}
    import torch.multiprocessing as mp

    def save(queue):
        queue.get().sum()

    if __name__ == "__main__":
        result = torch.ones(3).{kind}()
        context = mp.get_context("{method}")
        queue = context.Queue()
        saver = context.Process(target=save, args=(queue,))
        saver.start()
        queue.put(result{copy})
        saver.join()
"""


@pytest.mark.parametrize(
    ("kind", "method", "copy", "severities"),
    [
        ("cuda", "fork", "", ["error"]),
        ("cuda", "spawn", "", ["note"]),
        ("npu", "spawn", "", ["warning"]),
        ("npu", "fork", ".share_memory_().cpu()", ["error"]),
        ("npu", "fork", ".cpu().share_memory_()", []),
    ],
)
def test_a_tensor_handed_to_another_process(job, kind, method, copy, severities):
    imports = "import torch_npu" if kind == "npu" else ""
    result = job.script(HAND_OVER.format(**locals())).check()
    found = [(finding["check"], finding["severity"]) for finding in result.findings()]
    assert found == [("device-in-subprocess", severity) for severity in severities], result
    assert result.status == int(severities == ["error"])


def test_threads_must_choose_their_npu(job):
    result = job.script("""
        from concurrent.futures import ThreadPoolExecutor
        import torch_npu

        def careless(x):
            return x * 2

        def careful(x):
            torch.npu.set_device(x.device)
            return x * 3

        torch.npu.set_device(1)
        for work in (careful, careless):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(work, torch.ones(1).npu()).result()
    """).check()
    finding = result.finding("device-in-thread")
    assert (finding["severity"], finding["source"]) == ("warning", "return x * 2")
    assert "set_device(1)" in finding["fix"]["code"]


@pytest.mark.parametrize(
    ("version", "can"),
    [
        ("2.1.0.post16", False),
        ("2.1.0.post17", True),
        ("2.5.1", False),
        ("2.8.0", True),
        ("", None),
    ],
)
def test_which_npu_releases_can_share(version, can):
    assert npu_can_share(version) is can
