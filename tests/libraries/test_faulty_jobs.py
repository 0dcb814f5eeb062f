"""Each healthy job, with one fault put in."""

import pytest

from ..support import FORK_AND_SERVER, FORK_ONLY, indexes_of
from .jobs import HEALTHY, run_from_its_launch_line

# The faults that need a rehearsal do not lie in a loader.
CELLS = {"check": FORK_ONLY, "scan-dataset": (), "rehearse": (*FORK_ONLY, "--workers", "0")}
FAULTS = [
    ("lightning_datamodule", "check", "if worker else", "if False else", "duplicate-samples"),
    ("lightning_ddp", "rehearse", 'self.log("val_loss", self.loss(batch), sync_dist=True)',
     'self.log("val_loss", batch[2] if self.global_step else 0.0, sync_dist=True)', "late-crash"),
    ("accelerate_loop", "rehearse", "accelerator.print(torch.cat(scores).mean())",
     "accelerator.is_main_process and accelerator.reduce(scores[0])", "collective-mismatch"),
    ("datasets_mapped", "scan-dataset", "[n / 3000, 1.0]", "[float('nan') if n == 2500 else 1.0, 1.0]", "sample-invalid"),
    ("datasets_streaming", "check", "stream = split_dataset_by_node(", "split_dataset_by_node(", "duplicate-samples"),
    ("webdataset_shards", "scan-dataset", '"png": picture,', '"png": b"cut" if n == 77 else picture,', "sample-error"),
    ("stateful_loader", "check", "num_workers=2", "num_workers=2, collate_fn=lambda rows: 1 / 0", "collate-error"),
    ("hydra_app", "check", "num_workers=settings.workers", "num_workers=2, worker_init_fn=len", "worker-error"),
    ("torchvision_folders", "scan-dataset", "    gpus = ", "    open('pictures/0/8.jpg', 'w')\n    gpus = ", "sample-error"),
    ("timm_prefetching", "scan-dataset", "    loader = ", "    open('pictures/0/8.png', 'w')\n    loader = ", "sample-warning"),
    ("paddle_parallel", "rehearse", "dist.all_reduce(loss.detach())", "{}['test']", "late-crash"),
    ("paddle_parallel", "rehearse", "if dist.get_rank() == 0:", "if dist.get_rank() == 0 and not dist.barrier():", "collective-mismatch"),
    ("paddle_stream", "check", "if worker else", "if False else", "duplicate-samples"),
]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "command", "old", "new", "check"), FAULTS, ids=[f"{f[0]}-{f[4]}" for f in FAULTS]
)
def test_fault(job, name, command, old, new, check):
    text = (HEALTHY / f"{name}.py").read_text()
    assert old in text
    result = run_from_its_launch_line(job, text.replace(old, new), command, CELLS[command])
    assert set(result.alarms()) == {check}, result
    if command == "scan-dataset":
        assert len(result.finding(check)["samples"]) == 1, result
    if name == "webdataset_shards":
        assert result.finding(check)["samples"][0]["files"], result


def test_ignites_handlers_are_reached(job):
    text = (HEALTHY / "ignite_engine.py").read_text()
    text = text.replace('metrics["accuracy"]', 'metrics["top1"]')
    text = text.replace("train_loader.sampler.set_epoch", "print")
    result = run_from_its_launch_line(job, text, "rehearse", CELLS["rehearse"])
    assert sorted(result.alarms()) == ["late-crash", "missing-set-epoch"], result


PADDLE = """
    import ctypes, threading
    import numpy as np
    import paddle

    class Faces(paddle.io.Dataset):
        def __init__(self, load):
            self.load = load
        def __len__(self):
            return 32
        def __getitem__(self, i):
            return np.zeros(self.load(i), "float32")

    def raises(i):
        return [1, 2][i // 9]

    def dies(i):
        return len(ctypes.string_at(0)) if i == 5 else 1

    def large(i):
        return 5 << 20

    if __name__ == "__main__":
"""


@pytest.fixture
def without_torch(job):
    job.write("hidden/torch/__init__.py", "raise ImportError('there is no torch here')")
    job.environment["PYTHONPATH"] = str(job.folder / "hidden")
    return job


def test_paddles_one_message_is_told_apart(without_torch, small_shm):
    without_torch.write(
        "train.py",
        PADDLE
        + """
        raising = paddle.io.DataLoader(Faces(raises), batch_size=1)
        large_frames = paddle.io.DataLoader(Faces(large), batch_size=2, num_workers=2)
        locked = paddle.io.DataLoader(Faces(lambda i: 1), num_workers=2, use_shared_memory=False)
        dying = paddle.io.DataLoader(Faces(dies), batch_size=4, num_workers=2)
    """,
    )
    result = without_torch.run(
        "check", *FORK_AND_SERVER, "--workers", "0,2", "train.py", prefix=small_shm
    )
    assert result.alarms("raising") == ["worker-error"], result
    assert result.alarms("dying") == ["worker-crash"], result
    assert result.alarms("locked") == ["unpicklable-object"], result
    assert "use_shared_memory=False" in result.finding("shm-too-small")["fix"]["summary"]


def test_a_paddle_scan_names_the_sample(without_torch):
    without_torch.write("train.py", PADDLE + "        loader = paddle.io.DataLoader(Faces(dies))")
    assert indexes_of(without_torch.scan().finding("sample-crash")) == [5]


@pytest.mark.parametrize(("device", "status"), [("gpu", 3), ("cpu", 1)])
def test_a_paddle_kernel_that_only_the_gpu_has(job, device, status):
    job.write(
        "train.py",
        f"""
        import paddle
        paddle.set_device("{device}")
        half = paddle.ones([1, 1, 2, 2]).astype("float16")
        paddle.nn.functional.conv2d(half, half)
        """,
    )
    result = job.check()
    assert (result.status, result.alarms()) == (status, ["script-crash"] * (status == 1))


def test_paddles_convolutions_keep_their_shapes_and_errors_when_shape_only(job):
    job.write(
        "train.py",
        """
        import paddle
        from paddle import nn

        model = nn.Sequential(
            nn.Conv2D(4, 6, 3, stride=2, groups=2), nn.Conv2D(6, 6, 1, groups=6, bias_attr=False),
            nn.Conv2DTranspose(6, 5, 4, stride=2),
        )
        sound = nn.Conv1D(3, 7, 2, data_format="NLC")
        optimizer = paddle.optimizer.SGD(0.1, model.parameters() + sound.parameters())
        images, sounds = model(paddle.rand([2, 4, 9, 9])), sound(paddle.rand([2, 8, 3]))
        assert (images.shape, sounds.shape) == ([2, 5, 10, 10], [2, 7, 7])
        (images.mean() + sounds.mean()).backward()
        assert all(weight.grad is not None for weight in model.parameters())
        optimizer.step()
        model(paddle.rand([2, 2, 9, 9]))
        """,
    )
    result = job.rehearse("--shape-only")
    assert result.report["run"]["values"].startswith("shape-only")
    assert result.finding("late-crash")["source"] == "model(paddle.rand([2, 2, 9, 9]))"


def test_fix_leaves_the_move_to_a_trainer(job):
    text = (HEALTHY / "transformers_trainer.py").read_text()
    text = text.replace('"labels": labels}', '"labels": labels.cuda()}')
    result = run_from_its_launch_line(job, text, "fix", FORK_ONLY)
    assert result.alarms() == ["device-in-worker"], result
    fix = result.finding("device-in-worker")["fix"]
    assert fix["verified"] and fix["diff"].count("\n+ ") == 1, result
