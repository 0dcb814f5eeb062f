"""The device checks, in cases that each need a run of their own."""

import pytest

from ..processes.test_devices import is_simulated
from ..support import FORK_AND_SERVER, FORK_ONLY, text_of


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


@pytest.mark.parametrize(("pins", "severity"), [(True, "error"), (False, "warning")])
def test_a_loader_that_pins_opens_the_driver_before_it_forks(job, pins, severity):
    result = job.script(f"""
        def through_gpu(rows):
            return torch.stack(rows).cuda().cpu()

        loader = DataLoader(
            Numbers(), 4, num_workers=1, collate_fn=through_gpu, persistent_workers=True, pin_memory={pins}
        )
    """).check(*FORK_ONLY, "--workers", "1")
    assert result.finding("device-in-worker")["severity"] == severity
    assert result.matrix("loader")["fork", 1] == ("error" if pins else "ok")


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
    if not severities:
        result.assert_passes()
